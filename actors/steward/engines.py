"""Stops a model's engines, and starts them on other weights, while the router keeps their sequences.

An engine never changes its weights. So an update is a fresh start bit for bit, on any back end and layout,
and no device ever holds two versions.
"""

import contextlib
import logging
import os
from pathlib import Path

from msgspec.structs import asdict

from greenroom.actors.steward.desk import Desk, Steps, new_generation
from greenroom.actors.steward.ledger import Fallback
from greenroom.spec.errors import RequestError
from greenroom.spec.relaunching import obstacle_to_relaunch, relaunched_hosts
from greenroom.spec.topology import SUPERVISOR
from greenroom.transport.messages import SLEEP_TAGS, Interrupt, Relaunch, Sleep, StartFailed, WakeUp

log = logging.getLogger(__name__)


class Engines:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        topology = desk.deployment.topology
        self._hosts = relaunched_hosts(desk.deployment, desk.model)
        self._schedulers = {
            name: topology.actors[name].host for name in topology.serving(desk.model, "scheduler")
        }
        self._obstacle = obstacle_to_relaunch(desk.deployment, desk.model)
        self._expected: set[str] = set()  # the hosts that ran before the stop. No other is waited for
        self._starting: int | None = None  # the generation
        self._failure: str | None = None

    def check_able(self) -> None:
        if self._obstacle:
            name = self._desk.served.names[0]
            raise RequestError(f"{name!r} cannot sleep or take new weights: {self._obstacle}.", status=409)

    def restore(self) -> None:
        """Has them run what the ledger says, whatever was under way."""
        ledger = self._desk.ledger
        self._order(ledger.generation, ledger.folder, bool(ledger.asleep))

    def failed(self, news: StartFailed) -> None:
        if news.generation == self._starting and (self._expected or self._hosts).intersection(news.hosts):
            self._failure = news.reason

    def sleep(self, order: Sleep) -> Steps[None]:
        desk = self._desk
        self.check_able()
        if not desk.ledger.asleep:
            if order.mode == "wait":
                desk.hold = "wait"
                desk.direct()
                yield lambda: desk.is_heard and desk.report.is_quiet
            self._note_running()
        desk.commit(asleep=SLEEP_TAGS)
        desk.interrupt(Interrupt(aborts=order.mode == "abort"))
        yield lambda: desk.is_heard
        self.restore()
        if not (yield from desk.until(self._have_stopped, desk.start_timeout_s)):
            raise RequestError("The engines were told to stop, and have not.", status=504)
        if order.level == 2:
            yield from desk.job(lambda: _forget_pages(Path(desk.ledger.folder)))

    def wake(self, order: WakeUp) -> Steps[None]:
        asleep = self._desk.ledger.asleep
        left = tuple(tag for tag in asleep if order.tags and tag not in order.tags)
        try:
            if asleep and not left:
                yield from self._rise()
            else:
                self._desk.commit(asleep=left)
        finally:
            self.restore()

    def _rise(self) -> Steps[None]:
        """Weights that came in sleep are given up only if the old ones start where they did not."""
        desk, new, old = self._desk, self._desk.ledger, self._desk.ledger.fallback
        if not (problem := (yield from self._start(new.generation, new.folder))):
            desk.commit(asleep=(), fallback=None)
            if old:
                desk.discard(old.folder)
            return
        if not old or (yield from self._start(old.generation, old.folder)):
            raise RequestError(f"The engines could not start, and are still asleep. {problem}", status=500)
        desk.commit(asleep=(), fallback=None, **asdict(old))
        desk.discard(new.folder)
        outcome = (
            f"An engine could not start on the weights {new.weight_version!r}, "
            f"so the model is awake on {old.weight_version!r}. {problem}"
        )
        log.warning("%s", outcome)
        raise RequestError(outcome, status=500)

    def adopt(self, folder: str, version: str | None) -> Steps[None]:
        """Commits the weights once every engine that ran has started on them. Nothing is served before.

        In sleep none may start, since a trainer has the memory. So the old weights are kept until waking.
        """
        desk, old, generation, fallback = self._desk, self._desk.ledger, new_generation(), None
        try:
            if old.asleep:
                fallback = old.fallback or Fallback(
                    old.folder, old.generation, old.weight_version, old.weights_key
                )
            else:
                self._note_running()
                desk.hold = "keep"
                desk.direct()
                yield lambda: desk.is_heard
                if problem := (yield from self._start(generation, folder)):
                    raise RequestError(f"An engine could not start on the new weights. {problem}", status=500)
            count = old.num_updates + 1
            names = {"weight_version": version or str(count), "num_updates": count}
            desk.commit(folder=folder, generation=generation, weights_key=b"", fallback=fallback, **names)
        except RequestError as error:
            log.warning("Going back to the weights %r. %s", old.weight_version, error.message)
            if not old.asleep:
                yield from self._start(old.generation, old.folder)
            desk.discard(folder)
            raise
        log.info("The weights are now the version %r.", desk.ledger.weight_version)
        self.restore()
        if old.folder not in desk.ledger.folders:
            desk.discard(old.folder)

    def _start(self, generation: int, folder: str) -> Steps[str | None]:
        """Returns why they did not, if they did not."""
        desk, self._starting, self._failure = self._desk, generation, None
        self._order(generation, folder, False)
        desk.direct()
        is_settled = yield from desk.until(
            lambda: self._failure or self._have_started(), desk.start_timeout_s
        )
        self._starting = None
        return (
            self._failure if is_settled else f"They took over {desk.start_timeout_s:g} s (start_timeout_s)."
        )

    def _order(self, generation: int, folder: str, is_asleep: bool) -> None:
        self._desk.runtime.send(SUPERVISOR, Relaunch(self._desk.model, generation, folder, is_asleep))

    def _in_state(self, *states: str) -> set[str]:
        return {
            name for name, host in self._desk.hosts.items() if name in self._hosts and host.state in states
        }

    def _note_running(self) -> None:
        self._expected = self._in_state("running")

    def _have_stopped(self) -> bool:
        return self._in_state("asleep", "standby") == self._hosts

    def _have_started(self) -> bool:
        up = {name for name, own in self._desk.report.generations.items() if own == self._starting}
        wanted = self._expected - self._in_state("standby")
        awaited = {name for name, host in self._schedulers.items() if host in wanted}
        return self._desk.is_heard and bool(up) and awaited <= up


def _forget_pages(weights: Path) -> None:
    """It is only advice, so a file system that refuses it is no error."""
    for path in [weights] if weights.is_file() else weights.glob("*.safetensors"):
        with contextlib.suppress(OSError), path.open("rb") as file:
            with contextlib.suppress(OSError):  # as a read-only one may
                os.fsync(file.fileno())  # since pages that are yet to be written would stay
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
