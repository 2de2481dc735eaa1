"""The exported pods' own commands and files, run as local processes, form a cluster that scales."""

import re
import signal
import subprocess
import sys

from prometheus_client.parser import text_string_to_metric_families

from greenroom.transport.curve import write_link_key
from support.kubelet import Kubelet
from support.server import Server, wait_until
from support.serving import answer, body, frozen, read_events

FLAGS = ("--served-model-name", "$(POD_IP)", "--threads", "1", "--kv-cache-size", "16MB")
PROMPT = {"prompt": [3 + i % 400 for i in range(601)], "temperature": 0.9, "max_tokens": 200}
TOPOLOGY = """
[engines]
prefill = { role = "prefill" }
decode = { role = "decode", min_replicas = 1, max_replicas = 4 }

[hosts.decode]
cores = [500]  # of a machine that no pod is on
"""


def test_the_pods_serve_scale_and_drain(tiny, tmp_path):
    (file := tmp_path / "pools.toml").write_text(TOPOLOGY)
    write_link_key(key := tmp_path / "link.key")
    export = [
        "topology",
        "export",
        "--kubernetes",
        file,
        f"/models/{tiny.name}",
        "--volume",
        "models:/models",
    ]
    export += [*FLAGS, "--disaggregate", "always", "--prometheus", "http://prometheus:9090"]
    export += ["--extra-gateways", "1"]
    command = [sys.executable, "-P", "-m", "greenroom.cli", *export]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    with Server(tiny, *FLAGS) as server:
        plain = answer(server, **PROMPT)

    secret = {"link.key": key.read_text(), "api-key": "sesame"}
    with Kubelet(text, tmp_path, secret, {"models": tiny.parent}) as kubelet:
        first = kubelet.start("greenroom-decode")
        first.wait_for("startup")
        assert first.passes("liveness") and not first.passes("readiness")  # there is no router yet
        front, prefill = kubelet.start("greenroom-front"), kubelet.start("greenroom-prefill")
        for pod in (front, first, prefill):
            pod.wait_for("startup")
            pod.wait_for("readiness")

        def engines(field):
            return {row["name"]: row[field] for row in front.get("/admin/engines")[1]["engines"]}

        front.wait_engines(2)
        assert front.get("/health") == (200, {"status": "ok"})
        assert front.open("/v1/models", headers={}).status == 401
        assert front.get("/v1/models")[1]["data"][0]["id"] == "$(POD_IP)"
        assert answer(front, **PROMPT) == plain
        assert front.metric("greenroom:transferred_tokens_total") > 500  # from pod to pod

        second = kubelet.start("greenroom-decode")
        gateway = kubelet.start("greenroom-gateway")
        second.wait_for("readiness")
        gateway.wait_for("readiness")
        front.wait_engines(3)
        old, new = (f"decode.{pod.name[-16:]}" for pod in (first, second))
        [trigger] = kubelet.objects["ScaledObject", "greenroom-decode"]["spec"]["triggers"]
        metric, pattern = re.search(r'([\w:]+)\{.*engine=~"(.*?)"', trigger["metadata"]["query"]).groups()

        def watched():
            families = text_string_to_metric_families(front.get("/metrics")[1])
            names = (s.labels["engine"] for family in families for s in family.samples if s.name == metric)
            return {name for name in names if re.fullmatch(pattern, name)}

        wait_until(lambda: watched() == {old, new})

        # The pod that is told to go has the prompt's blocks, so it gets the stream.
        with frozen(next(row["pid"] for row in front.actors() if row.get("engine") == old)):
            request = body(stream=True, **PROMPT)
            stream = front.open("/v1/completions", request)
            wait_until(lambda: engines("sequences")[old])
            first.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not first.passes("readiness"))
            assert first.passes("liveness")
        assert "".join(event["choices"][0]["text"] for event in read_events(stream)) == plain[0]["text"]
        assert first.process.wait(60) == 0 and front.metric("greenroom:replays_total") == 0
        wait_until(lambda: watched() == {new})
        assert answer(gateway, **PROMPT) == plain and engines("placed")[new] == 1
        assert front.get("/health") == (200, {"status": "ok"})
        assert not any("Traceback" in pod.log() for pod in (front, gateway, prefill, first, second))
