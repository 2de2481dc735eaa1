"""The pool as sequences see it: which of their blocks it holds, and what it keeps for their sessions."""

from greenroom.actors.scheduler.sequence import Sequence
from greenroom.kv.events import DEVICE, EventLog
from greenroom.kv.feed import BlockFeed
from greenroom.kv.keys import BlockKey, tail_key, tail_keys
from greenroom.kv.pool import BlockPool
from greenroom.kv.retention import Retention
from greenroom.spec import clock
from greenroom.spec.options import SessionOptions
from greenroom.transport.messages import CacheInfo, Scope


class PrefixCache:
    def __init__(
        self, cache: CacheInfo, enabled: bool, sessions: SessionOptions, events: EventLog | None
    ) -> None:
        self.pool = BlockPool(cache.num_blocks, self._evicted)
        self.feed: BlockFeed | None = None  # while the router listens
        self.block_size = cache.block_size
        self.tails = cache.tails
        self._enabled = enabled
        self._events = events
        self._ttl_s = sessions.ttl_s
        self._retention = Retention(int(sessions.quota * cache.num_blocks), self.pool.retain)

    def reusable_blocks(self, sequence: Sequence) -> int:
        return sequence.reusable_tokens // self.block_size if self._enabled else 0

    def prompt_mark(self, sequence: Sequence) -> int:
        """The blocks that the same prompt would reuse."""
        return max(0, sequence.prompt_length - max(1, sequence.voters)) // self.block_size

    def held(self, sequence: Sequence, first: int = 0) -> list[int]:
        """Its cached blocks in group 0, from its block `first` on."""
        return self.pool.find(sequence.keys(first, self.reusable_blocks(sequence), self.block_size))

    def find(self, sequence: Sequence, first: int = 0) -> list[int]:
        """Of those, the ones that can stand in for its own: as far as the last whose tail is cached too."""
        hits = self.held(sequence, first)
        if not self.tails.lengths:
            return hits
        end = self.last_tail(sequence, first, first + len(hits))
        if end < first + len(hits):  # others have come this way, so more may
            sequence.marks.add(first + len(hits))
        return hits[: end - first]

    def last_tail(self, sequence: Sequence, first: int, end: int) -> int:
        """The most blocks, from `first` to `end`, after which its tail is in the pool. Or else `first`."""
        keys, lengths = sequence.keys(0, end, self.block_size), self.tails.lengths
        while end > first:
            gaps = (
                index
                for group, length in enumerate(lengths, 1)
                for index in range(max(0, end - length), end)
                if tail_key(keys[index], group) not in self.pool
            )
            if (gap := next(gaps, None)) is None:
                return end
            end = gap  # every end between would need that block too
        return first

    def tail_keys(self, sequence: Sequence, end: int) -> list[BlockKey]:
        return tail_keys(sequence.keys(0, end, self.block_size), self.tails) if self.tails.lengths else []

    def publish(self, sequence: Sequence, first: int, blocks: list[int]) -> None:
        """They hold its blocks from `first` on, or will before any later step runs."""
        if not self._enabled:
            return
        size, end = self.block_size, first + len(blocks)
        keys = sequence.keys(first, end, size)
        for block, key in zip(blocks, keys, strict=True):
            self.pool.publish(block, key)
        if self.feed:
            self.feed.stored(DEVICE, keys)
        if self._events:
            parent = sequence.keys(first - 1, first, size)[0] if first else None
            tokens = sequence.tokens[first * size : end * size]
            self._events.stored(DEVICE, keys, parent, tokens, sequence.scope.adapter)

    def publish_tail(self, sequence: Sequence, first: int, end: int) -> None:
        """Listeners are not told: they follow group 0."""
        if self._enabled:
            for index, key in enumerate(sequence.keys(first, end, self.block_size), first):
                for group in range(1, 1 + len(self.tails.lengths)):
                    self.pool.publish(sequence.tail[group, index], tail_key(key, group))

    def keep_for_session(self, sequence: Sequence) -> None:
        if (session := sequence.session) and self._enabled:
            until = clock.now() + (self._ttl_s if session.ttl_s is None else session.ttl_s)
            chain = sequence.keys(0, sequence.num_published, self.block_size)
            # The next turn follows the answer, or else the prompt, if a template rewrites the answer.
            for end in {sequence.num_published, min(sequence.num_published, self.prompt_mark(sequence))}:
                chain = list(dict.fromkeys([*chain, *self.tail_keys(sequence, end)]))
            self._retention.keep(sequence.scope.tenant, (sequence.scope.salt, session.key), chain, until)

    def end_session(self, scope: Scope, key: str) -> None:
        self._retention.end(scope.tenant, (scope.salt, key))

    def expire_sessions(self) -> None:
        self._retention.expire(clock.now())

    def follow(self, feed: BlockFeed) -> None:
        self.feed = feed
        feed.start({DEVICE: self.pool.keys})

    def flush_events(self) -> None:
        for listener in (self.feed, self._events):
            if listener:
                listener.flush()

    def _evicted(self, key: BlockKey) -> None:
        for listener in (self.feed, self._events):
            if listener:
                listener.removed(DEVICE, [key])
