"""Hosts that die or freeze: the server says so, ends or replays their requests, and comes back the same."""

import http.client
import os
import re
import shutil
import signal

import pytest

from support.server import Server, wait_until
from support.serving import KINDS, answer, body, endless_stream, frozen, read_events, supervised, with_worker
from support.stalls import forgiving_stalls, starts_held

HANG_TIMEOUT_S = 2
ENGINE = {"scheduler", "worker"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("topologies")


@pytest.fixture(scope="module")
def servers(tiny, folder):
    """One server of each topology, which has to live through every test that uses it."""
    env, limits = forgiving_stalls(folder), {"hang_timeout_s": HANG_TIMEOUT_S, "max_restarts": 1000}
    with (
        Server(tiny, *supervised(folder, "default", **limits), env=env) as default,
        Server(tiny, *supervised(folder, "split", **limits), env=env) as split,
    ):
        yield {"default": default, "split": split}


def by_kind(server, field):
    return {row["kind"]: row[field] for row in server.actors()}


def assert_ends_in_error(stream, gateway_died):
    if gateway_died:
        with stream, pytest.raises((http.client.IncompleteRead, ConnectionError)):
            stream.read()
    else:
        assert read_events(stream)[-1]["error"]["message"].startswith("A part of the server failed")


def assert_recovers(server, expected):
    server.wait_healthy()
    assert answer(server) == expected
    for gauge in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        wait_until(lambda gauge=gauge: server.metric(f"vllm:{gauge}") == 0)  # no work for a dead request
    assert set(server.processes()) == {server.process.pid, *by_kind(server, "pid").values()}
    assert "Traceback" not in server.log()


def strike(server, victims, number):
    """Signals the victims' hosts in the middle of a stream, and checks all that must follow."""
    server.wait_healthy()
    expected, pids, restarts = answer(server), by_kind(server, "pid"), by_kind(server, "restarts")
    stream, replays = endless_stream(server), server.metric("greenroom:replays_total")
    for victim in sorted(victims, key=KINDS.index):  # the gateway first, or it might end the stream properly
        os.kill(pids[victim], number)
    hit = {pids[kind] for kind in (victims | ENGINE if victims & ENGINE else victims)}
    wait_until(lambda: not hit & set(server.processes()))
    if victims <= ENGINE:
        wait_until(lambda: server.metric("greenroom:replays_total") == replays + 32)
        stream.close()
    else:
        assert_ends_in_error(stream, gateway_died=pids["gateway"] in hit)
    wait_until(lambda: not hit & set(by_kind(server, "pid").values()))
    assert_recovers(server, expected)
    assert by_kind(server, "restarts") == {kind: restarts[kind] + (pids[kind] in hit) for kind in KINDS}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize(
    ("topology", "kind"),
    [("default", "gateway"), ("default", "worker"), *(("split", k) for k in KINDS if k != "drafter")],
)
def test_a_host_is_restarted_with_its_group_alone(servers, topology, kind, number):
    strike(servers[topology], {kind}, number)


def test_sigterm_to_one_host_restarts_it(servers):
    strike(servers["default"], {"worker"}, signal.SIGTERM)


@pytest.mark.parametrize(
    "kinds", ["gateway tokenizer", "tokenizer router", "router worker", "gateway router"]
)
def test_hosts_that_die_together(servers, kinds):
    strike(servers["split"], set(kinds.split()), signal.SIGKILL)


def new_pid(server, kind, old):
    return wait_until(lambda: (pid := server.actor(kind)["pid"]) != old and pid)


@pytest.mark.parametrize(("topology", "kind"), [("default", "worker"), ("split", "router")])
def test_health_is_503_until_a_restart_succeeds(servers, folder, topology, kind):
    server = servers[topology]
    expected = answer(server)
    with starts_held(folder):
        os.kill(first := server.actor(kind)["pid"], signal.SIGKILL)
        second = new_pid(server, kind, first)
        wait_until(
            lambda: server.get("/health")[0] == 503
        )  # the tokenizer tells the gateway, in its own time
        meanwhile = server.open("/v1/completions", body(stream=True))
        assert meanwhile.status == (200 if kind == "worker" else 503)  # a request can wait for an engine
        assert server.actor(kind)["state"] == "restarting"
        os.kill(second, signal.SIGKILL)  # a restart during a restart
        new_pid(server, kind, second)
        assert server.get("/health")[0] == 503
    with meanwhile:
        if kind == "worker":
            assert (
                "".join(event["choices"][0]["text"] for event in read_events(meanwhile))
                == expected[0]["text"]
            )
    assert_recovers(server, expected)


def test_a_router_that_sleeps_through_an_engine_restart_starts_a_request_once(tiny, tmp_path):
    with Server(tiny, *supervised(tmp_path, "split", hang_timeout_s=1000)) as server:
        expected = answer(server)
        with frozen(server.actor("router")["pid"]):
            stream = server.open("/v1/completions", body(stream=True))
            os.kill(worker := server.actor("worker")["pid"], signal.SIGKILL)
            new_pid(server, "worker", worker)
            wait_until(lambda: set(by_kind(server, "state").values()) == {"running"})
        assert "".join(event["choices"][0]["text"] for event in read_events(stream)) == expected[0]["text"]
        assert_recovers(server, expected)


def test_the_restart_limit_stops_the_server(tiny, tmp_path):
    with Server(tiny, *supervised(tmp_path, "default", max_restarts=1, restart_window_s=1000)) as server:
        os.kill(worker := server.actor("worker")["pid"], signal.SIGKILL)
        os.kill(new_pid(server, "worker", worker), signal.SIGKILL)
        assert server.process.wait(60) == 1
        assert "Host engine was ended by signal 9" in server.log().splitlines()[-2]
        assert "max_restarts (1)" in server.log()
        assert server.processes() == []


def test_an_engine_with_a_stand_in_backs_off_at_the_restart_limit(tiny, tmp_path):
    with Server(tiny, *supervised(tmp_path, "replicas", max_restarts=1, restart_window_s=1000)) as server:
        expected = answer(server)

        def running_a(restarts):
            row = next(row for row in server.actors() if row["host"] == "a")
            return (row["state"], row["restarts"]) == ("running", restarts) and row["pid"]

        wait_until(lambda: {row["state"] for row in server.actors()} == {"running"})
        for restarts in range(3):
            os.kill(wait_until(lambda restarts=restarts: running_a(restarts)), signal.SIGKILL)
            assert answer(server) == expected
        wait_until(lambda: running_a(3))
        assert re.findall(r"max_restarts \(1\) is used up; restarting a in (\d+) s", server.log()) == [
            "1",
            "2",
        ]


def test_deaths_that_a_request_caused_do_not_count_towards_the_restart_limit(tiny, tmp_path):
    worker = """
        import os

        class Odd(Worker):
            def handle(self, message):
                if isinstance(message, Step) and any(new.token_ids == [13, 13] for new in message.admissions):
                    os._exit(1)
                super().handle(message)
    """
    flags = supervised(tmp_path, "default", max_restarts=4, restart_window_s=1000)
    with Server(tiny, *flags, env=with_worker(tmp_path, worker)) as server:
        expected = answer(server)
        assert server.post("/v1/completions", body(prompt=[13, 13]))[0] == 500
        assert answer(server) == expected
        os.kill(server.actor("worker")["pid"], signal.SIGKILL)
        assert answer(server) == expected
        assert server.actor("worker")["restarts"] == 5


def test_starts_that_keep_failing_reach_the_limit_however_slow_they_are(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    with Server(model, *supervised(tmp_path, "default", max_restarts=2, restart_window_s=0.001)) as server:
        (model / "model.safetensors").unlink()
        os.kill(server.actor("worker")["pid"], signal.SIGKILL)
        assert server.process.wait(60) == 1
        assert "model.safetensors" in server.log().partition("error: ")[2]
        assert "Traceback" not in server.log()


def test_a_long_step_is_not_a_hang_but_a_stuck_one_is(tiny, tmp_path):
    source = f"""
        class Odd(Worker):
            def handle(self, message):
                if isinstance(message, Step):
                    self.run_job(lambda: self.dawdle(message), reply_to="scheduler")
                else:
                    super().handle(message)

            def dawdle(self, step):
                if step.admissions[0].token_ids == [13]:
                    threading.Event().wait()
                end = time.monotonic() + {2 * HANG_TIMEOUT_S}
                while time.monotonic() < end:
                    result = self._model.runner.run(step)
                    time.sleep(0.05)
                return result
    """
    flags = supervised(tmp_path, "default", hang_timeout_s=HANG_TIMEOUT_S)
    with Server(tiny, *flags, env=with_worker(tmp_path, source) | forgiving_stalls(tmp_path)) as server:
        answer(server, prompt=[12], max_tokens=1)
        assert server.actor("worker")["restarts"] == 0
        with server.open("/v1/completions", body(prompt=[13], stream=True)):
            wait_until(lambda: f"Host engine made no progress for {HANG_TIMEOUT_S} s" in server.log())


def test_a_start_has_a_deadline(tiny, tmp_path):
    env = with_worker(tmp_path, "class Odd(Worker):\n    async def start(self): pass")
    flags = supervised(tmp_path, "default", start_timeout_s=1)
    with Server(tiny, *flags, env=env, wait=False) as server:
        assert server.process.wait(60) == 1
        assert "did not start within 1 s (start_timeout_s)" in server.log()
        assert server.processes() == []
