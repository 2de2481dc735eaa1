"""Reads gpt-oss's answers, which are in the harmony format: a row of messages, each with a header.

    <|start|>assistant<|channel|>analysis<|message|>It needs the weather.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{...}<|call|>
    <|start|>assistant<|channel|>final<|message|>It is raining.<|return|>

The prompt ends with the first `<|start|>assistant`. The recipient may also stand before the channel.
"""

import re
from typing import Literal

from greenroom.actors.tokenizer.chat.answer_form import AnswerForm
from greenroom.actors.tokenizer.chat.parser import AnswerParser
from greenroom.actors.tokenizer.chat.reader import Reading, unflagged

START, CHANNEL, CONSTRAIN, MESSAGE, END = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
)
STOPS = ("<|call|>", "<|return|>")
MARKERS = frozenset((START, CHANNEL, CONSTRAIN, MESSAGE, END, *STOPS))
FUNCTIONS = "functions."  # before the name of a caller's tool

_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_ANALYSIS = re.compile(rf"{re.escape(CHANNEL)}\s*analysis")

Kind = Literal["reasoning", "text", "arguments"]


def open_message(prompt: str) -> Kind | None:
    """The kind of the message that a prompt leaves unfinished, if it does."""
    header, found, body = prompt.rpartition(START)[2].rpartition(MESSAGE)
    if not found or any(marker in body for marker in (END, *STOPS)):
        return None
    return "reasoning" if _ANALYSIS.search(header.rpartition(MESSAGE)[2]) else "text"


class HarmonyParser(AnswerParser):
    def __init__(self, form: AnswerForm) -> None:
        super().__init__(form)
        self._closers = [self._seen_as(marker) for marker in (END, *STOPS)]
        # A model that forgets to close a message still opens the next.
        self._limits = [*self._closers, *map(self._seen_as, (START, CHANNEL, CONSTRAIN, MESSAGE))]
        self._kinds_seen: set[Kind] = set()

    def _answer(self) -> Reading[None]:
        if self._form.reasoning_begun or self._form.text_begun:
            yield from self._message("text" if self._form.text_begun else "reasoning")
        while (header := (yield from self._header())) is not None:
            recipient = found[1] if (found := _RECIPIENT.search(header)) else ""
            name = recipient.removeprefix(FUNCTIONS)
            if self._form.tools and name and (name != recipient or name in self._form.tool_parameters):
                self._announce(name)
                yield from self._message("arguments")
            else:
                is_private = recipient not in ("", "user", "assistant") or _ANALYSIS.search(header)
                yield from self._message("reasoning" if is_private else "text")

    def _header(self) -> Reading[str | None]:
        """Empty if the model wrote none, and None if the answer ends before a message's body."""
        reader, pieces = self._reader, list[str]()
        reader.ran_out = False
        if (yield from self._expect(START)):
            yield from self._expect("assistant")
            reader.commit()
        inside = [self._seen_as(CHANNEL), self._seen_as(CONSTRAIN)]
        yield from reader.spaces()
        has_header = yield from reader.take_any([*inside, self._seen_as(MESSAGE), "to="])
        reader.rewind()
        if not has_header:
            return None if reader.ran_out else ""
        yield from reader.pass_on_until([each for each in self._limits if each not in inside], pieces.append)
        yield from self._expect(MESSAGE)
        reader.commit()
        return unflagged("".join(pieces)) if (yield from reader.peek()) else None

    def _message(self, kind: Kind) -> Reading[None]:
        reader = self._reader
        if kind == "reasoning" and self._form.reasoning is None:
            kind = "text"
        self.is_reasoning = kind == "reasoning"
        gap = "\n\n" if kind in self._kinds_seen and kind != "arguments" else ""

        def emit(text: str) -> None:
            nonlocal gap
            if text and not (kind == "text" and self._form.only_calls):
                self._emit(kind, gap + text)
                self._kinds_seen.add(kind)
                gap = ""

        if kind != "text":
            yield from reader.spaces()
            reader.commit()
        yield from reader.pass_on_until(self._limits, emit)
        yield from reader.spaces()
        if kind == "text":
            emit(reader.commit())
        yield from reader.take_any(self._closers)
        reader.commit()
        self.is_reasoning = False
