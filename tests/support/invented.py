"""The real scheduler and runner over an invented model whose cache can be checked exactly."""

from array import array
from dataclasses import replace
from types import SimpleNamespace

import pytest

from greenroom.actors.scheduler.scheduler import Scheduler
from greenroom.kernels.backend import Sampled
from greenroom.spec.cache_shape import MOST_STATE_GUESSES, Tails
from greenroom.spec.options import BatchOptions
from greenroom.spec.sampling import SamplingParams, TokenScores
from greenroom.transport.messages import CacheInfo, Scope, Submit
from greenroom.workers.runner import OverlappingRunner, Runner

BLOCK = 4
STOP = 0
# With a state, it is the last group.
PLAIN, WINDOWS, STATE = Tails(), Tails((1, 3)), Tails((2, 1), has_state=True)
each_kind_of_cache = pytest.mark.parametrize(
    "tails", [PLAIN, WINDOWS, STATE], ids=["plain", "windows", "state"]
)


def next_token(prefix, weights=0):
    return (hash(tuple(prefix)) + weights) % 23


def plain_run(submit):
    tokens = list(submit.token_ids)
    for _ in range(submit.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in submit.sampling.stop_token_ids:
            break
    return tokens[len(submit.token_ids) :]


class InventedModel:
    """A position's "KV" is the hash of its prefix, so a stale or misplaced block is always caught."""

    def __init__(self, options, tails=PLAIN):
        self.options, self.tails = options, tails
        self.cache = {}
        self.rows_computed = 0
        self.weights = 0  # other ones give other KV and other tokens

    def sampler(self, params, prompt_length):
        return params

    def run(self, spans):
        assert sum(span[2] for span in spans) <= self.options.max_num_batched_tokens
        assert sum(span[3] for span in spans) <= self.options.max_output_rows
        assert len(spans) <= self.options.max_num_seqs

        lengths, has_state = self.tails.lengths, self.tails.has_state

        def entries(state, group, first, end):
            table, scope = state.block_tables[group], (group, state.sampler.seed, self.weights)
            positions = range(max(0, first), end)
            return {(table[p // BLOCK], p % BLOCK): hash((*scope, *state.tokens[: p + 1])) for p in positions}

        # A state is read before the step writes any, and forgets all but its last certain position.
        # A convolution also reaches back to the end of the block before.
        for state, start, _, _ in spans if has_state else ():
            for end in (start, start - start % BLOCK):
                assert entries(state, len(lengths), end - 1, end).items() <= self.cache.items()
        for state, start, count, _ in spans:
            for group in range(1 + len(lengths)):
                self.cache |= entries(state, group, start, start + count)
            if has_state:
                last = start + count - 1 - state.num_guesses
                assert state.num_guesses <= min(MOST_STATE_GUESSES, BLOCK - 1 - last % BLOCK)
                self.cache |= dict.fromkeys(entries(state, len(lengths), last - last % BLOCK, last))
            self.rows_computed += count
        tokens, scores = [], {}
        for state, start, count, outputs in spans:
            firsts = [0, *(start - length * BLOCK for length in lengths[: len(lengths) - has_state])]
            for group, first in enumerate(firsts):
                assert entries(state, group, first, start + count).items() <= self.cache.items()
            for position in range(start + count - outputs, start + count):
                scores[len(tokens)] = TokenScores(-position, 1, [], [])
                tokens.append(next_token(state.tokens[: position + 1], self.weights))
        return tokens, scores


class InventedDevice(InventedModel):
    """Like a device, it knows only what it was sent with the step, and its own last tokens."""

    def forward(self, spans):
        def sent(state):
            tokens = [self.last_tokens[~token] if token < 0 else token for token in state.tokens]
            return replace(state, tokens=array("i", tokens))

        self.forwarded = self.run([(sent(state), *rest) for state, *rest in spans])

    def sample(self, spans):
        assert all(min(state.tokens) >= 0 for state, *_ in spans)
        self.last_tokens, scores = self.forwarded
        sampled = Sampled(self.last_tokens, scores, 0.0, 0.0)
        return SimpleNamespace(wait=lambda: None, result=lambda: sampled)

    def buffer_counts(self):
        return 0, 0


def cache_info(num_blocks, tails, **fields):
    """A pool in which one sequence can fill `num_blocks`."""
    limits = {"max_model_len": num_blocks * BLOCK, "model_key": b"key"} | fields
    return CacheInfo(num_blocks + tails.least_blocks(num_blocks), BLOCK, "float16", tails=tails, **limits)


class Rig:
    def __init__(self, num_blocks=1000, steps_in_flight=1, tails=PLAIN, stages=1, **options):
        """With stages, the steps in flight are that many."""
        options = BatchOptions(block_size=BLOCK, **options)
        self.model = (InventedModel if steps_in_flight == 1 else InventedDevice)(options, tails)
        self.runner = (Runner if steps_in_flight == 1 else OverlappingRunner)(
            self.model, self.model, 1 + len(tails.lengths)
        )
        cache = cache_info(num_blocks, tails, steps_in_flight=max(steps_in_flight, stages), stages=stages)
        self.scheduler = Scheduler(options, cache)
        self.steps, self.results, self.unfinished, self.overlapped = [], [], 0, 0
        self.submits, self.tokens, self.scored, self.cached, self.finished = {}, {}, {}, {}, []

    def submit(self, prompt, max_tokens=4, priority=0, salt=0, session=None, **sampling):
        id = len(self.submits)
        # The salt doubles as the seed, so that the model notices a block from another scope.
        params = SamplingParams(seed=salt, **sampling)
        self.submits[id] = Submit(
            id, list(prompt), params, max_tokens, priority, Scope(salt=str(salt)), session=session
        )
        self.tokens[id], self.scored[id] = [], []
        self.scheduler.submit(self.submits[id])
        return id

    def step(self, drafts=None, meanwhile=lambda: None, worker_is_early=lambda: False):
        while not self.scheduler.busy and (step := self.scheduler.schedule(drafts)):
            self.steps.append(step)
            self.overlapped += bool(self.unfinished or self.results)
            self.before_launch()
            if self.unfinished and worker_is_early():  # the scheduler has yet to hear of it
                self.finish()
            if self.scheduler.overlaps:
                self.runner.launch(step)
                self.unfinished += 1
            else:
                self.results.append(self.runner.run(step))
            meanwhile()
        if not self.results and not self.unfinished:
            return False
        if not self.results:
            self.finish()
        for output in self.scheduler.confirm(self.results.pop(0)):
            id = output.sequence_id
            assert id not in self.finished and output.first_index == len(self.tokens[id])
            self.tokens[id] += output.token_ids
            self.scored[id] += [
                -score.logprob for score in (output.prompt_scores or []) + (output.scores or [])
            ]
            if output.admitted:
                self.cached[id] = output.admitted.cached_tokens
            if output.finish_reason:
                self.finished.append(id)
        return True

    def before_launch(self):
        """The worker does what it was told before this step."""

    def finish(self):
        self.runner.wait()
        self.results.append(self.runner.finish())
        self.unfinished -= 1

    def run(self):
        for _ in range(5000):
            if not self.step():
                return
        raise AssertionError("the scheduler never finished")
