"""One tier as the offloader runs it: on its own threads, with a bounded queue, and shunned while it fails."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

from greenroom.actors.offloader.read_speed import ReadSpeed
from greenroom.kv.keys import BlockKey
from greenroom.kv.tiers.tier import Tier, TierError
from greenroom.transport.actor import Runtime

log = logging.getLogger(__name__)

MOST_QUEUED_BYTES = 256 << 20
MOST_QUEUED_JOBS = 1024
_MOST_WANTED = 1 << 16
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 30.0

Kind = Literal["read", "use", "write", "retain", "wait"]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Done:
    """A job or a wait has ended. Calling `then` on the actor's own turn takes its result."""

    then: Callable[[], None]


class Level:
    def __init__(
        self,
        name: str,
        tier: Tier,
        runtime: Runtime,
        timeout_s: float,
        report: Callable[["Level", dict[str, float]], None],
        is_cold: bool,
    ) -> None:
        self.name = name
        self.tier = tier
        self.is_cold = is_cold  # its blocks go through the codec, if there is one
        self.num_queued = 0  # jobs other than reads
        self.speed = ReadSpeed(timeout_s)
        self._run = runtime.run_side_job
        self._timeout_s = timeout_s
        self._report = report
        self._num_errors = 0  # since the last report
        self._queued_bytes = 0
        self._wanted: OrderedDict[BlockKey, None] = OrderedDict()
        self._untold: dict[BlockKey, bool] = {}  # whether each is kept, where the tier believes otherwise
        self._reads_began: list[float] = []
        # After a failure, no request waits on it again until a job behind the steps has worked.
        self._answers = True
        self._paused_until: dict[Kind, float] = {"use": 0.0, "write": 0.0}
        self._pauses_s: dict[Kind, float] = {}

    def report(self, **counts: float) -> None:
        counts["errors"], self._num_errors = self._num_errors, 0
        self._report(self, counts)

    def can_read(self) -> bool:
        is_stuck = bool(self._reads_began) and time.monotonic() - self._reads_began[0] > self._timeout_s
        return self._answers and not is_stuck

    def can_take(self, kind: Kind, size: int = 0) -> bool:
        has_room = self._queued_bytes < MOST_QUEUED_BYTES or not size
        return (
            has_room and self.num_queued < MOST_QUEUED_JOBS and time.monotonic() >= self._paused_until[kind]
        )

    def want(self, keys: list[BlockKey]) -> None:
        self._wanted |= dict.fromkeys(keys)
        while len(self._wanted) > _MOST_WANTED:
            self._wanted.popitem(last=False)

    def claim(self, key: BlockKey) -> bool:
        """Whether it asked for this block, which it now gets or loses."""
        return self._wanted.pop(key, False) is None

    def retain(self, kept: list[BlockKey], released: list[BlockKey]) -> None:
        """A change cancels its opposite, so the quotas bound what waits for a stuck tier."""
        for keys, is_kept in ((kept, True), (released, False)):
            for key in keys:
                if self._untold.pop(key, is_kept) == is_kept:
                    self._untold[key] = is_kept

    def tell_retained(self) -> None:
        if self._untold and self.can_take("use"):
            untold, self._untold = self._untold, {}
            kept = [key for key, is_kept in untold.items() if is_kept]
            released = [key for key, is_kept in untold.items() if not is_kept]
            self.run("retain", partial(self.tier.retain, kept, released), lambda *_: None)

    def run(
        self,
        kind: Kind,
        job: Callable[[], Result],
        then: Callable[[Result | None, float], None],
        size: int = 0,
    ) -> None:
        """`then` gets the job's result, or None if the tier failed, and its seconds."""
        if kind == "read":
            self._reads_began.append(time.monotonic())
        else:
            self.num_queued += 1
            self._queued_bytes += size

        def attempt() -> Done:
            began = time.perf_counter()
            try:
                outcome: Any = job()
            except (TierError, OSError) as error:
                outcome = TierError(error)
            except Exception as error:  # ending the host would use up the restarts, and so end the server
                log.exception("Unexpected error in the %s tier", self.name)
                outcome = TierError(type(error).__name__)
            return Done(partial(self._finish, kind, size, then, outcome, time.perf_counter() - began))

        self._run(attempt, f"{self.name}-{'reads' if kind == 'read' else 'writes'}")

    def _finish(
        self, kind: Kind, size: int, then: Callable[[Any, float], None], outcome: object, seconds: float
    ) -> None:
        if kind == "read":
            del self._reads_began[0]
        else:
            self.num_queued -= 1
            self._queued_bytes -= size
        if isinstance(outcome, TierError):
            self._fail(kind, outcome)
            outcome = None
        elif kind in ("use", "write"):  # a tier may retain without touching its store
            self._answers = True
            if self._pauses_s.pop(kind, None):
                log.info("The %s tier works again", self.name)
        then(outcome, seconds)

    def _fail(self, kind: Kind, error: TierError) -> None:
        self._num_errors += 1
        self._answers &= kind == "write"  # a full disk can still be read
        paused: Kind = "write" if kind == "write" else "use"
        if (now := time.monotonic()) >= self._paused_until[paused]:
            pause_s = min(2 * self._pauses_s.get(paused, _FIRST_PAUSE_S / 2), _LONGEST_PAUSE_S)
            self._pauses_s[paused], self._paused_until[paused] = pause_s, now + pause_s
            effect = "Nothing is written to it" if kind == "write" else "Its blocks are misses"
            log.warning(
                "The %s tier failed: %s. %s for %g s.", self.name, str(error).rstrip("."), effect, pause_s
            )
