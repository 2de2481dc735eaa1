"""The cache of compiled grammars, against a worker that only keeps count."""

import random

import pytest

from greenroom.actors.scheduler import grammars
from greenroom.actors.scheduler.scheduler import Scheduler
from greenroom.spec.options import BatchOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import (
    CacheInfo,
    CompileGrammar,
    GrammarCompiled,
    Scope,
    StepResult,
    Submit,
)


class World:
    def __init__(self):
        self.scheduler = Scheduler(BatchOptions(max_num_seqs=4), CacheInfo(4, 16, "float16", 64, b""))
        self.grammars = grammars.Grammars(self.tell_worker)
        self.compiling, self.held, self.num_compiled = None, {}, 0
        self.step, self.outputs, self.sources = None, [], {}

    def tell_worker(self, message):
        if isinstance(message, CompileGrammar):
            assert self.compiling is None
            self.compiling = message
        else:
            del self.held[message.number]

    def submit(self, source, tenant=""):
        self.sources[id := len(self.sources)] = source
        new = Submit(id, [id], SamplingParams(), 20, scope=Scope(tenant), grammar=source)
        self.grammars.submit(new, self.scheduler)

    def finish_compiling(self):
        job, self.compiling = self.compiling, None
        self.num_compiled += 1
        if job.source != "bad":
            self.held[job.number] = job.source
        result = GrammarCompiled(job.number, "no good" if job.source == "bad" else None)
        self.outputs += self.grammars.settle(result, self.scheduler)

    def turn(self):
        """Starts a step, or finishes one. False if there is nothing to do."""
        if step := self.step:
            for new in step.admissions:
                assert self.held.get(new.grammar) == self.sources[new.token_ids[0]]
            tokens = [7] * sum(span[3] for span in step.spans)
            self.outputs += self.scheduler.confirm(StepResult(step.number, tokens, {}))
        self.step = None if step else self.scheduler.schedule()
        return bool(step or self.step)


def test_a_grammar_is_compiled_once_for_each_tenant_and_holds_up_nobody_else():
    world = World()
    for source, tenant in [("a", "x"), ("a", "x"), (None, "x"), ("a", "y")]:
        world.submit(source, tenant)
    while world.turn():
        pass
    assert {output.sequence_id for output in world.outputs} == {2}
    while world.compiling:
        world.finish_compiling()
    world.submit("a", "y")
    assert (world.num_compiled, world.compiling) == (2, None)


@pytest.mark.parametrize("seed", range(40))
def test_every_sequence_ends_once_and_the_cache_stays_bounded(seed, monkeypatch):
    monkeypatch.setattr(grammars, "MAX_GRAMMARS", 3)
    rng, world, aborted = random.Random(seed), World(), set()
    for _ in range(600):
        if (roll := rng.random()) < 0.06:
            world.submit(rng.choice([None, "bad", *"abcdefg"]), rng.choice("xy"))
        elif roll < 0.08 and world.sources:
            aborted.add(id := rng.choice(list(world.sources)))
            world.scheduler.control(id, "abort")
        elif roll < 0.2 and world.compiling:
            world.finish_compiling()
        else:
            world.turn()
    while world.compiling or world.turn():
        if world.compiling:
            world.finish_compiling()
    for id in world.sources.keys() - aborted:
        [last] = [out for out in world.outputs if out.sequence_id == id and (out.finish_reason or out.error)]
        assert (last.error is not None) == (world.sources[id] == "bad")
    world.submit("one more")
    world.finish_compiling()
    assert len(world.held) <= 3
