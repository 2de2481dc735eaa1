"""What `auto` and the semantic cache do as served models differ and change: contexts, adapters, weights."""

import json

import pytest

from support.adapters import write_adapter
from support.encoders import write_encoder
from support.rollouts import ADMIN_KEY, order, save, trained
from support.server import Server
from support.serving import frozen

TOPOLOGY = """
[models]
short = {{ path = "{tiny}", threads = 1, max_model_len = 128 }}
encoder = {{ path = "encoder", threads = 1 }}

[auto]
default = "long"
encoder = "encoder"
encoder_timeout_s = 0.2  # only the test of a stuck encoder gets as far as asking it

[auto.signals]
quick = {{ type = "keywords", keywords = ["quick"] }}
legal = {{ type = "keywords", keywords = ["legal"] }}
zebra = {{ type = "keywords", keywords = ["zebra"] }}
like_zebras = {{ type = "similarity", examples = ["zebra zebra"], threshold = 0.9999 }}

[auto.decisions]
quick = {{ when = "quick", model = "short" }}
legal = {{ when = "legal", model = "tuned" }}
zebras = {{ when = "zebra and like_zebras", model = "short" }}

[semantic_cache]
encoder = "encoder"
threshold = 0.9999
"""
FRESH = {"Cache-Control": "no-store"}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    write_encoder(folder / "encoder")
    (folder / "topology.toml").write_text(TOPOLOGY.format(tiny=tiny))
    flags = ["--topology", folder / "topology.toml", "--served-model-name", "long", "--admin-key", ADMIN_KEY]
    flags += ["--enable-lora", "--lora-modules", f"tuned={write_adapter(folder / 'tuned', tiny)}"]
    with Server(tiny, *flags, "--threads", 1) as server:
        yield server


def chat(server, model, *texts, headers=None, **fields):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    body = {"model": model, "messages": messages, "max_tokens": 4, "seed": 1, "logprobs": True} | fields
    with server.open("/v1/chat/completions", body, headers) as response:
        return json.load(response)


def test_a_request_goes_past_a_model_exactly_when_that_has_no_room_for_it(server):
    def routed(**fields):
        routing = chat(server, "auto", "quick legal", headers=FRESH, **fields)["routing"]
        return routing["model"], routing["unfit"]

    room = 128 - chat(server, "short", "quick legal")["usage"]["prompt_tokens"]
    assert routed(max_tokens=room) == ("short", [])
    assert routed(max_tokens=room + 1) == ("tuned", ["short"])
    assert routed(max_tokens=None, min_tokens=room + 1, stop=[" "]) == ("tuned", ["short"])
    assert "maximum context length" in chat(server, "auto", "quick", max_tokens=10**6)["error"]["message"]


def test_a_session_leaves_a_model_that_it_has_outgrown(server):
    def routed(*texts):
        routing = chat(server, "auto", *texts, headers=FRESH | {"x-session-id": "s"})["routing"]
        return routing["model"], routing["verdict"]

    assert routed("quick") == ("short", "new")
    assert routed("quick", "Yes", "More") == ("short", "stayed")
    assert routed("quick", "Yes", "More", "Yes " * 200, "More") == ("long", "new")


def test_an_encoder_that_is_stuck_fails_no_request(server):
    [pid] = [
        row["pid"] for row in server.actors() if (row["kind"], row.get("model")) == ("worker", "encoder")
    ]
    with frozen(pid):
        routing = chat(server, "auto", "zebra zebra", headers=FRESH)["routing"]
    assert (routing["model"], routing["signals"]["like_zebras"]) == ("long", None)


def test_the_cache_follows_an_adapter_and_a_weight_update(server, tiny, tmp_path):
    seen = []

    def check_is_fresh(text, model):
        first, again, named = (chat(server, each, text) for each in ("auto", "auto", model))
        assert (first["semantic_cache"]["hit"], again["semantic_cache"]["hit"]) == (False, True)
        assert first["choices"] == again["choices"] == named["choices"] and named["choices"] not in seen
        assert (again["model"], again["weight_version"]) == (model, named["weight_version"])
        seen.append(named["choices"])

    check_is_fresh("Hello", "long")
    check_is_fresh("legal", "tuned")
    seen.append(chat(server, "long", "legal")["choices"])
    other = {"lora_name": "tuned", "lora_path": str(write_adapter(tmp_path / "other", tiny, seed=1))}
    assert order(server, "/v1/load_lora_adapter?model=long", other | {"load_inplace": True})[0] == 200
    check_is_fresh("legal", "tuned")
    update = {"model_path": str(save(tiny, tmp_path / "trained", trained(tiny, 1)))}
    assert order(server, "/update_weights_from_disk?model=long", update)[0] == 200
    check_is_fresh("Hello", "long")
    check_is_fresh("legal", "tuned")
