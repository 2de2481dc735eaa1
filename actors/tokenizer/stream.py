"""One sequence's tokens as a stream of text, ending at the first stop string."""

import codecs
from bisect import bisect_right
from collections.abc import Set

from greenroom.actors.tokenizer.chat.splitter import AnswerSplitter
from greenroom.actors.tokenizer.encoder import Encoded
from greenroom.spec.sampling import TokenScores
from greenroom.spec.vocabulary import Vocabulary
from greenroom.transport.messages import Delta, FinishReason, Output, ScoredToken, TextOptions


class StopScanner:
    """Passes text on, but holds back any tail that could be the start of a stop string."""

    def __init__(self, stops: tuple[str, ...], include_stop: bool) -> None:
        self.held = ""
        self._stops = sorted(stops)
        self._include_stop = include_stop

    def feed(self, new: str, may_stop: bool) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop string if `new` completes one."""
        text, old = self.held + new, len(self.held)
        if may_stop:
            matches = (
                (text.find(stop, max(0, old - len(stop) + 1)), len(stop), stop) for stop in self._stops
            )
            if found := min((match for match in matches if match[0] >= 0), default=None):
                start, length, stop = found
                self.held = ""
                return text[: start + length if self._include_stop else start], stop
        # A tail that begins any stop string begins the next one in sorted order. Each turn releases
        # a character for good, so many long stop strings cost little more than one.
        stops = self._stops
        for safe in range(len(text)):
            tail = text[safe:]
            after = bisect_right(stops, tail)
            if after < len(stops) and stops[after].startswith(tail):
                self.held = tail
                return text[:safe], None
        self.held = ""
        return text, None


class TextStream:
    def __init__(
        self,
        vocabulary: Vocabulary,
        eos_ids: Set[int],
        request_id: str,
        index: int,
        prompt: Encoded,
        text: TextOptions,
    ) -> None:
        self.request_id = request_id
        self._index = index
        self._prompt = prompt
        self._piece = vocabulary.piece
        self._eos_ids = eos_ids
        self._skipped = vocabulary.special_ids if text.skip_special_tokens else frozenset()
        self._splitter = None if prompt.form.is_plain else AnswerSplitter(prompt.form)
        if prompt.form.marker_ids:
            self._skipped = self._skipped.difference(prompt.form.marker_ids.values())
        self._show_stop = text.include_stop_str_in_output
        self._scanner = StopScanner(text.stop, self._show_stop) if text.stop else None
        self._opens_text = prompt.opens_text
        self._undecoded = b""  # the start of a character whose other bytes are in later tokens
        self._prompt_tokens_scored = 0

    def advance(self, output: Output) -> Delta:
        """A stop string cuts the tokens and their scores, as well as the text."""
        token_ids, text = output.token_ids, ""
        finish: FinishReason | None = output.finish_reason
        stop_reason: str | int | None = None
        for count, token in enumerate(token_ids, 1):
            if finish == "stop" and count == len(token_ids):
                stop_reason = None if token in self._eos_ids else token
                if not self._show_stop:
                    break
            shown = decoded = self._decode(token)
            stop = None
            if self._scanner:
                may_stop = output.first_index + count > self._prompt.sampling.min_tokens
                shown, stop = self._scanner.feed(decoded, may_stop)
            if self._splitter:
                self._splitter.add(token, decoded, len(shown))
            text += shown
            if stop is not None:
                return self._delta(output, text + self._end(""), token_ids[:count], "stop", stop)
        if finish:
            held = self._scanner.held if self._scanner else ""
            text += self._end(held + self._undecoded.decode(errors="replace"))
        return self._delta(output, text, token_ids, finish, stop_reason)

    def _end(self, rest: str) -> str:
        if self._splitter:
            self._splitter.end(rest)
        return rest

    def _decode(self, token: int) -> str:
        if token in self._skipped:
            return ""
        data = self._undecoded + self._piece(token, self._opens_text)
        self._opens_text = False
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._undecoded = data[used:]
        return text

    def _delta(
        self,
        output: Output,
        text: str,
        token_ids: list[int],
        finish: FinishReason | None,
        stop: str | int | None,
    ) -> Delta:
        logprobs = None if output.scores is None else list(map(self._scored, token_ids, output.scores))
        prompt_logprobs = None
        if output.first_index == 0 and self._prompt.sampling.prompt_logprobs is not None:
            prompt_logprobs = self._score_prompt(output.prompt_scores or [])
        parts, reasoning_tokens = self._splitter.take() if self._splitter else (None, 0)
        return Delta(
            self.request_id,
            self._index,
            text,
            token_ids,
            finish,
            stop,
            logprobs,
            prompt_logprobs,
            output.admitted,
            parts,
            reasoning_tokens,
            output.vector,
            output.placed,
        )

    def _score_prompt(self, scores: list[TokenScores]) -> list[ScoredToken]:
        prompt, done = self._prompt.token_ids, self._prompt_tokens_scored
        scored = [] if done else [ScoredToken(prompt[0], self._piece(prompt[0], True))]
        start = done or 1
        scored += map(self._scored, prompt[start : start + len(scores)], scores)
        self._prompt_tokens_scored += len(scored)
        return scored

    def _scored(self, token: int, scores: TokenScores) -> ScoredToken:
        ranked = enumerate(zip(scores.top_ids, scores.top_logprobs, strict=True), 1)
        alternatives = tuple(
            ScoredToken(id, self._piece(id, False), logprob, rank) for rank, (id, logprob) in ranked
        )
        return ScoredToken(token, self._piece(token, False), scores.logprob, scores.rank, alternatives)
