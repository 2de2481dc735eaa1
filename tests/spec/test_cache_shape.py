import random

import pytest

from greenroom.spec.cache_shape import Store, Tails, attention_store, shape_cache, state_store
from greenroom.spec.recurrent import Convolution, Recurrence


def test_sliding_layers_fill_blocks_of_the_full_layers_size():
    stores = [attention_store(layer, 4, 64, None if layer % 6 == 5 else 512) for layer in range(26)]
    shape = shape_cache(stores, 16, "bfloat16")
    assert [len(group) for group in shape.groups] == [4, 4, 4, 4, 4, 4, 2]
    assert (shape.block_bytes, shape.tails) == (4 * 16 * 2 * 4 * 64 * 2, Tails((32,) * 6))
    assert shape.blocks_for(32768) == 2048 + 6 * 34


def test_a_block_grows_until_a_state_fits():
    shape = shape_cache([attention_store(0, 1, 64), state_store(1, "state", 100, 64)], 16, "float16")
    assert (shape.block_size, shape.tails) == (112, Tails((1,), has_state=True))


def test_many_states_share_a_few_groups_with_little_to_spare():
    """The shapes are those of Qwen3.5-9B."""
    kinds = [Convolution("conv", 4, (8192,)), Recurrence(16, 32, 128, 128)]
    states = [kind.store(layer) for layer in range(8, 32) for kind in kinds]
    shape = shape_cache([*(attention_store(layer, 4, 256) for layer in range(8)), *states], 16, "bfloat16")
    assert (shape.block_size, shape.tails) == (224, Tails((1,) * 9, has_state=True))
    assert sum(store.block_bytes(224, "bfloat16") for store in states) > 0.95 * 9 * shape.block_bytes


def test_windows_are_kept_whole_if_no_layer_sees_everything():
    shape = shape_cache([attention_store(layer, 1, 64, 20) for layer in range(3)], 16, "float16")
    assert (len(shape.groups), shape.tails) == (1, Tails())


@pytest.mark.parametrize("seed", range(30))
def test_every_store_has_one_place_that_reaches_far_enough(seed):
    rng = random.Random(seed)

    def store(layer):
        heads, width = rng.randint(1, 9), rng.randint(1, 99)
        compressed = Store(layer, "compressed", heads, width, every=rng.choice([4, 128]))
        window = attention_store(layer, heads, width, rng.choice([None, 8, 100]))
        return rng.choice([compressed, window, state_store(layer, "state", heads, width)])

    stores = [attention_store(0, 2, 32), *map(store, range(1, 12))]
    shape = shape_cache(stores, rng.choice([16, 48]), rng.choice(["float16", "int8"]))
    assert sorted(each.id for group in shape.groups for each in group) == [each.id for each in stores]
    for each in stores:
        group = shape.group_of[each.id]
        assert shape.block_size % (each.every or 1) == 0 and (group == 0) == (each.reach is None)
        assert not group or shape.tails.lengths[group - 1] * shape.block_size >= each.reach
    longest = shape.longest(pool := rng.randint(20, 200))
    assert shape.blocks_for(longest) <= pool < shape.blocks_for(longest + 1)
