"""A worker's other ranks: how it finds them, and what it passes on to them."""

import logging
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from greenroom.spec.errors import SetupError
from greenroom.spec.options import Deployment
from greenroom.transport.actor import PeerDown, Runtime
from greenroom.transport.messages import (
    CacheInfo,
    HoldAdapters,
    Meet,
    MoveBlocks,
    RankLoaded,
    Step,
    StepResult,
)
from greenroom.workers.parallel.part import Part

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listening:
    store_at: tuple[str, int]


class Connected:
    pass


def lost(rank: str) -> SetupError:
    """Ends the host. One supervisor would restart them all anyway, but they may have several."""
    return SetupError(f"Its engine lost {rank}.", "See the log of that actor's node.")


class Crew:
    def __init__(self, runtime: Runtime, deployment: Deployment, part: Part) -> None:
        self._runtime = runtime
        self._part = part
        self._ranks = deployment.topology.ranks_of(runtime.name)[1:]
        self._loaded: dict[str, RankLoaded] = {}
        self.is_connected = not self._ranks

    def handle(self, message: object, cache: CacheInfo) -> None:
        """Sees each of the worker's messages first."""
        match message:
            case Step() | StepResult() | MoveBlocks() | HoldAdapters():
                self._tell(message)
            case RankLoaded(rank, terms=terms) if not self._is_whole:
                if terms != (own := self._part.terms(cache)):
                    raise SetupError(
                        f"The ranks of an engine differ. {rank} has {terms}, and its worker {own}.",
                        "Give them devices of one kind, and their nodes the same checkpoint and flags.",
                    )
                self._loaded[rank] = message
                if self._is_whole:
                    self._runtime.run_job(lambda: Listening(self._part.listen()))
            case Listening(store_at):
                self._tell(Meet(*store_at))
                self._runtime.run_job(partial(self._connect, store_at))
            case Connected():
                log.info("Connected to %s", ", ".join(self._ranks))
                self.is_connected = True
            case PeerDown(rank) if rank in self._loaded:
                if self._is_whole:
                    raise lost(rank)
                del self._loaded[rank]

    def common(self, cache: CacheInfo) -> CacheInfo:
        """The part of its cache that every rank has too."""
        each: list[CacheInfo | RankLoaded] = [cache, *self._loaded.values()]
        num_blocks, length = min(own.num_blocks for own in each), min(own.max_model_len for own in each)
        return replace(cache, num_blocks=num_blocks, max_model_len=length)

    @property
    def _is_whole(self) -> bool:
        return len(self._loaded) == len(self._ranks)

    def _connect(self, store_at: tuple[str, int]) -> Connected:
        self._part.connect(store_at)
        return Connected()

    def _tell(self, message: object) -> None:
        for rank in self._ranks:
            self._runtime.send(rank, message)
