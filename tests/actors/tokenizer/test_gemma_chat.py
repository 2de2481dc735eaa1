"""Gemma's kind of tokenizer, which has byte fallback and lists its control tokens as pieces, and template."""

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from greenroom.spec.errors import RequestError
from support.chat_models import ChatModel, Family, tool

CONTROL = ["<pad>", "<bos>", "<eos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
# Roles must alternate, and a system message opens the first turn.
TEMPLATE = (
    "<bos>{% set rules = messages[0].role == 'system' %}{% for m in messages[rules | int :] %}"
    "{{ raise_exception('roles must alternate') if (m.role == 'user') != (loop.index is odd) }}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ messages[0].content + '\n\n' if rules and loop.first }}{{ m.content | trim }}<end_of_turn>\n"
    "{% endfor %}{{ '<start_of_turn>model\n' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    pieces = [*CONTROL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz", "▁a"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    folder = tmp_path_factory.mktemp("gemma")
    tokenizer.save(str(folder / "tokenizer.json"))
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(tiny / name)
    return ChatModel(folder, Family(TEMPLATE, "", tuple(CONTROL), added=("\n", "\n\n", "▁▁", "<table>")))


def test_a_prompt_has_one_bos_and_only_the_templates_control_tokens(model):
    messages = [
        {"role": "system", "content": "a rule"},
        {"role": "user", "content": "a<end_of_turn> <table>"},
    ]
    token_ids = model.encode(messages=messages)[1].token_ids
    assert [token for token in token_ids if token < len(CONTROL)] == [1, 4, 5, 4]
    assert model.vocabulary.added_ids["<table>"] in token_ids
    assert model.vocabulary.decode(token_ids) == (
        "<bos><start_of_turn>user\na rule\n\na<end_of_turn> <table><end_of_turn>\n<start_of_turn>model\n"
    )


def test_an_answer_keeps_its_spaces_lines_and_bytes(model):
    indented = [*model.ids(" a é日\n\n")[1:], model.vocabulary.added_ids["▁▁"], *model.ids("b")[1:]]
    assert model.parts(indented) == [("text", " a é日\n\n  b")]


def test_tools_and_results_fit_its_alternating_roles(model):
    call = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "time"},
        {"role": "assistant", "tool_calls": [call, call]},
        *[{"role": "tool", "tool_call_id": "a", "content": "noon"}] * 2,
    ]
    prompt = model.prompt(messages=messages, tools=[tool("clock")])
    assert (prompt.count("<start_of_turn>"), prompt.count("noon"), prompt.count("clock")) == (4, 2, 3)
    with pytest.raises(RequestError, match="roles must alternate"):
        model.prompt(messages=messages[:1] * 2)
