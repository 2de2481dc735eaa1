import json

import pytest

from greenroom.kv.budget import Budget
from greenroom.kv.sizing import plan_cache, working_bytes
from greenroom.spec.cache_shape import shape_cache
from greenroom.spec.checkpoint import read_model_config
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import DeviceMemory
from greenroom.spec.options import BatchOptions, WorkerOptions

CONFIG = {
    "model_type": "llama",
    "vocab_size": 1000,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
BLOCK = 16 * 4 * 2 * 2 * 64 * 2  # tokens, layers, K and V, heads, head size, bytes
WEIGHTS = 500_000_000


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    config, batch = read_model_config(tmp_path), BatchOptions(max_num_seqs=8)

    def plan(spare, dtype="float16", **options):
        free = WEIGHTS + working_bytes(config, batch) + spare
        shape = shape_cache(config.cache_stores, 16, dtype)
        return plan_cache(config, WorkerOptions(**options), batch, shape, WEIGHTS, free)

    return plan


@pytest.mark.parametrize(
    ("spare_blocks", "options", "num_blocks", "context", "reason"),
    [
        (200, {}, 100, 1024, "50% of what is left"),
        (200, {"dtype": "float32"}, 50, 800, "context is cut from 1,024 to the 800"),
        (10**6, {}, 8 * 64, 1024, "enough for every slot"),
        (10**6, {"max_model_len": 100}, 8 * 7, 100, "enough for every slot"),
        (20, {}, 16, 256, "the least that will do"),
        (70, {"max_model_len": 1024}, 64, 1024, "the least that will do"),
        (200, {"kv_cache_bytes": 190 * BLOCK + 5}, 190, 1024, "set by --kv-cache-size"),
        (200, {"kv_cache_bytes": 3 * BLOCK}, 3, 48, "context is cut"),
    ],
)
def test_the_plan_and_its_reason(plan, spare_blocks, options, num_blocks, context, reason):
    result = plan(spare_blocks * BLOCK, **options)
    assert (result.num_blocks, result.max_model_len) == (num_blocks, context)
    assert reason in "\n".join(result.explanation)


@pytest.mark.parametrize(
    ("spare_blocks", "options", "message"),
    [
        (-1000, {}, "Too little memory: .* 500 MB of weights"),
        (15, {}, "Too little memory"),
        (63, {"max_model_len": 1024}, "Too little memory"),
        (200, {"kv_cache_bytes": 201 * BLOCK}, "Too little memory"),
        (200, {"kv_cache_bytes": 256}, "256 bytes is too small"),
        (200, {"kv_cache_bytes": 6 * BLOCK, "max_model_len": 100}, "too small: 100 tokens"),
        (200, {"max_model_len": 1025}, "the model's limit, 1024"),
    ],
)
def test_what_cannot_fit_is_refused(plan, spare_blocks, options, message):
    with pytest.raises(SetupError, match=message):
        plan(spare_blocks * BLOCK, **options)


def test_a_draft_model_is_not_charged_for_the_context_of_its_workers_process():
    before = DeviceMemory(total=8 << 30, free=1600 << 20, context=1 << 30, tensors=0, code=0)
    Budget(WorkerOptions(memory_share=0.1, is_guest=True), before).check_weights(150 << 20)
    with pytest.raises(SetupError, match="no room"):
        Budget(WorkerOptions(memory_share=0.1), before).check_weights(150 << 20)
