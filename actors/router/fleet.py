"""A model's engines as a whole: which may join, what they can serve together, and their sum of figures."""

import logging
from collections.abc import Callable, Collection, Iterator

from msgspec.structs import replace

from greenroom.actors.router.engine import IDLE, Engine
from greenroom.actors.router.route import Route
from greenroom.transport.messages import (
    Availability,
    CacheInfo,
    Directive,
    Edition,
    EngineRefused,
    EngineStats,
    EngineStatus,
)

log = logging.getLogger(__name__)

_WHOLE_POOL = 1 << 60  # shares are summed as integers, which do not drift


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
    for other in (other for other in others if other.status.generation == engine.status.generation):
        if difference := _difference(engine.status.cache, other.status.cache):
            return f"differs from {other.status.name!r}: {difference}"
    return None


class Fleet:
    """`declared` has the schedulers that the router's own topology names."""

    def __init__(
        self, declared: Collection[str], failover_timeout_s: float, send: Callable[[str, object], None]
    ) -> None:
        self._declared = set(declared)
        self.timeout_s = failover_timeout_s
        self._send = send
        self._last_cache: CacheInfo | None = None  # it stands while no engine serves
        self._generation, self._weights_key = 0, b""
        self._engines: dict[str, Engine] = {}  # by scheduler
        # Kept so that no output or request walks all the engines:
        self._serving: list[Engine] = []
        self._num_counted = self._num_running = self._num_waiting = self._num_leases = self._kv_usage = 0

    def follow(self, directive: Directive, pins: bool) -> None:
        """If it `pins`, an engine that restarts on files which have been overwritten is refused."""
        self._generation, self._last_cache = directive.edition.generation, self._last_cache or directive.cache
        self._weights_key = directive.weights_key if pins else b""
        for engine in self:  # it may have joined before this was known
            if engine.is_up and not engine.is_refused:
                self._admits(engine, [])

    def __iter__(self) -> Iterator[Engine]:
        return iter(self._engines.values())

    def __len__(self) -> int:
        return len(self._engines)

    def get(self, scheduler: str | None) -> Engine | None:
        return self._engines.get(scheduler or "")

    def join(self, status: EngineStatus, now: float) -> Engine:
        """It must agree with the others, also with one that has been gone only as long as a restart takes."""
        is_stranger = status.scheduler not in self._engines
        engine = self._engines.setdefault(status.scheduler, Engine(status, down_since=now))
        was_up, engine.status, engine.down_since = engine.is_up, status, None
        if was_up:
            return engine
        others = [other for other in self._accepted(now) if other is not engine]
        # After the router's own restart, the order in which engines come must not decide the answers.
        if is_stranger and self._is_declared(engine) and not any(map(self._is_declared, others)):
            others = [other for other in others if self._admits(other, [engine])]
        if self._admits(engine, others) and len(self) > 1:
            log.info("The engine %r has joined, with the role %s.", status.name, status.role)
        return engine

    def review(self, now: float) -> None:
        """An engine that is long gone keeps no other out, and is forgotten unless it is declared."""
        for engine in list(self):
            if self._is_lost(engine, now) and not self._is_declared(engine):
                del self._engines[engine.scheduler]
            elif engine.is_up and engine.is_refused and not self._refusal(engine, self._accepted(now)):
                engine.is_refused = False
                log.info("The engine %r has joined, as those that differ are gone.", engine.status.name)

    def recount(self) -> None:
        """Call this when an engine's state has changed."""
        for engine in self:
            engine.is_current = engine.status.generation == self._generation
        counted = [engine for engine in self if engine.is_up and not engine.is_refused]
        self._serving = [engine for engine in counted if engine.is_serving]
        self._num_counted = len(counted)
        self._num_running = self._num_waiting = self._num_leases = self._kv_usage = 0
        for engine in counted:
            if engine.stats is not IDLE:
                self._count(IDLE, engine.stats)
        if caches := [engine.status.cache for engine in self._serving]:
            shortest = min(caches, key=lambda cache: cache.max_model_len)
            self._last_cache = replace(shortest, num_blocks=sum(cache.num_blocks for cache in caches))

    def availability(self, edition: Edition) -> Availability:
        """With the shortest context among them, so that any engine can take over any request."""
        is_resting = edition.activity in ("asleep", "loading")  # as ordered, which is no ill health
        return Availability(self._last_cache, bool(self._serving) or is_resting, edition)

    def able(self, route: Route, but: Collection[Engine] = ()) -> list[Engine]:
        """Those that could finish it, or else those that could go on with it. Do not change the list."""
        submit, shortest = route.submit, self._last_cache
        fits_all = shortest and len(submit.token_ids) + submit.max_tokens <= shortest.max_model_len
        if fits_all and route.model_key is None and not (but or submit.scope.adapter):
            return self._serving
        engines = [engine for engine in self._serving if engine.suits(route) and engine not in but]
        # An engine may restart with a shorter context, which most answers would never have reached.
        return [each for each in engines if each.has_context(route, submit.max_tokens)] or engines

    def heard(self, engine: Engine, stats: EngineStats) -> None:
        if engine.is_up and not engine.is_refused:
            self._count(engine.stats, stats)
        engine.heard(stats)

    def _count(self, old: EngineStats, new: EngineStats) -> None:
        self._num_running += new.num_running - old.num_running
        self._num_waiting += new.num_waiting - old.num_waiting
        self._num_leases += new.num_leases - old.num_leases
        self._kv_usage += int(new.kv_usage * _WHOLE_POOL) - int(old.kv_usage * _WHOLE_POOL)

    def with_gauges(self, counts: EngineStats, num_unplaced: int) -> EngineStats:
        """One engine's counts, beside the state of all."""
        if not num_unplaced and self._num_counted == 1 and self._serving and self._serving[0].stats is counts:
            return counts
        return replace(
            counts,
            num_running=self._num_running,
            num_waiting=self._num_waiting + num_unplaced,
            kv_usage=self._kv_usage / _WHOLE_POOL / max(1, self._num_counted),
            num_leases=self._num_leases,
        )

    def _is_declared(self, engine: Engine) -> bool:
        return engine.scheduler in self._declared

    def _is_lost(self, engine: Engine, now: float) -> bool:
        return engine.down_since is not None and now >= engine.down_since + self.timeout_s

    def _accepted(self, now: float) -> list[Engine]:
        return [engine for engine in self if not engine.is_refused and not self._is_lost(engine, now)]

    def _refusal(self, engine: Engine, others: list[Engine]) -> str | None:
        status = engine.status
        if status.generation == self._generation and self._weights_key not in (b"", status.cache.weights_key):
            return "has other weights than this version had. Restore its files, or update the weights"
        return _refusal(engine, others)

    def _admits(self, engine: Engine, others: list[Engine]) -> bool:
        if reason := self._refusal(engine, others):
            log.error("Refused the engine %r, which %s.", engine.status.name, reason)
            self._send(engine.scheduler, EngineRefused(reason))
        engine.is_refused = bool(reason)
        return not reason
