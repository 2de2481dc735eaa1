"""The families with latent attention on the Triton back end."""

import numpy as np
import pytest

from greenroom.spec.options import BatchOptions
from support.devices import triton_backend
from support.engine import Engine, oracle_logits
from support.family_checks import TOKENS
from support.tiny_deepseek import TINY

BATCH = BatchOptions(max_num_batched_tokens=16, max_num_seqs=16)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("glm_moe_dsa", {"index_topk": 5, "num_hidden_layers": 2, "indexer_types": ["full", "shared"]})],
)
def test_a_model_matches_transformers(tmp_path, name, changes):
    few = {
        "n_routed_experts": 3,
        "num_experts_per_tok": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    model, backend = TINY[name](tmp_path, **few | changes), triton_backend(graphs=False)
    logits = Engine(tmp_path, BATCH, backend, kv_cache_bytes=1 << 18, kv_cache_dtype="float32").logits(
        TOKENS[:11], 11
    )
    backend.device.check_guards()
    assert np.abs(logits - oracle_logits(model, TOKENS[:11])).max() < 1e-3
