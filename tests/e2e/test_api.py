"""The API through the openai SDK, with transformers as the oracle."""

import contextlib
import http.client
import itertools
import json
import shutil
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from greenroom.gateway.exchange import MAX_BACKLOG
from support.brake import Brake
from support.checkpoints import EOS
from support.gauges import load
from support.server import PATIENCE_S, Server, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of /v1/completions

PROMPT = "You may reproduce and distribute copies"
MESSAGES = [{"role": "user", "content": "What is a Derivative Work?"}]
ENDLESS = {"prompt": PROMPT, "n": 32, "max_tokens": 4000, "ignore_eos": True}
DEFAULTS = {"max_tokens": 24, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny)


@pytest.fixture(scope="module")
def logits_of(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32).requires_grad_(False)
    return lambda ids: model(torch.tensor([ids])).logits[0]


def complete(server, prompt=PROMPT, stream=False, **fields):
    create = server.client.completions.create
    return create(model=server.model, prompt=prompt, stream=stream, extra_body=DEFAULTS | fields)


def chat(server, messages=MESSAGES, stream=False, **fields):
    create = server.client.chat.completions.create
    return create(model=server.model, messages=messages, stream=stream, extra_body=DEFAULTS | fields)


def answer(server, prompt=PROMPT, **fields):
    return complete(server, prompt, **fields).choices[0]


@contextlib.contextmanager
def unread(server, path, body):
    """Sends a request, on a connection with a small buffer, and leaves the response to the caller."""
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.sock = socket.socket()
        connection.sock.settimeout(PATIENCE_S)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        connection.sock.connect((connection.host, connection.port))
        connection.request("POST", path, json.dumps(body))
        yield connection


def test_models_and_served_names(server):
    cards = server.client.models.list().data
    assert [(card.id, card.max_model_len) for card in cards] == [("tiny", 4096), ("org/alias", 4096)]
    assert server.client.models.retrieve("org/alias").id == "org/alias"
    assert complete(server, model="org/alias").model == "org/alias"
    assert server.post("/v1/completions", {"prompt": "x"})[1]["model"] == "tiny"


def test_chat_follows_the_template_and_the_model(server, tokenizer, logits_of):
    reply = chat(server, logprobs=True, top_logprobs=3)
    [choice] = reply.choices
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    expected = logits_of(prompt + choice.token_ids)[len(prompt) - 1 : -1].log_softmax(-1).topk(3)
    assert (reply.prompt_token_ids, choice.token_ids) == (prompt, expected.indices[:, 0].tolist())
    assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert (reply.object, choice.message.role, choice.finish_reason) == (
        "chat.completion",
        "assistant",
        "length",
    )
    usage, entries = reply.usage, choice.logprobs.content
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), 24)
    assert usage.total_tokens == len(prompt) + 24
    for entry, values in zip(entries, expected.values.tolist(), strict=True):
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(values, abs=1e-3)
        assert entry.logprob == entry.top_logprobs[0].logprob
    data = b"".join(bytes(entry.bytes) for entry in entries)
    assert data.decode(errors="replace") == tokenizer.decode(choice.token_ids)


def test_chat_fields_shape_the_prompt(server, tokenizer):
    def prompt(messages, **fields):
        return tokenizer.decode(chat(server, messages, max_tokens=1, **fields).prompt_token_ids)

    parts = [{"role": "developer", "content": [{"type": "text", "text": text} for text in "ab"]}]
    assert prompt(parts, add_generation_prompt=False) == "<|im_start|>system\na\nb<|im_end|>\n"
    begun = [*MESSAGES, {"role": "assistant", "content": "It is"}]
    assert prompt(begun, continue_final_message=True).endswith("<|im_start|>assistant\nIt is")
    plain, echoed = (chat(server, begun, continue_final_message=True, echo=echo) for echo in (False, True))
    assert echoed.choices[0].message.content == "It is" + plain.choices[0].message.content
    assert chat(server, max_tokens=9, max_completion_tokens=3).usage.completion_tokens == 3


@pytest.mark.parametrize("logprobs", [False, True])
def test_streamed_chat_equals_whole(server, logprobs):
    fields = {"n": 3, "temperature": 1, "seed": 1, "logprobs": logprobs, "return_token_ids": False}
    whole = chat(server, **fields)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {(chunk.id, chunk.object, chunk.usage) for chunk in chunks} == {
        (last.id, "chat.completion.chunk", None)
    }
    for choice in whole.choices:
        own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert [part.delta.role for part in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]
        if logprobs:
            assert [entry for part in own for entry in part.logprobs.content] == choice.logprobs.content
        else:
            assert own[0].delta.content, "the role comes with the first text, not before"


def test_streamed_completion_equals_whole(server):
    fields = {"prompt": PROMPT * 12, "echo": True, "logprobs": 2, "temperature": 1, "seed": 2}
    whole, parts = answer(server, **fields), [c.choices[0] for c in complete(server, stream=True, **fields)]
    assert "".join(part.text for part in parts) == whole.text
    for name, values in whole.logprobs:
        assert [value for part in parts for value in getattr(part.logprobs, name)] == values


def test_the_stream_on_the_wire(server):
    options = {"continuous_usage_stats": True}
    body = DEFAULTS | {
        "prompt": PROMPT,
        "stream": True,
        "stream_options": options,
        "stop": None,
        "best_of": 1,
        "return_token_ids": True,
    }
    with server.open("/v1/completions", body) as response:
        assert response.headers.get_content_type() == "text/event-stream"
        *events, done, nothing = response.read().decode().split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    so_far = list(itertools.accumulate(len(chunk["choices"][0]["token_ids"]) for chunk in chunks))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == so_far and so_far[-1] == 24


def test_cached_tokens_are_scoped_by_salt(server):
    replies = [complete(server, list(range(100, 170)), cache_salt=salt) for salt in "aab"]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 64, 0]
    assert replies[0].choices == replies[1].choices == replies[2].choices


def test_seeds_and_choices(server):
    def sample(**fields):
        return [tuple(choice.token_ids) for choice in complete(server, temperature=1, **fields).choices]

    three = sample(seed=-5, n=3)
    assert len(set(three)) == 3
    assert sample(seed=-5) == three[:1] != sample(seed=6)
    assert sample() != sample()


@pytest.mark.parametrize("fields", [{"top_k": 3}, {"top_p": 0.15}, {"min_p": 0.5}], ids=str)
def test_filters_keep_exactly_their_tokens(server, tokenizer, logits_of, fields):
    chances, ids = (logits_of(tokenizer.encode(PROMPT))[-1] / 1.3).softmax(-1).sort(descending=True)
    kept = (chances.cumsum(0) - chances < fields.get("top_p", 2)) & (
        chances >= fields.get("min_p", 0) * chances[0]
    )
    reply = complete(server, n=128, max_tokens=1, temperature=1.3, seed=0, **fields)
    assert {choice.token_ids[0] for choice in reply.choices} == set(ids[kept][: fields.get("top_k")].tolist())


@pytest.mark.parametrize("temperature", [0.4, 1.5])
def test_temperature_shapes_the_distribution(server, tokenizer, logits_of, temperature):
    chances, ids = (logits_of(tokenizer.encode(PROMPT))[-1] / temperature).softmax(-1).topk(5)
    reply = complete(server, n=128, max_tokens=1, temperature=temperature, seed=0)
    share = sum(choice.token_ids[0] in ids for choice in reply.choices) / 128
    assert share == pytest.approx(float(chances.sum()), abs=0.13)  # three standard deviations


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 0.5},
        {"presence_penalty": -2},
        {"frequency_penalty": -1},
        {"logit_bias": {"70": 5}},
    ],
    ids=str,
)
def test_penalties_and_bias_follow_their_formulas(server, tokenizer, logits_of, fields):
    prompt, ids = tokenizer.encode(PROMPT), answer(server, **fields).token_ids
    assert ids != answer(server).token_ids
    for index, logits in enumerate(logits_of(prompt + ids)[len(prompt) - 1 : -1]):
        logits[70] += fields.get("logit_bias", {}).get("70", 0)
        for token in {*prompt, *ids[:index]}:
            logits[token] *= fields.get("repetition_penalty", 1) ** (-1 if logits[token] > 0 else 1)
        for token, count in Counter(ids[:index]).items():
            logits[token] -= fields.get("presence_penalty", 0) + count * fields.get("frequency_penalty", 0)
        assert logits.argmax() == ids[index]


@pytest.mark.parametrize("include", [False, True])
def test_stop_strings(server, tokenizer, include):
    letters = {str(tokenizer.convert_tokens_to_ids(letter)): 100 for letter in "abcdefgh"}
    fields = {"logit_bias": letters, "temperature": 3, "seed": 3, "logprobs": 0}
    text = answer(server, **fields).text
    stop = text[10:13]
    end = text.index(stop) + 3
    fields |= {"stop": ["never", stop], "include_stop_str_in_output": include}
    reply = complete(server, **fields)
    [choice] = reply.choices
    assert choice.text == text[: end if include else end - 3]
    assert (choice.finish_reason, choice.stop_reason) == ("stop", stop)
    assert reply.usage.completion_tokens == len(choice.logprobs.tokens) == end
    assert "".join(chunk.choices[0].text for chunk in complete(server, stream=True, **fields)) == choice.text
    assert len(answer(server, min_tokens=end, **fields).token_ids) > end


def test_stop_tokens(server, tokenizer):
    ids = answer(server).token_ids
    end = ids.index(ids[5]) + 1
    choice = answer(server, stop_token_ids=[ids[5]])
    assert (choice.token_ids, choice.finish_reason, choice.stop_reason) == (ids[:end], "stop", ids[5])
    assert choice.text == tokenizer.decode(ids[: end - 1], skip_special_tokens=True)


def test_the_end_token(server):
    eager = {"logit_bias": {EOS: 100}, "max_tokens": 5}
    choice = answer(server, ignore_eos=False, **eager)
    assert (choice.text, choice.token_ids, choice.finish_reason, choice.stop_reason) == (
        "",
        [EOS],
        "stop",
        None,
    )
    assert answer(server, ignore_eos=False, min_tokens=3, **eager).token_ids.index(EOS) == 3
    assert answer(server, **eager).text == ""
    assert answer(server, skip_special_tokens=False, **eager).text == "<|im_end|>" * 5


@pytest.mark.parametrize("length", [1, 20, 65, 300])
def test_prompt_logprobs_equal_transformers(server, logits_of, length):
    prompt = [3 + 37 * index % 400 for index in range(length)]
    complete(server, prompt, max_tokens=1)  # a cached prompt must still be scored in full
    choice = answer(server, prompt, echo=True, logprobs=1, prompt_logprobs=2, max_tokens=1)
    ids = prompt + choice.token_ids
    rows = logits_of(ids)[:-1].log_softmax(-1)
    expected = [float(row[token]) for row, token in zip(rows, ids[1:], strict=True)]
    assert choice.logprobs.token_logprobs == pytest.approx([None, *expected], abs=1e-3)
    best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
    assert best == pytest.approx(rows.max(-1).values.tolist(), abs=1e-3)
    assert choice.prompt_logprobs[0] is None
    for entry, row, token in zip(choice.prompt_logprobs[1:], rows[:-1], prompt[1:], strict=True):
        wanted = {str(id): float(row[id]) for id in (token, *row.topk(2).indices.tolist())}
        assert {id: each["logprob"] for id, each in entry.items()} == pytest.approx(wanted, abs=1e-3)
        assert entry[str(int(row.argmax()))]["rank"] == 1


def test_echo_alone_scores_a_text(server, tokenizer):
    text = "the 世界 of the é work"
    choice = answer(server, text, echo=True, logprobs=0, max_tokens=0)
    assert (choice.text, choice.token_ids, choice.finish_reason) == (text, [], "length")
    offsets = tokenizer(text, return_offsets_mapping=True)["offset_mapping"]
    assert choice.logprobs.text_offset == [start for start, _ in offsets]


def test_batches_of_texts_and_of_token_ids(server, tokenizer):
    texts, fields = [PROMPT, "the work"], {"n": 2, "temperature": 1, "seed": 4}
    alone = [choice.text for text in texts for choice in complete(server, text, **fields).choices]
    ids = [tokenizer.encode(text) for text in texts]
    for reply in (complete(server, texts, **fields), complete(server, ids, **fields)):
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(alone))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 4 * 24)
    assert answer(server, truncate_prompt_tokens=3).token_ids == answer(server, ids[0][-3:]).token_ids


def test_metrics_count_a_request(server):
    growth = {
        "prompt_tokens_total": 40,
        "generation_tokens_total": 24,
        "request_success_total": 1,
        "prefix_cache_queries_total": 40,
        "prefix_cache_hits_total": 32,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 23,
        "e2e_request_latency_seconds_count": 1,
        "request_queue_time_seconds_count": 1,
    }
    names, readings = [*growth, "spec_decode_num_accepted_tokens_total"], []
    for _ in range(2):
        complete(server, [9] * 40)
        readings.append({name: server.metric(f"vllm:{name}", model_name="tiny") for name in names})
    grown = {name: readings[1][name] - readings[0][name] for name in names}
    # A right guess arrives together with another token, and has no latency of its own.
    grown["inter_token_latency_seconds_count"] += grown.pop("spec_decode_num_accepted_tokens_total")
    assert grown == growth
    assert server.metric("vllm:cache_config_info", block_size="16", cache_dtype="float32") == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_the_work(server, stream):
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    with server.brake.slowing(), unread(server, "/v1/completions", ENDLESS | {"stream": stream}):
        wait_until(
            lambda: server.metric("vllm:num_requests_running") and server.metric("vllm:kv_cache_usage_perc")
        )
    wait_until(lambda: load(server) == (0, 0))
    assert server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 32
    assert server.metric("vllm:kv_cache_usage_perc") == 0


def test_a_client_that_stops_reading_is_held_back_and_loses_nothing(server):
    # The echo makes the first chunk alone more than the sockets can hold.
    messages = [{"role": "assistant", "content": "the work " * 1_000_000}]
    body = DEFAULTS | {"messages": messages, "truncate_prompt_tokens": 8, "max_tokens": 4000}
    body |= {"temperature": 1, "seed": 5}
    admitted = server.metric("vllm:request_queue_time_seconds_count")
    with contextlib.ExitStack() as stack:
        with server.brake.slowing(4 * MAX_BACKLOG, 0.005):  # or it could end before a slow gateway held it
            streamed = body | {"stream": True, "echo": True}
            connection = stack.enter_context(unread(server, "/v1/chat/completions", streamed))
            wait_until(lambda: server.metric("vllm:request_queue_time_seconds_count") > admitted)
            # A busy gateway may hold it for a moment, so the hold must outlast another's answer.
            wait_until(lambda: load(server) == (0, 1) and answer(server) and load(server) == (0, 1))
        [whole] = server.post("/v1/chat/completions", body)[1]["choices"]
        assert load(server) == (0, 1)
        events = connection.getresponse().read().split(b"\n\n")[:-2]
    parts = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]
    assert [token for part in parts for token in part["token_ids"]] == whole["token_ids"]
    text = "".join(part["delta"]["content"] for part in parts)
    assert text.removeprefix(messages[0]["content"]) == whole["message"]["content"]


@pytest.fixture(scope="module")
def custom(tiny, tmp_path_factory):
    """One sequence at a time, with generation defaults and a chat template of its own."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("custom") / "model")
    defaults = {"top_k": 1, "repetition_penalty": 0.5, "max_new_tokens": 7, "eos_token_id": [EOS, 70]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    template = folder.parent / "template.jinja"
    template.write_text("{{ greeting }}{% for m in messages %}[{{ m.content }}]{% endfor %}")
    flags = ("--chat-template", template, "--max-num-seqs", 1, "--kv-cache-size", "64MB", "--threads", 1)
    brake = Brake(folder.parent)
    with Server(folder, *flags, env=brake.env) as running:
        running.brake = brake
        yield running


def test_generation_defaults_come_from_the_checkpoint(custom):
    reply = chat(custom, temperature=None, max_tokens=None)
    assert reply.choices == chat(custom, repetition_penalty=0.5, max_tokens=7).choices
    assert reply.choices != chat(custom, repetition_penalty=1, max_tokens=7).choices
    assert answer(custom, logit_bias={70: 100}, ignore_eos=False).token_ids == [70]


def test_a_given_chat_template_replaces_the_models(custom, tokenizer):
    reply = chat(custom, chat_template_kwargs={"greeting": "Hi"})
    assert tokenizer.decode(reply.prompt_token_ids) == "Hi[What is a Derivative Work?]"


def test_lower_priority_values_run_first(custom):
    with (
        custom.brake.slowing(64),  # which the two short answers never reach
        ThreadPoolExecutor() as pool,
        unread(custom, "/v1/completions", ENDLESS | {"n": 128}) as blocker,
    ):
        wait_until(lambda: load(custom)[0])
        patient = pool.submit(answer, custom, priority=1)
        urgent = answer(custom, priority=-1)
        assert custom.metric("vllm:num_preemptions_total") == 1
        assert not patient.done()
        blocker.close()
        assert patient.result() == urgent
