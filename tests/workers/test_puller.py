"""A worker's pulls, on real threads and from real processes, and the marks on its model key."""

import gc
import queue
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from greenroom.transport.messages import BlocksPulled, CacheInfo, Losses, PullBlocks
from greenroom.transport.staging import Staging
from greenroom.workers.blocks import marked
from greenroom.workers.puller import Puller
from support.lender import LAYOUT, Lender, content, held, windows, write_key
from support.server import PATIENCE_S, wait_until
from support.serving import frozen


class Borrower:
    def __init__(self, key, node, layout=LAYOUT, mixed_numerics=False, lease_s=1e5):
        self.answers, self.threads = queue.SimpleQueue(), defaultdict(lambda: ThreadPoolExecutor(1))
        self.staging = Staging.create(layout, 4, node)
        own, losses = windows(key, node, lease_s=lease_s), Losses(mixed_numerics=mixed_numerics)
        self.puller = Puller(SimpleNamespace(run_side_job=self.run), self.staging, own, losses)

    def run(self, job, thread):
        self.threads[thread].submit(lambda: self.answers.put(job()))

    def pull(self, number, name, info, theirs, slot=0):
        self.puller.pull(PullBlocks(number, name, info, [theirs], [slot]))

    def answer(self):
        return self.answers.get(timeout=PATIENCE_S)

    def block(self, slot):
        return bytes(self.staging.views([slot])[0])


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    return write_key(tmp_path_factory.mktemp("key") / "key")


@pytest.fixture(scope="module")
def lender(key):
    with Lender(key) as lender:
        yield lender


def test_a_frozen_lender_holds_up_no_other_and_its_pulls_end_when_it_is_down(key, lender):
    borrower = Borrower(key, "b")
    with Lender(key) as slow:
        with frozen(slow.pid):
            borrower.pull(1, "slow", slow.info, 1, slot=1)
            borrower.pull(2, "slow", slow.info, 2, slot=2)
            borrower.pull(3, "quick", lender.info, 3)
            assert borrower.answer() == BlocksPulled(3, True) and borrower.block(0) == content(3)
            borrower.puller.peer_down("slow")
            assert [borrower.answer(), borrower.answer()] == [BlocksPulled(1, False), BlocksPulled(2, False)]
        borrower.pull(4, "slow", slow.info, 4)
        assert borrower.answer() == BlocksPulled(4, False)
        borrower.puller.peer_up("slow")
        borrower.pull(5, "slow", slow.info, 5)
        assert borrower.answer() == BlocksPulled(5, True) and borrower.block(0) == content(5)
    assert borrower.block(1) == borrower.block(2) == bytes(LAYOUT.size)


def test_pulls_behind_one_that_timed_out_do_not_each_wait(key, lender, caplog):
    borrower = Borrower(key, "b", lease_s=0.5)
    with frozen(lender.pid):
        for number in range(3):
            borrower.pull(number, "lender", lender.info, 0)
        assert [borrower.answer() for _ in range(3)] == [BlocksPulled(number, False) for number in range(3)]
    assert caplog.text.count("no answer in 0.5 s") == 1


@pytest.mark.parametrize("node", ["a", "b"])
def test_nothing_is_kept_of_a_lender_that_is_down(key, lender, node):
    gc.collect()  # or earlier tests' mappings might go in between
    borrower, after = Borrower(key, node), []
    for number in range(3):
        borrower.puller.peer_up("lender")
        borrower.pull(number, "lender", lender.info, number)
        assert borrower.answer().is_whole and borrower.block(0) == content(number)
        after.append(held())
        borrower.puller.peer_down("lender")
        wait_until(lambda: held()[0] < after[-1][0], 20)
    wait_until(lambda: held()[1] == after[0][1] - (node == "a"), 20)


@pytest.mark.parametrize(
    ("theirs", "slot", "changes", "reason"),
    [
        (99, 0, {}, "outside the staging memory"),
        (0, 99, {}, "outside the staging memory"),
        (0, 0, {"num_slots": 99}, "not of the size described"),
        (0, 0, {"node": "c", "endpoint": None}, "not served to this one"),
        (0, 0, {"node": "c", "endpoint": "nonsense"}, "cannot reach 'nonsense'"),
        (0, 0, {"layout": replace(LAYOUT, dtype="bfloat16")}, "another layout"),
    ],
)
def test_a_bad_pull_fails_with_its_reason_and_the_next_works(
    key, lender, caplog, theirs, slot, changes, reason
):
    borrower = Borrower(key, "a")
    borrower.pull(1, "lender", replace(lender.info, **changes), theirs, slot)
    assert borrower.answer() == BlocksPulled(1, False) and reason in caplog.text
    borrower.pull(2, "lender", lender.info, 1)
    assert borrower.answer() == BlocksPulled(2, True) and borrower.block(0) == content(1)


def test_with_mixed_numerics_a_pull_converts(key, lender):
    (layer,) = LAYOUT.layers
    wide = replace(LAYOUT, dtype="float32", layers=(replace(layer, size=2 * layer.size),))
    borrower = Borrower(key, "a", wide, mixed_numerics=True)
    borrower.pull(1, "lender", lender.info, 2)
    assert borrower.answer().is_whole
    theirs, ours = np.frombuffer(content(2), "<f2"), np.frombuffer(borrower.block(0), "<f4")
    assert np.array_equal(ours[np.isfinite(theirs)], theirs[np.isfinite(theirs)])


def test_only_mixed_numerics_gives_engines_a_common_key_and_it_is_no_exact_one():
    def keys(*losses):
        caches = [CacheInfo(1, 16, "", 1, key, weights_key=weights) for key, weights in identities]
        return [marked(cache, Losses(*losses), LAYOUT).model_key for cache in caches]

    identities = [(b"cpu", b"weights"), (b"gpu", b"weights"), (b"cpu'", b"other weights")]
    assert keys() == [b"cpu", b"gpu", b"cpu'"]
    cpu, gpu, other = keys(None, True)
    assert cpu == gpu != other
    lossy_cpu, lossy_gpu, _ = keys("gear", True)
    assert lossy_cpu == lossy_gpu and len({cpu, lossy_cpu, b"weights", *keys(), *keys("gear")}) == 9
