"""Several nodes on loopback: they start in any order, join, leave, are refused, and outlive a broken link."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import msgspec
import pytest
import zmq

from greenroom.transport.curve import Curve, read_link_key, write_link_key
from greenroom.transport.messages import PROTOCOL_VERSION
from support.brake import Brake
from support.proxy import Proxy, split
from support.server import Node, Server, free_addresses, wait_until
from support.serving import answer, body, read_events
from support.stalls import forgiving_stalls

FLAGS = ("--served-model-name", "tiny", "--threads", 1, "--kv-cache-size", "16MB")
LONG = {"max_tokens": 200}
HANDED_OVER = {"prompt": [3 + i % 400 for i in range(601)], "temperature": 0.9, "n": 2}


class Cluster:
    """The node `front` has the gateway and no engine. Its file names `one`, which is behind a proxy."""

    def __init__(self, folder, model, stack, hang_timeout_s=60):
        self.folder, self.model, self.key = folder, model, folder / "link.key"
        self.brake, self._hang_timeout_s = Brake(folder), hang_timeout_s
        self._env = env = forgiving_stalls(folder) | self.brake.env
        write_link_key(self.key)
        self.front_address, one_address, hidden, *self.spare = free_addresses(12)
        self.proxy = Proxy(one_address, hidden)
        stack.callback(self.proxy.close)
        path = self.topology("one", one_address, "a")
        one = Node(path, "one", self.key, model, *FLAGS, "--listen", hidden, env=env)
        self.one = stack.enter_context(one)
        self.one.wait_log("Node one runs its hosts")  # with no gateway yet
        self.start_front = lambda: stack.enter_context(Node(path, "front", self.key, model, *FLAGS, env=env))
        self.front = self.start_front()
        self.front.wait_healthy()

    def topology(self, node, address, engine, router="router"):
        path = self.folder / f"{node}.toml"
        path.write_text(
            f"""
            [nodes]
            front = {{ address = "{self.front_address}" }}
            {node} = {{ address = "{address}" }}
            [hosts]
            front = {{ node = "front" }}
            {engine} = {{ node = "{node}" }}
            [actors]
            gateway = {{ host = "front" }}
            tokenizer = {{ host = "front" }}
            {router} = {{ kind = "router", host = "front" }}
            [engines.{engine}]
            [supervision]
            hang_timeout_s = {self._hang_timeout_s}
            drain_timeout_s = 1000
            """
        )
        return path

    def joining(self, node, engine, key=None, model=None, **names):
        path = self.topology(node, self.spare.pop(), engine, **names)
        return Node(path, node, key or self.key, model or self.model, *FLAGS, env=self._env)

    def engines(self, field="state"):
        return {row["name"]: row[field] for row in self.front.get("/admin/engines")[1]["engines"]}

    def hosts(self, field):
        return {row["host"]: row[field] for row in self.front.actors()}

    def stream(self):
        """It has begun."""
        stream = self.front.open("/v1/completions", body(stream=True, **LONG))
        stream.peek(1)
        return stream


def text_of(stream):
    return "".join(event["choices"][0]["text"] for event in read_events(stream))


@pytest.fixture(scope="module")
def default_answers(tiny):
    with Server(tiny, *FLAGS) as server:
        return answer(server, **LONG), answer(server, **HANDED_OVER)


@pytest.fixture
def plain(default_answers):
    return default_answers[0]


@pytest.fixture(scope="module")
def shared_cluster(tiny, tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("nodes"), tiny, stack)


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.front.wait_healthy()
    yield shared_cluster
    assert "Traceback" not in shared_cluster.front.log() + shared_cluster.one.log()


@pytest.fixture
def impatient_cluster(tiny, tmp_path):
    """Only for a test that waits for the timeout, since any stall may outlast it."""
    with ExitStack() as stack:
        yield (cluster := Cluster(tmp_path, tiny, stack, hang_timeout_s=3))
        assert "Traceback" not in cluster.front.log() + cluster.one.log()


def assert_stops_cleanly(node):
    assert node.process.wait(60) == 0
    assert node.processes() == list(node.folder.glob("greenroom-run-*")) == []
    assert "Traceback" not in node.log()


def test_each_node_runs_its_own_hosts_and_the_answer_is_the_plain_one(cluster, plain):
    assert answer(cluster.front, **LONG) == plain
    assert cluster.hosts("node") == {"front": "front", "a": "one"}
    for host, node in (("front", cluster.front), ("a", cluster.one)):
        assert set(node.processes()) == {node.process.pid, cluster.hosts("pid")[host]}


@pytest.mark.parametrize("kind", ["cut", "one way"])
def test_a_stream_outlives_a_broken_link_and_no_process_restarts(request, plain, kind):
    cluster = request.getfixturevalue("cluster" if kind == "cut" else "impatient_cluster")
    pids, replays = cluster.hosts("pid"), cluster.front.metric("greenroom:replays_total")
    nodes = {"one": cluster.front, "front": cluster.one}
    with cluster.brake.on_answers():
        stream = cluster.stream()
        downs = {other: node.log().count(f"Node {other} is down") for other, node in nodes.items()}
        if kind == "cut":
            cluster.proxy.cut()
        else:
            cluster.proxy.is_open.clear()  # the way to the engine
        for other, node in nodes.items():
            node.wait_log(f"Node {other} is down", downs[other] + 1)
        if kind == "one way":
            wait_until(lambda: cluster.hosts("state")["a"] == "unreachable")
            cluster.proxy.is_open.set()
    assert text_of(stream) == plain[0]["text"]
    cluster.front.wait_healthy()
    assert cluster.hosts("pid") == pids
    assert cluster.front.metric("greenroom:replays_total") > replays


def test_a_host_that_restarts_on_one_node_is_seen_to_on_the_other(cluster, plain):
    restarts = cluster.hosts("restarts")["a"]
    with cluster.brake.on_answers():
        stream = cluster.stream()
        os.kill(cluster.hosts("pid")["a"], signal.SIGKILL)
    assert text_of(stream) == plain[0]["text"]
    assert cluster.hosts("restarts") == {"front": 0, "a": restarts + 1}


def test_a_node_joins_serves_and_finishes_its_stream_before_it_leaves(cluster, plain):
    with cluster.joining("two", "b") as two:
        wait_until(lambda: cluster.engines().get("b") == "serving")
        two.wait_log("Node one is up")  # which neither one's file nor two's says anything of
        replays = cluster.front.metric("greenroom:replays_total")
        with cluster.brake.on_answers():
            streams = []
            while not cluster.engines("sequences")["b"]:
                streams.append(cluster.front.open("/v1/completions", body(stream=True, **LONG)))
                wait_until(lambda: sum(cluster.engines("sequences").values()) == len(streams))
            two.process.terminate()
            two.wait_log("Leaving the cluster")
        assert {text_of(stream) for stream in streams} == {plain[0]["text"]}
        assert_stops_cleanly(two)
    assert cluster.front.metric("greenroom:replays_total") == replays
    cluster.front.wait_log("Node two is down: it has left")
    wait_until(lambda: "b" not in cluster.hosts("pid"))


def test_a_wrong_key_or_model_and_a_clashing_name_are_refused_on_both_sides(cluster, plain, tiny, tmp_path):
    write_link_key(tmp_path / "key")
    tuned = shutil.copytree(tiny, tmp_path / "tuned")
    with (tuned / "model.safetensors").open("r+b") as weights:
        weights.seek(-2, os.SEEK_END)
        weights.write(b"\x00\x3e")
    with (
        cluster.joining("x", "x", key=tmp_path / "key") as wrong_key,
        cluster.joining("y", "y", model=tuned) as wrong_model,
        cluster.joining("z", "a") as clashing,
        cluster.joining("w", "w", router="rt") as misnamed,
    ):
        wrong_key.wait_log("it holds another link key")
        cluster.front.wait_log("does not hold this node's link key")
        for node, reason in (
            (wrong_model, "nodes y and front have different models as MODEL"),
            (clashing, "nodes z and one both have an engine named 'a'"),
            (misnamed, "the topology of node w has the router 'rt' on host 'front' of node front"),
        ):
            node.wait_log(f"refuses this node: {reason}")
            cluster.front.wait_log(reason)
            assert cluster.front.log().count(reason) == 1
        assert set(cluster.hosts("pid")) == {"front", "a"}
        assert answer(cluster.front, **LONG) == plain
        clashing.wait_log("Node z runs its hosts")
        clashing.process.terminate()  # it has no router to wait for
        assert_stops_cleanly(clashing)


def test_malformed_frames_and_another_version_disturb_no_stream(cluster, plain):
    pids, downs = cluster.hosts("pid"), cluster.front.log().count("is down")
    newer = msgspec.msgpack.encode((PROTOCOL_VERSION + 1, "newer", cluster.spare.pop(), "Hello"))
    with closing(Curve(read_link_key(cluster.key))) as curve, curve.client(zmq.PUSH) as push:
        push.connect(f"tcp://{cluster.front_address}")
        with cluster.brake.on_answers():
            stream = cluster.stream()
            with socket.create_connection(split(cluster.front_address)) as browser:
                browser.sendall(b"GET / HTTP/1.1\r\n\r\n" * 20)
            for frame in (b"", b"\xc1", b"\x91" * 100_000, newer[:-2], newer):
                push.send(frame)
            cluster.front.wait_log(f"node newer speaks protocol version {PROTOCOL_VERSION + 1}")
    assert text_of(stream) == plain[0]["text"]
    assert cluster.front.log().count("Ignored a malformed frame") == 1
    assert (cluster.hosts("pid"), cluster.front.log().count("is down")) == (pids, downs)


def test_one_node_prefills_for_another_and_a_killed_one_leaves_nothing(tiny, tmp_path, default_answers):
    write_link_key(key := tmp_path / "key")
    near_address, far_address = free_addresses(2)
    (path := tmp_path / "pd.toml").write_text(
        f"""
        [nodes]
        near = {{ address = "{near_address}" }}
        far = {{ address = "{far_address}" }}
        [hosts]
        front = {{ node = "near" }}
        decode = {{ node = "near" }}
        prefill = {{ node = "far" }}
        [actors]
        gateway = {{ host = "front" }}
        tokenizer = {{ host = "front" }}
        router = {{ host = "front" }}
        [engines]
        prefill = {{ role = "prefill" }}
        decode = {{ role = "decode" }}
        """
    )
    flags = (*FLAGS, "--disaggregate", "always")
    with Node(path, "near", key, tiny, *flags) as near, Node(path, "far", key, tiny, *flags) as far:

        def engines(field):
            return [row[field] for row in near.get("/admin/engines")[1]["engines"]]

        near.wait_healthy()
        wait_until(lambda: engines("state") == ["serving"] * 2)
        reply = near.post("/v1/completions", body(**HANDED_OVER))[1]
        assert reply["choices"] == default_answers[1]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert near.metric("greenroom:transferred_tokens_total") == 592
        assert near.metric("greenroom:failed_transfers_total") == 0
        wait_until(lambda: not any(engines("leases")))

        far.process.kill()
        wait_until(lambda: far.processes() == list(far.folder.glob("greenroom-run-*")) == [])
        near.wait_log("Node far is down")
        assert answer(near, **LONG) == default_answers[0]
        near.process.terminate()
        assert_stops_cleanly(near)


def test_the_gateways_node_can_stop_and_start_while_the_others_run(cluster, plain):
    pid = cluster.hosts("pid")["a"]
    cluster.front.process.terminate()
    assert_stops_cleanly(cluster.front)
    cluster.front = cluster.start_front()
    cluster.front.wait_healthy()
    assert answer(cluster.front, **LONG) == plain
    assert cluster.hosts("pid")["a"] == pid


@pytest.mark.parametrize(
    ("command", "error"),
    [
        ("serve {model} --topology {file}", "Run each with `greenroom node"),
        ("node {file} --name one {model}", "Run `greenroom keygen FILE`"),
        ("node {file} --name one --link-key {file} {model}", "is not a link key"),
        ("node {file} --name one --link-key {key} --listen 7000 {model}", "is not HOST:PORT"),
        ("node {file} --name one --link-key {key} {model}", "Address already in use"),
        ("keygen {key}", "never overwritten"),
    ],
)
def test_a_mistake_in_the_command_is_explained(cluster, command, error):
    words = command.format(model=cluster.model, file=cluster.folder / "one.toml", key=cluster.key).split()
    result = subprocess.run(
        [sys.executable, "-P", "-m", "greenroom.cli", *words], capture_output=True, text=True, timeout=120
    )
    assert result.returncode
    assert error in result.stderr
    assert "Traceback" not in result.stderr
