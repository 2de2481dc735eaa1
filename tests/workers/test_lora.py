"""Adapters give what PEFT gives, and keep the promise."""

from functools import partial

import numpy as np
import pytest

from support.checkpoints import write_checkpoint
from support.engine import Engine, oracle_logits
from support.family_checks import TOKENS
from support.lora import install, logits_with, peft_adapter
from support.tiny_families import EVERY_FAMILY, TINY

FAMILIES = {
    "llama": write_checkpoint,
    "qwen2": partial(write_checkpoint, family="qwen2", intermediate_size=77),
    **TINY,
}
SAMPLE = (
    "qwen2",
    "gemma3_text",
    "granitemoe",
    "deepseek_v3",
    "qwen3_next",
    "granite_hybrid_dense",
    "minimax_m3",
)
SHORT = TOKENS[:50]


def assert_matches(folder, adapter, expected, backend="cpu", **options):
    engine = Engine(folder, backend=backend, kv_cache_dtype="float32", enable_lora=True, **options)
    assert np.abs(logits_with(engine, install(engine, adapter), SHORT, 19) - expected).max() < 1e-3
    assert np.abs(engine.logits(SHORT) - expected).max() > 0.05, "the adapter must matter"


@pytest.mark.parametrize("family", FAMILIES if EVERY_FAMILY else SAMPLE)
def test_every_linear_layer_of_a_family_matches_peft(family, tmp_path):
    model = peft_adapter(tmp_path / "adapter", FAMILIES[family](tmp_path), r=5, lora_alpha=7)
    for backend in ("cpu", "reference"):
        assert_matches(tmp_path, tmp_path / "adapter", oracle_logits(model, SHORT), backend)
