"""The pool as sequences see it: which of their blocks it holds, and what it keeps for their sessions."""

import time

from greenroom.actors.scheduler.sequence import Sequence
from greenroom.kv.events import DEVICE, EventLog
from greenroom.kv.feed import BlockFeed
from greenroom.kv.keys import BlockKey
from greenroom.kv.pool import BlockPool
from greenroom.kv.retention import Retention
from greenroom.spec.options import SessionOptions
from greenroom.transport.messages import CacheInfo


class PrefixCache:
    def __init__(
        self, cache: CacheInfo, enabled: bool, sessions: SessionOptions, events: EventLog | None
    ) -> None:
        self.pool = BlockPool(cache.num_blocks, self._evicted)
        self.feed: BlockFeed | None = None  # while the router listens
        self.block_size = cache.block_size
        self._enabled = enabled
        self._events = events
        self._ttl_s = sessions.ttl_s
        self._retention = Retention(int(sessions.quota * cache.num_blocks), self.pool.retain)

    def reusable_blocks(self, sequence: Sequence) -> int:
        return sequence.first_output_position // self.block_size if self._enabled else 0

    def find(self, sequence: Sequence, first: int = 0) -> list[int]:
        """The cached blocks that can stand in for its own, from its block `first` on."""
        return self.pool.find(sequence.keys(first, self.reusable_blocks(sequence), self.block_size))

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
            self._events.stored(DEVICE, keys, parent, sequence.tokens[first * size : end * size])

    def release(self, sequence: Sequence) -> None:
        if (session := sequence.session) and self._enabled:
            until = time.monotonic() + (self._ttl_s if session.ttl_s is None else session.ttl_s)
            chain = sequence.keys(0, sequence.num_published, self.block_size)
            self._retention.keep(sequence.scope.tenant, (sequence.scope.salt, session.key), chain, until)
        self.pool.release(sequence.blocks)

    def expire_sessions(self) -> None:
        self._retention.expire(time.monotonic())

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
