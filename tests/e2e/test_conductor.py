"""Virtual models in a real server, with a scripted endpoint and a second server as its upstreams."""

import itertools
import json
import os
import signal

import anthropic
import pytest

from support.chat_models import tool
from support.checkpoints import write_checkpoint
from support.encoders import write_encoder
from support.scripted_upstream import ScriptedUpstream, chunk, saying
from support.server import Server, wait_until
from support.serving import frozen, read_events

TOPOLOGY = """
supervision = {{ hang_timeout_s = 120 }}

[hosts.front]
[hosts.apart]
[actors]
gateway = {{ host = "front" }}
conductor = {{ host = "apart" }}

[models]
big = {{ path = "big", threads = 1 }}
encoder = {{ path = "encoder", threads = 1 }}

[auto]
default = "small"
encoder = "encoder"
encoder_timeout_s = 120

[auto.signals]
hard = {{ type = "keywords", keywords = ["prove"] }}
urgent = {{ type = "keywords", keywords = ["urgent"] }}
easy = {{ type = "keywords", keywords = ["easy"] }}
bob = {{ type = "tenant", tenants = ["bob"] }}
team = {{ type = "keywords", keywords = ["team"] }}
like_zebras = {{ type = "similarity", examples = ["zebra zebra"], threshold = 0.9999 }}

[auto.decisions]
zebras = {{ when = "like_zebras", model = "big", priority = -1 }}
proofs = {{ when = "hard and not bob", model = "big", gain = 100 }}
urgent = {{ when = "urgent", model = "big", gain = 1e9 }}
easy = {{ when = "easy", model = "small", gain = 1e9 }}
team = {{ when = "team", model = "escalating" }}

[upstreams]
a = {{ url = "{scripted}", model = "A", api_key_env = "A_KEY" }}
b = {{ url = "{scripted}", model = "B", tenants = ["ann"] }}
slow = {{ url = "{scripted}", model = "A", read_timeout_s = 0.1 }}
second = {{ url = "{second}/v1", model = "there", api_key_env = "A_KEY", max_output_tokens = 8 }}

[collaborations]
escalating = {{ mode = "cascade", models = ["small", "big"], threshold = 1 }}
trusting = {{ mode = "cascade", models = ["small", "big"], threshold = 0, confidence = "blend" }}
judging = {{ mode = "cascade", models = ["a", "b"], threshold = 0.5 }}
rated = {{ mode = "ratings", models = ["small", "big"] }}
rounds = {{ mode = "remom", models = ["small", "big"], draft_tokens = 6 }}
tight = {{ mode = "remom", models = ["small"], max_tokens = 40 }}
brief = {{ mode = "remom", models = ["a"], timeout_s = 0.3 }}
told = {{ mode = "remom", models = ["a", "b"], breadth_schedule = [3, 2], quorum = 2, max_concurrent = 1 }}
fused = {{ mode = "fusion", models = ["a", "b"], judge = "a" }}
fused_here = {{ mode = "fusion", models = ["small", "big"], judge = "big", draft_tokens = 8 }}
planned = {{ mode = "workflow", planner = "a", models = ["a", "b"] }}
planned_here = {{ mode = "workflow", planner = "big", models = ["small"], max_steps = 1 }}
beams = {{ mode = "beam_search", model = "small", width = 2, samples = 3, step_tokens = 16 }}

[collaborations.roles]
mode = "workflow"
roles = [
    {{ name = "facts", model = "a", task = "List." }},
    {{ name = "risks", model = "b", task = "Worry.", needs = [] }},
    {{ name = "review", model = "a", task = "Review.", needs = ["risks"] }},
    {{ name = "writer", model = "b", task = "Write.", needs = ["facts", "review"] }},
]

[collaborations.cached]
mode = "cascade"
models = ["small", "big"]

[semantic_cache]
encoder = "encoder"
encoder_timeout_s = 120
models = ["cached"]
threshold = 0.9999
"""
KEYS = '[tenants.ann]\nkeys = "unused"\n[tenants.bob]\nkeys = "bobs-key"\n'
SECRET = "operators-secret"
BOB = {"Authorization": "Bearer bobs-key"}
LONG = "The licence is granted to anyone who asks for it. " * 20


class AnnsServer(Server):
    def open(self, path, body=None, headers=None):
        return super().open(path, body, {"Authorization": "Bearer unused"} | (headers or {}))


@pytest.fixture(scope="module")
def upstream():
    with ScriptedUpstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def server(tiny, upstream, tmp_path_factory):
    folder = tmp_path_factory.mktemp("conductor")
    write_checkpoint(folder / "big", "qwen3")
    defaults = {
        "do_sample": True,
        "temperature": 0.6,
        "top_k": 7,
        "repetition_penalty": 1.2,
        "max_new_tokens": 9,
    }
    (folder / "big/generation_config.json").write_text(json.dumps(defaults))
    write_encoder(folder / "encoder")
    (folder / "keys.toml").write_text(KEYS)
    with Server(tiny, "--served-model-name", "there", "--threads", 1, "--api-key", SECRET) as second:
        (folder / "topology.toml").write_text(TOPOLOGY.format(scripted=upstream.url, second=second.url))
        flags = ("--topology", folder / "topology.toml", "--api-key-file", folder / "keys.toml", "--record")
        with AnnsServer(
            tiny, *flags, "--served-model-name", "small", "--threads", 1, env={"A_KEY": SECRET}
        ) as server:
            yield server


def user(text):
    return {"role": "user", "content": text}


def request(model, text="Hello", **fields):
    return {"model": model, "messages": [user(text)], "max_tokens": 8, "seed": 3, "ignore_eos": True} | fields


def attempt(server, model, text="Hello", headers=None, **fields):
    with server.open("/v1/chat/completions", request(model, text, **fields), headers) as response:
        return response.status, json.load(response)


def chat(*arguments, **fields):
    status, reply = attempt(*arguments, **fields)
    assert status == 200, reply
    return reply


def said(reply):
    return reply["choices"][0]["message"]["content"]


def streamed(server, model, text="Hello", **fields):
    body = request(model, text, stream=True, stream_options={"include_usage": True}, **fields)
    *chunks, last = read_events(server.open("/v1/chat/completions", body))
    return "".join(each["choices"][0]["delta"]["content"] or "" for each in chunks), last


def last_words(body):
    return body["messages"][-1]["content"]


def row(server, kind):
    return next(each for each in server.actors() if each["kind"] == kind and "model" not in each)


def aborted(server, model):
    return server.metric("vllm:request_success_total", model_name=model, finished_reason="abort")


def test_a_routed_request_gets_what_naming_the_model_gets(server):
    fields = {"logprobs": True, "top_logprobs": 2, "max_tokens": None, "n": 2}
    routed, direct = (chat(server, model, "Prove it", **fields) for model in ("auto", "big"))
    assert routed["choices"] == direct["choices"] and routed["usage"]["completion_tokens"] == 18
    assert (routed["model"], routed["routing"]["decision"]) == ("big", "proofs")
    assert routed["weight_version"] == direct["weight_version"]
    assert "like_zebras" not in routed["routing"]["signals"]
    assert chat(server, "auto", "Prove it", BOB)["model"] == "small"
    assert chat(server, "auto", "Zebra  ZEBRA")["routing"]["decision"] == "zebras"
    events = read_events(server.open("/v1/chat/completions", request("auto", "Prove it", stream=True)))
    assert {event["model"] for event in events} == {"big"}


@pytest.mark.parametrize("model", ["auto", "escalating", "second", "beams"])
def test_every_dialect_takes_a_virtual_model(server, model):
    assert model in [card.id for card in server.client.models.list()]
    seeded = {"extra_body": {"seed": 3}}
    expected = chat(server, model, ignore_eos=False)
    tokens = expected["usage"]["completion_tokens"]
    with server.client.responses.create(
        model=model, input="Hello", max_output_tokens=8, stream=True, **seeded
    ) as events:
        response = list(events)[-1].response
    assert (response.output_text, response.usage.output_tokens) == (said(expected), tokens)
    client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    with client.messages.stream(model=model, messages=[user("Hello")], max_tokens=8, **seeded) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, message.usage.output_tokens) == (said(expected), tokens)
    assert (
        message.stop_reason
        == {"length": "max_tokens", "stop": "end_turn"}[expected["choices"][0]["finish_reason"]]
    )
    assert server.client.completions.create(model=model, prompt="The", max_tokens=4, seed=3).choices[0].text
    counting = {"model": model, "messages": [user("Hello")]}
    assert server.post("/v1/messages/count_tokens", counting)[0] == (400 if model == "second" else 200)


def test_a_session_keeps_its_warm_prefix_unless_the_gain_is_greater(server):
    def recomputed(salt, headers):
        messages, total, verdicts = [], 0, []
        for text in (LONG, "Prove it", "Go on", "Prove that too", "It is urgent"):
            messages.append(user(text))
            reply = chat(server, "auto", "", headers, messages=messages, cache_salt=salt)
            messages.append({"role": "assistant", "content": "So it is."})
            verdicts.append((reply["model"], reply["routing"]["verdict"]))
            if len(verdicts) < 5:
                total += (
                    reply["usage"]["prompt_tokens"] - reply["usage"]["prompt_tokens_details"]["cached_tokens"]
                )
        return total, verdicts

    kept, verdicts = recomputed("one", {"x-session-id": "s"})
    assert verdicts == [("small", each) for each in ("new", "stayed", "same", "stayed")] + [
        ("big", "switched")
    ]
    flitting, verdicts = recomputed("two", {})
    assert [model for model, _ in verdicts] == ["small", "big", "small", "big", "big"]
    assert flitting > 1.7 * kept


def test_a_tool_loop_never_switches_even_without_a_session_key(server):
    call = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    messages, fields = [user("Prove it")], {"tools": [tool("clock")], "ignore_eos": False}
    assert chat(server, "auto", messages=messages, **fields)["model"] == "big"
    for _ in range(2):
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "3", "tool_call_id": "c"},
        ]
        messages.append(user("This is easy"))
        routing = chat(server, "auto", messages=messages, **fields)["routing"]
        assert (routing["model"], routing["verdict"]) == ("big", "tool_loop")
    messages += [{"role": "assistant", "content": "Done"}, user("This is easy")]
    assert chat(server, "auto", messages=messages, **fields)["model"] == "small"


def test_auto_passes_over_a_collaboration_that_would_refuse(server):
    assert chat(server, "auto", "A team")["routing"]["mode"] == "cascade"
    routing = chat(server, "auto", "A team", n=2)["routing"]
    assert (routing["model"], routing["unfit"]) == ("small", ["escalating"])


def test_a_second_server_as_an_upstream_answers_as_the_same_model_here(server):
    fields = {"logprobs": True, "top_logprobs": 2, "n": 2, "top_k": 5, "seed": 2**64 - 1, "cache_salt": "up"}
    there, here = (chat(server, model, **fields) for model in ("second", "small"))
    assert (there["choices"], there["usage"]) == (here["choices"], here["usage"])
    assert "weight_version" not in there
    choice = {"type": "function", "function": {"name": "pick"}}
    fields = {
        "tools": [tool("pick", True, one={"enum": ["x", "y"]})],
        "tool_choice": choice,
        "max_tokens": 200,
    }
    there, here = (
        chat(server, model, ignore_eos=False, **fields)["choices"][0] for model in ("second", "small")
    )
    assert there["finish_reason"] == "tool_calls"
    assert there["message"]["tool_calls"][0]["function"] == here["message"]["tool_calls"][0]["function"]
    assert chat(server, "second", max_tokens=None)["usage"]["completion_tokens"] == 8
    status, reply = attempt(server, "second", max_tokens=10**6)
    assert status == 400 and "maximum context length" in reply["error"]["message"]


def test_an_upstream_gets_the_operators_key_and_nothing_of_the_clients(server, upstream):
    upstream.play(lambda body: saying("Hi"))
    for model in ("a", "a", "b"):
        reply = chat(server, model, "Hello", {"X-Private": "1"}, ignore_eos=False)
    assert (said(reply), reply["usage"]["total_tokens"]) == ("Hi", 13)
    assert [headers["Authorization"] for _, headers, _ in upstream.requests] == [f"Bearer {SECRET}"] * 2 + [
        None
    ]
    assert not any(headers["X-Private"] or headers["Cookie"] for _, headers, _ in upstream.requests)
    assert upstream.bodies[0].keys() == {
        "model",
        "messages",
        "max_tokens",
        "seed",
        "stream",
        "stream_options",
    }
    assert attempt(server, "b", "Hello", BOB)[0] == attempt(server, "told", "Hello", BOB)[0] == 403


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        ((400, {"error": {"message": f"Bad, {SECRET}"}}), 400),
        ((400, []), 400),
        ((401, {"error": {"message": SECRET}}), 502),
        ((429, {}), 429),
        ((307, {}), 502),
        ((200, {"choices": []}), 502),
        ([chunk(content="Cut")], 502),
        ([b"data: {\n\n"], 502),
        ([{"error": {"message": SECRET}}], 502),
        (itertools.repeat(b"x" * 65536), 502),
    ],
)
def test_an_upstreams_failure_is_an_error_that_shows_no_secret(server, upstream, answer, status):
    upstream.play(lambda body: answer)
    got, reply = attempt(server, "a")
    assert got == status and "'a'" in reply["error"]["message"]
    assert SECRET not in json.dumps(reply) + server.log() and len(upstream.requests) == 1


def test_time_limits_end_every_call(server, upstream):
    upstream.play(lambda body: None)
    assert attempt(server, "slow")[0] == attempt(server, "brief")[0] == 504
    wait_until(lambda: len(upstream.ended) == len(upstream.requests))


def test_a_cascade_gives_one_models_own_answer_and_sums_the_usage(server):
    small, big = (chat(server, model, logprobs=True) for model in ("small", "big"))
    trusted, escalated = (chat(server, model, logprobs=True) for model in ("trusting", "escalating"))
    assert (trusted["choices"], escalated["choices"]) == (small["choices"], big["choices"])
    assert escalated["usage"]["total_tokens"] == small["usage"]["total_tokens"] + big["usage"]["total_tokens"]
    assert [call["model"] for call in escalated["routing"]["calls"]] == ["small", "big"]
    assert chat(server, "trusting")["choices"][0]["logprobs"] is None


@pytest.mark.parametrize(
    ("first", "by"), [(saying("A", -1.4), "A"), (saying("A", -1.6), "B"), ((500, {}), "B")]
)
def test_a_cascade_escalates_below_its_threshold_or_on_a_failure(server, upstream, first, by):
    upstream.play(lambda body: first if body["model"] == "A" else saying("B"))
    assert said(chat(server, "judging")) == by


def test_ratings_give_a_choice_from_each_model(server):
    choices = chat(server, "rated", n=2)["choices"]
    assert [each["message"]["content"] for each in choices] == [
        said(chat(server, m)) for m in ("small", "big")
    ]


@pytest.mark.parametrize("model", ["rounds", "tight", "fused_here", "planned_here", "beams"])
def test_a_collaboration_repeats_itself_and_its_usage_is_what_the_engines_did(server, model):
    def generated():
        return server.metric("vllm:generation_tokens_total")  # of all models, which counts no token twice

    def spent():
        return server.metric("greenroom:virtual_generation_tokens_total", model_name=model)

    before, spent_before = generated(), spent()
    whole = chat(server, model, max_tokens=40)
    usage, calls = whole["usage"], whole["routing"]["calls"]
    assert (
        usage["completion_tokens"] == generated() - before == sum(call["completion_tokens"] for call in calls)
    )
    figures = server.get("/console/state")[1]["metrics"][model]
    assert figures["generated"] == spent() == spent_before + usage["completion_tokens"]
    assert figures["ttft"]["count"] >= 1
    assert usage["prompt_tokens"] == sum(call["prompt_tokens"] for call in calls)
    assert model != "tight" or usage["completion_tokens"] == 40
    text, last = streamed(server, model, max_tokens=40)
    assert (text, last["usage"]["total_tokens"]) == (said(whole), usage["total_tokens"])


def test_remom_shows_each_round_the_one_before(server, upstream):
    numbers = itertools.count(1)
    upstream.play(lambda body: (500, {}) if (number := next(numbers)) == 2 else saying(f"<{number}>"))
    reply = chat(server, "told", stop=["!"])
    seen = [[n for n in range(1, 7) if f"<{n}>" in last_words(body)] for body in upstream.bodies]
    assert seen == [[], [], [], [1, 3], [1, 3], [4, 5]] and said(reply) == "<6>"
    assert [body["model"] for body in upstream.bodies] == list("ABABAA")
    assert len({body["seed"] for body in upstream.bodies}) == 6
    assert ["stop" in body for body in upstream.bodies] == [False] * 5 + [True]
    upstream.play(lambda body: saying("B") if body["model"] == "B" else (500, {}))
    assert attempt(server, "told")[0] == 502  # no quorum


def test_fusion_shows_the_synthesis_the_panel_and_the_judge(server, upstream):
    upstream.play(
        lambda body: saying('{"gaps": ["<gap>"]}' if "response_format" in body else f"<{body['model']}>")
    )
    assert chat(server, "fused")["routing"]["analysis"] == {"gaps": ["<gap>"]}
    *_, judge, synthesis = map(last_words, upstream.bodies)
    assert "<A>" in judge and "<B>" in judge and all(each in synthesis for each in ("<A>", "<B>", "<gap>"))


def test_a_workflows_steps_read_only_what_they_need(server, upstream):
    def by_task(body):
        return saying(f"<{last_words(body).rpartition('Your task: ')[2]}>")

    def reads(task):
        [text] = [text for text in map(last_words, upstream.bodies) if text.endswith(task)]
        return [each for each in ("List.", "Worry.", "Review.") if f"<{each}>" in text]

    upstream.play(by_task)
    assert said(chat(server, "roles")) == "<Write.>"
    assert [reads(task) for task in ("Worry.", "Review.", "Write.")] == [[], ["Worry."], ["List.", "Review."]]
    steps = [{"model": "b", "task": "List.", "needs": [1, 2]}, {"model": "a", "task": "Worry.", "needs": [1]}]
    for plan, calls in ((steps * 2, 2), ([steps[0] | {"model": "big"}], 2), (steps, 4)):
        upstream.play(
            lambda body, plan=plan: (
                saying(json.dumps({"steps": plan})) if "response_format" in body else by_task(body)
            )
        )
        assert len(chat(server, "planned")["routing"]["calls"]) == calls
    assert (reads("List."), reads("Worry.")) == ([], ["List."])


def test_beam_search_computes_each_prefix_once_and_keeps_the_likeliest(server):
    before = server.metric("greenroom:computed_tokens_total", model_name="small")
    reply = chat(server, "beams", LONG, max_tokens=64, cache_salt="beams")
    first, *later = calls = reply["routing"]["calls"]
    assert len(calls) >= 4 and first["cached_tokens"] == 0
    assert all(call["prompt_tokens"] - call["cached_tokens"] <= 2 * 32 for call in later)
    computed = server.metric("greenroom:computed_tokens_total", model_name="small") - before
    assert computed <= first["prompt_tokens"] + len(calls) * 6 * 32 < reply["usage"]["prompt_tokens"]
    alone = chat(server, "small", LONG, max_tokens=64, temperature=0.8, logprobs=True)["choices"][0]
    assert reply["routing"]["score"] > sum(each["logprob"] for each in alone["logprobs"]["content"]) / 64
    greedy = [said(chat(server, model, max_tokens=40, temperature=0)) for model in ("beams", "small")]
    assert greedy[0] == greedy[1]


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("escalating", {"tools": [tool("clock")]}),
        ("rounds", {"n": 2}),
        ("rated", {"n": 1}),
        ("beams", {"response_format": {"type": "json_object"}}),
        ("fused", {"messages": [{"role": "assistant", "content": "So"}]}),
        ("a", {"return_token_ids": True}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, model, fields):
    status, reply = attempt(server, model, **fields)
    assert (status, reply["error"]["param"]) == (400, *fields)


def test_the_semantic_cache_answers_only_the_same_question_in_the_same_context(server):
    def hit(text="What is it", headers=None, **fields):
        return chat(server, "cached", text, headers, **({"seed": None} | fields))["semantic_cache"]["hit"]

    first = chat(server, "cached", "What is it", seed=None)
    before = server.metric("vllm:generation_tokens_total", model_name="big")
    again = chat(server, "cached", "WHAT  is it", seed=None)  # alike to this encoder, but not to the model
    assert (again["choices"], again["semantic_cache"]["source_id"]) == (first["choices"], first["id"])
    assert streamed(server, "cached", "What is it", seed=None)[0] == said(first)
    assert server.metric("vllm:generation_tokens_total", model_name="big") == before
    assert not any([hit("Something else"), hit(headers=BOB), hit(cache_salt="x"), hit(seed=1), hit(top_k=3)])
    assert not hit(messages=[{"role": "system", "content": "Be brief"}, user("What is it")])
    assert not hit("What is 猫") and not hit("What is 犬") and hit("What is 猫")  # not in its vocabulary
    assert not hit(headers={"Cache-Control": "no-cache"})
    assert "semantic_cache" not in chat(server, "cached", "Secret", {"Cache-Control": "no-store"}, seed=None)
    assert not hit("Secret") and hit("Secret")


@pytest.mark.parametrize("model", ["auto", "rounds", "second"])
def test_a_record_replays_identically(server, model):
    id = chat(server, model, "Prove it")["id"]
    wait_until(lambda: server.get(f"/records/{id}")[0] == 200)
    status, replay = server.post("/records/replay", {"id": id})
    assert status == 200 and replay["identical"], replay


def endless(server, model, **fields):
    fields = {"stream": True, "max_tokens": 4000, "logprobs": True, "top_logprobs": 20} | fields
    stream = server.open("/v1/chat/completions", request(model, "Prove it", **fields))
    assert stream.readline().startswith(b"data: {")
    return stream


def test_a_client_that_hangs_up_ends_every_call(server, upstream):
    upstream.play(lambda body: itertools.repeat(chunk(content="More" * 1000)))
    with endless(server, "a"):
        pass
    wait_until(lambda: upstream.ended)
    before = aborted(server, "small")
    with frozen(row(server, "worker")["pid"]):
        endless(server, "rated", n=2).close()
        wait_until(lambda: aborted(server, "small") == before + 1)


def test_the_conductors_death_ends_collaborations_and_spares_routed_streams(server):
    before = aborted(server, "small")
    with frozen(row(server, "worker")["pid"]):
        rated, routed = endless(server, "rated", n=2), endless(server, "auto", n=4, top_logprobs=0)
        os.kill(row(server, "conductor")["pid"], signal.SIGKILL)
        assert "conductor failed" in read_events(rated)[-1]["error"]["message"]
        wait_until(lambda: aborted(server, "small") == before + 1)
    with routed:
        assert all(b'"error"' not in routed.readline() for _ in range(4000))
    server.wait_healthy()
    assert chat(server, "auto", "zebra zebra")["model"] == "big"
