"""What the steward's procedures share: the ledger, the router's directive, and ways to wait.

A procedure is a generator. It yields a condition, and goes on after the first message that makes that true.
"""

import contextlib
import logging
import secrets
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from greenroom.actors.steward.ledger import Ledger, read_ledger, write_ledger
from greenroom.actors.steward.snapshots import Shelf
from greenroom.spec.errors import RequestError, SetupError
from greenroom.spec.options import Deployment
from greenroom.transport.actor import Runtime
from greenroom.transport.messages import (
    Activity,
    Directive,
    Edition,
    FleetReport,
    Flow,
    HostStatus,
    Interrupt,
)

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Steps = Generator[Callable[[], object], None, Result]


@dataclass(eq=False)
class Latch:
    """Comes to the steward when a job ends or a time is up. Only then is it set."""

    is_set: bool = False
    value: Any = None


class Desk:
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        self.runtime = runtime
        self.deployment = deployment
        self.model = deployment.topology.actors[runtime.name].model
        self.served = deployment.models[self.model]
        self.router = deployment.topology.peer(runtime.name, "router")
        self.start_timeout_s = deployment.topology.supervision.start_timeout_s
        self._home = Path(deployment.run_folder) / runtime.name
        self.shelf = Shelf(self._home)
        found = read_ledger(self._home)
        self.is_successor = found is not None
        self.ledger = found or Ledger(folder=self.served.checkpoint.path)
        self.hosts: dict[str, HostStatus] = {}
        self.report = FleetReport(0, {}, None, True, [], {})
        # What procedures add to the ledger's orders. It ends with the steward, as do they and the sequences.
        self.hold: Flow = "open"
        self.unnamed: dict[str, str] = {}  # adapters' folders by id: on their way in or out
        self.retiring: set[str] = set()  # of those, the ones that no new sequence may use
        self._number = 0

    @property
    def edition(self) -> Edition:
        ledger = self.ledger
        activity: Activity = "paused" if ledger.pause or self.hold == "wait" else "serving"
        activity = "asleep" if ledger.asleep else "loading" if self.hold == "keep" else activity
        adapters = {name: adapter.id for name, adapter in ledger.adapters.items()}
        return Edition(ledger.weight_version, ledger.generation, adapters, activity, ledger.revision)

    @property
    def adapter_folders(self) -> dict[str, str]:
        return {adapter.id: adapter.folder for adapter in self.ledger.adapters.values()} | self.unnamed

    @property
    def is_heard(self) -> bool:
        """Whether `report` shows the effect of all that the router has been told."""
        return self.report.directive == self._number

    def commit(self, **changes: Any) -> None:
        """After an error, nothing has changed."""
        ledger = replace(self.ledger, revision=self.ledger.revision + 1, **changes)
        write_ledger(self._home, ledger)
        self.ledger = ledger
        self.direct()

    def direct(self) -> None:
        ledger, self._number = self.ledger, self._number + 1
        flows = {self.hold, ledger.pause, "keep" if ledger.asleep else None}
        flow: Flow = "keep" if "keep" in flows else "wait" if "wait" in flows else "open"
        adapters = self.adapter_folders, sorted(self.retiring)
        self.runtime.send(
            self.router,
            Directive(self._number, self.edition, flow, *adapters, ledger.cache, ledger.weights_key),
        )

    def interrupt(self, order: Interrupt) -> None:
        self.runtime.send(self.router, order)
        self.direct()  # so that `is_heard` covers it

    def hear(self, report: FleetReport) -> None:
        self.report = report
        if self.is_heard and report.cache and report.cache.weights_key and not self.ledger.weights_key:
            with contextlib.suppress(RequestError):  # the next report will try again
                self.commit(cache=report.cache, weights_key=report.cache.weights_key)

    def until(self, condition: Callable[[], object], timeout_s: float) -> Steps[bool]:
        """False if the time ran out."""
        self.runtime.post(deadline := Latch(), timeout_s)
        yield lambda: condition() or deadline.is_set
        return bool(condition())

    def job(self, work: Callable[[], Result], param: str | None = None) -> Steps[Result]:
        """Whatever it raises about files becomes the caller's error, with `param` as the field at fault."""
        latch = Latch()

        def run() -> Latch:
            try:
                latch.value = work()
            except RequestError as error:
                latch.value = error
            except (SetupError, OSError, ValueError) as error:
                latch.value = RequestError(" ".join(str(error).splitlines()), param)
            except Exception as error:  # no file may end this host, which has the router's streams
                log.exception("Could not read a folder")
                latch.value = RequestError(f"Its files could not be read: {error!r:.300}", param)
            return latch

        self.runtime.run_side_job(run)
        yield lambda: latch.is_set
        if isinstance(latch.value, RequestError):
            raise latch.value
        result: Result = latch.value
        return result

    def discard(self, folder: str) -> None:
        self.runtime.run_side_job(lambda: self.shelf.discard(folder))


def new_generation() -> int:
    """No late word of one that failed may be taken for news of another, even by a later steward."""
    return 1 + secrets.randbits(62)
