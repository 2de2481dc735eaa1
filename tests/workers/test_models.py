"""Every family against transformers, on both back ends."""

import numpy as np
import pytest

from greenroom.kernels.cpu.backend import CpuBackend
from greenroom.spec.errors import SetupError
from support.checkpoints import write_checkpoint
from support.engine import Engine, oracle_logits
from support.family_checks import TOKENS, check_logits


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 5000.0, **parameters}}


TRAINED = {"original_max_position_embeddings": 128}
CASES = {
    "llama": ("llama", {}),
    "llama-tied-bf16": ("llama", {"tie_word_embeddings": True, "dtype": "bfloat16"}),
    "llama-sharded-f16": ("llama", {"shard_size": "100KB", "dtype": "float16"}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-odd-sizes": ("llama", {"hidden_size": 60, "intermediate_size": 77, "num_key_value_heads": 6}),
    "llama-wide-heads": ("llama", {"head_dim": 80, "num_key_value_heads": 1}),
    "llama-linear": ("llama", rope(rope_type="linear", factor=4.0)),
    "llama-3": (
        "llama",
        rope(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED),
    ),
    "llama-yarn": ("llama", rope(rope_type="yarn", factor=32.0, **TRAINED)),
    "mistral-window": ("mistral", {"sliding_window": 21}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "granitemoe": ("granitemoe", {}),
    "mixtral-window": ("mixtral", {"sliding_window": 21}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3_moe-mixed": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1], "use_sliding_window": True}
        | {"sliding_window": 40},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, tmp_path):
    family, overrides = CASES[case]
    check_logits(tmp_path, write_checkpoint(tmp_path, family, **overrides))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_smollm_matches_transformers(smol, backend):
    import transformers

    text = "The lighthouse keeper counted 1,204 ships in May, and wrote each name in a green book. " * 12
    tokens = transformers.AutoTokenizer.from_pretrained(smol).encode(text)
    expected = oracle_logits(transformers.AutoModelForCausalLM.from_pretrained(smol, dtype="float32"), tokens)
    error = np.abs(Engine(smol, backend=backend, kv_cache_dtype="float32").logits(tokens) - expected).max()
    print(f"largest error over {len(tokens)} positions: {error:.2e}")
    assert error < 1e-3


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"kv_cache_dtype": "float16"}, 0.002),
        ({"kv_cache_dtype": "bfloat16"}, 0.01),
        ({"kv_cache_dtype": "fp8"}, 0.002),
        ({"kv_cache_dtype": "int8"}, 0.002),
        ({"dtype": "bfloat16"}, 0.002),
        # The native kernels also round activations to 8 bits, and the reference does not.
        ({"quantization": "q8_0"}, 0.06),
        ({"quantization": "q4_0"}, 0.06),
    ],
    ids=str,
)
def test_narrow_formats_agree_between_back_ends(family, options, tolerance, tmp_path):
    write_checkpoint(tmp_path, family)
    native, reference = (
        Engine(tmp_path, backend=name, **options).logits(TOKENS) for name in ("cpu", "reference")
    )
    assert np.abs(native - reference).mean() < tolerance * reference.std()
    assert not np.array_equal(native, Engine(tmp_path).logits(TOKENS)), "the option did nothing"


def test_a_back_end_that_lists_no_cache_types_is_given_only_floats(tiny, monkeypatch):
    monkeypatch.delattr(CpuBackend, "kv_dtypes")
    assert Engine(tiny, kv_cache_dtype="bfloat16").cache.dtype == "bfloat16"
    with pytest.raises(SetupError, match="cannot read a KV cache of int8"):
        Engine(tiny, kv_cache_dtype="int8")
