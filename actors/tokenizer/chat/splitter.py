"""Joins a sequence's stream of text to the parser, which must know which text was a marker token."""

from greenroom.actors.tokenizer.chat.answer_form import AnswerForm
from greenroom.actors.tokenizer.chat.harmony import HarmonyParser
from greenroom.actors.tokenizer.chat.parser import AnswerParser
from greenroom.actors.tokenizer.chat.reader import flagged
from greenroom.transport.messages import Part


class AnswerSplitter:
    def __init__(self, form: AnswerForm) -> None:
        self._parser = HarmonyParser(form) if form.has_channels else AnswerParser(form)
        self._markers = {token: marker for marker, token in form.marker_ids.items()}
        self._held = ""  # decoded, but perhaps the start of a stop string
        self._reasoning_tokens = 0

    def add(self, token: int, decoded: str, num_shown: int) -> None:
        """Takes a token's text, and how many characters the stream has now let through."""
        if marker := self._markers.get(token):
            decoded = decoded.removesuffix(marker) + flagged(marker)
        text, was_reasoning = self._held + decoded, self._parser.is_reasoning
        self._held = text[num_shown:]
        self._parser.feed(text[:num_shown])
        self._reasoning_tokens += was_reasoning or self._parser.is_reasoning

    def end(self, rest: str) -> None:
        """Takes the last text that the stream lets through, which begins with any that was held."""
        held = self._held[: len(rest)]
        self._parser.feed(held + rest[len(held) :], is_last=True)

    def take(self) -> tuple[list[Part], int]:
        """The parts since the last call, and how many of the tokens were reasoning."""
        count, self._reasoning_tokens = self._reasoning_tokens, 0
        return self._parser.take_parts(), count
