"""The grammar of a whole answer: its reasoning, then tool calls or text."""

import json
import re
from dataclasses import dataclass
from typing import Any

from greenroom.actors.tokenizer.chat.answer_form import AnswerForm
from greenroom.actors.tokenizer.chat.formats import MARKER, ReasoningFormat, ToolFormat
from greenroom.actors.tokenizer.grammar.constraints import constraint_grammar, json_rule, quoted
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import Constraint, ToolUse

_ANY_TEXT = "/(?s:.*)/"  # which never matches a special token
# llguidance goes on to quote the source, which is ours, and to offer options that callers do not have.
_NOT_FOR_CALLERS = re.compile(r"\n +\d+ \| | Enable 'coerce_one_of'")
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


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
    rules = _Rules(form)
    if use and form.tools:
        tools = [tool["function"] for tool in json.loads(use.definitions)]
        is_free = (
            use.choice == "auto" and use.parallel and not use.only and not any(t.get("strict") for t in tools)
        )
        if is_free and text is None:
            return None
        answer = rules.calls_or_text(form.tools, tools, use, text)
        fields = ("tools",) if use.choice == "required" else (*fields, "tools")
    elif text is None:
        return None
    elif form.reasoning is None:
        return Grammar(text, fields)
    else:
        answer = rules.nested(text)
    reasoning = rules.reasoning(form.reasoning) if form.reasoning else ""
    return Grammar("\n".join([f"start: {reasoning} ({answer})", *rules.lines]), fields)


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

    def nested(self, grammar: str) -> str:
        return self._define("text", f"%lark {{\n{grammar}\n}}")

    def reasoning(self, format: ReasoningFormat) -> str:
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
            return f"{opening} {calls} | {self.nested(text)}"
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
        schema = {"type": "object"}
        if tool.get("strict") or use.choice == "required":
            schema |= tool.get("parameters", _NO_PARAMETERS)
        if schema["type"] != "object":
            raise RequestError(
                f"In `tools`, the parameters of {tool['name']!r:.100} are not an object.", "tools"
            )
        before, after = map(self._literal, format.around_arguments(tool["name"]))
        return self._define("body", f"{before} {json_rule(schema, 'tools')} {after}")
