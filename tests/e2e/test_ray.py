"""`serve --launcher ray` on a real Ray cluster of two nodes, each with one CPU."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.brake import Brake
from support.ray_cluster import RayCluster
from support.server import Server, wait_until
from support.serving import answer, body, read_events

FLAGS = ("--served-model-name", "tiny", "--kv-cache-size", "16MB")
LONG = {"max_tokens": 200, "temperature": 0.9}
POOL = """
[engines.e]
max_replicas = 2

[planner]
interval_s = 0.1
scale_down_after_s = 0.3
"""


@pytest.fixture(scope="module")
def brake(tmp_path_factory):
    return Brake(tmp_path_factory.mktemp("brake"))


@pytest.fixture(scope="module")
def ray(brake):
    with RayCluster(1, 1, env=brake.env) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def plain(tiny, ray):
    with Server(tiny, *FLAGS, "--threads", 1) as server:
        return answer(server, **LONG)


def hosts(server, field):
    return {row["host"]: row[field] for row in server.actors()}


def engines(server, field):
    return {row["name"]: row[field] for row in server.get("/admin/engines")[1]["engines"]}


def begins_alike(server, plain):
    [choice] = answer(server, **LONG | {"max_tokens": 50})
    return choice["logprobs"]["token_logprobs"] == plain[0]["logprobs"]["token_logprobs"][:50]


def test_streams_outlive_a_ray_node_whose_engine_is_replaced_and_nothing_outlives_the_driver(
    tiny, ray, brake, plain
):
    flags = ("--topology", "replicas", "--routing", "round-robin", "--log-format", "json", "--no-access-log")
    with Server(tiny, *FLAGS, *flags, *ray.flags, env=ray.env) as server:
        server.wait_engines(2)
        pids, doomed = hosts(server, "pid"), ray.nodes[-1]
        [lost] = [host for host in "ab" if doomed.runs(pids[host])]
        assert ray.nodes[0].runs(pids["a" if lost == "b" else "b"]) and pids["front"] in server.processes()

        # The engines take turns, so the second stream is the doomed one's.
        answer(server)
        if engines(server, "placed")[lost]:
            answer(server)
        with brake.on_answers():
            stream = server.open("/v1/completions", body(stream=True, **LONG))
            first = json.loads(stream.readline().removeprefix(b"data: "))
            assert engines(server, "sequences")[lost] == 1
            doomed.kill()
        choices = [event["choices"][0] for event in (first, *read_events(stream))]
        assert "".join(choice["text"] for choice in choices) == plain[0]["text"]
        scores = [
            score for choice in choices for score in (choice["logprobs"] or {}).get("token_logprobs", ())
        ]
        assert scores == plain[0]["logprobs"]["token_logprobs"]
        assert server.metric("greenroom:replays_total") == 1

        wait_until(lambda: f"Ray has no room for {lost}, which needs 1 CPU" in server.log())
        assert server.get("/health") == (200, {"status": "degraded", "down": [lost]})
        spare = ray.add(1)
        server.wait_engines(2)
        assert spare.runs(hosts(server, "pid")[lost])
        placed = engines(server, "placed")[lost]
        assert begins_alike(server, plain) and begins_alike(server, plain)
        assert engines(server, "placed")[lost] == placed + 1

        lines = [json.loads(line) for line in server.log().splitlines() if line.startswith("{")]
        assert {"supervisor", "front", "a", "b", "node a", "node b"} <= {line["host"] for line in lines}
        assert len(ray.ours()) == 6  # on each, the Ray actor, its supervisor and the engine
        server.process.send_signal(signal.SIGKILL)
        wait_until(lambda: not ray.ours() and not server.processes())
        wait_until(lambda: not list(server.folder.glob("greenroom-run-*")))
        assert "Traceback" not in server.log()


def test_an_engine_that_cannot_start_stops_the_server_with_its_own_words(tiny, ray):
    with Server(tiny, "--max-model-len", 10**6, *ray.flags, env=ray.env, wait=False) as server:
        assert server.process.wait(120) == 1
        last_words = server.log().partition("error: On Ray, engine exited with status 1: ")[2]
        assert "--max-model-len" in last_words and "Traceback" not in server.log()
        wait_until(lambda: not ray.ours())


def test_a_pipeline_engine_spans_the_two_nodes_and_ends_with_the_server(tiny, ray, plain):
    with Server(tiny, *FLAGS, "--pipeline-parallel-size", 2, *ray.flags, env=ray.env) as server:
        pids, living = hosts(server, "pid"), [node for node in ray.nodes if node.process.poll() is None]
        assert [node.runs(pids["engine"]) + node.runs(pids["engine.rank1"]) for node in living] == [1, 1]
        assert begins_alike(server, plain)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0 and "Traceback" not in server.log()
        wait_until(lambda: not ray.ours())


def test_the_planner_takes_room_from_ray_and_gives_it_back(tiny, ray, tmp_path):
    (path := tmp_path / "pool.toml").write_text(POOL)
    flags = (
        "--topology",
        path,
        "--max-num-seqs",
        1,
        "--ttft-target",
        600,
        "--itl-target",
        600,
        "--no-access-log",
    )
    with Server(tiny, *FLAGS, *flags, *ray.flags, env=ray.env) as server:
        # Before any request, since even one can fill an interval.
        assert hosts(server, "state")["e-2"] == "standby" and len(ray.ours()) == 3
        expected, is_over = answer(server, max_tokens=64), threading.Event()

        def client():
            while not is_over.is_set():
                assert answer(server, max_tokens=64) == expected

        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(client) for _ in range(4)]
            try:
                wait_until(lambda: engines(server, "placed").get("e-2"))
            finally:
                is_over.set()
        assert [each.exception() for each in clients] == [None] * 4

        def is_given_back():
            """Its Ray actor is ended by nothing but the removal of its placement group."""
            is_off = len(ray.ours()) == 3 and hosts(server, "state")["e-2"] == "standby"
            return is_off and server.get("/health") == (200, {"status": "ok"})

        wait_until(is_given_back)  # the last requests may have started it once more
        assert "Traceback" not in server.log()
