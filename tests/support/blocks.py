"""Chains of made-up KV blocks, for the tests of tiers."""

from blake3 import blake3

from greenroom.kv.tiers.tier import Block

SIZE = 64


def chain(name, length, size=SIZE):
    blocks, parent = [], None
    for index in range(length):
        key = blake3(f"{name} {index}".encode()).digest()
        blocks.append(Block(key, parent, blake3(key).digest(size)))
        parent = key
    return blocks


def keys(blocks):
    return [block.key for block in blocks]


def read(tier, blocks):
    """How many it reads, having checked their bytes."""
    targets = [bytearray(len(block.data)) for block in blocks]
    count = tier.read(keys(blocks), [memoryview(target) for target in targets])
    assert targets[:count] == [block.data for block in blocks[:count]]
    return count
