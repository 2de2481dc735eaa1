"""The grammar of a whole answer: its reasoning, then tool calls or text."""

import json
import re
from dataclasses import dataclass
from typing import Any

from greenroom.actors.tokenizer.chat import tagged
from greenroom.actors.tokenizer.chat.answer_form import AnswerForm
from greenroom.actors.tokenizer.chat.formats import HARMONY_REASONING, MARKER, ToolFormat
from greenroom.actors.tokenizer.chat.harmony import CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE, START
from greenroom.actors.tokenizer.grammar.constraints import constraint_grammar, json_rule, quoted
from greenroom.actors.tokenizer.grammar.schema import enforceable
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import Constraint, ToolUse

_ANY_TEXT = "/(?s:.*)/"  # which never matches a special token
# llguidance goes on to quote the source, which is ours, and to offer options that callers do not have.
_NOT_FOR_CALLERS = re.compile(r"\n +\d+ \| | Enable 'coerce_one_of'")
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_KEY = re.compile(r"[^<>\s][^<>\n]*")
_DEFINITIONS = ("$defs", "definitions")
_TAG_KEYWORDS = {"type", "properties", "required", "additionalProperties", "x-guidance", *_DEFINITIONS}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


@dataclass(frozen=True)
class Grammar:
    source: str
    fields: tuple[str, ...]  # those of the request that it was made from

    def failure(self, engine_error: str) -> RequestError:
        return self.blame(f"cannot be enforced: {_NOT_FOR_CALLERS.split(engine_error)[0]}")

    def blame(self, problem: str) -> RequestError:
        return RequestError(f"{' or '.join(f'`{field}`' for field in self.fields)} {problem}", self.fields[0])


def answer_grammar(form: AnswerForm, use: ToolUse | None, constraint: Constraint | None) -> Grammar | None:
    """None if the answer is free."""
    text = constraint_grammar(constraint) if constraint else None
    fields: tuple[str, ...] = (constraint.field,) if constraint else ()
    is_tagged = form.tools is not None and form.tools.is_tagged
    rules = (_ChannelRules if form.has_channels else _TagRules if is_tagged else _Rules)(form)
    if use and form.tools:
        tools = [tool["function"] for tool in json.loads(use.definitions)]
        is_free = (
            use.choice == "auto" and use.parallel and not use.only and not any(t.get("strict") for t in tools)
        )
        if is_free and text is None:
            return None
        answer = rules.calls_or_text(form.tools, tools, use, text)
        fields = ("tools",) if use.choice == "required" else (*fields, "tools")
    elif text is None and use and form.has_channels:  # a call would end the answer, and leave it no text
        answer, fields = rules.text(None), ("tool_choice",)
    elif text is None:
        return None
    elif form.is_plain:
        return Grammar(text, fields)
    else:
        answer = rules.text(text)
    return Grammar("\n".join([f"start: {rules.lead()} ({answer})", *rules.lines]), fields)


class _Rules:
    """Each method returns an expression, and defines the rules that it refers to."""

    def __init__(self, form: AnswerForm) -> None:
        self.lines: list[str] = []
        self._form = form

    def _define(self, name: str, body: str, options: str = "") -> str:
        name = f"{name}_{len(self.lines)}"
        self.lines.append(f"{name}{options}: {body}")
        return name

    def _literal(self, text: str) -> str:
        """A marker that is a token must be named by its id."""
        terms, plain = [], ""
        for piece in MARKER.split(text):
            if piece in self._form.marker_ids:
                terms += [quoted(plain)] * bool(plain) + [f"<[{self._form.marker_ids[piece]}]>"]
                plain = ""
            else:
                plain += piece
        return " ".join(terms + [quoted(plain)] * bool(plain))

    def _through(self, text: str, marker: str) -> str:
        """The text, up to and including the first such marker."""
        if marker in self._form.marker_ids:
            return f"{text} {self._literal(marker)}"
        return self._define("through", f"{text} {quoted(marker)}", "[lazy]")

    def text(self, grammar: str | None) -> str:
        return _ANY_TEXT if grammar is None else self._define("text", f"%lark {{\n{grammar}\n}}")

    def lead(self) -> str:
        """What comes before the calls or the text."""
        if (format := self._form.reasoning) is None:
            return ""
        rest = f"{self._through(_ANY_TEXT, format.end)} {self._literal(format.gap)}"
        return rest if self._form.reasoning_begun else f"({self._literal(format.begin)} {rest})?"

    def calls_or_text(
        self, format: ToolFormat, tools: list[dict[str, Any]], use: ToolUse, text: str | None
    ) -> str:
        calls = self._calls(format, tools, use)
        opening, bare = self._literal(format.opening), self._form.allows_bare_calls
        if use.choice == "required":
            return f"({opening})? {calls}" if bare else f"{opening} {calls}"
        if text is not None:
            return f"{opening} {calls} | {self.text(text)}"
        free = _ANY_TEXT
        if bare:  # text that starts as a call does could be read as one that no schema has checked
            first = re.escape(format.after_opening[:1] or "{")
            free = rf"/[ \t\r\n]*([^ \t\r\n{first}](?s:.*))?/"
        openings = " | ".join(self._through(free, marker) for marker in format.openings)
        return f"{free} | ({openings}){'?' if bare else ''} {calls}"

    def _calls(self, format: ToolFormat, tools: list[dict[str, Any]], use: ToolUse) -> str:
        """All that follows the opening."""
        only = set(use.only)
        bodies = (self._body(format, tool, use) for tool in tools if not only or tool["name"] in only)
        call = self._define("call", f"({' | '.join(bodies)}) {self._literal(format.call_end)}")
        more = f"({self._literal(format.separator + format.call_begin)} {call})*" if use.parallel else ""
        # Models of one family differ on a space after the opening.
        space = '" "?' if format.after_opening.startswith(" ") else ""
        lead = self._literal(format.after_opening.removeprefix(" "))
        return self._define("calls", f"{space} {lead} {call} {more} {self._literal(format.end)}")

    def _body(self, format: ToolFormat, tool: dict[str, Any], use: ToolUse) -> str:
        before, after = map(self._literal, format.around_arguments(tool["name"]))
        if format.is_numbered:
            before = f"{quoted(tool['name'] + ':')} /[0-9]{{1,6}}/ {self._literal(format.name_end)}"
        return self._define("body", f"{before} {self._arguments(tool, use)} {after}")

    def _arguments(self, tool: dict[str, Any], use: ToolUse) -> str:
        return json_rule(self._schema(tool, use), "tools")

    def _schema(self, tool: dict[str, Any], use: ToolUse) -> dict[str, Any]:
        schema = {"type": "object"}
        if tool.get("strict") or use.choice == "required":
            schema |= tool.get("parameters", _NO_PARAMETERS)
        if schema["type"] != "object":
            raise RequestError(
                f"In `tools`, the parameters of {tool['name']!r:.100} are not an object.", "tools"
            )
        return schema


class _TagRules(_Rules):
    """For calls whose arguments are tags. As in JSON, they come in the order of their schema."""

    def _body(self, format: ToolFormat, tool: dict[str, Any], use: ToolUse) -> str:
        tags = self._tags(self._schema(tool, use))
        arguments = self._arguments(tool, use) + ' "\\n"' if tags is None else tags
        opening = quoted(f"{tagged.FUNCTION}{tool['name']}>\n")
        return self._define("body", f"{opening} {arguments} {quoted(tagged.FUNCTION_END)}")

    def _tags(self, given: dict[str, Any]) -> str | None:
        """None if the schema says more than tags can be held to."""
        schema, end = enforceable(given, "tools"), f"{tagged.PARAMETER_END}\n"
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if (
            schema.keys() - _TAG_KEYWORDS
            or not (isinstance(properties, dict) and isinstance(required, list))
            or not all(isinstance(key, str) and key in properties for key in required)
            or not all(_KEY.fullmatch(key) and isinstance(own, dict) for key, own in properties.items())
            or _OTHER_REFERENCE.search(json.dumps(schema))
        ):
            return None
        text = self._through(_ANY_TEXT, end)
        if not properties and (others := schema.get("additionalProperties", True)) is not False:
            any_tag = f'{quoted(tagged.PARAMETER)} /{_KEY.pattern}/ ">\\n" {text}'
            return f"({any_tag})*" if others is True else None
        shared, tags = {key: given[key] for key in _DEFINITIONS if key in given}, []
        for key, own in given.get("properties", {}).items():
            spelling, closing = tagged.spelling_of(key, given), quoted(f"\n{end}")
            if not spelling.is_bare:
                value = f"{self._define('value', json_rule(own | shared, 'tools'))} {closing}"
            elif spelling.words is None:
                value = text
            else:
                words = (*spelling.words, *["null"] * ("null" in spelling.types))
                value = "(" + " | ".join(quoted(f"{word}\n{end}") for word in words) + ")"
            opening = quoted(f"{tagged.PARAMETER}{key}>\n")
            tags.append(f"({opening} {value}){'' if key in required else '?'}")
        return " ".join(tags)


class _ChannelRules(_Rules):
    """For the harmony format. The token that closes the last message is one that ends the answer."""

    def lead(self) -> str:
        if self._form.text_begun:
            return ""
        if self._form.reasoning_begun:
            return self._rest_of_message()
        role = f"({self._literal(f'{START}assistant')})?"
        if self._form.reasoning is None:
            return role
        return f"{role} ({self._literal(HARMONY_REASONING.begin)} {self._rest_of_message()})?"

    def text(self, grammar: str | None) -> str:
        body = super().text(grammar)
        return (
            body
            if self._form.text_begun
            else f"{self._literal(f'{CHANNEL}final')} {self._header_end()} {body}"
        )

    def calls_or_text(
        self, format: ToolFormat, tools: list[dict[str, Any]], use: ToolUse, text: str | None
    ) -> str:
        allowed = (tool for tool in tools if not use.only or tool["name"] in use.only)
        call = self._define("call", " | ".join(self._call(tool, use) for tool in allowed))
        if self._form.text_begun:
            call = f"{self._literal(HARMONY_REASONING.end)} {call}"
        if use.choice == "required":
            return call
        if text is not None or self._form.text_begun:
            return f"{call} | {self.text(text)}"
        preamble = f"{self._literal(f'{CHANNEL}commentary{MESSAGE}')} {self._rest_of_message()}"
        return f"({preamble})? ({call} | {self.text(None)})"

    def _call(self, tool: dict[str, Any], use: ToolUse) -> str:
        """The model writes the recipient after the channel, and its template writes it before."""
        to, channel = quoted(f" to={FUNCTIONS}{tool['name']}"), self._literal(f"{CHANNEL}commentary")
        return f"({channel} {to} | {to} {channel}) {self._header_end()} {self._arguments(tool, use)}"

    def _header_end(self) -> str:
        return f'(" json" | " "? {self._literal(f"{CONSTRAIN}json")})? {self._literal(MESSAGE)}'

    def _rest_of_message(self) -> str:
        return f"{self._through(_ANY_TEXT, END)} {self._literal(f'{START}assistant')}"
