"""An encoder's scheduler as an actor: it keeps the worker busy and reports to the router."""

from greenroom.actors.scheduler.actor import Wake
from greenroom.actors.scheduler.encoder_queue import EncoderQueue
from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, PeerDown, PeerUp, Runtime
from greenroom.transport.messages import (
    Availability,
    CacheInfo,
    ControlSequence,
    EncodeResult,
    Output,
    Outputs,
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
        self._limits: CacheInfo | None = None
        self._waking = False

    def handle(self, message: object) -> None:
        match message:
            case WorkerReady() if self._limits is None:
                self._limits = message.cache
                self._queue = EncoderQueue(self._options.or_step_tokens(self._limits.default_step_tokens))
                self.send(self._router, Availability(self._limits))
            case _ if self._limits is not None:
                self._serve(message)

    def _serve(self, message: object) -> None:
        match message:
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
            case PeerUp(self._router):
                self.send(self._router, Availability(self._limits))
            case PeerDown(self._router):
                self._queue.abort_all()

    def _wake(self) -> None:
        if not self._waking:
            self._waking = True
            self.post(Wake())

    def _advance(self, outputs: list[Output]) -> None:
        if step := self._queue.schedule():
            self.send(self._worker, step)
        self.send(self._router, Outputs(outputs, self._queue.take_stats()))
