"""The worker actor. Loading and steps are jobs, so the host answers messages while they run."""

import logging
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from greenroom.kv.keys import identity_key
from greenroom.spec.errors import SetupError
from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, PeerDown, PeerUp, Runtime
from greenroom.transport.messages import (
    BlocksMoved,
    BlocksPulled,
    CompileGrammar,
    ForgetGrammar,
    GrammarCompiled,
    Losses,
    MoveBlocks,
    ProposeFromHead,
    PullBlocks,
    Step,
    StepResult,
    WorkerReady,
)
from greenroom.transport.windows import Windows
from greenroom.workers.blocks import BlockPort, Moving, marked
from greenroom.workers.drafting.head_drafter import HeadDrafter
from greenroom.workers.grammar import Grammar, GrammarError
from greenroom.workers.grammar_compiler import GrammarCompiler
from greenroom.workers.parallel.crew import Crew
from greenroom.workers.parallel.part import Part
from greenroom.workers.puller import Puller
from greenroom.workers.runner import OverlappingRunner, Runner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    ready: WorkerReady
    compiler: GrammarCompiler
    head: HeadDrafter | None
    port: BlockPort | None = None  # if there are tiers, or other engines
    puller: Puller | None = None


@dataclass(frozen=True)
class Compiled:
    number: int
    grammar: Grammar


class StepDone:
    """The device has run the oldest step in flight."""


def _wait(runner: OverlappingRunner) -> StepDone:
    runner.wait()
    return StepDone()


def _load(runtime: Runtime, deployment: Deployment, part: Part) -> Loaded:
    topology, model = deployment.topology, deployment.model_of(runtime.name)
    windows = Windows(deployment, runtime.name)
    windows.check()
    cache = part.start()
    runner = part.runner
    head = HeadDrafter(runner, runner.head, model.checkpoint.config.vocab_size) if runner.head else None
    runner.reports_forced_tokens = model.speculative != "off"
    compiler = GrammarCompiler(model.checkpoint)
    losses = Losses(model.tiers.codec, topology.mixed_numerics)
    num_uses = model.tiers.any + topology.has_other_engines(topology.actors[runtime.name].model)
    if num_uses and (mover := part.mover(cache)):
        port = BlockPort(mover, cache, num_uses, windows.node)
        if not part.has_peers:
            port.touch(cache.num_blocks)
        staging = replace(windows.serve(port.staging), losses=losses)
        ready = WorkerReady(marked(cache, losses, staging.layout), staging)
        return Loaded(runner, ready, compiler, head, port, Puller(runtime, port.staging, windows, losses))
    if model.tiers.any or model.routing.kv_transfer != "auto":
        raise SetupError(
            "This back end cannot move KV blocks to a tier or another engine.",
            "Use the cpu or triton back end.",
        )
    if num_uses:
        log.warning("This back end cannot move KV blocks, so its engine neither lends nor borrows any.")
    return Loaded(runner, WorkerReady(marked(cache, losses, None)), compiler, head)


def _compile(compiler: GrammarCompiler, request: CompileGrammar) -> Compiled | GrammarCompiled:
    try:
        return Compiled(request.number, compiler.compile(request.source))
    except GrammarError as error:
        return GrammarCompiled(request.number, str(error))


class Worker(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._scheduler = deployment.topology.peer(runtime.name, "scheduler")
        self._deployment = deployment
        self._model: Loaded | None = None
        self._part = Part(runtime, deployment)
        self._crew = Crew(runtime, deployment, self._part)
        self._owes_readiness = False  # to the scheduler

    async def start(self) -> None:
        self.run_job(partial(_load, self.runtime, self._deployment, self._part))

    def handle(self, message: object) -> None:
        if isinstance(message, Loaded):
            self._model = message
            self.ready()
        elif self._model:  # which it is by the time that any peer knows of this actor
            self._crew.handle(message, self._model.ready.cache)
            self._part.handle(message)
            self._serve(self._model, message)
            if self._owes_readiness:
                self._announce(self._model.ready)

    def _announce(self, ready: WorkerReady) -> None:
        """Once the other ranks are connected, and every expert has a worker."""
        experts, cache = self._part.experts, self._crew.common(ready.cache)
        if not self._crew.is_connected or (experts and not experts.has_all):
            return
        if experts and not cache.numerics.startswith(f"{experts.numerics}/"):  # as on another kind of device
            cache = replace(cache, numerics=f"{cache.numerics}/experts:{experts.numerics}")
            if not self._deployment.topology.mixed_numerics:
                cache = replace(cache, model_key=identity_key(cache.model_key, experts.numerics))
        self._owes_readiness = False
        self.send(self._scheduler, replace(ready, cache=cache))

    def _serve(self, model: Loaded, message: object) -> None:
        runner = model.runner
        match message:
            case Step() if isinstance(runner, OverlappingRunner):
                self.run_job(partial(runner.launch, message))
                self.runtime.run_waiting_job(partial(_wait, runner))
            case StepDone() if isinstance(runner, OverlappingRunner):
                self.run_job(runner.finish, reply_to=self._scheduler)
            case Step():
                # Other ranks must have a step's tokens before the step that goes on from them.
                self.run_job(partial(runner.run, message), None if self._part.has_peers else self._scheduler)
            case ProposeFromHead() if model.head:
                self.run_job(partial(model.head.propose, message), reply_to=self._scheduler)
            case MoveBlocks() if model.port:
                self.run_job(partial(model.port.move, message))
            case PullBlocks() if model.puller:
                model.puller.pull(message)
            case Moving():
                self.runtime.run_waiting_job(message.finish)
            case CompileGrammar():
                self.runtime.run_side_job(partial(_compile, model.compiler, message))
            case Compiled(number, grammar):
                runner.grammars[number] = grammar
                self.send(self._scheduler, GrammarCompiled(number, None))
            case StepResult() | GrammarCompiled() | BlocksMoved() | BlocksPulled():
                self.send(self._scheduler, message)
            case ForgetGrammar(number):
                # In its turn, since a step that is still queued may admit a sequence that was since aborted.
                self.run_job(partial(runner.forget_grammar, number))
            case PeerUp(self._scheduler):
                self._owes_readiness = True
            case PeerUp(name) if model.puller:
                model.puller.peer_up(name)
            case PeerDown(name) if model.puller:
                model.puller.peer_down(name)

    def progress(self) -> int | None:
        return self._part.progress() if self._model else None
