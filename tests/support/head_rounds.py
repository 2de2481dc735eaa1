"""Takes sequences through an engine's steps and its head's rounds, with no scheduler."""

import itertools
from array import array
from dataclasses import replace

import numpy as np

from greenroom.kernels.backend import SequenceState
from greenroom.spec.sampling import SamplingParams
from greenroom.workers.drafting.chain import Chain

LENGTH = 96  # that a sequence has blocks for


class Watched:
    """A head's pass, which keeps each sequence's logits and counts its runs."""

    def __init__(self, executor):
        self.executor, self.remembered = executor, executor.remembered
        self.runs, self.logits = 0, {}

    def run(self, spans):
        self.runs += 1
        tokens, scores = self.executor.run(spans)
        rows = iter(self.executor.logits(len(tokens)).copy() if tokens else [])
        for state, _, _, outputs in spans:
            self.logits.setdefault(id(state), []).extend(itertools.islice(rows, outputs))
        return tokens, scores


class Rounds:
    def __init__(self, engine, prompts):
        """All of each prompt but its last token is computed, in chunks. Sequence i has the seed i."""
        self.engine, self.head, self.states = engine, engine.runner.head, []
        blocks, count = itertools.count(), -(-LENGTH // engine.cache.block_size)
        for seed, prompt in enumerate(prompts):
            groups = range(1 + len(engine.cache.tails.lengths))
            tables = [array("i", itertools.islice(blocks, count))[::-1] for _ in groups]
            sampler = engine.runner.backend.sampler(SamplingParams(seed=seed, logprobs=0), len(prompt))
            self.states.append(SequenceState(array("i", prompt), tables, sampler, slot=len(prompts) - seed))
        for start in range(0, max(map(len, prompts), default=0) - 1, 30):
            spans = [(state, start, min(30, len(state.tokens) - 1 - start), 0) for state in self.states]
            engine.runner.executor.run([span for span in spans if span[2] > 0])

    def verify(self, draft, accepted):
        """Each sequence keeps that many of the guesses, and then gets another token. Returns the logits."""
        spans = [(state, len(state.tokens) - 1, 1 + len(draft), 1 + len(draft)) for state in self.states]
        for state in self.states:
            state.tokens.extend(draft)
            state.num_guesses = len(draft)
        executor = self.engine.runner.executor
        logits = executor.logits(len(executor.run(spans)[0])).copy()
        for (state, start, _, _), count in zip(spans, accepted, strict=True):
            state.tokens[start + 1 + count :] = array("i", [9])
        return logits

    def guess(self, counts, room=None):
        """The chains, the logits of each one's guesses, and how often each of the head's passes ran."""
        room = room or self.engine.cache.head_positions
        chains = [
            Chain(replace(state, tokens=state.tokens[:], num_guesses=0), len(state.tokens), count, room)
            for state, count in zip(self.states, counts, strict=True)
        ]
        executors = self.head.executors
        self.head.executors = watched = [Watched(executor) for executor in executors]
        while growing := [chain for chain in chains if len(chain.guesses) < chain.most]:
            self.head.extend(growing)
        self.head.executors = executors
        logits = [np.array(watched[-1].logits[id(chain.state)]) for chain in chains]
        return chains, logits, [each.runs for each in watched]
