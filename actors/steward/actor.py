"""The steward as an actor. It carries out one slow order at a time, and pauses and resumes at any time."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from greenroom.actors.steward.adapters import Adapters
from greenroom.actors.steward.desk import Desk, Latch, Steps
from greenroom.actors.steward.engines import Engines
from greenroom.actors.steward.updates import Updates
from greenroom.spec.errors import RequestError
from greenroom.spec.options import Deployment, NamedAdapter
from greenroom.transport.actor import Actor, PeerUp, Runtime
from greenroom.transport.messages import (
    AskSteward,
    Broadcast,
    FinishUpdate,
    FleetReport,
    Interrupt,
    LoadAdapter,
    NameVersion,
    Order,
    Pause,
    ResetCache,
    Resume,
    Roster,
    Sleep,
    StartFailed,
    StartUpdate,
    StewardAnswer,
    Trainer,
    UnloadAdapter,
    UpdateFromFolder,
    WakeUp,
)

log = logging.getLogger(__name__)

_MOST_WAITING = 64  # orders


@dataclass(frozen=True)
class Copied:
    adapters: dict[str, NamedAdapter]


@dataclass(eq=False)
class Task:
    ask: AskSteward
    steps: Steps[None]
    can_go_on: Callable[[], object] = lambda: True


class Steward(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._desk = desk = Desk(runtime, deployment)
        self._engines = Engines(desk)
        self._updates = Updates(desk, self._engines)
        self._adapters = Adapters(desk)
        self._slow: deque[Task] = deque()  # only the first is under way
        self._quick: list[Task] = []
        self._leftovers = desk.shelf.copies() - desk.ledger.folders  # of what a steward before it had begun

    async def start(self) -> None:
        desk = self._desk
        if desk.is_successor or not desk.served.adapters:
            self.ready()
        else:
            self.runtime.run_side_job(lambda: Copied(self._adapters.copy_first()))

    def handle(self, message: object) -> None:
        desk = self._desk
        self._updates.handle(message)
        match message:
            case Copied(adapters):
                desk.commit(adapters=adapters)
                self.ready()
            case PeerUp(desk.router):
                desk.direct()
                if desk.is_successor:
                    self._engines.restore()
                    self._updates.dismiss()
                # Only now: while the deployment file names one, this host could not start again without it.
                while self._leftovers:
                    desk.discard(self._leftovers.pop())
            case Roster(hosts):
                desk.hosts = hosts
            case FleetReport():
                desk.hear(message)
                self._adapters.release_unused()
            case StartFailed():
                self._engines.failed(message)
            case Latch():
                message.is_set = True
            case AskSteward():
                self._take(message)
        while ready := [task for task in (*self._quick, *list(self._slow)[:1]) if task.can_go_on()]:
            self._advance(ready[0])

    def _take(self, ask: AskSteward) -> None:
        order = ask.order
        is_quick = isinstance(order, Pause | Resume | ResetCache)
        may_wait = not is_quick or (isinstance(order, Pause) and order.mode == "wait")
        if order is None:
            self._answer(ask, None)
        elif may_wait and len(self._slow) + len(self._quick) >= _MOST_WAITING:
            self._answer(ask, RequestError(f"{_MOST_WAITING} orders are already waiting.", status=429))
        else:
            (self._quick if is_quick else self._slow).append(Task(ask, self._carry_out(order)))

    def _advance(self, task: Task) -> None:
        error = None
        try:
            task.can_go_on = next(task.steps)
            return
        except StopIteration:
            pass
        except RequestError as refusal:
            error = refusal
        if task in self._quick:
            self._quick.remove(task)
        else:
            self._slow.popleft()
            if self._desk.hold != "open":
                self._desk.hold = "open"
                self._desk.direct()
        self._answer(task.ask, error)

    def _answer(self, ask: AskSteward, error: RequestError | None) -> None:
        ledger, told = self._desk.ledger, (error.message, error.param, error.status) if error else None
        answer = StewardAnswer(ask.number, self._desk.edition, bool(ledger.pause), bool(ledger.asleep), told)
        self.send(ask.gateway, answer)

    def _carry_out(self, order: Order) -> Steps[None]:
        desk = self._desk
        match order:
            case Pause():
                yield from self._pause(order)
            case Resume():
                desk.commit(pause=None)
            case ResetCache():
                desk.interrupt(Interrupt(reset=order))
            case Sleep():
                yield from self._engines.sleep(order)
            case WakeUp():
                yield from self._engines.wake(order)
            case NameVersion(version):
                desk.commit(weight_version=version)
            case UpdateFromFolder():
                yield from self._updates.from_folder(order)
            case Trainer():
                yield from self._updates.join(order)
            case StartUpdate():
                yield from self._updates.start()
            case Broadcast():
                yield from self._updates.receive(order)
            case FinishUpdate():
                yield from self._updates.finish(order)
            case LoadAdapter():
                yield from self._adapters.load(order)
            case UnloadAdapter():
                self._adapters.unload(order)

    def _pause(self, order: Pause) -> Steps[None]:
        desk = self._desk
        desk.commit(pause="wait" if order.mode == "wait" else "keep")
        if order.mode == "abort":
            desk.interrupt(Interrupt(aborts=True))

        def has_stopped() -> bool:
            will_go_on = desk.hold == "keep" and desk.ledger.pause == "wait"  # those that an update keeps
            return desk.is_heard and desk.report.is_quiet and not will_go_on

        yield lambda: not desk.ledger.pause or has_stopped()
        if not desk.ledger.pause:
            raise RequestError("The model was resumed before it had come to a stop.", status=409)
        if order.clears_cache and order.mode != "keep":
            desk.interrupt(Interrupt(reset=ResetCache(of_running=False)))
