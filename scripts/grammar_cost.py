#!/usr/bin/env python3
"""Measures what a warm, four-level JSON schema costs in decode speed, in interleaved pairs.

.venv/bin/python scripts/grammar_cost.py MODEL [the model flags of serve]

Two engines take turns step by step, which cancels the machine's drift. One answers under the schema
and the other freely. A step is all that a grammar touches: scheduling, masks, the model and sampling.
"""

import argparse
import json
import time
from pathlib import Path

from ratios import describe

from greenroom.actors.scheduler.scheduler import Scheduler
from greenroom.actors.tokenizer.chat.template import ChatTemplate
from greenroom.actors.tokenizer.grammar.constraints import constraint_grammar
from greenroom.cli.flags import add_loading_arguments, add_model_argument, worker_options
from greenroom.cli.hub import find_checkpoint
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.options import BatchOptions, WorkerOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.vocabulary import load_vocabulary
from greenroom.transport.messages import Constraint, Submit
from greenroom.workers.grammar_compiler import GrammarCompiler
from greenroom.workers.startup import start_runner

LOADS = ((1, 12), (16, 4))  # streams, and pairs of answers
MOST_TOKENS = 200
PROMPT = "Describe a company, one of its departments, a team in it and that team's leader, as JSON."


def record(**properties: object) -> dict[str, object]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
LEADER = record(name=TEXT, age=NUMBER, skills={"type": "array", "items": TEXT}, biography=TEXT)
TEAM = record(name=TEXT, size=NUMBER, leader=LEADER, goal=TEXT)
DEPARTMENT = record(name=TEXT, floor={"enum": ["low", "high"]}, team=TEAM, purpose=TEXT)
SCHEMA = record(company=TEXT, founded=NUMBER, department=DEPARTMENT, history=TEXT)


class Engine:
    def __init__(self, checkpoint: Checkpoint, options: WorkerOptions) -> None:
        self.runner, cache = start_runner(checkpoint, options, BatchOptions())
        self.scheduler = Scheduler(BatchOptions(), cache)

    def step(self) -> tuple[int, float, bool]:
        """Its tokens, its seconds, and whether an answer has ended."""
        began = time.perf_counter()
        step = self.scheduler.schedule()
        assert step is not None
        outputs = self.scheduler.confirm(self.runner.run(step))
        seconds = time.perf_counter() - began
        assert not any(output.error for output in outputs)
        return sum(len(o.token_ids) for o in outputs), seconds, any(o.finish_reason for o in outputs)


def speed_ratio(constrained: Engine, free: Engine) -> float:
    """From the first token until an answer ends."""
    tokens, seconds = {constrained: 0, free: 0}, {constrained: 0.0, free: 0.0}
    engines, ended = [constrained, free], False
    for engine in engines:
        while not engine.scheduler.streams():
            engine.step()
    while not ended:
        engines.reverse()
        for engine in engines:
            count, spent, has_ended = engine.step()
            tokens[engine] += count
            seconds[engine] += spent
            ended |= has_ended
    for engine in engines:
        engine.scheduler.abort_all()
    return (tokens[constrained] / seconds[constrained]) / (tokens[free] / seconds[free])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_argument(parser)
    add_loading_arguments(parser)
    arguments = parser.parse_args()
    checkpoint = find_checkpoint(arguments.model, arguments.revision)
    constrained, free = (Engine(checkpoint, worker_options(arguments)) for _ in range(2))
    source = constraint_grammar(Constraint("json", json.dumps(SCHEMA), "schema"))
    constrained.runner.grammars[0] = GrammarCompiler(checkpoint).compile(source)

    vocabulary = load_vocabulary(Path(checkpoint.path))
    template = ChatTemplate(vocabulary.chat_template or "{{ messages[0].content }}", vocabulary.named_tokens)
    chat = {"messages": [{"role": "user", "content": PROMPT}], "add_generation_prompt": True}
    prompt, eos_ids = vocabulary.encode(template.render(chat), False), tuple(vocabulary.eos_ids(checkpoint))

    for label, drafts in (("masks alone", False), ("with forced tokens as drafts", True)):
        constrained.runner.reports_forced_tokens = drafts
        for streams, pairs in LOADS:
            ratios = []
            for seed in range(pairs):
                for id in range(streams):
                    for engine, grammar, stops in ((constrained, 0, eos_ids), (free, None, ())):
                        sampling = SamplingParams(seed=seed, choice=id, temperature=0.7, stop_token_ids=stops)
                        engine.scheduler.submit(Submit(id, prompt, sampling, MOST_TOKENS), grammar)
                ratios.append(speed_ratio(constrained, free))
            print(f"{label}, {streams} streams: {describe(ratios, 'free speed')}", flush=True)


if __name__ == "__main__":
    main()
