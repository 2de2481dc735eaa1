import random

import pytest

from greenroom.kv.keys import block_key, scope_key
from greenroom.kv.pool import BlockPool


def fill(pool, keys):
    blocks = [pool.allocate() for _ in keys]
    for block, key in zip(blocks, keys, strict=True):
        pool.publish(block, key)
    return blocks


def test_eviction_takes_the_oldest_chain_from_its_end():
    pool = BlockPool(5)
    old, new = fill(pool, [b"a", b"b", b"c"]), fill(pool, [b"x", b"y"])
    pool.release(old)
    pool.release(new)
    assert pool.allocate() == old[2]
    assert pool.find([b"a", b"b", b"c"]) == old[:2]
    assert pool.find([b"x", b"y"]) == new


def test_memory_already_touched_is_used_first():
    pool = BlockPool(100)
    for _ in range(50):
        blocks = [pool.allocate(), pool.allocate()]
        assert sorted(blocks) == [0, 1]
        pool.release(blocks)


@pytest.mark.parametrize("seed", range(30))
def test_a_block_is_never_handed_out_while_held_nor_found_once_overwritten(seed):
    rng, pool = random.Random(seed), BlockPool(12)
    held, content = [], {}
    for _ in range(400):
        key = bytes([rng.randrange(20)])
        if held and rng.random() < 0.45:
            pool.release([held.pop(rng.randrange(len(held)))])
        elif found := pool.find([key]):
            assert content[found[0]] == key
            pool.share(found)
            held += found
        elif pool.num_free:
            block = pool.allocate()
            assert block not in held and 0 <= block < 12
            held.append(block)
            content[block] = key
            if rng.random() < 0.8:
                pool.publish(block, key)
        assert pool.num_used == len(set(held))


def test_keys_tell_apart_everything_that_they_cover():
    scopes = [
        scope_key(*parts)
        for parts in [(b"m", "a", "b"), (b"m", "ab", ""), (b"m", "", "ab"), (b"n", "a", "b")]
    ]
    keys = [block_key(scope, tokens) for scope in scopes for tokens in ([1, 2], [2, 1], [513, 0])]
    assert len(set(keys)) == 12
