"""The worker actor. Loading and steps are jobs, so the host answers messages while they run."""

from dataclasses import dataclass
from functools import partial

from greenroom.spec.options import Deployment, ServedModel, WorkerOptions
from greenroom.transport.actor import Actor, PeerUp, Runtime
from greenroom.transport.messages import (
    BlocksMoved,
    CacheInfo,
    CompileGrammar,
    ForgetGrammar,
    GrammarCompiled,
    MoveBlocks,
    Step,
    WorkerReady,
)
from greenroom.workers.blocks import BlockPort, Moving
from greenroom.workers.grammar import Grammar, GrammarError
from greenroom.workers.grammar_compiler import GrammarCompiler
from greenroom.workers.runner import OverlappingRunner, Runner
from greenroom.workers.startup import start_runner


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    cache: CacheInfo
    compiler: GrammarCompiler
    port: BlockPort | None  # if there are tiers


@dataclass(frozen=True)
class Compiled:
    number: int
    grammar: Grammar


class StepDone:
    """The device has run the oldest step in flight."""


def _wait(runner: OverlappingRunner) -> StepDone:
    runner.wait()
    return StepDone()


def _load(model: ServedModel, options: WorkerOptions) -> Loaded:
    runner, cache = start_runner(model.checkpoint, options, model.batch)
    runner.reports_forced_tokens = model.speculative != "off"
    port = BlockPort(runner.executor, cache) if model.tiers.any else None
    cache = port.marked(cache, model.tiers.codec) if port else cache
    return Loaded(runner, cache, GrammarCompiler(model.checkpoint), port)


def _compile(compiler: GrammarCompiler, request: CompileGrammar) -> Compiled | GrammarCompiled:
    try:
        return Compiled(request.number, compiler.compile(request.source))
    except GrammarError as error:
        return GrammarCompiled(request.number, str(error))


class Worker(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._scheduler = deployment.topology.peer(runtime.name, "scheduler")
        self._served = deployment.model_of(runtime.name)
        self._options = deployment.worker_options(runtime.name)
        self._model: Loaded | None = None

    async def start(self) -> None:
        self.run_job(partial(_load, self._served, self._options))

    def handle(self, message: object) -> None:
        if isinstance(message, Loaded):
            self._model = message
            self.ready()
        elif self._model:  # which it is by the time that any peer knows of this actor
            self._serve(self._model, message)

    def _serve(self, model: Loaded, message: object) -> None:
        runner = model.runner
        match message:
            case Step() if isinstance(runner, OverlappingRunner):
                self.run_job(partial(runner.launch, message))
                self.runtime.run_waiting_job(partial(_wait, runner))
            case StepDone() if isinstance(runner, OverlappingRunner):
                self.run_job(runner.finish, reply_to=self._scheduler)
            case Step():
                self.run_job(partial(runner.run, message), reply_to=self._scheduler)
            case MoveBlocks() if model.port:
                self.run_job(partial(model.port.move, message))
            case Moving():
                self.runtime.run_waiting_job(message.finish)
            case CompileGrammar():
                self.runtime.run_side_job(partial(_compile, model.compiler, message))
            case Compiled(number, grammar):
                runner.grammars[number] = grammar
                self.send(self._scheduler, GrammarCompiled(number, None))
            case GrammarCompiled() | BlocksMoved():
                self.send(self._scheduler, message)
            case ForgetGrammar(number):
                # In its turn, since a step that is still queued may admit a sequence that was since aborted.
                self.run_job(partial(runner.forget_grammar, number))
            case PeerUp(self._scheduler):
                self.send(
                    self._scheduler, WorkerReady(model.cache, model.port.staging.info if model.port else None)
                )

    def progress(self) -> int | None:
        return self._model.runner.backend.progress() if self._model else None
