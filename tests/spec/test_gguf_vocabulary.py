"""Tokenizers rebuilt from GGUF metadata, against the ones that they came from."""

import io
import json
import random
from pathlib import Path

import pytest
from gguf import TokenType
from tokenizers import Tokenizer

from greenroom.spec.errors import SetupError
from greenroom.spec.gguf_checkpoint import read_gguf_checkpoint
from greenroom.spec.gguf_vocabulary import read_gguf_tokenizer
from greenroom.spec.vocabulary import load_vocabulary, read_tokenizer_json
from support.checkpoints import CHAT_TEMPLATE, EOS, VOCAB_SIZE
from support.gguf_files import Type, convert, tokenizer_metadata, write_file

LICENSE = (Path(__file__).parents[2] / "LICENSE").read_text()
FRAGMENTS = [*" \n\t.,/'$²½٣éß日本😀\u0301\u00a0", "  ", "\r\n", "the", "License", "I'LL", "'s", "2024", "7"]
TEXTS = [LICENSE, *("".join(random.Random(seed).choices(FRAGMENTS, k=seed % 30)) for seed in range(600))]


def write(tmp_path, metadata, **fields):
    own = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return write_file(tmp_path / "vocabulary.gguf", metadata=metadata | own)


def test_smollm_token_for_token(smol, tmp_path):
    ours, real = load_vocabulary(write(tmp_path, tokenizer_metadata(smol, "smollm"))), load_vocabulary(smol)
    for text in [*TEXTS, "<|im_start|>user\n hi<|im_end|> <|im_end"]:
        assert ours.encode(text, True) == real.encode(text, True), text
    assert all(ours.piece(token) == real.piece(token) for token in range(49152))
    assert ours.special_ids == real.special_ids


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|LL| pay| $|12345| forThe|(|x|).|\n|/"),
        ("default", "I|'|LL| pay| |$|123|45| forThe|(|x|).|\n|/"),
        ("refact", "I|'|LL| pay| $|1|2|3|4|5| forThe|(|x|).|\n|/"),
        ("llama-bpe", "I|'LL| pay| $|123|45| forThe|(x|).\n|/"),
        ("qwen2", "I|'LL| pay| $|1|2|3|4|5| forThe|(x|).\n|/"),
        ("tekken", "I|'LL| pay| $|1|2|3|4|5| for|The|(x|).\n/"),
    ],
)
def test_each_pre_tokenizer_cuts_its_own_way(pre, words, tiny, tmp_path):
    tokenizer, _, _ = read_gguf_tokenizer(write(tmp_path, tokenizer_metadata(tiny, pre)))
    text = words.replace("|", "")
    cuts = tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in cuts) == words


@pytest.mark.parametrize(
    ("fields", "before", "after"),
    [
        ({}, [], []),
        ({"pre": "llama-bpe"}, [1], []),
        ({"pre": "llama-bpe", "add_bos_token": False}, [], []),
        ({"add_bos_token": True, "add_eos_token": True}, [1], [EOS]),
    ],
)
def test_bos_and_eos_are_added_as_the_file_says(fields, before, after, tiny, tmp_path):
    vocabulary = load_vocabulary(write(tmp_path, tokenizer_metadata(tiny), **fields))
    assert vocabulary.encode("hi", True) == before + vocabulary.encode("hi", False) + after


def test_kinds_of_token_and_the_template(tiny, tmp_path):
    metadata = tokenizer_metadata(tiny, "llama-bpe")
    metadata["tokenizer.ggml.tokens"] += ["[PAD]", "<think>", "zqzq"]
    metadata["tokenizer.ggml.token_type"] += [TokenType.UNUSED, TokenType.USER_DEFINED, TokenType.NORMAL]
    vocabulary = load_vocabulary(write(tmp_path, metadata))
    assert vocabulary.piece(VOCAB_SIZE) == b""
    assert vocabulary.encode("<think>zqzq<|im_end|>", False) == [VOCAB_SIZE + 1, VOCAB_SIZE + 2, EOS]
    assert vocabulary.special_ids == {0, 1, 2}
    assert vocabulary.named_tokens == {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    assert vocabulary.chat_template == CHAT_TEMPLATE


def test_a_merge_that_looks_like_a_files_heading_is_kept(tiny, tmp_path):
    metadata = tokenizer_metadata(tiny)
    metadata["tokenizer.ggml.tokens"] += ["#version", "#versions"]
    metadata["tokenizer.ggml.token_type"] += [TokenType.NORMAL] * 2
    metadata["tokenizer.ggml.merges"] += ["#version s"]
    merges = json.loads(load_vocabulary(write(tmp_path, metadata)).to_json())["model"]["merges"]
    assert merges[-1] == ["#version", "s"]


def test_the_workers_text_is_the_tokenizer_that_the_front_loads(tiny, tmp_path):
    path = convert(tiny, tmp_path / "model.gguf", Type.Q8_0)
    checkpoint, vocabulary = read_gguf_checkpoint(path), load_vocabulary(path)
    text, eos_ids = read_tokenizer_json(checkpoint)
    assert Tokenizer.from_str(text).to_str() == vocabulary.to_json()
    assert eos_ids == vocabulary.eos_ids(checkpoint) and EOS in eos_ids


@pytest.mark.parametrize("space_prefix", [True, False])
def test_sentencepiece_token_for_token(space_prefix, tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(  # with Llama 2's settings
        sentence_iterator=iter(LICENSE.split("\n")),
        model_writer=model,
        model_type="bpe",
        vocab_size=1000,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=space_prefix,
        minloglevel=2,
    )
    real, ids = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()), range(1000)
    tests = {"UNKNOWN": real.is_unknown, "CONTROL": real.is_control, "BYTE": real.is_byte}
    path = write(
        tmp_path,
        {},
        model="llama",
        tokens=[real.id_to_piece(i) for i in ids],
        scores=[real.get_score(i) for i in ids],
        token_type=[TokenType[next((k for k, test in tests.items() if test(i)), "NORMAL")] for i in ids],
        bos_token_id=real.bos_id(),
        add_space_prefix=None if space_prefix else False,
    )
    ours = load_vocabulary(path)
    for text in TEXTS:
        tokens = real.encode(text)
        assert ours.encode(text, True) == [real.bos_id(), *tokens], text
        assert ours.decode(tokens) == text
        assert b"".join(ours.piece(token, index == 0) for index, token in enumerate(tokens)).decode() == text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pre": "falcon"}, "pre-tokenizer 'falcon'"),
        ({"model": "t5"}, "kind 't5'"),
        ({"merges": None}, r"lacks tokenizer\.ggml\.merges"),
        ({"merges": ["not there"]}, "no usable tokenizer"),
        ({"token_type": [1, 1]}, "no usable tokenizer"),
    ],
)
def test_unusable_tokenizers_are_explained(fields, message, tiny, tmp_path):
    with pytest.raises(SetupError, match=message):
        load_vocabulary(write(tmp_path, tokenizer_metadata(tiny), **fields))
