"""GGUF blocks against the `gguf` package, and whole files against transformers."""

import random

import gguf
import numpy as np
import pytest

from greenroom.kernels.weights import CODE_FORMATS
from greenroom.spec.errors import SetupError
from greenroom.workers.loading.gguf_blocks import BLOCK_TYPES
from support.checkpoints import VOCAB_SIZE, write_checkpoint
from support.engine import Engine, oracle_logits
from support.gguf_files import Type, convert, random_blocks

TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=150)
BLOCKS = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "MXFP4"]


def logits(path, backend="cpu"):
    return Engine(path, backend=backend, kv_cache_dtype="float32").logits(TOKENS)


@pytest.mark.parametrize("unit", [1.0, 1e-3, 3e-7], ids=["large", "usual", "subnormal"])
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_unpack_to_what_gguf_dequantises(name, unit):
    shape = (3, 201, 512)  # more than one chunk
    data = random_blocks(Type[name], shape, unit=unit)
    weight = BLOCK_TYPES[name].unpack(data.ravel(), shape)
    error = np.abs(weight.to_float32() - gguf.dequantize(data, Type[name]))
    if name.endswith("_K") and unit > 1e-6:
        # Only the rounding of each scale and minimum to float16 is lost.
        sizes = np.abs(CODE_FORMATS[weight.format].levels[weight.codes]).reshape(*weight.scales.shape, -1)
        sizes = sizes * np.abs(weight.scales[..., None])
        sizes += 0 if weight.minimums is None else np.abs(weight.minimums[..., None])
        assert (error <= 1.01 * 2**-11 * sizes.reshape(shape)).all()
    else:
        assert error.max() == 0


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 5000.0, **parameters}}


TRAINED = {"original_max_position_embeddings": 128}
CASES = {
    "llama": ("llama", Type.F32, {}),
    "llama-tied-bf16": ("llama", Type.BF16, {"tie_word_embeddings": True, "dtype": "bfloat16"}),
    "llama-biases-f16": ("llama", Type.F16, {"attention_bias": True, "mlp_bias": True, "dtype": "float16"}),
    "llama-linear": ("llama", Type.F32, rope(rope_type="linear", factor=4.0)),
    "mistral-wide-heads": ("mistral", Type.F32, {"sliding_window": None, "head_dim": 32}),
    "qwen2-yarn": ("qwen2", Type.F32, rope(rope_type="yarn", factor=32.0, **TRAINED)),
    "qwen3": ("qwen3", Type.F32, {}),
    "granitemoe": ("granitemoe", Type.F32, {}),
    "mixtral": ("mixtral", Type.F32, {}),
    "qwen3_moe": ("qwen3_moe", Type.F32, {"norm_topk_prob": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, tmp_path):
    family, kind, overrides = CASES[case]
    expected = oracle_logits(write_checkpoint(tmp_path, family, **overrides), TOKENS)
    assert np.abs(logits(convert(tmp_path, tmp_path / "model.gguf", kind)) - expected).max() < 1e-3


def test_llama3_scaling_is_read_from_its_tensor(tmp_path):
    scaling = rope(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)
    model = write_checkpoint(tmp_path, **scaling)
    divisors = 5000.0 ** -(np.arange(8) / 8) / model.model.rotary_emb.inv_freq.numpy()
    path = convert(tmp_path, tmp_path / "m.gguf", tensors={"rope_freqs.weight": divisors.astype(np.float32)})
    assert np.abs(logits(path) - oracle_logits(model, TOKENS)).max() < 1e-3


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_a_file_of_mixed_types_runs_as_its_dequantised_twin(family, tmp_path):
    write_checkpoint(tmp_path, family, hidden_size=256, intermediate_size=256, num_attention_heads=4)
    plain = gguf.GGUFReader(convert(tmp_path, tmp_path / "plain.gguf"))
    matrices = [tensor for tensor in plain.tensors if tensor.data.ndim > 1 and "gate_inp" not in tensor.name]
    mixed, twin = {}, {}
    for index, tensor in enumerate(matrices):
        if "ffn_up_exps" not in tensor.name:  # which must have the type of the gates, just before it
            kind = Type[BLOCKS[index % len(BLOCKS)]]
        spread = gguf.dequantize(random_blocks(kind, (64, 256), unit=1.0), kind).std()
        data = random_blocks(kind, tensor.data.shape, index, unit=0.04 / spread)
        mixed[tensor.name], twin[tensor.name] = (data, kind), gguf.dequantize(data, kind)
    path = convert(tmp_path, tmp_path / "mixed.gguf", tensors=mixed)
    expected = logits(convert(tmp_path, tmp_path / "twin.gguf", tensors=twin))
    # The native kernels also round activations to 8 bits, and the reference does not.
    # Any rounding can send a few tokens to another expert, hence the median.
    for backend, tolerance in (("reference", 0.002), ("cpu", 0.03)):
        assert np.median(np.abs(logits(path, backend) - expected)) < tolerance * expected.std(), backend


def test_parts_and_other_alignments_give_the_same_logits(tiny, tmp_path):
    expected = logits(convert(tiny, tmp_path / "whole.gguf", Type.Q8_0))
    convert(tiny, tmp_path / "split.gguf", Type.Q8_0, split_max_tensors=8)
    aligned = convert(tiny, tmp_path / "aligned.gguf", Type.Q8_0, {"general.alignment": 4096})
    for path in (tmp_path / "split-00001-of-00003.gguf", tmp_path / "split-00003-of-00003.gguf", aligned):
        assert np.array_equal(logits(path), expected), path.name


def test_a_scale_that_is_not_a_number_is_reported(tiny, tmp_path):
    data = random_blocks(Type.Q4_0, (96, 160))
    data[5, :2] = 0xFF
    path = convert(tiny, tmp_path / "model.gguf", tensors={"blk.1.ffn_down.weight": (data, Type.Q4_0)})
    with pytest.raises(SetupError, match=r"layers\.1\.mlp\.down_proj\.weight .* is damaged"):
        Engine(path)
