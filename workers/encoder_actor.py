"""An encoder's worker. It keeps nothing between steps."""

import time
from dataclasses import dataclass
from functools import partial

from greenroom.kernels.backend import Backend, Executor
from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, PeerUp, Runtime
from greenroom.transport.messages import CacheInfo, EncodeResult, EncodeStep, WorkerReady
from greenroom.workers.startup import start_encoder


@dataclass(frozen=True)
class LoadedEncoder:
    backend: Backend
    executor: Executor
    limits: CacheInfo

    def run(self, step: EncodeStep) -> EncodeResult:
        began = time.perf_counter()
        rows = self.executor.encode(step.sequences).astype("<f4", copy=False)
        return EncodeResult([row.tobytes() for row in rows], time.perf_counter() - began)


class EncoderWorker(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._scheduler = deployment.topology.peer(runtime.name, "scheduler")
        model, options = deployment.model_of(runtime.name), deployment.worker_options(runtime.name)
        self._load = partial(start_encoder, model.checkpoint, options, model.batch)
        self._model: LoadedEncoder | None = None

    async def start(self) -> None:
        self.run_job(lambda: LoadedEncoder(*self._load()))

    def handle(self, message: object) -> None:
        match message:
            case EncodeStep():
                assert self._model is not None
                self.run_job(partial(self._model.run, message), reply_to=self._scheduler)
            case LoadedEncoder():
                self._model = message
                self.ready()
            case PeerUp(self._scheduler):
                assert self._model is not None
                self.send(self._scheduler, WorkerReady(self._model.limits))

    def progress(self) -> int | None:
        return self._model.backend.progress() if self._model else None
