"""Splits a chat answer, as it arrives, into reasoning, text and tool calls."""

import re
from functools import partial
from itertools import groupby
from typing import Literal

import msgspec

from greenroom.actors.tokenizer.chat.answer_form import AnswerForm
from greenroom.actors.tokenizer.chat.formats import MARKER, ReasoningFormat, ToolFormat
from greenroom.actors.tokenizer.chat.reader import Reader, Reading, flagged, unflagged
from greenroom.actors.tokenizer.chat.tagged import FUNCTION, FUNCTION_END, read_arguments, read_label
from greenroom.transport.messages import Part

_ARGUMENTS_KEYS = ("arguments", "parameters")  # models mix them up


class AnswerParser:
    """Takes text in which marker tokens are `flagged`. What proves not to be a call is read again as text."""

    def __init__(self, form: AnswerForm) -> None:
        self.is_reasoning = form.reasoning_begun
        self._form = form
        self._reader = Reader()
        self._parts: list[Part] = []
        self._has_text = False
        self._num_calls = 0
        self._reading = self._answer()

    def feed(self, text: str, is_last: bool = False) -> None:
        self._reader.add(text)
        self._reader.ended = is_last
        next(self._reading, None)

    def take_parts(self) -> list[Part]:
        pieces, self._parts = self._parts, []
        parts: list[Part] = []
        for kind, run in groupby(pieces, lambda piece: piece.kind):
            texts = [piece.text for piece in run]
            parts += (Part(kind, text) for text in (texts if kind == "call" else ["".join(texts)]))
        return parts

    def _emit(self, kind: Literal["reasoning", "text", "arguments"], text: str) -> None:
        if text:
            self._parts.append(Part(kind, unflagged(text)))

    def _emit_text(self, text: str) -> None:
        if not self._form.only_calls:
            self._has_text = True
            self._emit("text", text)

    def _announce(self, name: str) -> None:
        """From here on, it is a call whatever follows."""
        self._reader.commit()
        self._num_calls += 1
        self._parts.append(Part("call", name))

    def _seen_as(self, literal: str) -> str:
        return flagged(literal) if literal in self._form.marker_ids else literal

    def _expect(self, literal: str) -> Reading[bool]:
        """Reads the literal if it is next, with any whitespace around its words and markers."""
        reader, start = self._reader, self._reader.position
        for word in MARKER.sub(r" \1 ", literal).split():
            yield from reader.spaces()
            if not (yield from reader.take(self._seen_as(word))):
                reader.position = start
                return False
        return True

    def _answer(self) -> Reading[None]:
        if self._form.reasoning:
            yield from self._reasoning(self._form.reasoning)
        if self._form.tools:
            yield from self._text_and_calls(self._form.tools)
        yield from self._reader.pass_on_rest(self._emit_text)

    def _reasoning(self, format: ReasoningFormat) -> Reading[None]:
        reader = self._reader
        if not (yield from self._expect(format.begin)) and not self.is_reasoning:
            return
        self.is_reasoning = True
        yield from reader.spaces()
        reader.commit()
        yield from reader.pass_on_until([self._seen_as(format.end)], partial(self._emit, "reasoning"))
        closed = yield from self._expect(format.end)
        self.is_reasoning = False
        if closed and self._form.constrained:
            yield from reader.take(format.gap)
        else:
            yield from reader.spaces()
        reader.commit()

    def _text_and_calls(self, format: ToolFormat) -> Reading[None]:
        reader, openings = self._reader, [self._seen_as(opening) for opening in format.openings]
        if self._form.constrained:
            if (yield from reader.take_any(openings)):
                yield from self._calls(format)
            return
        if self._form.allows_bare_calls:
            yield from self._calls(format, is_bare=True)
        while (yield from reader.pass_on_until(openings, self._emit_text)):
            yield from reader.spaces()
            yield from reader.take_any(openings)
            after_opening = reader.position
            if not (yield from self._calls(format)):
                reader.position = after_opening
                self._emit_text(reader.commit())

    def _calls(self, format: ToolFormat, is_bare: bool = False) -> Reading[bool]:
        """Reads on from the opening. Returns whether there was a call, and if not has read nothing."""
        reader, before = self._reader, self._num_calls
        lead, reader.ran_out = format.after_opening, False
        while (yield from self._expect(lead)) and (yield from self._body(format, is_bare)):
            yield from self._expect(format.call_end)
            reader.commit()
            lead = format.separator + format.call_begin
        reader.rewind()
        if self._num_calls == before:
            return False
        yield from self._expect(format.end)
        if reader.ran_out:  # inside a closing marker, or before the next call had a name
            yield from reader.pass_on_rest(lambda _: None)
        reader.commit()
        yield from reader.spaces()
        if self._has_text and (yield from reader.peek()):
            reader.rewind()  # it may part this text from more
        reader.commit()
        return True

    def _body(self, format: ToolFormat, is_bare: bool) -> Reading[bool]:
        if format.is_tagged:
            return (yield from self._tagged_body())
        if not format.name_end:
            return (yield from self._json_body(is_bare))
        reader = self._reader
        yield from reader.spaces()
        name = yield from reader.name()
        if format.is_numbered:
            name = re.sub(r":\d+$", "", name)
        if format.id_marker and (yield from self._expect(format.id_marker)):
            yield from reader.name()
        if not name or not (yield from self._expect(format.name_end)):
            return False
        yield from reader.spaces()
        if (yield from reader.peek()) != "{":
            return False
        self._announce(name)
        yield from reader.json_value(partial(self._emit, "arguments"))
        return True

    def _tagged_body(self) -> Reading[bool]:
        reader = self._reader
        if not (name := (yield from read_label(reader, FUNCTION))):
            return False
        self._announce(name)
        parameters = self._form.tool_parameters.get(name, {})
        yield from read_arguments(reader, parameters, partial(self._emit, "arguments"))
        yield from self._expect(FUNCTION_END)
        return True

    def _json_body(self, is_bare: bool) -> Reading[bool]:
        """Arguments stream if the name came first. With no opening, only a known tool makes it a call."""
        reader, members, streamed = self._reader, dict[str, str](), False
        lead = "{"
        while (yield from self._expect(lead)):
            lead = ","
            yield from reader.spaces()
            key = _string((yield from reader.json_value()))
            if key is None or not (yield from self._expect(":")):
                break
            key = "arguments" if key in _ARGUMENTS_KEYS else key
            yield from reader.spaces()
            name = self._name(members, is_bare)
            if name and key == "arguments" and not streamed and (yield from reader.peek()) == "{":
                self._announce(name)
                streamed = True
                yield from reader.json_value(partial(self._emit, "arguments"))
            elif (value := (yield from reader.json_value())) is not None:
                members[key] = value
            else:
                break
        closed = yield from self._expect("}")
        if streamed:
            if not closed:
                reader.rewind()
            return True
        name = self._name(members, is_bare)
        if not (closed and name) or (
            "arguments" not in members and (is_bare or members.keys() - {"name", "id"})
        ):
            return False
        self._announce(name)
        arguments = members.get("arguments", "null")
        self._emit("arguments", "{}" if arguments in ("null", '""') else _string(arguments) or arguments)
        return True

    def _name(self, members: dict[str, str], is_bare: bool) -> str | None:
        name = _string(members.get("name"))
        return name if not is_bare or name in self._form.tool_parameters else None


def _string(json_text: str | None) -> str | None:
    """The string that the JSON spells, if it spells one."""
    if json_text is None or not json_text.startswith('"'):
        return None
    try:
        return msgspec.json.decode(unflagged(json_text), type=str)
    except msgspec.DecodeError:
        return None
