"""The drafter actor. Suffix decoding answers at once. A draft model works in jobs."""

import threading
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Protocol

from greenroom.actors.drafter.suffix import SuffixDrafter
from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, PeerDown, PeerUp, Runtime
from greenroom.transport.messages import Draft, DrafterReady, Drafts, Propose

# By name, so that a drafter with no model loads no model code.
_MODEL_LOADER = "greenroom.workers.drafting.startup:load_model_drafter"


class ModelDrafter(Protocol):
    def propose(self, request: Propose, hints: list[Draft]) -> Drafts:
        """Its drafts, with the hints."""

    def work_ahead(self, is_wanted: threading.Event) -> None:
        """On hardware of its own, it uses the time until the event."""

    def forget_streams(self) -> None: ...
    def progress(self) -> int: ...


@dataclass(frozen=True)
class Loaded:
    model: ModelDrafter


class DrafterActor(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._deployment = deployment
        self._scheduler = deployment.topology.peer(runtime.name, "scheduler")
        self._served = served = deployment.model_of(runtime.name)
        self._suffix = None if served.speculative == "model" else SuffixDrafter(served.draft.most_tokens)
        self._model: ModelDrafter | None = None
        self._is_wanted = threading.Event()

    async def start(self) -> None:
        if self._served.draft.model:
            self.run_job(lambda: Loaded(resolve_name(_MODEL_LOADER)(self._deployment, self.runtime.name)))
        else:
            self.ready()

    def handle(self, message: object) -> None:
        match message:
            case Loaded(model):
                self._model = model
                self.ready()
            case PeerUp(self._scheduler) if self._suffix or self._model:
                self.send(self._scheduler, DrafterReady(self._model is not None))
            case Propose():
                drafts = self._suffix.propose(message) if self._suffix else []
                if self._model:
                    self._is_wanted.set()
                    self.run_job(partial(self._model.propose, message, drafts))
                else:
                    self.send(self._scheduler, Drafts(message.round, drafts))
            case Drafts() if self._model:
                self.send(self._scheduler, message)
                if self.runtime.name in self._deployment.drafters_apart:
                    self._is_wanted.clear()
                    self.run_job(partial(self._model.work_ahead, self._is_wanted))
            case PeerDown(self._scheduler):
                if self._suffix:
                    self._suffix.forget_streams()
                if self._model:
                    self._is_wanted.set()
                    self.run_job(self._model.forget_streams)

    def progress(self) -> int | None:
        return self._model.progress() if self._model else None
