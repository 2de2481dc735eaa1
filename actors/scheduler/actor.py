"""The scheduler as an actor: it keeps the worker busy, asks the drafter, and reports to the router."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from greenroom.actors.scheduler.grammars import Grammars
from greenroom.actors.scheduler.scheduler import WORTH_A_GAP, Scheduler
from greenroom.actors.scheduler.speculation import Speculation
from greenroom.actors.scheduler.tiers import TierMessage, Tiers
from greenroom.actors.scheduler.transfers import TierLink
from greenroom.kv.events import EventLog
from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, PeerDown, PeerUp, Runtime
from greenroom.transport.messages import (
    Availability,
    CacheInfo,
    ControlSequence,
    Drafts,
    GrammarCompiled,
    OpenTiers,
    Output,
    Outputs,
    StepResult,
    Submit,
    TierChange,
    WorkerReady,
)

DRAFT_DEADLINE_S = 0.002
_LEAST_PREFILL_ROWS = 32  # a smaller step's time is mostly the reading of weights


class Wake:
    """Posted behind the messages already waiting, so that requests which came together start together."""


@dataclass(frozen=True)
class DraftDeadline:
    round: int


class Shape(NamedTuple):
    sequences: int
    rows: int
    may_have_drafts: bool  # it only decodes


class SchedulerActor(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        topology, model = deployment.topology, deployment.model_of(runtime.name)
        self._router = topology.peer(runtime.name, "router")
        self._worker = topology.peer(runtime.name, "worker")
        drafters = [] if model.speculative == "off" else topology.peers(runtime.name, "drafter")
        self._drafter = next(iter(drafters), None)
        # On this host the drafter answers in this very turn of the mailbox, and needs no deadline.
        self._drafter_is_remote = self._drafter not in topology.actors_on(topology.actors[runtime.name].host)
        self._offloader = next(iter(topology.peers(runtime.name, "offloader")), None)
        self._offloader_is_up = False
        self._model = model
        self._events = EventLog(model.kv_events, model.batch.block_size) if model.kv_events else None
        self._cache: CacheInfo | None = None
        self._scheduler: Scheduler | None = None
        self._grammars = Grammars(partial(self.send, self._worker))
        self._speculation = Speculation()
        self._unreported: list[Output] = []
        self._waking = False
        self._drafter_is_free = False  # up, and owing no answer
        self._awaiting_drafts = False
        self._shapes: deque[Shape] = deque()  # of the steps in flight

    def handle(self, message: object) -> None:
        match message:
            case WorkerReady() if self._scheduler is None:
                self._start(message)
            case PeerUp(self._offloader) | PeerDown(self._offloader):
                self._offloader_is_up = isinstance(message, PeerUp)
                self._follow_offloader()
            case PeerUp(self._drafter):
                self._speculation.restart()
                self._drafter_is_free = True
            case PeerDown(self._drafter):
                self._drafter_is_free = False
            case _ if self._scheduler is not None:
                self._serve(self._scheduler, message)

    def _start(self, ready: WorkerReady) -> None:
        self._cache, model = ready.cache, self._model
        self._scheduler = scheduler = Scheduler(model.batch, ready.cache, model.sessions, self._events)
        if self._offloader and ready.staging:
            link = TierLink(
                self.runtime.name,
                partial(self.send, self._worker),
                partial(self.send, self._offloader),
                self.post,
            )
            opening = OpenTiers(self.runtime.name, ready.staging, ready.cache.model_key)
            scheduler.tiers = Tiers(link, scheduler.cache, opening, model.tiers.read_timeout_s)
            self._follow_offloader()
        self.send(self._router, Availability(self._cache))

    def _follow_offloader(self) -> None:
        if self._scheduler and (tiers := self._scheduler.tiers):
            (tiers.offloader_up if self._offloader_is_up else tiers.offloader_down)()
            self._wake()

    def _learn(self, scheduler: Scheduler, shape: Shape, seconds: float) -> None:
        if shape.may_have_drafts:
            self._speculation.cost.observe(shape.sequences, shape.rows, seconds)
        elif scheduler.tiers and shape.rows - shape.sequences >= _LEAST_PREFILL_ROWS:
            scheduler.tiers.observe_prefill(shape.rows, seconds)

    def _serve(self, scheduler: Scheduler, message: object) -> None:
        match message:
            case StepResult():
                self._learn(scheduler, self._shapes.popleft(), message.model_s)
                self._unreported += scheduler.confirm(message)
                if self._awaiting_drafts:  # they will follow older tokens, and the worker is now idle
                    self._step(scheduler)
                else:
                    self._advance(scheduler)
            case Drafts():
                self._drafter_is_free = True
                if self._awaiting_drafts:
                    streams = scheduler.streams()
                    under_way = {sequence.id for sequence in streams if not sequence.gap}
                    least_gain = WORTH_A_GAP * scheduler.overlaps
                    self._step(
                        scheduler,
                        self._speculation.choose(len(streams), message.drafts, under_way, least_gain),
                    )
            case DraftDeadline(self._speculation.round) if self._awaiting_drafts:
                self._step(scheduler)
            case Submit():
                self._grammars.submit(message, scheduler)
                self._wake()
            case GrammarCompiled():
                self._unreported += self._grammars.settle(message, scheduler)
                self._wake()
            case ControlSequence():
                scheduler.control(message.sequence_id, message.action)
                self._wake()
            case Wake():
                self._waking = False
                self._advance(scheduler)
            case PeerUp(self._router):
                self.send(self._router, Availability(self._cache))
            case PeerDown(self._router):
                scheduler.abort_all()
                self._wake()
            case TierChange(tier, stored, removed) if self._events:
                self._events.tier_changed(tier, stored, removed)
                self._events.flush()
            case _ if scheduler.tiers and isinstance(message, TierMessage):
                if scheduler.tiers.handle(message):
                    self._wake()

    def _wake(self) -> None:
        if not self._waking:
            self._waking = True
            self.post(Wake())

    def _advance(self, scheduler: Scheduler) -> None:
        if self._awaiting_drafts:
            return
        streams = scheduler.streams() if self._drafter_is_free and not scheduler.busy else []
        if streams and self._drafter and (request := self._speculation.ask(streams, scheduler)):
            # A drafter that misses its deadline is not asked again until it has answered.
            self._drafter_is_free, self._awaiting_drafts = False, True
            self.send(self._drafter, request)
            if self._drafter_is_remote:
                self.post(DraftDeadline(request.round), DRAFT_DEADLINE_S)
        else:
            self._step(scheduler)

    def _step(self, scheduler: Scheduler, drafts: dict[int, list[int]] | None = None) -> None:
        self._awaiting_drafts = False
        # The next step goes out before the report, so that a worker on another host starts at once.
        if not scheduler.busy:
            decodes = bool(self._drafter and scheduler.streams())
            if step := scheduler.schedule(drafts):
                self.send(self._worker, step)
                rows = sum(count for _, _, count, _ in step.spans)
                self._shapes.append(Shape(len(step.spans), rows, decodes))
                if not scheduler.busy:
                    self._wake()  # to queue another behind it
        outputs, self._unreported = self._unreported, []
        self.send(self._router, Outputs(outputs, scheduler.take_stats()))
        if self._events:
            self._events.flush()
