"""A real server grows and shrinks with its load. Only the number of open streams drives it, and no timing."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from support.server import Server, wait_until
from support.serving import answer, frozen

TOPOLOGY = """
[engines.e]
max_replicas = 2

[hosts.planner]

[planner]
host = "planner"
interval_s = 0.1
scale_down_after_s = 0.3
"""


def test_a_load_step_adds_an_engine_that_is_later_drained_and_no_request_fails(tiny, tmp_path):
    (path := tmp_path / "pool.toml").write_text(TOPOLOGY)
    flags = ("--max-num-seqs", 2, "--kv-cache-size", "32MB", "--ttft-target", 600, "--itl-target", 600)
    with Server(tiny, "--topology", path, *flags) as server:

        def engines():
            return {row["name"]: row for row in server.get("/admin/engines")[1]["engines"]}

        def hosts():
            return {row["host"]: (row["state"], row["restarts"]) for row in server.actors()}

        def client():
            while not is_over.is_set():
                assert answer(server, max_tokens=64) == expected

        def has_shared():
            added = engines().get("e-2", {})
            return added.get("placed", 0) >= 2 and added["state"] == "serving"

        def kill_planner():
            """Only while both engines serve. At any lull it would drain one, so it is frozen first."""
            with frozen(pid := server.actor("planner")["pid"]):
                if not has_shared():
                    return False
                assert server.metric("greenroom:pool_added_engines_total", role="both") >= 1
                assert server.metric("greenroom:engine_kv_usage", engine="e-2") >= 0
                is_over.set()
                os.kill(pid, signal.SIGKILL)
                return True

        expected, is_over = answer(server, max_tokens=64), threading.Event()
        with ThreadPoolExecutor(8) as pool:
            clients = [pool.submit(client) for _ in range(8)]
            try:
                # Its successor has to find out for itself that there is an engine to stop.
                wait_until(lambda: has_shared() and kill_planner())
            finally:
                is_over.set()
        assert [each.exception() for each in clients] == [None] * 8

        wait_until(lambda: engines()["e-2"]["state"] == "standby")
        assert hosts()["e-2"] == ("standby", 0) and hosts()["planner"] == ("running", 1)
        assert server.get("/health") == (200, {"status": "ok"})
        [row] = server.get("/admin/engines")[1]["pools"]
        assert (row["serving"], row["min"], row["max"]) == (1, 1, 2) and "Draining e-2" in row["last_change"]
        assert answer(server, max_tokens=64) == expected
        assert server.metric("greenroom:replays_total") == 0 and "Traceback" not in server.log()
