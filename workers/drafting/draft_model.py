"""A small model of the same vocabulary as a guesser."""

from dataclasses import dataclass

from greenroom.kernels.backend import Executor, SequenceState, Span
from greenroom.spec.options import BatchOptions
from greenroom.workers.drafting.chain import Chain, Guess
from greenroom.workers.drafting.draft_cache import DraftCache, Stream


@dataclass(slots=True, eq=False)
class ModelChain(Chain):
    num_computed: int = 0  # of its state's tokens


class DraftModel:
    def __init__(self, executor: Executor, cache: DraftCache, batch: BatchOptions, vocab_size: int) -> None:
        """`vocab_size` is the target's. Either model may pad its own further."""
        self.most_chains = batch.num_slots
        self.most_rows = batch.max_num_batched_tokens
        self._executor = executor
        self._cache = cache
        self._spare_outputs = batch.max_output_rows - batch.num_slots
        self._vocab_size = vocab_size

    def chain(self, stream: Stream, blocks: list[int], most: int) -> ModelChain:
        state = SequenceState(stream.tokens[:], self._cache.tables(blocks), stream.sampler)
        known = len(stream.tokens)
        return ModelChain(state, known, most, most, params=stream.params, num_computed=stream.num_computed)

    def read(self, stream: Stream, count: int) -> None:
        """Computes more of its known tokens."""
        state = SequenceState(stream.tokens, self._cache.tables(stream.blocks), stream.sampler)
        self._executor.run([(state, stream.num_computed, count, 0)])
        self._cache.advance(stream, stream.num_computed + count)

    def extend(self, chains: list[Chain]) -> None:
        """Hints that follow on from a chain are verified in the same pass, as a step verifies drafts."""
        spans: list[Span] = []
        owners: list[ModelChain] = []
        rows, spare = 0, self._spare_outputs
        for chain in chains:
            assert isinstance(chain, ModelChain)
            tokens, start = chain.state.tokens, chain.num_computed
            if rows + len(tokens) - start > self.most_rows:
                self._run(owners, spans)
                spans, owners, rows, spare = [], [], 0, self._spare_outputs
            room = self.most_rows - rows - (len(tokens) - start)
            hints = chain.next_hints[: min(spare, room, chain.most - len(chain.guesses) - 1)]
            tokens.extend(hints)
            spans.append((chain.state, start, len(tokens) - start, 1 + len(hints)))
            owners.append(chain)
            rows, spare = rows + len(tokens) - start, spare - len(hints)
        self._run(owners, spans)

    def _run(self, chains: list[ModelChain], spans: list[Span]) -> None:
        sampled, scores = self._executor.run(spans)
        first = 0
        for chain, (state, start, count, outputs) in zip(chains, spans, strict=True):
            end = start + count - outputs + 1
            hints = state.tokens[end:].tolist()
            del state.tokens[end:]
            for row, hint in enumerate([*hints, None], first):
                token = sampled[row]
                is_foreign = token >= self._vocab_size
                chain.add(Guess(0, scores[row], 0.0) if is_foreign else Guess(token, scores[row]))
                if token != hint:
                    break
            chain.num_computed = len(state.tokens) - 1
            first += outputs
