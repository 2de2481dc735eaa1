import math
import os
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest

from greenroom.kv.index import PrefixIndex


class Model:
    """The same policy by brute force: no heap, and no lists of children."""

    def __init__(self):
        self.blocks, self.ghosts, self.kept = {}, {}, set()
        self.now = self.serial = self.hits = self.patience = 0

    def touch(self, block):
        self.serial += 1
        block.used_at, block.serial = self.now, self.serial
        boost = self.patience * math.log(block.uses * (1 + block.cost) / 2)
        block.worth = max(block.worth, self.now + boost)

    def use(self, chain, first):
        held = sum(key in self.blocks for key in chain)
        for block in (self.blocks[key] for key in chain[first:held]):
            self.hits += 1
            self.patience += (self.now - block.used_at - self.patience) / min(self.hits, 4 * len(self.blocks))
            block.uses += 1
            self.touch(block)
        return held

    def add(self, key, parent, size, cost):
        self.now += 1
        uses = 1 + self.ghosts.pop(key, 0)
        self.blocks[key] = SimpleNamespace(parent=parent, size=size, cost=cost, uses=uses, worth=0)
        self.touch(self.blocks[key])

    def evict(self, spared):
        leaves = self.blocks.keys() - {block.parent for block in self.blocks.values()} - {spared}
        if not leaves:
            return None
        key = min(leaves, key=lambda key: (key in self.kept, self.blocks[key].worth, self.blocks[key].serial))
        self.ghosts[key] = self.blocks.pop(key).uses
        self.ghosts = dict(list(self.ghosts.items())[-8 * max(len(self.blocks), 1) :])
        return key


def exercise(seed):
    """A key spells its path from the root. Returns every answer that has an order."""
    rng, index, model, answers = random.Random(seed), PrefixIndex(), Model(), []
    capacity = rng.choice([3, 20, 100])
    for _ in range(400):
        path = bytes(rng.choices(b"abc", [4, 2, 1], k=rng.randint(1, 6)))
        chain = [path[:end] for end in range(1, len(path) + 1)]
        action = rng.choices(["request", "remove", "keep", "release"], [20, 1, 1, 3])[0]
        if action == "request":
            first = rng.randint(0, 2)
            held = index.use(chain, first)
            assert held == model.use(chain, first)
            for key in chain[held:]:
                block = (key, key[:-1] or None, rng.randint(1, 3), 1 + len(key) / 2)
                index.add(*block)
                model.add(*block)
            spared = rng.choice([None, path])
            while index.used_bytes > capacity:
                answers.append(evicted := index.evict(spared))
                assert evicted == model.evict(spared)
                if evicted is None:
                    break
        elif action == "remove":
            root = rng.choice(chain)
            answers.append(removed := index.remove(root))
            assert sorted(removed) == sorted(key for key in model.blocks if key.startswith(root))
            for key in removed:
                del model.blocks[key]
                assert all(block.parent != key for block in model.blocks.values())
        elif action == "keep":
            index.retain(chain, [])
            model.kept.update(chain)
        else:
            index.retain([], sorted(model.kept))
            model.kept.clear()
        listed = {}
        for key, parent, *rest in index.entries():
            assert key in index and (parent is None or parent in listed)
            listed[key] = (parent, *rest)
        assert listed == {key: (b.parent, b.size, b.cost, b.uses) for key, b in model.blocks.items()}
        assert (len(index), index.used_bytes) == (len(listed), sum(b.size for b in model.blocks.values()))
    return answers, list(index.entries())


def drain(index):
    return list(iter(index.evict, None))


def warmed():
    """An empty index that has seen a block come back after a while."""
    index = PrefixIndex()
    for number in range(20):
        index.add(bytes([number]), None, 1)
    index.use([b"\0"])
    drain(index)
    return index


@pytest.mark.parametrize("seed", range(20))
def test_it_agrees_with_brute_force(seed):
    exercise(seed)


def test_another_process_gives_the_same_answers():
    code = f"import runpy; print(runpy.run_path({__file__!r})['exercise'](5))"
    env = os.environ | {"PYTHONHASHSEED": "1"}
    assert (
        subprocess.check_output([sys.executable, "-P", "-c", code], env=env, text=True) == f"{exercise(5)}\n"
    )


def test_a_costly_or_reused_block_outlasts_a_newer_one():
    index = warmed()
    index.add(b"costly", None, 1, cost=9)
    index.add(b"reused", None, 1)
    index.use([b"reused"])
    index.add(b"plain", None, 1)
    assert drain(index) == [b"plain", b"reused", b"costly"]


def test_uses_are_remembered_across_an_eviction():
    index = warmed()
    index.add(b"back", None, 1, uses=5)
    index.evict()
    index.add(b"back", None, 1)
    index.add(b"new", None, 1)
    assert drain(index) == [b"new", b"back"]


def test_a_once_popular_block_ages_out():
    index = warmed()
    index.add(b"popular", None, 1, cost=20, uses=10**6)
    for number in range(400):
        index.add(b"%d" % number, None, 1)
        index.evict()
    assert b"popular" not in index


def test_a_copy_from_its_entries_evicts_in_the_same_order():
    index, copy = warmed(), PrefixIndex()
    for name in (b"a", b"b", b"c"):
        index.add(name, None, 1)
        index.add(name * 2, name, 1)
    index.use([b"a", b"aa"])
    for entry in index.entries():
        copy.add(*entry)
    assert drain(copy) == drain(index) == [b"bb", b"b", b"cc", b"c", b"aa", b"a"]


def test_its_memory_is_bounded_by_what_it_holds():
    index = PrefixIndex()
    for number in range(3000):
        index.add(key := b"%d" % number, None, 1)
        for _ in range(3):
            index.use([key])
        if len(index) > 10:
            index.evict()
    assert len(index._heap) < 50 and len(index._ghosts) <= 80


def test_a_refused_add_changes_nothing():
    index = PrefixIndex()
    index.add(b"a", None, 1)
    with pytest.raises(ValueError):
        index.add(b"a", None, 1)
    with pytest.raises(KeyError):
        index.add(b"c", b"b", 1)
    assert index.used_bytes == 1 and drain(index) == [b"a"]
