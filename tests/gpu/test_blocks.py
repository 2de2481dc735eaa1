"""Gathering blocks from the cache and scattering them back."""

import pytest
import torch

from greenroom.kernels.backend import Capacity
from greenroom.kernels.triton.cache import KvCache
from greenroom.kernels.triton.device import upload
from greenroom.spec.cache_shape import attention_store
from support.devices import POISON, PoisonedDevice


def make_cache(device, dtype, num_blocks, shapes):
    """The cache, and each layer's memory as [block][byte]."""
    cache, sizes = KvCache(device, Capacity(1, 1, 0, 16, dtype)), []
    for index, (kv_heads, dim) in enumerate(shapes):
        cache.add(attention_store(index, kv_heads, dim))
        sizes.append(cache.block_bytes - sum(sizes))
    cache.allocate(num_blocks)
    return cache, cache.memory.view(num_blocks, -1).split(sizes, dim=1)


def round_trip(device, cache, layers, ids):
    blocks = upload(device, torch.tensor(ids, dtype=torch.int32))
    data = upload(device, torch.randint(255, (len(ids), cache.block_bytes), dtype=torch.uint8))
    cache.scatter(blocks, data)
    assert torch.equal(torch.cat([layer[ids] for layer in layers], dim=1), data)
    out = device.empty(data.shape, torch.uint8)
    cache.gather(blocks.flip(0), out)
    assert torch.equal(out, data.flip(0))
    device.check_guards()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "fp8", "int8"])
@pytest.mark.parametrize("ids", [[], [0], [6, 2, 3]], ids=str)
def test_only_the_named_blocks_move(dtype, ids):
    device = PoisonedDevice()
    cache, layers = make_cache(device, dtype, 7, [(1, 10), (3, 80), (2, 64)])
    round_trip(device, cache, layers, ids)
    others = [block for block in range(7) if block not in ids]
    assert all((layer[others] == POISON).all() for layer in layers)


def test_blocks_beyond_32_bit_offsets():
    device, num_blocks = PoisonedDevice(), (1 << 33) // (2 * 8192) + 9  # in words, too
    cache, layers = make_cache(device, "float16", num_blocks, [(1, 128), (1, 128)])
    round_trip(device, cache, layers, [num_blocks - 1, 0, num_blocks // 2])


def test_a_buffer_of_the_wrong_shape_is_refused():
    device = PoisonedDevice()
    cache, _ = make_cache(device, "fp8", 2, [(1, 16)])
    with pytest.raises(ValueError, match="512 bytes"):
        cache.gather(upload(device, torch.zeros(2, dtype=torch.int32)), device.empty((1, 512), torch.uint8))
