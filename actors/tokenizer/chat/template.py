"""Chat templates, rendered in a sandbox with the helpers that checkpoints expect."""

import json
import secrets
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from greenroom.spec.errors import RequestError, SetupError


class _GenerationTag(Extension):
    """Templates mark the assistant's text with {% generation %} for training. Here it only renders."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(
                source, {"tools": None, "documents": None} | named_tokens | helpers
            )
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"The chat template has an error on line {error.lineno}: {error.message}",
                "Give a correct one with --chat-template.",
            ) from None

    def render(self, variables: dict[str, Any], continue_final_message: bool = False) -> str:
        if not continue_final_message:
            return self._render(variables)
        # The text is cut where the last message ends, which a mark finds whatever the template adds.
        # The space after the mark shows whether the template trims messages, as it must trim this one.
        *earlier, last = variables["messages"]
        mark = secrets.token_hex(16)
        marked = last | {"content": f"{last['content']}{mark} "}
        text, found, rest = self._render(variables | {"messages": [*earlier, marked]}).rpartition(mark)
        if not found:
            raise RequestError("The chat template leaves out the final message.", "continue_final_message")
        return text if rest.startswith(" ") else text.rstrip()

    def _render(self, variables: dict[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except Exception as error:  # a template can raise anything on messages that it did not expect
            raise RequestError(f"The chat template refused these `messages`: {error}", "messages") from None
