"""An encoder's scheduler as an actor: it keeps the worker busy and reports to the router."""

from greenroom.actors.scheduler.actor import Wake
from greenroom.actors.scheduler.encoder_queue import EncoderQueue
from greenroom.actors.scheduler.membership import Membership
from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, PeerDown, Runtime
from greenroom.transport.messages import (
    ControlSequence,
    Drain,
    EncodeResult,
    Isolate,
    Output,
    Submit,
    WorkerReady,
)


class EncoderSchedulerActor(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._router = deployment.topology.peer(runtime.name, "router")
        self._worker = deployment.topology.peer(runtime.name, "worker")
        self._options = deployment.model_of(runtime.name).batch
        self._queue = EncoderQueue(self._options)
        self._membership = Membership(runtime, deployment)
        self._waking = False

    def handle(self, message: object) -> None:
        self._membership.handle(message)
        match message:
            case WorkerReady(limits) if not self._membership.has_joined:
                self._queue = EncoderQueue(self._options.or_step_tokens(limits.default_step_tokens))
                self._membership.join(limits)
            case EncodeResult():
                self._advance(self._queue.confirm(message))
            case Submit():
                self._queue.submit(message)
                self._wake()
            case ControlSequence():
                self._queue.control(message.sequence_id, message.action)
                self._wake()
            case Wake():
                self._waking = False
                self._advance([])
            case Isolate(sequence_id):
                self._queue.isolate(sequence_id)
                self._wake()
            case Drain():
                self._membership.drained()
            case PeerDown(self._router):
                self._queue.abort_all()

    def _wake(self) -> None:
        if not self._waking:
            self._waking = True
            self.post(Wake())

    def _advance(self, outputs: list[Output]) -> None:
        if step := self._queue.schedule():
            self.send(self._worker, step)
        self._membership.report(outputs, self._queue.take_stats(), self._queue.has_steps_in_flight)
