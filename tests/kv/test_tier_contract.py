"""What tier.py promises, of the RAM tier and the remote one."""

import threading

import numpy as np
import pytest

from greenroom.kv.tiers.ram import RamTier
from greenroom.kv.tiers.remote import RemoteTier
from support.blocks import SIZE, chain, keys, read
from support.valkey_server import ValkeyServer


@pytest.fixture(params=["ram", "remote"])
def tier(request):
    if request.param == "ram":
        yield RamTier(1000 * SIZE)
    else:
        with ValkeyServer() as server:
            yield RemoteTier(server.url, 10)


def test_it_reads_as_far_as_the_first_missing_block(tier):
    blocks = chain("a", 5)
    assert tier.write(blocks[:3]) == keys(blocks[:3])
    assert tier.use(keys(blocks), 0) == tier.use(keys(blocks), 4) == 3
    assert read(tier, blocks) == 3
    assert read(tier, [blocks[0], blocks[4], blocks[1]]) == 1
    assert read(tier, blocks[1:3]) == 2


def test_it_takes_only_new_blocks_whose_parents_it_has(tier):
    blocks = chain("a", 5)
    assert tier.write(blocks[1:]) == []
    assert tier.write([*blocks[:2], blocks[1]]) == keys(blocks[:2])
    assert tier.write([*blocks[:3], blocks[4]]) == [blocks[2].key]
    assert tier.take_removed() == []


def test_empty_calls_do_nothing(tier):
    tier.retain([], [])
    assert (tier.read([], []), tier.use([], 0), tier.write([])) == (0, 0, [])


def test_a_target_may_have_any_shape(tier):
    (block,) = blocks = chain("a", 1)
    tier.write(blocks)
    target = np.zeros((2, SIZE // 4), np.uint16)
    assert tier.read([block.key], [target.data]) == 1
    assert target.tobytes() == block.data


def test_a_block_of_another_size_is_a_logged_miss_and_can_be_replaced(tier, caplog):
    blocks = chain("a", 2)
    tier.write(chain("a", 2, SIZE + 1))
    assert read(tier, blocks) == 0 and "KV block" in caplog.text
    assert blocks[0].key in tier.take_removed() and tier.take_removed() == []
    assert tier.use(keys(blocks), 0) == 0
    assert tier.write(blocks[:1]) == keys(blocks[:1]) and read(tier, blocks[:1]) == 1


def test_reads_run_beside_writes(tier):
    chains = [chain(str(number), 20) for number in range(100)]
    writer = threading.Thread(target=lambda: [tier.write(blocks) for blocks in chains])
    writer.start()
    while writer.is_alive():
        for blocks in chains[::10]:
            read(tier, blocks)
    assert read(tier, chains[-1]) == 20


def test_ram_reports_what_it_evicts_children_first():
    tier, old, new = RamTier(4 * SIZE), chain("a", 3), chain("b", 3)
    tier.write(old)
    assert tier.write(new) == keys(new)
    assert tier.take_removed() == [old[2].key, old[1].key]
    assert tier.used_bytes == tier.capacity_bytes and read(tier, old) == 1


@pytest.mark.parametrize("batch", [1, 3, 10])
def test_ram_keeps_the_beginning_of_a_chain_that_is_too_long(batch):
    tier, blocks = RamTier(4 * SIZE), chain("a", 10)
    taken = [key for start in range(0, 10, batch) for key in tier.write(blocks[start : start + batch])]
    assert taken == keys(blocks[:4]) and read(tier, blocks) == 4 and tier.take_removed() == []


def test_ram_gives_up_kept_blocks_only_for_kept_ones():
    tier, first, second = RamTier(3 * SIZE), chain("a", 3), chain("b", 2)
    tier.retain(keys(first), [])
    tier.write(first)
    assert tier.write(second) == []
    tier.retain(keys(second[:1]), [])
    assert tier.write(second) == keys(second[:1])
    tier.retain([], keys(first))
    assert tier.write(second) == keys(second[1:])


def test_ram_evicts_nothing_for_a_block_that_cannot_fit():
    tier, blocks = RamTier(2 * SIZE), chain("a", 2)
    tier.write(blocks)
    assert tier.write(chain("b", 1, 3 * SIZE)) == [] and read(tier, blocks) == 2
