"""A draft model as a source of drafts: which sequences it follows, and when it reads their backlog."""

import threading
import time
from array import array

from greenroom.kernels.backend import Backend
from greenroom.kv.keys import scope_key
from greenroom.spec.options import BatchOptions, DraftOptions
from greenroom.transport.messages import CacheInfo, Draft, DraftContext, Drafts, Prices, Propose
from greenroom.workers.drafting.draft_cache import DraftCache, Stream
from greenroom.workers.drafting.draft_model import DraftModel, ModelChain
from greenroom.workers.drafting.drafting import Drafting
from greenroom.workers.drafting.foresight import DEPTH, Foresight, Tree
from greenroom.workers.drafting.odds import drafting_params
from greenroom.workers.drafting.passes import Cost
from greenroom.workers.runner import Runner

_MOST_LAG = 12  # tokens that a round's first pass may have to read for a sequence
_CHUNK = 32  # tokens of backlog at a time, at least
_LEAST_HINT = 0.25  # the confidence at which a hint repays its row in the draft model's pass
_SURE_HINTS = 3.0  # tokens. With a suffix draft that is worth more, the model could add little
_USUAL_ANSWER, _TOKENS_A_ROUND = 256, 2
BATCH = BatchOptions(max_num_seqs=32, max_num_batched_tokens=256)


class ModelDrafter:
    def __init__(
        self,
        runner: Runner,
        cache: DraftCache,
        info: CacheInfo,
        options: DraftOptions,
        target_vocab_size: int,
        works_ahead: bool,
    ) -> None:
        assert options.model is not None
        self._backend: Backend = runner.backend
        self._cache = cache
        self._model_key = info.model_key
        self._most_tokens = options.most_tokens
        self._vocab_size = options.model.config.vocab_size
        self._works_ahead = works_ahead
        self._model = DraftModel(runner.executor, cache, BATCH, target_vocab_size)
        self._drafting = Drafting(self._model)
        self._foresight = Foresight(self._model, cache, self._drafting.odds)
        self._streams: dict[int, Stream] = {}
        self._trees: dict[Stream, Tree] = {}  # what each was last offered, and has been guessed since
        self._asked: list[Stream] = []  # in the latest round
        self._prices = Prices(1.0)
        self._row = Cost()  # of a token of backlog

    def propose(self, request: Propose, hints: list[Draft]) -> Drafts:
        began, prices = time.perf_counter(), request.prices
        self._prices = prices
        for context in request.ended:
            self._update(context)
            self._cache.release(self._streams.pop(context.sequence_id))
        by_id = {hint.sequence_id: hint for hint in hints}
        drafts, wanting, hits, foreseen = list(hints), {}, 0, 0
        updated = list(map(self._update, request.streams))
        self._asked = [stream for stream, _ in updated]
        for context, (stream, tree) in zip(request.streams, updated, strict=True):
            most, hint = min(context.most, self._most_tokens), by_id.get(stream.id)
            tree = tree if self._works_ahead and most else None
            foreseen += tree is not None
            if tree and (chain := self._recall(tree)):
                hits += 1
                drafts.append(chain.draft(stream.id, "model").cut(most))
            elif most and not (hint and hint.cut(most).worth(prices.min_confidence) > _SURE_HINTS):
                wanting[stream] = context

        gain = self._drafting.gain(len(wanting), prices, self._row.seconds)
        is_catching_up = False
        if gain and self._works_ahead:
            is_catching_up = any(self._is_behind(stream) for stream in wanting)
        elif gain:
            is_catching_up = self._catch_up(wanting, gain * prices.token_s, began)
        chains = {}
        for stream, context in wanting.items() if gain else ():
            if chain := self._plant(stream, min(context.most, self._most_tokens)):
                hint = by_id.get(stream.id)
                chain.hints = _likely(hint, self._vocab_size) if hint else []
                chains[stream] = chain
        self._drafting.grow(list(chains.values()), prices, began)
        for stream, chain in chains.items():
            self._trees[stream].num_offered = len(chain.guesses)
            drafts.append(chain.draft(stream.id, "model"))
        return Drafts(request.round, drafts, False, is_catching_up, (hits, foreseen))

    def work_ahead(self, is_wanted: threading.Event) -> None:
        """Backlog comes first: it keeps a sequence from any draft, and a miss only delays one."""
        for stream in sorted(self._asked, key=lambda stream: stream.lag):
            while stream not in self._trees and not is_wanted.is_set() and self._is_behind(stream):
                self._read(stream, _CHUNK)
            if stream not in self._trees:
                self._plant(stream, 1)
        trees = [self._trees[stream] for stream in self._asked if stream in self._trees]
        self._foresight.grow(trees, self._prices.min_confidence, is_wanted)

    def forget_streams(self) -> None:
        for stream in self._streams.values():
            self._cache.release(stream)
        self._streams, self._trees, self._asked = {}, {}, []

    def progress(self) -> int:
        return self._backend.progress()

    def _update(self, context: DraftContext) -> tuple[Stream, Tree | None]:
        """Takes in its new tokens. What right guesses left in its blocks need not be computed again."""
        if (stream := self._streams.get(context.sequence_id)) is None:
            assert context.sampling is not None
            params = drafting_params(context.sampling, self._vocab_size)
            sampler = self._backend.sampler(params, len(context.token_ids) - context.num_generated)
            key = scope_key(self._model_key, context.scope.tenant, context.scope.salt)
            stream = self._streams[context.sequence_id] = Stream(
                context.sequence_id, array("i"), params, sampler, key
            )
        stream.tokens.extend(token if token < self._vocab_size else 0 for token in context.token_ids)
        if tree := self._trees.pop(stream, None):
            trunk, tokens = tree.trunk, stream.tokens
            self._drafting.odds.judge(trunk, tokens)
            end = min(trunk.num_computed, len(tokens) - 1)
            wrong = (at for at in range(trunk.num_known, end) if trunk.state.tokens[at] != tokens[at])
            self._cache.advance(stream, next(wrong, end))
        return stream, tree

    def _recall(self, tree: Tree) -> ModelChain | None:
        """The guesses that were made ahead for the outcome that came, as a new trunk."""
        stream = tree.stream
        if (found := tree.continuation(stream.tokens)) is None:
            return None
        source, first = found
        chain = self._plant(stream, min(DEPTH, len(source.guesses) - first), most_lag=2 * _MOST_LAG)
        if chain:
            for guess in source.guesses[first : first + chain.most]:
                chain.add(guess)
            self._drafting.odds.rate(chain)
            self._trees[stream].num_offered = len(chain.guesses)
            if source is tree.trunk:
                chain.num_computed = min(source.num_computed, len(chain.state.tokens) - 1)
        return chain

    def _plant(self, stream: Stream, most: int, most_lag: int = _MOST_LAG) -> ModelChain | None:
        if stream.lag > most_lag or not self._cover(stream, len(stream.tokens) + most):
            return None
        chain = self._model.chain(stream, stream.blocks, most)
        self._trees[stream] = Tree(stream, chain, 0)
        return chain

    def _catch_up(self, wanting: dict[Stream, DraftContext], gain_s: float, began: float) -> bool:
        """Reads backlog for as long as the round would have saved, and only where the rest can repay it.

        True if it found any that was worth reading.
        """
        until, each_s = began + min(gain_s, self._prices.patience_s / 2), gain_s / len(wanting)
        behind = [stream for stream in wanting if stream.lag > _MOST_LAG]
        for stream in behind:
            self._cache.adopt(stream)
        found = False
        for stream in sorted(behind, key=lambda stream: stream.lag):
            worth_s = each_s * _rounds_left(wanting[stream])
            while stream.lag * (row_s := self._row.seconds) < worth_s and self._is_behind(stream):
                found = True
                if (time_left := until - time.perf_counter()) <= 0:
                    return True
                self._read(stream, max(_CHUNK, int(time_left / row_s) if row_s else 0))
        return found

    def _is_behind(self, stream: Stream) -> bool:
        """Whether it has a backlog that the cache lacks, and blocks to read it into."""
        if stream.lag > _MOST_LAG:
            self._cache.adopt(stream)
        return stream.lag > _MOST_LAG and self._cover(stream, len(stream.tokens))

    def _read(self, stream: Stream, most: int) -> None:
        began, count = time.perf_counter(), min(most, stream.lag - 1, self._model.most_rows)
        self._model.read(stream, count)
        if count >= _CHUNK:  # fewer take longer for each
            self._row.observe(time.perf_counter() - began, count)

    def _cover(self, stream: Stream, positions: int) -> bool:
        """Sequences that are not decoding now give way."""
        if positions > self._cache.longest:
            return False
        if self._cache.cover(stream.blocks, positions):
            return True
        for other in self._streams.values():
            if other.blocks and other not in self._asked:
                self._trees.pop(other, None)
                self._cache.release(other)
        return self._cache.cover(stream.blocks, positions)


def _rounds_left(context: DraftContext) -> float:
    """Most answers end long before their limit."""
    return min(context.tokens_left, max(_USUAL_ANSWER, context.num_generated)) / _TOKENS_A_ROUND


def _likely(hint: Draft, vocab_size: int) -> list[int]:
    pairs = zip(hint.token_ids, hint.confidences, strict=True)
    return [token if token < vocab_size else 0 for token, confidence in pairs if confidence >= _LEAST_HINT]
