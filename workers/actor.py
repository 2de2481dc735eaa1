"""The worker actor. Loading and steps are jobs, so the host answers messages while they run."""

from dataclasses import dataclass
from functools import partial

from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, PeerUp, Runtime
from greenroom.transport.messages import CacheInfo, Step, WorkerReady
from greenroom.workers.runner import Runner
from greenroom.workers.startup import start_runner


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    cache: CacheInfo


class Worker(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._scheduler = deployment.topology.peer(runtime.name, "scheduler")
        model = deployment.model_of(runtime.name)
        self._load = partial(start_runner, model.checkpoint, model.worker, model.batch)
        self._model: Loaded | None = None

    async def start(self) -> None:
        self.run_job(lambda: Loaded(*self._load()))

    def handle(self, message: object) -> None:
        match message:
            case Step():
                assert self._model is not None
                self.run_job(partial(self._model.runner.run, message), reply_to=self._scheduler)
            case Loaded():
                self._model = message
                self.ready()
            case PeerUp(self._scheduler):
                assert self._model is not None
                self.send(self._scheduler, WorkerReady(self._model.cache))

    def progress(self) -> int | None:
        return self._model.runner.backend.progress() if self._model else None
