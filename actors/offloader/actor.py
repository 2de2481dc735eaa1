"""The offloader keeps KV blocks in the tiers, by key. It outlives its engines, and they do without it.

Its handlers only decide. Whatever touches a tier or a block's bytes is a job, so nothing waits on a slow one.
A block's key covers its model's key, so engines find each other's blocks only where those are equal.
"""

import logging
import time
from functools import partial

from greenroom.actors.offloader.fetching import Fetching
from greenroom.actors.offloader.level import Done, Level
from greenroom.actors.offloader.passage import Passage, reuse_freed_memory
from greenroom.actors.offloader.storing import Storing
from greenroom.kv.feed import BlockFeed
from greenroom.kv.keys import BlockKey
from greenroom.kv.retention import Retention
from greenroom.kv.tiers import open_tiers
from greenroom.kv.tiers.tier import ListsKeys, RecordsModels
from greenroom.spec.options import Deployment
from greenroom.spec.sizes import format_size
from greenroom.transport.actor import Actor, PeerDown, Runtime
from greenroom.transport.messages import (
    Drained,
    EndSession,
    Fetch,
    Fetched,
    FlushTiers,
    ListBlocks,
    Offer,
    OpenTiers,
    Store,
    Stored,
    TierChange,
    TierReport,
    Wanted,
)
from greenroom.transport.windows import Windows

log = logging.getLogger(__name__)

_UNKNOWN_CAPACITY = 20 * 10**9  # of a store that bounds itself, for sessions' quotas


class Offloader(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        topology = deployment.topology
        self._router, self._gateway = topology.peer(runtime.name, "router"), topology.gateway
        self._model_name = topology.actors[runtime.name].model
        self._model = model = deployment.model_of(runtime.name)
        self._levels = [
            Level(name, tier, runtime, model.tiers.read_timeout_s, self._report, is_cold=name != "ram")
            for name, tier in open_tiers(model.tiers).items()
        ]
        reuse_freed_memory()
        self._windows = Windows(deployment, runtime.name)
        self._storing = Storing(runtime, self._levels, model.tiers.read_timeout_s, self._announce)
        self._feed = BlockFeed(runtime.name, partial(self.send, self._router))
        # A tier that cannot say what it has lost would fill the router's index for ever.
        self._listed = {level.name: level.tier for level in self._levels if isinstance(level.tier, ListsKeys)}
        self._retentions: dict[Level, Retention] = {}
        self._passages: dict[str, Passage] = {}  # by scheduler
        self._first_key: bytes | None = None

    def handle(self, message: object) -> None:
        match message:
            case Done(then):
                then()
            case OpenTiers():
                self._open(message)
            case Fetch(scheduler) if scheduler in self._passages:
                Fetching(message, self._passages[scheduler]).ask(self._levels)
            case Fetch(scheduler, number):
                self.send(scheduler, Fetched(number, 0))
            case Offer(scheduler) if scheduler in self._passages:
                self._keep_sessions(message, self._passages[scheduler])
                self._storing.poll(message)
            case Offer(scheduler, number, chain):
                self.send(scheduler, Wanted(number, len(chain)))
            case Store(scheduler) if scheduler in self._passages:
                self._storing.store(message, self._passages[scheduler])
            case Store(scheduler, number):
                self.send(scheduler, Stored(number))
            case EndSession(scope, key):
                for retention in self._retentions.values():
                    for model_key in {passage.model_key for passage in self._passages.values()}:
                        retention.end(scope.tenant, (model_key, scope.salt, key))
            case FlushTiers(scheduler):
                self._flush(scheduler, self._levels)
            case ListBlocks():
                self._list()
            case PeerDown(self._router):
                self._feed.stop()
            case PeerDown(name):
                self._close(name)

    def _open(self, opening: OpenTiers) -> None:
        self._close(opening.scheduler)
        try:
            window = self._windows.open_writable(opening.staging, opening.epoch)
        except OSError as error:
            log.warning("Cannot reach the memory of %s, so it has no KV tiers: %s", opening.scheduler, error)
            return
        self._passages[opening.scheduler] = passage = Passage(self.runtime, opening, window, self._model)
        if self._first_key is None:
            self._first_key = opening.model_key
        # Weights that an update brought are not those of the path, and are expected to miss.
        is_from_path = not self._model.generation and opening.model_key == self._first_key
        for level in self._levels:
            tier = level.tier
            if level not in self._retentions:
                capacity = tier.capacity_bytes or _UNKNOWN_CAPACITY
                quota = int(self._model.sessions.quota * capacity / passage.stored_size(level))
                self._retentions[level] = Retention(quota, level.retain)
                self._describe(level, passage.stored_size(level), passage.block_size)
            level.run("use", partial(tier.use, [], 0), lambda *_, level=level: level.report())
            if is_from_path and isinstance(tier, RecordsModels):
                note = partial(tier.note_model, opening.model_key, self._model.checkpoint.path)
                level.run("write", note, partial(self._explain_misses, level))

    def _close(self, scheduler: str) -> None:
        if passage := self._passages.pop(scheduler, None):
            passage.close()

    def _describe(self, level: Level, block_bytes: int, block_size: int) -> None:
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
            tokens = capacity // block_bytes * block_size
            log.info("KV tier %s: %s, for about %s tokens", level.name, format_size(capacity), f"{tokens:,}")

    def _explain_misses(self, level: Level, others: list[str] | None, seconds: float) -> None:
        if self._model.checkpoint.path in (others or ()) and level.tier.used_bytes:
            log.warning(
                "The %s tier has been used for %r with other weights or numerics, whose blocks miss.",
                level.name,
                self._model.checkpoint.path,
            )

    def _keep_sessions(self, offer: Offer, passage: Passage) -> None:
        now = time.monotonic()
        for level, retention in self._retentions.items():
            retention.expire(now)
            if session := offer.session:
                until = now + (self._model.sessions.ttl_s if session.ttl_s is None else session.ttl_s)
                name = (passage.model_key, offer.scope.salt, session.key)
                retention.keep(offer.scope.tenant, name, offer.chain, until)
            level.tell_retained()

    def _flush(self, asker: str, levels: list[Level]) -> None:
        """It waits its turn behind each tier's writes, and not for idleness: other engines go on writing."""
        if levels:
            levels[0].run("wait", lambda: None, lambda *_: self._flush(asker, levels[1:]))
        else:
            self.send(asker, Drained())

    def _list(self) -> None:
        """A tier is listed in its turn among the writes, so the router hears of all in their true order."""

        def tell(place: str, keys: list[BlockKey] | None, seconds: float) -> None:
            self._feed.stored(place, keys or [])
            self._feed.flush()

        self._feed.start({})
        for level in self._levels:
            if tier := self._listed.get(level.name):
                level.run("use", tier.keys, partial(tell, level.name))

    def _announce(self, writer: Passage, change: TierChange) -> None:
        if self._model.kv_events:
            writer.tell(change)
        if change.tier in self._listed:
            self._feed.stored(change.tier, change.stored)
            self._feed.removed(change.tier, change.removed)
            self._feed.flush()

    def _report(self, level: Level, counts: dict[str, float]) -> None:
        report = TierReport(self._model_name, level.name, level.tier.used_bytes, counts, self.runtime.name)
        self.send(self._gateway, report)
