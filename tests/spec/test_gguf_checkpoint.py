"""What is read from a GGUF header, and what is said about a bad one."""

import contextlib
import random

import gguf
import msgspec
import numpy as np
import pytest

from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.gguf_checkpoint import read_gguf_checkpoint
from greenroom.spec.gguf_header import TENSOR_TYPES, read_header
from support.checkpoints import EOS
from support.gguf_files import Type, convert, tokenizer_metadata, write_file


def test_header_agrees_with_the_gguf_package(tiny, tmp_path):
    extras = {"test.nested": [[1, 2], [3]], "test.flag": True, "test.text": "héllo"}
    path = convert(tiny, tmp_path / "model.gguf", Type.Q5_1, extras)
    header, reader = read_header(path), gguf.GGUFReader(path)
    assert header.metadata.pop("test.nested") == [[1, 2], [3]]
    assert header.metadata == {
        key: field.contents()
        for key, field in reader.fields.items()
        if not key.startswith(("GGUF.", "test.n"))
    }
    assert {name: (t.dtype, t.shape, t.start, t.end - t.start) for name, t in header.tensors.items()} == {
        t.name: (t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes) for t in reader.tensors
    }


@pytest.mark.parametrize("kind", Type, ids=lambda kind: kind.name)
def test_each_type_is_sized_or_named(kind, tmp_path):
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    path = write_file(tmp_path / "one.gguf", tensors={"t": (np.zeros((2, block_bytes), np.uint8), kind)})
    if kind in TENSOR_TYPES:
        tensor = read_header(path).tensors["t"]
        assert (tensor.dtype, tensor.shape) == (kind.name, (2, block_weights))
        assert tensor.end - tensor.start == 2 * block_bytes
    else:
        with pytest.raises(SetupError, match=f"does not support: {kind.name}\\."):
            read_header(path)


def test_end_tokens_and_sampling_defaults(tiny, tmp_path):
    tokens = tokenizer_metadata(tiny)["tokenizer.ggml.tokens"]
    tokens[400] = "<|eot_id|>"
    metadata = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.eot_token_id": 7,
        "tokenizer.ggml.eom_token_id": 9999,
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 20,
    }
    checkpoint = read_gguf_checkpoint(convert(tiny, tmp_path / "model.gguf", metadata=metadata))
    assert checkpoint.eos_token_ids == (EOS, 7, 400)
    assert (checkpoint.defaults.temperature, checkpoint.defaults.top_k) == (0.5, 20)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(checkpoint), type=Checkpoint) == checkpoint


ONES = np.ones(8, np.float32)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"llama.block_count": None}, {}, "lacks 'llama.block_count'"),
        ({"llama.block_count": 1}, {}, "2 layers have tensors"),
        ({"llama.attention.head_count": 0}, {}, "unusable metadata"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "num_key_value_heads"),
        ({"llama.expert_count": 8}, {}, "num_experts_per_tok"),
        ({"llama.rope.dimension_count": 8}, {}, "part of a head"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope' is not supported"),
        ({"llama.rope.scaling.attn_factor": 1.2}, {}, "attn_factor is not supported"),
        ({"split.count": 2}, {}, "one of 2 parts"),
        ({}, {"token_embd.weight": None}, "lacks 'token_embd.weight'"),
        ({}, {"blk.0.ffn_up_shexp.weight": ONES}, "blk.0.ffn_up_shexp.weight"),
        ({}, {"blk.0.ffn_gate_exps.weight": ONES, "blk.0.ffn_up_exps.weight": ONES.astype("f2")}, "one type"),
        ({}, {"output.bias": ONES}, "output.bias"),
        ({}, {"rope_freqs.weight": ONES[:3]}, "rope_freqs.weight must"),
        ({}, {"rope_freqs.weight": 0 * ONES}, "divisors"),
    ],
)
def test_unusable_models_are_explained(metadata, tensors, message, tiny, tmp_path):
    with pytest.raises(SetupError, match=message):
        read_gguf_checkpoint(convert(tiny, tmp_path / "model.gguf", metadata=metadata, tensors=tensors))


def test_other_files_are_explained(tiny, tmp_path):
    convert(tiny, tmp_path / "split.gguf", split_max_tensors=8)
    (tmp_path / "split-00002-of-00003.gguf").unlink()
    (tmp_path / "old.gguf").write_bytes(b"GGUF\1\0\0\0")
    for path, message in (
        (tiny / "model.safetensors", "not a GGUF file"),
        (tmp_path / "old.gguf", "version 1"),
        (tmp_path / "split-00001-of-00003.gguf", "Cannot read .*split-00002-of-00003"),
        (write_file(tmp_path / "mamba.gguf", "mamba"), "architecture 'mamba'"),
        (write_file(tmp_path / "big.gguf", endianess=gguf.GGUFEndian.BIG), "big-endian"),
    ):
        with pytest.raises(SetupError, match=message):
            read_gguf_checkpoint(path)


def test_damage_never_gives_a_traceback(tiny, tmp_path):
    path = convert(tiny, tmp_path / "model.gguf", Type.Q4_0)
    whole, choose = path.read_bytes(), random.Random(0)
    header_end = min(tensor.start for tensor in read_header(path).tensors.values())
    for length in (*range(4, header_end, 97), len(whole) - 40):
        path.write_bytes(whole[:length])
        with pytest.raises(SetupError, match="truncated"):
            read_gguf_checkpoint(path)
    for position in (*range(700), *range(header_end - 300, header_end)):
        path.write_bytes(whole[:position] + choose.randbytes(1) + whole[position + 1 :])
        with contextlib.suppress(SetupError):
            assert read_gguf_checkpoint(path).config.num_hidden_layers == 2
