"""A chaos run is worth only what its checks would catch."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from chaos_rig import leaks
from chaos_rig.cluster import ENGINES, descendant
from chaos_rig.faults import plan_faults
from chaos_rig.network import check_unused
from chaos_rig.requests import make_requests
from chaos_rig.streams import Stream, judge
from launch import ServerError

from greenroom.spec.errors import SetupError


def chunk(text, token_ids, logprobs, finish_reason=None, index=0):
    choice = {"index": index, "text": text, "token_ids": token_ids, "finish_reason": finish_reason}
    return {"choices": [choice | {"logprobs": {"token_logprobs": logprobs}}]}


def usage(tokens=3, cached=0):
    counts = {"completion_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached}}
    return {"choices": [], "usage": counts}


def verdict(chunks, state="whole"):
    [request] = make_requests(1, 0, 400)
    got, reference = Stream(request, state=state), Stream(request, state="whole")
    for each in chunks:
        got.add(each)
    for each in (chunk("abc", [1, 2, 3], [-1.0, -2.0, -3.0], "length"), usage()):
        reference.add(each)
    return judge(got, reference)


def test_chunking_and_cached_tokens_may_differ():
    chunks = [chunk("a", [1], [-1.0]), chunk("bc", [2, 3], [-2.0, -3.0], "length"), usage(cached=16)]
    assert verdict(chunks) == ("identical", None)


@pytest.mark.parametrize(
    ("rest", "where"),
    [
        ([chunk("bc", [2, 4], [-2.0, -3.0], "length"), usage()], "token_ids from 2"),
        ([chunk("bd", [2, 3], [-2.0, -3.0], "length"), usage()], "text from 2"),
        ([chunk("bc", [2, 3], [-2.0000001, -3.0], "length"), usage()], "token_logprobs from 1"),
        ([chunk("bc", [2, 3], [-2.0, -3.0], "stop"), usage()], "finish_reason"),
        ([chunk("bc", [2, 3], [-2.0, -3.0]), usage()], "finish_reason"),
        (
            [chunk("bc", [2, 3], [-2.0, -3.0], "length"), chunk("", [], [], "length"), usage()],
            "finish_reason",
        ),
        ([chunk("bc", [2, 3], [-2.0, -3.0], "length"), usage(4)], "completion_tokens"),
        ([chunk("bc", [2, 3], [-2.0, -3.0], "length")], "usage"),
        (
            [chunk("bc", [2, 3], [-2.0, -3.0], "length"), chunk("a", [1], [-1.0], index=1), usage()],
            "choice 1",
        ),
        ([chunk("b", [2], [-2.0], "length"), usage()], "text from 2"),
    ],
)
def test_any_other_difference_is_found(rest, where):
    word, problem = verdict([chunk("a", [1], [-1.0]), *rest])
    assert word == "altered" and where in problem


def test_only_a_client_that_hung_up_may_have_less():
    assert verdict([chunk("a", [1], [-1.0])], "hung up")[1] is None
    assert verdict([chunk("a", [2], [-1.0])], "hung up")[0] == "altered"
    assert {verdict([chunk("a", [1], [-1.0])], state)[0] for state in ("open", "failed")} == {"lost"}


def test_a_seed_decides_the_requests_and_the_faults():
    assert make_requests(50, 1, 400) == make_requests(50, 1, 400) != make_requests(50, 2, 400)
    assert plan_faults(9, 1, True) == plan_faults(9, 1, True) != plan_faults(9, 2, True)
    assert {fault.name for fault in plan_faults(4, 1, False)} == {"kill", "short freeze", "long freeze"}
    assert len({fault.name for fault in plan_faults(8, 1, True)}) == 7


def test_only_a_descendant_of_a_launcher_may_be_signalled():
    sleeper = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    with (
        subprocess.Popen(sleeper, stdin=subprocess.PIPE) as child,
        subprocess.Popen(sleeper, stdin=subprocess.PIPE) as sibling,
    ):
        assert descendant(child.pid, [os.getpid()]).pid == child.pid
        with pytest.raises(ServerError, match="not one of its own"):
            descendant(child.pid, [sibling.pid])


def test_a_namespace_that_is_in_use_is_left_alone():
    loopback = {"flags": ["LOOPBACK"], "addr_info": []}
    check_unused([loopback])
    for used in ({"flags": ["UP"]}, {"addr_info": [{"local": "192.0.2.1"}]}):
        with pytest.raises(SetupError, match="in use"):
            check_unused([loopback, loopback | used])


@pytest.mark.parametrize("left", [{"sequences": 1}, {"kv_usage": 0.004}, {"leases": 1}, {"state": "down"}])
def test_what_an_engine_still_holds_is_found(left):
    idle = {"state": "serving", "sequences": 0, "kv_usage": 0.0, "leases": 0}
    engines = dict.fromkeys(ENGINES, idle)
    gauges = {"vllm:num_requests_running": 0.0, "vllm:num_requests_waiting": 0.0}
    cluster = SimpleNamespace(
        engines=lambda: engines, hosts=dict, front=SimpleNamespace(metrics=lambda: gauges)
    )
    assert leaks.in_engines(cluster, 0) == []
    engines["left"] = idle | left
    [problem] = leaks.in_engines(cluster, 0)
    assert "left" in problem and next(iter(left)) in problem


def test_files_and_processes_that_outlive_a_stop_are_found(tmp_path, monkeypatch):
    (folder := tmp_path / "greenroom-run-x").mkdir()
    monkeypatch.setattr(leaks, "shared_memory_files", lambda: {tmp_path / "old", tmp_path / "new"})
    launcher = SimpleNamespace(terminate=lambda: None, wait=lambda _: 0)
    server = SimpleNamespace(process=launcher, processes=lambda: [SimpleNamespace(pid=7)])
    assert leaks.after_stop(SimpleNamespace(servers=[server]), tmp_path, {tmp_path / "old"}, 0) == [
        "The process 7 is left.",
        f"{folder} is left.",
        f"{tmp_path / 'new'} is left.",
    ]
