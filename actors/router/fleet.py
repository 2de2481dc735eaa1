"""A model's engines as a whole: which may join, what they can serve together, and their sum of figures."""

import logging
from collections.abc import Iterator

from msgspec.structs import replace

from greenroom.actors.router.engine import Engine
from greenroom.transport.messages import Availability, CacheInfo, EngineStats, EngineStatus

log = logging.getLogger(__name__)


def _difference(new: CacheInfo, old: CacheInfo) -> str | None:
    if new.block_size != old.block_size:
        return f"its --block-size is {new.block_size}, not {old.block_size}"
    if new.model_key == old.model_key:
        return None
    if new.weights_key != old.weights_key:
        return "it has other weights"
    if new.numerics != old.numerics:
        return (
            f"its numerics are {new.numerics!r}, not {old.numerics!r}, so their answers could differ. "
            "Set mixed_numerics = true in the topology to allow that"
        )
    return "its KV blocks have other keys. Give both the same --kv-codec and mixed_numerics"


class Fleet:
    def __init__(self, failover_timeout_s: float) -> None:
        self._timeout_s = failover_timeout_s
        self._engines: dict[str, Engine] = {}  # by scheduler

    def __iter__(self) -> Iterator[Engine]:
        return iter(self._engines.values())

    def __len__(self) -> int:
        return len(self._engines)

    def get(self, scheduler: str | None) -> Engine | None:
        return self._engines.get(scheduler or "")

    def join(self, status: EngineStatus, now: float) -> None:
        """It must agree with the others, also with one that has been gone only as long as a restart takes."""
        engine = self._engines.setdefault(status.scheduler, Engine(status, down_since=now))
        was_up, engine.status, engine.down_since = engine.is_up, status, None
        if was_up:
            return
        engine.is_refused = False
        for other in self:
            is_missed = other.down_since is None or now - other.down_since <= self._timeout_s
            if not other.is_refused and is_missed and (why := _difference(status.cache, other.status.cache)):
                log.error(
                    "Refused the engine %r, which differs from %r: %s.", status.name, other.status.name, why
                )
                engine.is_refused = True
                return
        if len(self) > 1:
            log.info("The engine %r has joined, with the role %s.", status.name, status.role)

    def availability(self) -> Availability:
        """With the shortest context among them, so that any engine can take over any request."""
        serving = [engine for engine in self if engine.is_serving]
        caches = [engine.status.cache for engine in serving or self if not engine.is_refused]
        return Availability(min(caches, key=lambda cache: cache.max_model_len, default=None), bool(serving))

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
