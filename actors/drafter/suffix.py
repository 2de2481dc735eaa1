"""Suffix decoding: guess that the text goes on as it did the last times that it ended this way."""

from dataclasses import dataclass, field

from greenroom.actors.drafter.suffix_index import MAX_MATCH, SuffixIndex
from greenroom.spec.options import MOST_DRAFT_TOKENS
from greenroom.transport.messages import Draft, DraftContext, Propose, Scope

_MOST_INDEXED = 16_384  # of a sequence's tokens at once. A draft model is sent more
HISTORY_TOKENS = 100_000  # of past answers in a generation; two generations are kept
_LEAD_IN = 4  # prompt tokens stored before an answer, so that its start can be matched
_END = -1  # between answers; no text contains it
_MEMORY = 100  # roughly how many outcomes a hit rate remembers

# What a guess's hit rate is kept by: greedy or sampled, own text or history, match length, unanimous.
Kind = tuple[bool, bool, int, bool]


class HitRates:
    """How often each kind of guess has been right. It holds no text."""

    def __init__(self) -> None:
        self._rates: dict[Kind, tuple[float, int]] = {}

    def get(self, kind: Kind) -> float:
        return self._rates[kind][0] if kind in self._rates else min(0.9, 0.2 * kind[2])

    def record(self, kind: Kind, right: bool) -> None:
        rate = self.get(kind)
        count = min(_MEMORY, self._rates.get(kind, (rate, 4))[1] + 1)
        self._rates[kind] = (rate + (right - rate) / count, count)


@dataclass(slots=True)
class Stream:
    text: SuffixIndex = field(default_factory=SuffixIndex)
    guesses: list[tuple[int, Kind]] = field(default_factory=list)


class SuffixDrafter:
    def __init__(self, most_tokens: int = MOST_DRAFT_TOKENS) -> None:
        self._most_tokens = most_tokens
        self._streams: dict[int, Stream] = {}
        self._rates = HitRates()
        # Past answers, for each scope by itself. The older generation is dropped whole.
        self._generations: list[dict[Scope, SuffixIndex]] = [{}, {}]
        self._newest_size = 0

    def propose(self, request: Propose) -> list[Draft]:
        for context in request.ended:
            self._remember(context, self._update(context).text.tokens)
            del self._streams[context.sequence_id]
        floor = request.prices.min_confidence
        drafts = (self._draft(context, self._update(context), floor) for context in request.streams)
        return [draft for draft in drafts if draft.token_ids]

    def forget_streams(self) -> None:
        self._streams.clear()

    def _update(self, context: DraftContext) -> Stream:
        stream = self._streams.get(context.sequence_id)
        if stream is None:
            stream = self._streams[context.sequence_id] = Stream()
        # Guesses are judged whether or not a step verified them.
        for (guess, kind), token in zip(stream.guesses, context.token_ids, strict=False):
            self._rates.record(kind, guess == token)
            if guess != token:
                break
        stream.text.extend(context.token_ids[-_MOST_INDEXED:])
        return stream

    def _remember(self, context: DraftContext, tokens: list[int]) -> None:
        if self._newest_size >= HISTORY_TOKENS:
            self._generations = [{}, self._generations[0]]
            self._newest_size = 0
        answer = tokens[-(context.num_generated + _LEAD_IN) :]
        self._generations[0].setdefault(context.scope, SuffixIndex()).extend([*answer, _END])
        self._newest_size += len(answer)

    def _draft(self, context: DraftContext, stream: Stream, min_confidence: float) -> Draft:
        index = stream.text
        length, positions = index.longest_matches(index)
        for generation in self._generations:
            if history := generation.get(context.scope):
                found = history.longest_matches(stream.text)
                if found[0] > length:
                    index, (length, positions) = history, found

        tokens, own = index.tokens, index is stream.text
        token_ids: list[int] = []
        confidences: list[float] = []
        confidence = 1.0
        stream.guesses = []
        while positions and len(token_ids) < self._most_tokens:
            following = [tokens[position] for position in positions]
            guess = max(following, key=following.count)  # ties go to the most recent
            if guess == _END:
                break
            agreed = following.count(guess) == len(following)
            kind = (context.greedy, own, min(length + len(token_ids), MAX_MATCH).bit_length(), agreed)
            stream.guesses.append((guess, kind))
            confidence *= self._rates.get(kind)
            if confidence < min_confidence:
                break
            token_ids.append(guess)
            confidences.append(confidence)
            positions = [p + 1 for p in positions if tokens[p] == guess and p + 1 < len(tokens)]
        return Draft(context.sequence_id, token_ids, confidences)
