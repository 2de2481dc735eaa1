"""The actor of each rank but the first. It does what its worker does, in the same order."""

from collections import deque
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from greenroom.spec.options import Deployment
from greenroom.spec.topology import SUPERVISOR
from greenroom.transport.actor import Actor, PeerDown, PeerUp, Runtime
from greenroom.transport.messages import Drained, Leave, Meet, MoveBlocks, RankLoaded, Step, StepResult
from greenroom.workers.parallel.crew import lost
from greenroom.workers.parallel.moves import SharedMover
from greenroom.workers.parallel.part import Part
from greenroom.workers.runner import Batch


@dataclass(frozen=True)
class Loaded:
    news: RankLoaded
    mover: SharedMover | None


class Rank(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._worker = deployment.topology.peer(runtime.name, "worker")
        self._scheduler = deployment.topology.peer(runtime.name, "scheduler")
        self._part = Part(runtime, deployment)
        self._loaded: Loaded | None = None
        self._has_met = False
        self._unsettled: deque[Batch] = deque()  # only jobs touch it

    async def start(self) -> None:
        self.run_job(self._load)

    def _load(self) -> Loaded:
        cache = self._part.start()
        news = RankLoaded(self.runtime.name, cache.num_blocks, cache.max_model_len, self._part.terms(cache))
        mover = self._part.mover(cache)
        return Loaded(news, mover if isinstance(mover, SharedMover) else None)

    def handle(self, message: object) -> None:
        self._part.handle(message)
        loaded = self._loaded
        match message:
            case Loaded():
                self._loaded = message
                self.ready()
            case PeerUp(self._worker) if loaded:
                self.send(self._worker, loaded.news)
            case Meet(address, port):
                self._has_met = True
                self.run_job(partial(self._part.connect, (address, port)))
            case PeerDown(self._worker) if self._has_met:
                raise lost(self._worker)
            case Leave() if self._has_met:
                self.send(self._scheduler, Leave(self.runtime.name))
            case Leave() | Drained():
                self.send(SUPERVISOR, Drained())
            case Step():
                self.run_job(partial(self._follow, message))
            case StepResult():
                self.run_job(partial(self._settle, message))
            case MoveBlocks(blocks=blocks, to_cache=to_cache) if loaded and loaded.mover:
                self.run_job(partial(loaded.mover.follow, blocks, to_cache))

    def _follow(self, step: Step) -> None:
        admissions = [replace(each, grammar=None) for each in step.admissions]
        self._unsettled.append(self._part.runner.follow(replace(step, admissions=admissions)))

    def _settle(self, result: StepResult) -> None:
        self._part.runner.adopt(self._unsettled.popleft(), result)

    def progress(self) -> int | None:
        return self._part.progress() if self._loaded else None
