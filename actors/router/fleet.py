"""A model's engines as a whole: which may join, what they can serve together, and their sum of figures."""

import logging
from collections.abc import Callable, Collection, Iterator

from msgspec.structs import replace

from greenroom.actors.router.engine import Engine
from greenroom.transport.messages import Availability, CacheInfo, EngineRefused, EngineStats, EngineStatus

log = logging.getLogger(__name__)


def _difference(new: CacheInfo, old: CacheInfo) -> str | None:
    if new.block_size != old.block_size:
        return f"its --block-size is {new.block_size}, not {old.block_size}"
    if new.model_key == old.model_key:
        return None
    if new.weights_key != old.weights_key:
        return "it has other weights, or another drafting head"
    if new.numerics != old.numerics:
        return (
            f"its numerics are {new.numerics!r}, not {old.numerics!r}, so their answers could differ. "
            "Set mixed_numerics = true in the topology to allow that"
        )
    return (
        "its KV blocks have other keys. Give both the same --kv-codec and mixed_numerics, "
        "and any head the same --draft-quantization"
    )


def _refusal(engine: Engine, others: list[Engine]) -> str | None:
    for other in others:
        if difference := _difference(engine.status.cache, other.status.cache):
            return f"differs from {other.status.name!r}: {difference}"
    return None


class Fleet:
    """`declared` has the schedulers that the router's own topology names."""

    def __init__(
        self, declared: Collection[str], failover_timeout_s: float, send: Callable[[str, object], None]
    ) -> None:
        self._declared = declared
        self._timeout_s = failover_timeout_s
        self._send = send
        self._last_cache: CacheInfo | None = None  # it stands while no engine serves
        self._engines: dict[str, Engine] = {}  # by scheduler

    def __iter__(self) -> Iterator[Engine]:
        return iter(self._engines.values())

    def __len__(self) -> int:
        return len(self._engines)

    def get(self, scheduler: str | None) -> Engine | None:
        return self._engines.get(scheduler or "")

    def join(self, status: EngineStatus, now: float) -> None:
        """It must agree with the others, also with one that has been gone only as long as a restart takes."""
        is_stranger = status.scheduler not in self._engines
        engine = self._engines.setdefault(status.scheduler, Engine(status, down_since=now))
        was_up, engine.status, engine.down_since = engine.is_up, status, None
        if was_up:
            return
        others = [other for other in self._accepted(now) if other is not engine]
        # After the router's own restart, the order in which engines come must not decide the answers.
        if is_stranger and self._is_declared(engine) and not any(map(self._is_declared, others)):
            others = [other for other in others if self._admits(other, [engine])]
        if self._admits(engine, others) and len(self) > 1:
            log.info("The engine %r has joined, with the role %s.", status.name, status.role)

    def review(self, now: float) -> None:
        """An engine that is long gone keeps no other out, and is forgotten unless it is declared."""
        for engine in list(self):
            if self._is_lost(engine, now) and not self._is_declared(engine):
                del self._engines[engine.scheduler]
            elif engine.is_up and engine.is_refused and not _refusal(engine, self._accepted(now)):
                engine.is_refused = False
                log.info("The engine %r has joined, as those that differ are gone.", engine.status.name)

    def availability(self) -> Availability:
        """With the shortest context among them, so that any engine can take over any request."""
        if caches := [engine.status.cache for engine in self if engine.is_serving]:
            shortest = min(caches, key=lambda cache: cache.max_model_len)
            self._last_cache = replace(shortest, num_blocks=sum(cache.num_blocks for cache in caches))
        return Availability(self._last_cache, bool(caches))

    def with_gauges(self, counts: EngineStats, num_unplaced: int) -> EngineStats:
        """One engine's counts, beside the state of all."""
        up = [engine.stats for engine in self if engine.is_up and not engine.is_refused]
        if not num_unplaced and len(up) == 1 and up[0] is counts:
            return counts
        return replace(
            counts,
            num_running=sum(stats.num_running for stats in up),
            num_waiting=sum(stats.num_waiting for stats in up) + num_unplaced,
            kv_usage=sum(stats.kv_usage for stats in up) / max(1, len(up)),
            num_leases=sum(stats.num_leases for stats in up),
        )

    def _is_declared(self, engine: Engine) -> bool:
        return engine.scheduler in self._declared

    def _is_lost(self, engine: Engine, now: float) -> bool:
        return engine.down_since is not None and now >= engine.down_since + self._timeout_s

    def _accepted(self, now: float) -> list[Engine]:
        return [engine for engine in self if not engine.is_refused and not self._is_lost(engine, now)]

    def _admits(self, engine: Engine, others: list[Engine]) -> bool:
        if reason := _refusal(engine, others):
            log.error("Refused the engine %r, which %s.", engine.status.name, reason)
            self._send(engine.scheduler, EngineRefused(reason))
        engine.is_refused = bool(reason)
        return not reason
