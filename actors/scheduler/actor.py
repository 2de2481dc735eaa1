"""The scheduler as an actor: it keeps the worker busy and reports to the router."""

from greenroom.actors.scheduler.scheduler import Scheduler
from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, PeerDown, PeerUp, Runtime
from greenroom.transport.messages import (
    Availability,
    CacheInfo,
    ControlSequence,
    Output,
    Outputs,
    StepResult,
    Submit,
    WorkerReady,
)


class Wake:
    """Posted behind the messages already waiting, so that requests which came together start together."""


class SchedulerActor(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._router = deployment.topology.actor_of_kind("router")
        self._worker = deployment.topology.actor_of_kind("worker")
        self._options = deployment.batch
        self._cache: CacheInfo | None = None
        self._scheduler: Scheduler | None = None
        self._waking = False

    def handle(self, message: object) -> None:
        scheduler = self._scheduler
        if scheduler is None:
            if isinstance(message, WorkerReady):
                self._cache = message.cache
                self._scheduler = Scheduler(self._options, message.cache)
                self.send(self._router, Availability(self._cache))
            return
        match message:
            case StepResult():
                self._advance(scheduler, scheduler.confirm(message))
            case Submit():
                scheduler.submit(message)
                self._wake()
            case ControlSequence():
                scheduler.control(message.sequence_id, message.action)
                self._wake()
            case Wake():
                self._waking = False
                self._advance(scheduler, [])
            case PeerUp(self._router):
                self.send(self._router, Availability(self._cache))
            case PeerDown(self._router):
                scheduler.abort_all()
                self._wake()

    def _wake(self) -> None:
        if not self._waking:
            self._waking = True
            self.post(Wake())

    def _advance(self, scheduler: Scheduler, outputs: list[Output]) -> None:
        # The next step goes out first: reporting is then off the critical path.
        if not scheduler.busy and (step := scheduler.schedule()):
            self.send(self._worker, step)
        self.send(self._router, Outputs(outputs, scheduler.take_stats()))
