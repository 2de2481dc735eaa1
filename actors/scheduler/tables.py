"""The blocks that running sequences hold: in group 0 all of theirs, and in the other groups their tails."""

from greenroom.actors.scheduler.prefix_cache import PrefixCache
from greenroom.actors.scheduler.sequence import Sequence
from greenroom.spec.sizes import ceil_div
from greenroom.transport.messages import TableUpdate


class Tables:
    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self._pool = cache.pool
        self._size = cache.block_size
        self._lengths = cache.tails.lengths

    def fits(self, sequence: Sequence, hits: list[int]) -> bool:
        blocks = ceil_div(len(sequence.tokens), self._size)
        fresh = blocks - len(hits) + self._cache.tails.least_blocks(blocks)
        return fresh + self._pool.count_free(hits) <= self._pool.num_free

    def seat(self, sequence: Sequence, hits: list[int]) -> None:
        """Group 0 gets blocks for all its tokens, so that what is computed elsewhere has a place to go."""
        self.adopt(sequence, 0, hits)
        fresh = ceil_div(len(sequence.tokens), self._size) - len(hits)
        sequence.blocks += [self._pool.allocate() for _ in range(fresh)]
        if not self._lengths:
            sequence.room = len(sequence.blocks) * self._size

    def adopt(self, sequence: Sequence, first: int, hits: list[int]) -> None:
        """Cached blocks replace its own from `first` on. They must be what `find` has just given."""
        end = first + len(hits)
        self._pool.share(hits)
        self._pool.release(sequence.blocks[first:end])
        sequence.blocks[first:end] = hits
        sequence.num_blocks_sent = min(sequence.num_blocks_sent, first)
        if self._lengths:
            tail = self._pool.find(self._cache.tail_keys(sequence, end))
            self._pool.share(tail)
            self._drop(sequence, list(sequence.tail))
            sequence.tail = dict(zip(self._cache.tails.places(end), tail, strict=True))
            sequence.unsent_tail = sorted(sequence.tail)
            sequence.room = end * self._size
            sequence.marks.add(end)

    def cover(self, sequence: Sequence, end: int) -> int:
        """Gives it blocks for the positions before `end`, as far as free ones go. Returns how far that is."""
        if end > sequence.room:
            self.trim(sequence)
            while end > sequence.room and self._extend(sequence):
                pass
        return min(end, sequence.room)

    def trim(self, sequence: Sequence) -> None:
        """Gives back what no later step reads. It keeps enough to go on from its last whole block."""
        end, lengths = sequence.num_published, self._lengths
        self._drop(sequence, [place for place in sequence.tail if place[1] < end - lengths[place[0] - 1]])

    def updates(self, sequence: Sequence, slot: int) -> list[TableUpdate]:
        """What the worker has yet to hear. Its entries for blocks that were given back are never read."""
        sent, sequence.num_blocks_sent = sequence.num_blocks_sent, len(sequence.blocks)
        runs = {0: (sent, sequence.blocks[sent:])} if sent < len(sequence.blocks) else {}
        for group, index in sequence.unsent_tail:
            if (group, index) in sequence.tail:
                runs.setdefault(group, (index, []))[1].append(sequence.tail[group, index])
        sequence.unsent_tail = []
        return [TableUpdate(slot, group, first, blocks) for group, (first, blocks) in runs.items()]

    def release(self, sequence: Sequence) -> None:
        self._cache.keep_for_session(sequence)
        sequence.marks.add(sequence.num_published)
        self._drop(sequence, list(sequence.tail))
        self._pool.release(sequence.blocks)
        sequence.blocks, sequence.unsent_tail = [], []
        sequence.num_blocks_sent = sequence.room = 0

    def _extend(self, sequence: Sequence) -> bool:
        index = sequence.room // self._size
        is_last = index == len(sequence.blocks)
        if is_last + len(self._lengths) > self._pool.num_free:
            return False
        if is_last:
            sequence.blocks.append(self._pool.allocate())
        for group in range(1, 1 + len(self._lengths)):
            sequence.tail[group, index] = self._pool.allocate()
            sequence.unsent_tail.append((group, index))
        sequence.room += self._size
        return True

    def _drop(self, sequence: Sequence, places: list[tuple[int, int]]) -> None:
        for group, index in places:
            length = self._lengths[group - 1]
            is_spare = not any(index < mark <= index + length for mark in sequence.marks)
            self._pool.release([sequence.tail.pop((group, index))], is_spare)
