"""The scheduler as an actor: it keeps the worker busy, asks the drafter, and reports to the router."""

from collections import deque
from functools import partial
from typing import NamedTuple

from greenroom.actors.scheduler.adapters import HeldAdapters
from greenroom.actors.scheduler.draft_sources import DrafterSource, HeadSource
from greenroom.actors.scheduler.grammars import Grammars
from greenroom.actors.scheduler.loans import LoanMessage, Loans
from greenroom.actors.scheduler.membership import Membership
from greenroom.actors.scheduler.scheduler import Scheduler
from greenroom.actors.scheduler.speculation import DraftDeadline, Speculation
from greenroom.actors.scheduler.step_cost import StepCost
from greenroom.actors.scheduler.tiers import TierMessage, Tiers
from greenroom.actors.scheduler.transfers import LoanLink, TierLink, halves, numbers
from greenroom.kv.events import EventLog
from greenroom.kv.feed import BlockFeed
from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, PeerDown, PeerUp, Runtime
from greenroom.transport.messages import (
    AdaptersHeld,
    Borrow,
    ClearCache,
    ControlSequence,
    DrafterReady,
    Drafts,
    Drain,
    EndLoan,
    EndSession,
    GrammarCompiled,
    HoldAdapters,
    Isolate,
    ListBlocks,
    OpenTiers,
    Output,
    StepResult,
    Submit,
    TierChange,
    WorkerReady,
)

_LEAST_PREFILL_ROWS = 32  # a smaller step's time is mostly the reading of weights
# A token deep in a prompt costs more. Over only a few steps, equal engines would seem unequal to the router.
_STEPS_REMEMBERED = 64


class Wake:
    """Posted behind the messages already waiting, so that requests which came together start together."""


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
        self._drafter_is_here = self._drafter in topology.actors_on(topology.actors[runtime.name].host)
        self._offloader = topology.offloader_of(runtime.name)
        self._peers: set[str] = set()  # those that are up
        self._lends = topology.has_other_engines(topology.actors[runtime.name].model)
        self._lease_s = topology.supervision.lease_s
        self._membership = Membership(runtime, deployment)
        self._adapters = HeldAdapters(runtime.name, topology.ranks_of(runtime.name), self._router, self.send)
        self._model = model
        self._events = EventLog(model.kv_events, model.batch.block_size) if model.kv_events else None
        self._scheduler: Scheduler | None = None
        self._loans: Loans | None = None
        self._token_s = 0.0  # for a prompt's token, once that has been measured
        self._steps_timed = 0
        self._grammars = Grammars(partial(self.send, self._worker))
        self._speculation = Speculation(runtime)
        self._unreported: list[Output] = []
        self._waking = False
        self._shapes: deque[Shape] = deque()  # of the steps in flight

    def handle(self, message: object) -> None:
        self._membership.handle(message)
        match message:
            case WorkerReady() if self._scheduler is None:
                self._start(message)
            case DrafterReady(has_model) if self._drafter:
                self._speculation.drafter = DrafterSource(self._drafter, has_model, self._drafter_is_here)
            case PeerUp(name):
                self._peers.add(name)
                self._follow(name)
            case PeerDown(name):
                self._peers.discard(name)
                self._follow(name)
            case Drain() if self._scheduler and self._scheduler.tiers:
                self._scheduler.tiers.flush(then=self._membership.drained)
            case Drain():
                self._membership.drained()
            case _ if self._scheduler is not None:
                self._serve(self._scheduler, message)
            case Borrow(borrower, loan):  # the router meant the engine that was here before
                self.send(borrower, EndLoan(loan))

    def _start(self, ready: WorkerReady) -> None:
        name, model, tell_worker = self.runtime.name, self._model, partial(self.send, self._worker)
        if self._events:  # a model may need longer blocks than were asked for
            self._events.block_size = ready.cache.block_size
        self._scheduler = scheduler = Scheduler(model.batch, ready.cache, model.sessions, self._events)
        self._speculation.cost = StepCost(is_on_gpu=ready.cache.is_on_gpu)
        if ready.cache.head_guesses:
            self._speculation.head = HeadSource(self._worker, ready.cache)
        if staging := ready.staging:
            tier_slots = loan_slots = range(staging.num_slots)
            if model.tiers.any and self._lends:
                tier_slots, loan_slots = halves(tier_slots)
            next_number = numbers()
            if model.tiers.any and self._offloader:
                tell_offloader = partial(self.send, self._offloader)
                link = TierLink(name, tell_worker, tell_offloader, self.post, scheduler.tally, next_number)
                opening = OpenTiers(name, staging, ready.cache.model_key)
                timeout_s = model.tiers.read_timeout_s
                scheduler.tiers = Tiers(link, scheduler.cache, opening, tier_slots, timeout_s)
                self._follow(self._offloader)
            if self._lends and model.batch.enable_prefix_caching:
                way = LoanLink(
                    name, tell_worker, self.send, self.post, scheduler.tally, next_number, self._peers
                )
                self._loans = Loans(way, scheduler, ready.cache, staging, loan_slots, self._lease_s)
        self._membership.join(ready.cache, bool(self._loans), self._offloader if scheduler.tiers else None)

    def _follow(self, peer: str) -> None:
        """Acts on the news that it is up, or that it is gone."""
        is_up, scheduler = peer in self._peers, self._scheduler
        if peer == self._drafter:
            if not is_up:
                self._speculation.drafter = None
                self.post(DraftDeadline(self._speculation.number))
        elif scheduler and scheduler.tiers and peer == self._offloader:
            (scheduler.tiers.offloader_up if is_up else scheduler.tiers.offloader_down)()
            self._wake()
        elif scheduler and not is_up:
            if peer == self._router:
                scheduler.abort_all()
                scheduler.cache.feed = None
                self._isolate(scheduler, None)
            if self._loans:
                self._loans.peer_down(peer)
            self._wake()

    def _learn(self, scheduler: Scheduler, shape: Shape, seconds: float) -> None:
        if shape.may_have_drafts:
            self._speculation.cost.observe(shape.sequences, shape.rows, seconds)
        elif shape.rows - shape.sequences >= _LEAST_PREFILL_ROWS:
            self._steps_timed = min(self._steps_timed + 1, _STEPS_REMEMBERED)
            self._token_s += (seconds / shape.rows - self._token_s) / self._steps_timed
            if scheduler.tiers:
                scheduler.tiers.fetcher.recompute_s = self._token_s * scheduler.cache.block_size

    def _serve(self, scheduler: Scheduler, message: object) -> None:
        match message:
            case StepResult():
                self._learn(scheduler, self._shapes.popleft(), message.model_s)
                self._unreported += scheduler.confirm(message)
                if self._speculation.is_waiting:  # and the worker is now idle
                    self._speculation.abandon()
                    self._step(scheduler)
                else:
                    self._advance(scheduler)
            case Drafts() | DraftDeadline():
                if isinstance(message, Drafts):
                    scheduler.tally["foresight_hits"] += message.foreseen[0]
                    scheduler.tally["foresight_queries"] += message.foreseen[1]
                if self._speculation.hear(message):
                    self._step(scheduler, self._speculation.close(scheduler))
            case Submit():
                self._grammars.submit(message, scheduler)
                self._wake()
            case GrammarCompiled():
                self._unreported += self._grammars.settle(message, scheduler)
                self._wake()
            case ControlSequence():
                scheduler.control(message.sequence_id, message.action)
                self._wake()
            case EndSession(scope, key):
                scheduler.cache.end_session(scope, key)
                if scheduler.tiers:  # by this way, it cannot overtake the session's last offer
                    scheduler.tiers.link.tell_offloader(message)
            case Wake():
                self._waking = False
                self._advance(scheduler)
            case Isolate(sequence_id):
                self._isolate(scheduler, sequence_id)
                self._wake()
            case HoldAdapters():
                self._adapters.order(message)
                if self._events:
                    self._events.adapter_names = message.names
                scheduler.abort_all(self._adapters.ids)  # such as a loan whose borrower is yet to end it
                self._wake()
            case AdaptersHeld():
                self._adapters.hear(message)
            case Borrow(borrower, loan, scope=scope) if scope.adapter not in self._adapters.ids:
                self.send(borrower, EndLoan(loan))
            case ClearCache():
                scheduler.pool.forget_unused()
                self._wake()
            case ListBlocks():
                scheduler.cache.follow(BlockFeed(self.runtime.name, partial(self.send, self._router)))
            case TierChange(tier, stored, removed) if self._events:
                self._events.tier_changed(tier, stored, removed)
                self._events.flush()
            case _:  # both take a BlocksMoved, and each knows its own by the number
                if scheduler.tiers and isinstance(message, TierMessage) and scheduler.tiers.handle(message):
                    self._wake()
                if self._loans and isinstance(message, LoanMessage) and self._loans.handle(message):
                    self._wake()

    def _isolate(self, scheduler: Scheduler, sequence_id: int | None) -> None:
        scheduler.isolate(sequence_id)
        if self._loans:
            self._loans.lender.pause(sequence_id is not None)

    def _wake(self) -> None:
        if not self._waking:
            self._waking = True
            self.post(Wake())

    def _advance(self, scheduler: Scheduler) -> None:
        if self._speculation.is_waiting:
            return
        if self._speculation.needs_results(scheduler):
            self._report(scheduler)
            return
        self._speculation.ask(scheduler)
        if not self._speculation.is_waiting:
            self._step(scheduler)
        elif self._speculation.takes_time:  # which the tokens that have come need not wait for
            self._report(scheduler)

    def _step(self, scheduler: Scheduler, drafts: dict[int, list[int]] | None = None) -> None:
        # The next step goes out before the report, so that a worker on another host starts at once.
        if not scheduler.busy:
            decodes = bool(self._speculation.has_sources and scheduler.streams())
            if step := scheduler.schedule(drafts):
                self.send(self._worker, step)
                rows = sum(count for _, _, count, _ in step.spans)
                self._shapes.append(Shape(len(step.spans), rows, decodes))
                if not scheduler.busy:
                    self._wake()  # to queue another behind it
        self._report(scheduler)

    def _report(self, scheduler: Scheduler) -> None:
        if self._loans:
            self._loans.lender.go_on()
            scheduler.tally["num_leases"] = self._loans.num_leases
        scheduler.tally["token_s"] = self._token_s
        scheduler.cache.flush_events()  # before the outputs, which may prompt the next request
        outputs, self._unreported = self._unreported, []
        self._membership.report(outputs, scheduler.take_stats(), scheduler.has_steps_in_flight)
