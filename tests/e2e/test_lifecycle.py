"""How a server stops, and that it leaves nothing behind."""

import contextlib
import os
import signal
import time

import psutil
import pytest

from support.server import Server, wait_until
from support.serving import answer, body, endless_stream, frozen, read_events, supervised
from support.stalls import forgiving_stalls

both_topologies = pytest.mark.parametrize("topology", ["default", "split"])


def run_folders(server):
    return list(server.folder.glob("greenroom-run-*"))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def child_running(parent, word):
    with contextlib.suppress(psutil.NoSuchProcess):
        return next((child for child in parent.children() if word in child.cmdline()), None)


def assert_clean_exit(server, restarts=0):
    wait_until(lambda: server.process.poll() is not None)
    assert server.process.returncode == 0
    assert server.processes() == []
    assert run_folders(server) == []
    assert "Traceback" not in server.log()
    assert server.log().count("restarting") == restarts


def wait_draining(server):
    wait_until(lambda: server.get("/health")[0] == 503)


@both_topologies
@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.killpg, signal.SIGTERM)]
)
def test_a_signal_lets_an_open_stream_finish(tiny, topology, send, number):
    with Server(tiny, "--topology", topology) as server:
        assert len(run_folders(server)) == 1
        [expected] = answer(server)
        with frozen(server.actor("worker")["pid"]):  # so that the stream is still open at the signal
            stream = server.open("/v1/completions", body(stream=True))
            send(server.process.pid, number)
            wait_draining(server)
            status, refusal = server.post("/v1/completions", body())
            assert (status, refusal["error"]["message"]) == (503, "The server is shutting down.")
        choices = [event["choices"][0] for event in read_events(stream)]
        assert "".join(choice["text"] for choice in choices) == expected["text"]
        assert choices[-1]["finish_reason"] == "length"
        assert_clean_exit(server)


def test_a_signal_that_a_wrapper_repeats_counts_once(tiny):
    with Server(tiny) as server:
        with frozen(server.actor("worker")["pid"]):
            stream = server.open("/v1/completions", body(stream=True))
            with frozen(server.process.pid):  # two kinds of signal, so that the kernel cannot merge them
                os.kill(server.process.pid, signal.SIGTERM)
                os.killpg(server.process.pid, signal.SIGINT)
            wait_draining(server)
        assert read_events(stream)[-1]["choices"][0]["finish_reason"] == "length"
        assert_clean_exit(server)


def test_a_later_signal_stops_at_once(tiny, tmp_path):
    flags = supervised(tmp_path, "default", drain_timeout_s=1000)
    with Server(tiny, *flags) as server, endless_stream(server):
        server.process.terminate()
        wait_draining(server)
        time.sleep(0.6)  # a quicker one would be taken for an echo of the first
        server.process.terminate()
        assert_clean_exit(server)


@both_topologies
def test_the_drain_deadline_ends_a_stream_with_an_error(tiny, tmp_path, topology):
    flags = supervised(tmp_path, topology, drain_timeout_s=0.2, hang_timeout_s=1000)
    env = forgiving_stalls(tmp_path)
    with Server(tiny, *flags, env=env) as server, frozen(server.actor("worker")["pid"]):
        stream = server.open("/v1/completions", body(stream=True))
        server.process.terminate()
        assert "shut down" in read_events(stream)[-1]["error"]["message"]
        assert_clean_exit(server)


def test_an_engine_that_dies_during_the_drain_comes_back_to_finish_its_stream(tiny, tmp_path):
    with Server(tiny, *supervised(tmp_path, "default", drain_timeout_s=1000)) as server:
        [expected] = answer(server)
        with frozen(worker := server.actor("worker")["pid"]):
            stream = server.open("/v1/completions", body(stream=True))
            server.process.terminate()
            wait_draining(server)
            os.kill(worker, signal.SIGKILL)
        assert "".join(event["choices"][0]["text"] for event in read_events(stream)) == expected["text"]
        assert_clean_exit(server, restarts=1)


def test_no_grammar_trial_outlives_the_server_or_stays_a_zombie(tiny):
    def start_trial():
        answer(server, structured_outputs={"regex": "a"}, ignore_eos=False)
        worker = psutil.Process(server.actor("worker")["pid"])
        return worker, child_running(worker, "greenroom.workers.grammar_compiler")

    with Server(tiny) as server:
        worker, trial = start_trial()
        worker.kill()
        wait_until(lambda: not trial.is_running())
        worker, trial = start_trial()
        with frozen(trial.pid):  # as one that is starting up, it cannot notice that its worker has gone
            server.process.terminate()
            assert_clean_exit(server, restarts=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_start_up(tiny, number):
    with Server(tiny, wait=False) as server:
        wait_until(lambda: len(server.processes()) == 3)
        os.killpg(server.process.pid, number)
        assert_clean_exit(server)


@both_topologies
def test_killing_the_launcher_leaves_no_orphan_and_no_folder(tiny, topology):
    with Server(tiny, "--topology", topology) as server, frozen(server.actor("worker")["pid"]):
        children = psutil.Process(server.process.pid).children()
        server.process.kill()
        wait_until(lambda: all(map(has_ended, children)))
        assert server.processes() == run_folders(server) == []


def test_killing_the_launcher_ends_a_host_that_froze_as_it_began(tiny):
    with Server(tiny, wait=False) as server:
        launcher = psutil.Process(server.process.pid)
        with frozen(wait_until(lambda: child_running(launcher, "greenroom.actors.host_main")).pid):
            server.process.kill()
            wait_until(lambda: server.processes() == run_folders(server) == [])


def test_the_next_server_removes_a_killed_ones_folder_but_not_a_living_ones(tiny):
    with Server(tiny) as living:
        shared = {"TMPDIR": str(living.folder)}
        [kept] = run_folders(living)
        with Server(tiny, env=shared) as doomed:
            [abandoned] = set(run_folders(living)) - {kept}
            sweeper = child_running(psutil.Process(doomed.process.pid), "greenroom-sweeper")
            sweeper.kill()  # as when a whole container is killed
        assert abandoned.exists()
        with Server(tiny, env=shared):
            assert kept.exists()
            assert not abandoned.exists()
