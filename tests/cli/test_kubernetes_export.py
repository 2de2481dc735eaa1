"""`topology export --kubernetes`: valid for Kubernetes, safe, and true to the topology and flags."""

import argparse
import functools
import json
import re

import kubernetes_validate.utils
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from greenroom.actors.topologies import SHIPPED
from greenroom.cli import node, topology
from greenroom.cli.kubernetes.export import export
from greenroom.cli.kubernetes.yaml_text import yaml_text
from greenroom.spec.errors import SetupError
from support.kubelet import expand
from support.topologies import TWO_NODES

MODEL = "org/model"
PROMETHEUS = ("--prometheus", "http://prometheus.monitoring:9090")
POOLS = """
[engines]
Prefill_ = { role = "prefill", replicas = 2 }
decode = { role = "decode", replicas = 3, min_replicas = 2, max_replicas = 8, pipeline_parallel_size = 2 }
[hosts]
Prefill_ = { cores = [8, 9, 10] }
decode = { device = "cuda:4" }
[supervision]
drain_timeout_s = 100.5
"""


def parse(module, *words):
    parser = argparse.ArgumentParser(exit_on_error=False)
    module.add_arguments(parser)
    return parser.parse_args(list(map(str, words)))


def text_of(*words):
    return export(parse(topology, "export", "--kubernetes", *words))


def objects_of(*words):
    found = list(yaml.safe_load_all(text_of(*words)))
    named = {(each["kind"], each["metadata"]["name"].removeprefix("greenroom-")): each for each in found}
    assert len(named) == len(found)
    return named


def pods_of(objects):
    return {
        name: each["spec"]["template"]["spec"]
        for (kind, name), each in objects.items()
        if kind == "Deployment"
    }


def resources(objects, name):
    return pods_of(objects)[name]["containers"][0]["resources"]


def as_parsed_in_its_pod(pod):
    variables = {"POD_IP": "10.1.2.3", "POD_NAME": "some-pod", "KV_REMOTE": "hush"}
    command, *words = (expand(word, variables) for word in pod["containers"][0]["args"])
    assert command == "node"
    return parse(node, *words)


@pytest.fixture
def file(tmp_path):
    def write(text):
        (path := tmp_path / "topology.toml").write_text(text)
        return path

    return write


@pytest.fixture
def validate(monkeypatch):
    utils = kubernetes_validate.utils
    monkeypatch.setattr(utils, "schema_contents", functools.cache(utils.schema_contents))
    return functools.partial(utils.validate, strict=True)


@pytest.mark.parametrize("version", ["1.30", kubernetes_validate.utils.latest_version()])
def test_every_built_in_kind_meets_kubernetes_own_schema(file, validate, version):
    exports = [objects_of(name, MODEL) for name in SHIPPED]
    exports.append(objects_of(file(TWO_NODES), MODEL, "--auth", "tenants", "--volume", "shared:/cache"))
    exports.append(objects_of(file(POOLS), MODEL, *PROMETHEUS, "--pod-monitor"))
    unique = {json.dumps(each): each for objects in exports for each in objects.values()}
    for each in unique.values():
        if each["kind"] not in ("ScaledObject", "PodMonitor"):
            validate(each, version)
    broken = exports[0]["Deployment", "engine"]
    broken["spec"]["template"]["spec"]["containers"][0]["livenesProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(broken, version)


def test_pools_become_deployments_with_their_resources_and_scaling(file):
    objects = objects_of(file(POOLS), MODEL, *PROMETHEUS, "--memory", "10GiB", "--kv-target", "0.5")
    assert list(pods_of(objects)) == ["front", "prefill", "decode"]
    assert resources(objects, "prefill") == {
        "requests": {"cpu": "3", "memory": "10240Mi"},
        "limits": {"memory": "10240Mi"},
    }
    assert resources(objects, "decode")["limits"] == {"memory": "20480Mi", "nvidia.com/gpu": "2"}
    assert objects["Deployment", "prefill"]["spec"]["replicas"] == 2
    assert "replicas" not in objects["Deployment", "decode"]["spec"]
    [scaled] = (each["spec"] for (kind, _), each in objects.items() if kind == "ScaledObject")
    assert scaled["scaleTargetRef"] == {"name": "greenroom-decode"}
    assert (scaled["minReplicaCount"], scaled["maxReplicaCount"]) == (2, 8)
    assert scaled["triggers"][0]["metadata"]["threshold"] == "0.5"
    assert all(pod["terminationGracePeriodSeconds"] > 100.5 + 12 for pod in pods_of(objects).values())


def test_a_files_nodes_are_its_pods_and_only_whole_engines_are_copied(file):
    objects = objects_of(file(TWO_NODES), MODEL, "--max-replicas", 3, *PROMETHEUS, "--namespace", "llm")
    one, two = map(as_parsed_in_its_pod, pods_of(objects).values())
    assert (one.name, one.address, one.replica) == ("one", "greenroom-one-link.llm.svc:7000", None)
    assert (two.address, two.peer, two.replica) == ("10.1.2.3:7000", [("one", one.address)], "some-pod")
    assert objects["Service", "one-link"]["spec"]["clusterIP"] == "None"  # its engine binds that name
    strategies = [objects["Deployment", name]["spec"]["strategy"]["type"] for name in ("one", "two")]
    assert strategies == ["Recreate", "RollingUpdate"]
    assert [name for kind, name in objects if kind == "ScaledObject"] == ["two"]


def test_flags_that_add_hosts_add_to_the_pods():
    flags = (
        "--device",
        "cuda:1",
        "--tensor-parallel-size",
        4,
        "--expert-parallel-size",
        2,
        "--api-server-count",
        3,
    )
    objects = objects_of("default", MODEL, *flags, "--gpu-resource", "amd.com/gpu")
    gpus = {name: resources(objects, name)["limits"].get("amd.com/gpu") for name in pods_of(objects)}
    assert gpus == {"front": None, "engine": "4", "experts0": "1", "experts1": "1"}
    assert resources(objects, "front")["requests"]["cpu"] == "3"
    counts = [as_parsed_in_its_pod(pod).api_server_count for pod in pods_of(objects).values()]
    assert counts == [3, None, None, None]


def test_gateways_on_several_nodes_share_the_service_and_know_each_other(file):
    text = TWO_NODES.replace("[hosts.a]", '[hosts.more]\nnode = "three"\n[hosts.a]')
    text = text.replace("[nodes]", '[nodes]\nthree = { address = "127.0.0.1:7005" }')
    objects = objects_of(
        file(text.replace("[engines]", 'more = { kind = "gateway", host = "more" }\n[engines]')), MODEL
    )
    selector = objects["Service", "greenroom"]["spec"]["selector"].items()
    labels = {
        name: objects["Deployment", name]["spec"]["template"]["metadata"]["labels"]
        for name in pods_of(objects)
    }
    assert {name for name in labels if selector <= labels[name].items()} == {"one", "three"}
    peers = {name: set(dict(as_parsed_in_its_pod(pod).peer)) for name, pod in pods_of(objects).items()}
    assert peers == {"one": {"three"}, "two": {"one", "three"}, "three": {"one"}}


def test_a_model_with_no_engine_takes_no_other_out_of_the_service(file):
    def readiness(*words):
        return pods_of(objects_of(*words))["front"]["containers"][0]["readinessProbe"]["httpGet"]["path"]

    assert readiness("default", MODEL) == "/health"
    assert readiness(file('[models.other]\npath = "org/other"\n'), MODEL) == "/ready"


@pytest.mark.parametrize(("gateways", "is_warned"), [(1, False), (2, True)])
def test_more_pods_than_can_join_are_warned_of(gateways, is_warned, caplog):
    text_of("default", MODEL, "--max-replicas", 255, *PROMETHEUS, "--extra-gateways", gateways)
    assert ("at most 257" in caplog.text) == is_warned


def test_pods_meet_the_restricted_standard_and_have_no_cpu_limit():
    for pod in pods_of(objects_of("pcd", MODEL)).values():
        [container] = pod["containers"]
        assert pod["securityContext"]["runAsNonRoot"] and pod["securityContext"]["runAsUser"] > 0
        assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        assert container["securityContext"]["allowPrivilegeEscalation"] is False
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert {kind for volume in pod["volumes"] for kind in volume} <= {
            "name",
            "configMap",
            "secret",
            "emptyDir",
        }
        assert "cpu" in container["resources"]["requests"] and "cpu" not in container["resources"]["limits"]


def test_secrets_are_referred_to_and_never_written(monkeypatch):
    for name in ("GREENROOM_API_KEY", "GREENROOM_ADMIN_KEY", "HF_TOKEN"):
        monkeypatch.setenv(name, f"hush-{name}")
    words = ("default", MODEL, "--kv-remote", "valkey://:hush@cache:6379")
    assert "hush" not in text_of(*words)
    front, engine = pods_of(objects_of(*words)).values()
    parsed = as_parsed_in_its_pod(engine)
    assert "hush" not in repr(parsed)  # every user of a machine can read its pods' command lines
    with pytest.raises(SetupError, match="unset or empty"):
        node.remote_url(parsed)
    monkeypatch.setenv("KV_REMOTE", "from the Secret\n")
    assert node.remote_url(parsed) == "from the Secret"
    parsed.kv_remote = "valkey://other"
    with pytest.raises(SetupError, match="both give"):
        node.remote_url(parsed)

    def secrets(pod):
        references = (each.get("valueFrom", {}).get("secretKeyRef") for each in pod["containers"][0]["env"])
        return {each["key"]: each["optional"] for each in references if each}

    assert secrets(engine) == {"hf-token": True, "kv-remote": False}
    assert secrets(front) == secrets(engine) | {"api-key": False, "admin-key": True}


def test_flags_and_templates_reach_the_pods_as_they_were_given(file, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ 'é' }}\r\n")
    (tmp_path / "other.jinja").write_text("{{ messages }}")
    path = file('[models.other]\npath = "org/other"\nchat_template = "other.jinja"\n')
    flags = ["--served-model-name", "$(POD_IP) $$", "y", "1e3", "a: b #c\n", "--no-access-log", "--exact"]
    flags += ["--kv-cache-size", "1.5GiB", "--ttft-target", "1e-3", "--revision=-x", "--allowed-origins", "*"]
    objects = objects_of(path, MODEL, *flags, "--chat-template", tmp_path / "own.jinja")
    given = vars(parse(node, "file", MODEL, "--name", "any", *flags))
    for pod in pods_of(objects).values():
        parsed = vars(as_parsed_in_its_pod(pod))
        own = {"topology", "name", "link_key", "address", "listen", "host", "peer", "replica", "probes"}
        assert {key for key in given if given[key] != parsed[key]} - own == {"reserved_cpus", "chat_template"}
    assert objects["ConfigMap", "greenroom"]["data"] == {
        "topology.toml": path.read_text(),
        "other.jinja": "{{ messages }}",
        "chat_template.jinja": "{{ 'é' }}\n",
    }


@given(st.text() | st.text("yn01eo._-x:\n #") | st.sampled_from(["on", "No", "null", "~", "0o7", "1e3", "y"]))
def test_any_text_stays_that_text_in_yaml(text):
    written = yaml_text([{"key": text}])
    assert yaml.safe_load(written) == {"key": text} and written.isascii()
    if re.fullmatch(r"[yYnN]|[-+.]?[0-9].*", text):  # Kubernetes' parser sees more booleans and numbers
        assert written.startswith('key: "')


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("default", "No MODEL"),
        ("default m --api-key hush", "--api-key cannot be exported"),
        ("default m --api-key-file keys.toml", "--auth tenants"),
        ("default m --otlp-traces-endpoint http://a:hush@b", "holds a password"),
        ("default m --prometheus http://a:hush@b", "holds a password"),
        ("default m --prometheus prometheus:9090", "not a URL"),
        ("default ./models/m", "no such relative path"),
        ("default m --draft-model ~/m", "no such relative path"),
        ("default m --kv-disk-dir /cache/../var", "not one that a pod can write to"),
        ("default m --kv-codec gear", "--kv-codec needs"),
        ("default m --kv-events tcp://a:1", "--kv-events describes one engine"),
        ("default m --sparse-budget 64", "--sparse-budget"),
        ("default m --enforce-eager", "Add --device cuda"),
        ("default m --backend triton", "Add --device cuda"),
        ("default m --gpu-memory-utilization 0.5", "Add --device cuda"),
        ("default m --max-replicas 3", "KEDA needs Prometheus"),
        ("default m --prometheus http://p", "nothing scales"),
        ("default m --kv-target 0.5", "nothing scales"),
        ("default m --name Big", "small letters"),
        ("default m --volume models", "CLAIM:PATH"),
        ("default m --volume models:/etc", "would hide"),
        ("default m --volume a:/m --volume b:/m/", "Two volumes"),
        ("default m --memory 16", "too little"),
    ],
)
def test_a_mistake_is_named(words, problem, capsys):
    with pytest.raises((SetupError, argparse.ArgumentError, SystemExit)) as caught:
        text_of(*words.split())
    said = f"{caught.value}{capsys.readouterr().err}"
    assert problem in said and "hush" not in said


@pytest.mark.parametrize(
    ("key", "problem"),
    [('kv_remote = "valkey://:hush@a"', "holds a password"), ('draft_model = "beside"', "relative path")],
)
def test_a_mistake_in_a_models_table_is_named(file, tmp_path, key, problem):
    (tmp_path / "beside").mkdir()
    with pytest.raises(SetupError, match=problem):
        text_of(file(f'[models.a]\npath = "org/a"\n{key}\n'))
