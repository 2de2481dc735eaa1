"""The offloader keeps KV blocks in the tiers, by key. It outlives the engine, and the engine does without it.

Its handlers only decide. Whatever touches a tier or a block's bytes is a job, so nothing waits on a slow one.
"""

import logging
import time
from dataclasses import dataclass
from functools import partial

from greenroom.actors.offloader.level import Done, Level
from greenroom.actors.offloader.passage import Passage, reuse_freed_memory
from greenroom.kv.keys import BlockKey
from greenroom.kv.retention import Retention
from greenroom.kv.tiers import open_tiers
from greenroom.kv.tiers.tier import Block, RecordsModels
from greenroom.spec.options import Deployment
from greenroom.spec.sizes import format_size
from greenroom.spec.topology import SUPERVISOR
from greenroom.transport.actor import Actor, PeerDown, Runtime
from greenroom.transport.messages import (
    Drain,
    Drained,
    Fetch,
    Fetched,
    Offer,
    OpenTiers,
    Store,
    Stored,
    TierChange,
    TierReport,
    Wanted,
)

log = logging.getLogger(__name__)

_POLL_S = 0.5  # for the tiers to say what they lack of a chain. One that takes longer goes without it
_DRAIN_POLL_S = 0.02
_UNKNOWN_CAPACITY = 20 * 10**9  # of a store that bounds itself, for sessions' quotas


@dataclass(eq=False)
class Poll:
    offer: Offer
    first_wanted: int
    unanswered: int
    is_open: bool = True


class Offloader(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        topology = deployment.topology
        self._scheduler, self._gateway = topology.peer(runtime.name, "scheduler"), topology.gateway
        self._model_name = topology.actors[runtime.name].model
        self._model = model = deployment.model_of(runtime.name)
        self._levels = [
            Level(name, tier, runtime, model.tiers.read_timeout_s, is_cold=name != "ram")
            for name, tier in open_tiers(model.tiers).items()
        ]
        reuse_freed_memory()
        self._retentions: dict[Level, Retention] = {}
        self._passage: Passage | None = None  # to the present engine

    def handle(self, message: object) -> None:
        match message:
            case Done(then):
                then()
            case OpenTiers():
                self._open(message)
            case Fetch():
                self._fetch(message, self._passage, 0, self._levels)
            case Offer():
                self._poll(message)
            case Poll():
                self._close(message)
            case Store():
                self._store(message)
            case PeerDown(self._scheduler):
                self._passage = None
            case Drain() if any(level.num_queued for level in self._levels):
                self.post(message, _DRAIN_POLL_S)
            case Drain():
                self.send(SUPERVISOR, Drained())

    def _open(self, opening: OpenTiers) -> None:
        try:
            self._passage = passage = Passage(opening.staging, self._model)
        except OSError as error:
            self._passage = None
            log.warning("Cannot share memory with the worker, so the KV tiers are not used: %s", error)
            return
        for level in self._levels:
            tier = level.tier
            if level not in self._retentions:
                capacity = tier.capacity_bytes or _UNKNOWN_CAPACITY
                quota = int(self._model.sessions.quota * capacity / passage.stored_size(level))
                self._retentions[level] = Retention(quota, level.retain)
                self._describe(level, passage.stored_size(level))
            level.run("use", partial(tier.use, [], 0), lambda *_, level=level: self._report(level))
            if isinstance(tier, RecordsModels):
                note = partial(tier.note_model, opening.model_key, self._model.checkpoint.path)
                level.run("write", note, partial(self._explain_misses, level))

    def _describe(self, level: Level, block_bytes: int) -> None:
        capacity, block = level.tier.capacity_bytes, format_size(block_bytes)
        if capacity is None:
            log.info("KV tier %s: blocks of %s", level.name, block)
        elif capacity < block_bytes:
            log.warning(
                "KV tier %s: %s holds no block of %s. Raise its size.",
                level.name,
                format_size(capacity),
                block,
            )
        else:
            tokens = capacity // block_bytes * self._model.batch.block_size
            log.info("KV tier %s: %s, for about %s tokens", level.name, format_size(capacity), f"{tokens:,}")

    def _explain_misses(self, level: Level, others: list[str] | None, seconds: float) -> None:
        if self._model.checkpoint.path in (others or ()) and level.tier.used_bytes:
            log.warning(
                "The %s tier has been used for %r with other weights or numerics, whose blocks miss.",
                level.name,
                self._model.checkpoint.path,
            )

    def _fetch(self, fetch: Fetch, passage: Passage | None, found: int, levels: list[Level]) -> None:
        """Each tier goes on from where the quicker ones ended."""
        left, size = len(fetch.keys) - found, self._model.batch.block_size
        if not (passage and left and levels):
            self.send(self._scheduler, Fetched(fetch.number, found))
            return
        level, *slower = levels

        def go_on(count: int | None, seconds: float) -> None:
            level.speed.observe(count, seconds, time.monotonic())
            count = count or 0
            self._fetch(fetch, passage, found + count, slower)
            read_bytes = count * passage.stored_size(level)
            self._report(level, queries=left * size, hits=count * size, read_bytes=read_bytes, read_s=seconds)

        if not level.can_read():
            self._fetch(fetch, passage, found, slower)
        elif level.speed.is_slower_than(fetch.recompute_s, left, time.monotonic()):
            self._fetch(fetch, passage, found, slower)
            self._report(level, skipped_reads=1)
        else:
            level.run("read", partial(passage.read, level, fetch.keys[found:], fetch.slots[found:]), go_on)

    def _poll(self, offer: Offer) -> None:
        now = time.monotonic()
        for level, retention in self._retentions.items():
            retention.expire(now)
            if session := offer.session:
                until = now + (self._model.sessions.ttl_s if session.ttl_s is None else session.ttl_s)
                retention.keep(offer.scope.tenant, (offer.scope.salt, session.key), offer.chain, until)
            level.tell_retained()
        asked = [level for level in self._levels if level.can_take("use")]
        poll = Poll(offer, len(offer.chain), len(asked))
        for level in self._levels:
            if level in asked:
                level.run(
                    "use", partial(level.tier.use, offer.chain, offer.first), partial(self._hear, poll, level)
                )
            else:
                self._report(level, dropped_blocks=max(0, len(offer.chain) - offer.first))
        self.post(poll, _POLL_S if asked else 0)

    def _hear(self, poll: Poll, level: Level, held: int | None, seconds: float) -> None:
        chain = poll.offer.chain
        if held is not None and poll.is_open and level.can_take("write", size=1):
            level.want(chain[held:])
            poll.first_wanted = min(poll.first_wanted, held)
        elif held != len(chain):
            self._report(level, dropped_blocks=max(0, len(chain) - max(held or 0, poll.offer.first)))
        poll.unanswered -= 1
        if not poll.unanswered:
            self._close(poll)

    def _close(self, poll: Poll) -> None:
        if poll.is_open:
            poll.is_open = False
            self.send(self._scheduler, Wanted(poll.offer.number, poll.first_wanted))

    def _store(self, store: Store) -> None:
        def hand_out(passage: Passage, blocks: list[Block]) -> None:
            self.send(self._scheduler, Stored(store.number))
            for level in self._levels:
                own = [block for block in blocks if level.claim(block.key)]
                for first in range(0, len(own), passage.blocks_at_once):
                    self._write(passage, level, own[first : first + passage.blocks_at_once])

        if passage := self._passage:
            self.run_job(lambda: Done(partial(hand_out, passage, passage.take(store))))
        else:
            self.send(self._scheduler, Stored(store.number))

    def _write(self, passage: Passage, level: Level, blocks: list[Block]) -> None:
        def written(change: tuple[list[BlockKey], list[BlockKey]] | None, seconds: float) -> None:
            if change is None:
                self._report(level, dropped_blocks=len(blocks))
                return
            self._report(level, written_bytes=len(change[0]) * passage.stored_size(level), write_s=seconds)
            if self._model.kv_events:
                self.send(self._scheduler, TierChange(level.name, *change))

        size = sum(len(block.data) for block in blocks)
        if level.can_take("write", size):
            level.run(
                "write", lambda: (passage.write(level, blocks), level.tier.take_removed()), written, size
            )
        else:
            written(None, 0.0)

    def _report(self, level: Level, **counts: float) -> None:
        counts["errors"], level.num_errors = level.num_errors, 0
        report = TierReport(self._model_name, level.name, level.tier.used_bytes, counts, self.runtime.name)
        self.send(self._gateway, report)
