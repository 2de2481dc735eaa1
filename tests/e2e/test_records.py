"""Records and `greenroom replay`, with two gateways, two engines, a tier, an encoder and "auto"."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from greenroom.cli.main import main
from support import mcp_server
from support.adapters import write_adapter
from support.brake import POSITION, Brake
from support.chat_models import tool
from support.encoders import write_encoder
from support.records import ADMIN, OTHER, OWN, KeyedServer
from support.rollouts import save, trained
from support.scripted_upstream import ScriptedUpstream, chunk
from support.server import Server, wait_until
from support.serving import body, frozen, read_events

TOPOLOGY = """
version = 1
supervision = {{ hang_timeout_s = 120, lease_s = 120 }}
[engines]
prefill = {{ role = "prefill" }}
decode = {{ role = "decode" }}
[models.encoder]
path = "{encoder}"
[collaborations.panel]
mode = "remom"
models = ["tiny"]
breadth_schedule = [2]
draft_tokens = 4
[semantic_cache]
encoder = "encoder"
encoder_timeout_s = 120
[upstreams.far]
url = "{upstream}"
model = "far"
[mcp.calc]
command = {command}
tools = ["add"]
connect_timeout_s = 120
[auto]
default = "tiny"
encoder = "encoder"
encoder_timeout_s = 120
[auto.signals.zebras]
type = "similarity"
examples = ["The operator's zebra"]
threshold = 0.9999
[auto.signals.zoo]
type = "keywords"
keywords = ["zoo"]
[auto.decisions.visit]
when = "zoo and zebras"
model = "tiny"
[auto.signals.hard]
type = "keywords"
keywords = ["{keyword}"]
[auto.decisions.think]
when = "hard"
model = "panel"
"""
AS_ADMIN = {"Authorization": f"Bearer {ADMIN}"}
WEATHER = tool("weather", strict=True, city={"enum": ["Oslo", "Rome"]})


@pytest.fixture(scope="module")
def upstream():
    with ScriptedUpstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def folder(tmp_path_factory, upstream):
    folder = tmp_path_factory.mktemp("records")
    write_encoder(folder / "encoder")
    command = json.dumps([sys.executable, mcp_server.__file__, str(folder)])
    places = {"encoder": folder / "encoder", "upstream": upstream.url, "command": command}
    for name, keyword in (("served", "prove"), ("changed", "hello")):
        (folder / f"{name}.toml").write_text(TOPOLOGY.format(keyword=keyword, **places))
    return folder


@pytest.fixture(scope="module")
def brake(tmp_path_factory):
    return Brake(tmp_path_factory.mktemp("brake"))


@pytest.fixture(scope="module")
def server(tiny, folder, brake):
    flags = ("--topology", folder / "served.toml", "--record-dir", folder / "kept", "--api-server-count", 2)
    flags += ("--disaggregate", "always", "--kv-ram-size", "16MB", "--kv-cache-size", "8MB")
    flags += ("--enable-lora", "--no-enable-auto-tool-choice")
    with KeyedServer(folder, tiny, *flags, env=brake.env) as running:
        running.wait_engines(3)
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture
def replay(server, capsys, monkeypatch):
    def run(*words, url=server.url, key=OWN):
        capsys.readouterr()
        monkeypatch.setattr(
            sys, "argv", ["greenroom", "replay", "--url", url, "--api-key", key, *map(str, words)]
        )
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 12} | fields


def recorded(server, path, request):
    status, answer = server.post(path, request)
    assert status == 200, answer
    return answer, server.record(answer["id"])


def wait_on_disk(folder, text):
    def lines():
        return (line for file in (folder / "kept").iterdir() for line in file.read_bytes().split(b"\n")[:-1])

    wait_until(lambda: any(text.encode() in line for line in lines()))


def saved(path, record):
    path.write_text(json.dumps(record, indent=2))
    return path


def test_a_record_holds_the_answer_and_its_seed_gives_it_again(server):
    request = {"prompt": "The licence", "max_tokens": 9, "n": 2, "ignore_eos": True, "cache_salt": "pepper"}
    answer, record = recorded(server, "/v1/completions", request)
    assert all(each["logprobs"] is None and "prompt_token_ids" not in each for each in answer["choices"])
    assert "pepper" not in json.dumps(record)
    asked = request | {"seed": record["request"]["settings"]["seed"], "logprobs": 0, "return_token_ids": True}
    again = server.post("/v1/completions", asked)[1]["choices"]
    assert [(each["text"], each["token_ids"], each["logprobs"]) for each in record["answers"]] == [
        (each["text"], each["token_ids"], each["logprobs"]["token_logprobs"]) for each in again
    ]
    assert [each["text"] for each in answer["choices"]] == [each["text"] for each in again]
    assert (record["tenant"], record["outcome"], record["completion_tokens"]) == ("own", "completed", 18)
    assert record["remarks"]["weight_version"] == answer["weight_version"]


@pytest.mark.parametrize(
    ("path", "request_"),
    [
        ("/v1/completions", body(prompt=[[5, 6], [7]], n=2, echo=True, logit_bias={"9": 3}, stop=["e"])),
        ("/v1/completions", body(max_tokens=0, echo=True)),
        ("/v1/chat/completions", chat("Où?", tools=[WEATHER], tool_choice="required", max_tokens=80)),
        ("/v1/chat/completions", chat("Hi", structured_outputs={"regex": "[a-z]{9}"}, top_k=5, min_p=0.1)),
        ("/v1/messages", chat("Hi", model="tiny", system="Be brief.")),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 16}),
        ("/v1/embeddings", {"input": ["one", "two"]}),
    ],
)
def test_every_kind_of_request_replays_identically(server, replay, path, request_):
    answer, _ = recorded(server, path, request_)
    status, output = replay(answer["id"])
    assert status == 0 and output.startswith(f"{answer['id']}: identical: ") and "no tokens" not in output


def test_a_record_tells_of_the_handoff_and_the_cache_and_its_replay_computes_all(server, replay):
    request = body(prompt=list(range(10, 110)))
    first, second = (recorded(server, "/v1/completions", request)[1] for _ in range(2))
    [attempt] = first["answers"][0]["attempts"]
    assert (attempt["engine"], attempt["prefilled_by"]) == ("decode", "prefill")
    assert attempt["numerics"] in server.log()
    assert [each["answers"][0]["cache_hits"] for each in (first, second)] == [{"engine": 96}, {"device": 96}]
    stages = first["timeline"]
    assert [each["name"] for each in stages] == ["encode", "queue", "prefill", "decode"]
    assert [each["start_s"] for each in stages] + [first["seconds"]] == [0] + [s["end_s"] for s in stages]
    result = json.loads(replay(second["id"], "--json")[1])
    assert (result["identical"], result["tokens"], result["logprobs"]) == (True, 12, 12)
    assert server.record(result["replay_id"])["cached_tokens"] == 0


def test_a_tenant_reads_and_replays_only_its_own(server, replay):
    answer, record = recorded(server, "/v1/completions", body())
    id = answer["id"]
    assert (
        server.call(OTHER, f"/records/{id}")[0] == server.call(OTHER, "/records/replay", {"id": id})[0] == 404
    )
    for search in ({}, {"related_to": id}):
        assert server.call(OTHER, "/records/search", search) == (200, {"records": []})
    assert replay(id, key=OTHER)[0] == replay(id, key="wrong")[0] == 2
    assert server.record(id, ADMIN) == record and replay(id, key=ADMIN)[0] == 0
    # One that has a copy runs it as itself, and with no priority that its key lacks.
    theirs = server.call(OTHER, "/records/replay", {"record": record})[1]["replay_id"]
    assert server.record(theirs, OTHER)["tenant"] == "other" and server.get(f"/records/{theirs}")[0] == 404
    record["request"]["settings"]["priority"] = -5
    assert "priority" in server.call(OTHER, "/records/replay", {"record": record})[1]["error"]["message"]


def test_failed_and_aborted_requests_are_recorded(server, replay):
    assert server.post("/v1/completions", body(prompt="Too much", max_tokens=10**6))[0] == 400
    record = server.find_record("Too much")
    assert (record["outcome"], record["error"][0]) == ("failed", 400)
    assert "failed again with 400" in replay(record["id"])[1]
    with server.open("/v1/completions", body(prompt="Left", stream=True, n=8, max_tokens=4000)) as stream:
        assert stream.readline()
    record = server.find_record("Left")
    status, output = replay(record["id"])
    assert (record["outcome"], status) == ("aborted", 0) and "as far as the aborted request went" in output


def test_an_answer_that_an_operator_ended_replays_as_far_as_it_went(server, replay):
    stream = server.open("/v1/completions", body(stream=True, n=4, max_tokens=4000, logprobs=20))
    stream.peek(1)  # no socket holds the rest, so it cannot end unread
    assert server.call(ADMIN, "/pause?mode=abort", {})[0] == server.call(ADMIN, "/resume", {})[0] == 200
    last = read_events(stream)[-1]
    assert last["choices"][0]["finish_reason"] == "abort"
    assert server.record(last["id"])["outcome"] == "aborted" and replay(last["id"])[0] == 0


def test_a_replay_that_an_operator_ends_is_not_called_different(server):
    _, record = recorded(server, "/v1/completions", body())
    record["request"] |= {"max_tokens": 4000, "settings": record["request"]["settings"] | {"n": 128}}
    with ThreadPoolExecutor() as pool:
        result = pool.submit(server.post, "/records/replay", {"record": record})
        wait_until(lambda: sum(row["sequences"] for row in server.get("/admin/engines")[1]["engines"]) == 128)
        assert server.call(ADMIN, "/pause?mode=abort", {})[0] == server.call(ADMIN, "/resume", {})[0] == 200
        assert result.result()[0] == 503


def test_a_cut_off_batch_replays_though_one_prompt_leaves_less_room_than_anothers_answer(server):
    room = server.get("/v1/models")[1]["data"][0]["max_model_len"]
    _, record = recorded(server, "/v1/completions", body(prompt=[[5], [6] * (room - 2)], max_tokens=None))
    assert [len(each["token_ids"]) for each in record["answers"]] == [16, 2]
    assert server.post("/records/replay", {"record": record | {"outcome": "aborted"}})[1]["identical"]


def test_an_edited_record_differs_where_it_was_edited(server, replay, tmp_path):
    _, record = recorded(server, "/v1/completions", body())
    record["answers"][0]["logprobs"][3] += 1e-9
    record["answers"][0]["text"] = "\x1b[2J"
    status, output = replay("--all", "--file", saved(tmp_path / "one.json", record))
    assert status == 1 and "the log-probability of token 3" in output and "\x1b" not in output


@pytest.mark.parametrize(
    "change",
    [
        {"settings": {"n": 10**6}},
        {"settings": {"logprobs": 500}},
        {"settings": {"temperature": -1}},
        {"settings": {"cache_salt": 5, "prompt_cache_options": {"prewarm": 1}}},
        {"prompts": []},
        {"prompts": [{}]},
        {"prompts": [{"token_ids": [10**6]}]},
        {"prompts": [{"pair": ["a", "b"]}]},
        {"prompts": [{"chat": {"messages": 3}}]},
        {"prompts": [{"chat": {"messages": [{}]}}]},
        {"prompts": [{"chat": chat("Hi"), "tools": [{"function": 1}]}]},
        {"constraint": {"json": "{"}},
        {"constraint": {"choice": "7"}},
        {"max_tokens": -1},
    ],
)
def test_a_damaged_record_is_refused(server, change):
    _, record = recorded(server, "/v1/completions", body(max_tokens=1, ignore_eos=False))
    record["request"] |= change
    for model in ("tiny", "auto"):
        assert server.post("/records/replay", {"record": record, "model": model})[0] == 400


def test_a_collaboration_replays_with_its_calls_and_never_from_the_semantic_cache(server, replay):
    request = chat("Now prove it", model="auto")
    answer, record = recorded(server, "/v1/chat/completions", request)
    routing = record["remarks"]["routing"]
    assert (routing["decision"], routing["signals"]) == ("think", {"hard": 1, "zoo": 0})
    status, output = replay(answer["id"])
    assert status == 0 and all(f"{call['id']}: identical" in output for call in routing["calls"])
    cached, _ = recorded(server, "/v1/chat/completions", request)
    assert cached["semantic_cache"]["hit"]
    result = server.post("/records/replay", {"id": cached["id"]})[1]
    assert not result["identical"] and "semantic cache" in result["causes"][0]  # it had another seed


def test_another_policy_is_tried_without_generating(server, replay, folder):
    request = chat("Well, hello", model="auto", seed=1)
    # For the semantic cache, the conductor makes a call. Without that, it hands the request over.
    for headers, suffix in (({}, ".1"), ({"Cache-Control": "no-store"}, "")):
        answer = json.load(server.open("/v1/chat/completions", request, headers))
        assert server.record(answer["id"])["remarks"]["routing"]["model"] == "tiny"
        [computed] = server.record(answer["id"] + suffix)["answers"]
        assert len(computed["logprobs"]) == 12 and answer["choices"][0]["logprobs"] is None
        assert replay(answer["id"])[0] == 0
    generated = server.metric("vllm:generation_tokens_total")
    assert replay("--all", "--topology", folder / "served.toml")[0] == 0
    line = f"{answer['id']}: changed: was tiny (default), would be panel (think).\n"
    assert replay(answer["id"], "--topology", folder / "changed.toml") == (1, line)
    wait_on_disk(folder, f'"id":"{answer["id"]}"')
    status, output = replay("--all", "--file", folder / "kept", "--topology", folder / "changed.toml")
    assert status == 1 and line in output
    assert server.metric("vllm:generation_tokens_total") == generated
    assert replay(answer["id"], "--topology", "default")[0] == 2


def test_the_operators_examples_are_in_no_record(server):
    answer, _ = recorded(server, "/v1/chat/completions", chat("A zoo", model="auto"))
    assert server.record(f"{answer['id']}.embed")["tenant"] == "own"
    records = server.call(ADMIN, "/records/search", {"limit": 1000})[1]["records"]
    assert "operator's zebra" not in json.dumps(records)


def test_an_upstreams_calls_reasoning_and_failures_are_compared(server, replay, upstream):
    def calling(city="Oslo", thought="Hm"):
        call = {"index": 0, "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        return lambda _: [chunk(reasoning=thought), chunk(tool_calls=[call]), chunk("tool_calls")]

    upstream.play(calling())
    request = chat("Where?", model="far", tools=[WEATHER], seed=7)
    id = recorded(server, "/v1/chat/completions", request)[0]["id"]
    status, output = replay(id)
    assert status == 0 and f"{id}: identical: the text, bit for bit." in output
    assert upstream.bodies[0] == upstream.bodies[1]  # with no salt, which it might refuse
    replay(recorded(server, "/v1/chat/completions", request | {"cache_salt": "pepper"})[0]["id"])
    assert upstream.bodies[2]["cache_salt"] != upstream.bodies[3]["cache_salt"]
    for script in (calling(city="Rome"), calling(thought="Ah")):
        upstream.play(script)
        status, output = replay(id)
        assert status == 1 and "the reasoning or the tool calls" in output

    def breaking(text):
        return lambda _: [chunk(content=text)]

    upstream.play(breaking("Yes"))
    server.post("/v1/completions", {"prompt": "Broken", "model": "far"})
    upstream.play(breaking("No"))
    broken = server.find_record("Broken")
    assert (broken["error"][0], broken["answers"][0]["text"]) == (502, "Yes")
    assert replay(broken["id"])[0] == 2


def test_another_failure_with_the_same_status_is_not_identical(server, replay):
    assert server.post("/v1/chat/completions", chat("Far too much", max_tokens=10**6))[0] == 400
    status, output = replay(server.find_record("Far too much")["id"], "--model", "encoder")
    assert status == 2 and "identical" not in output


def test_a_model_of_another_kind_comes_to_no_harm(server, replay):
    _, scoring = recorded(server, "/v1/completions", body(echo=True, min_tokens=2))
    scoring["request"]["settings"] |= {"logit_bias": {"999999": 1}, "stop_token_ids": [999999]}
    status, result = server.post("/records/replay", {"record": scoring, "model": "encoder"})
    assert status == 200 and not result["identical"]
    embedding = recorded(server, "/v1/embeddings", {"input": "one"})[0]["id"]
    assert [replay(embedding, "--model", model)[0] for model in ("tiny", "panel", "far")] == [1, 2, 2]
    assert not any(row["restarts"] for row in server.actors())


def test_each_round_of_a_tool_loop_replays_and_calls_no_tool(server, replay, folder, tiny):
    tools = [{"type": "mcp", "server_label": "calc", "require_approval": "never"}]
    request = {"input": "Go", "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    request |= {"max_output_tokens": 900, "seed": 1, "structured_outputs": {"choice": ["Done"]}}
    request["logit_bias"] = {Tokenizer.from_file(str(tiny / "tokenizer.json")).token_to_id("}"): 100}
    answer, _ = recorded(server, "/v1/responses", request)
    assert [item["type"] for item in answer["output"]] == ["mcp_list_tools", "mcp_call", "message"]
    # This server refuses `tool_choice: "auto"`, so the second round was sent twice under one id.
    wait_on_disk(folder, '"text":"Done"')  # until then, the record may be its refusal's
    second = server.record(f"{answer['id']}.2")
    assert (second["outcome"], second["answers"][0]["text"]) == ("completed", "Done")
    assert second["request"]["prompts"][0]["chat"]["messages"][-1]["role"] == "tool"
    journal = (folder / "journal").read_text()
    for source in ((), ("--file", folder / "kept")):
        status, output = replay(answer["id"], *source)
        assert status == 0 and output.count("bit for bit") == 2
    assert (folder / "journal").read_text() == journal


def test_another_adapter_under_the_same_name_is_named_as_the_cause(server, replay, tiny, tmp_path):
    def load(seed):
        adapter = {"lora_name": "mine", "lora_path": str(write_adapter(tmp_path / str(seed), tiny, seed))}
        assert server.open("/v1/load_lora_adapter", adapter, AS_ADMIN).status == 200

    load(1)
    id = recorded(server, "/v1/completions", body(model="mine"))[0]["id"]
    assert (replay(id)[0], replay(id, "--model", "tiny")[0]) == (0, 1)
    assert server.open("/v1/unload_lora_adapter", {"lora_name": "mine"}, AS_ADMIN).status == 200
    assert "does not exist" in replay(id)[1]
    load(2)
    status, output = replay(id)
    assert status == 1 and "Another adapter has been loaded under the name 'mine'" in output


def test_a_replay_differs_after_a_weight_update_and_not_once_that_is_undone(server, replay, tiny, tmp_path):
    def update(folder):
        assert server.call(ADMIN, "/update_weights_from_disk", {"model_path": str(folder)})[0] == 200

    id = recorded(server, "/v1/completions", body())[0]["id"]
    update(save(tiny, tmp_path / "next", trained(tiny, 1)))
    status, output = replay(id)
    update(tiny)
    assert status == 1 and "The weights' digest was" in output and "The weight version was" in output
    assert replay(id)[0] == 0


def test_a_frozen_and_then_killed_recorder_holds_up_no_answer_and_loses_no_record(server):
    before = recorded(server, "/v1/completions", body())[1]
    with frozen(pid := server.actor("recorder")["pid"]):
        during = server.post("/v1/completions", body())[1]
        os.kill(pid, signal.SIGKILL)
    assert server.record(during["id"])["answers"][0]["text"] == during["choices"][0]["text"]
    assert server.record(before["id"]) == before


def test_a_stream_that_outlived_its_engine_shows_the_failover_and_a_tiers_hits(server, replay, brake):
    def written():
        return server.metric("greenroom:kv_tier_written_bytes_total")

    before, earlier = written(), body(prompt=list(range(200, 265)), max_tokens=1)
    recorded(server, "/v1/completions", earlier)
    wait_until(lambda: written() > before)
    pids = [row["pid"] for row in server.actors() if row["kind"] == "worker" and not row.get("model")]
    with brake.on_answers():
        stream = server.open("/v1/completions", body(stream=True, max_tokens=2 * POSITION))
        stream.peek(1)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
    record = server.record(id := read_events(stream)[0]["id"])
    attempts = record["answers"][0]["attempts"]
    assert len(attempts) > 1 and attempts[-1]["from_token"] > 0
    assert [each["name"] for each in record["timeline"]][-3:] == ["failover", "recompute", "decode"]
    assert replay(id)[0] == 0
    assert recorded(server, "/v1/completions", earlier)[1]["answers"][0]["cache_hits"] == {"ram": 64}


def test_a_file_replays_on_other_numerics_and_a_shutdown_writes_the_last_record(
    server, replay, tiny, tmp_path
):
    _, record = recorded(server, "/v1/completions", body())
    file, flags = saved(tmp_path / "one.json", record), ("--record-dir", tmp_path / "kept", "--threads", 1)
    with Server(tiny, "--served-model-name", "tiny", "--quantization", "q8_0", *flags) as other:
        status, output = replay(record["id"], "--file", file, url=other.url)
        assert status == 1 and "token 0" in output and "The numerics id was" in output
        stream = other.open("/v1/completions", body(stream=True, max_tokens=500))
        stream.peek(1)
        other.process.terminate()
        id = read_events(stream)[0]["id"]
        other.process.wait()
    [kept] = (tmp_path / "kept").iterdir()
    assert json.loads(kept.read_text().splitlines()[-1])["id"] == id
    status, output = replay(id, "--file", tmp_path / "kept", "--json")
    assert status == 1 and json.loads(output)["id"] == id


def test_mistakes_are_named(replay, tmp_path):
    (torn := tmp_path / "torn.jsonl").write_text('{"version": 2}\n{"version": 1, "id')
    for words, message in (
        ([], "Give an ID or --all"),
        (["cmpl-none"], "has no record 'cmpl-none'"),
        (["--all", "--file", tmp_path / "absent"], "Cannot read"),
        (["--all", "--file", torn], "it has version 2"),
    ):
        status, output = replay(*words)
        assert status == 2 and message in output
