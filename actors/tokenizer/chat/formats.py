"""How each family of models writes tool calls and reasoning. The parser and the grammar both read these."""

# ruff: noqa: RUF001 (DeepSeek writes its markers with full-width bars)

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from greenroom.actors.tokenizer.chat.tagged import FUNCTION, PARAMETER, write_function
from greenroom.spec.chat_formats import REASONING_PARSERS, TOOL_PARSERS
from greenroom.spec.errors import SetupError

MARKER = re.compile(r"(<[^<>]+>|\[/?[A-Z_]+\])")  # which may be one token of the vocabulary


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls read `begin CALL separator CALL ... end`, and a CALL is `call_begin BODY call_end`.

    A BODY is a JSON object that holds the name and the arguments, or `NAME name_end ARGUMENTS`, or tags.
    """

    name: str
    signs: tuple[str, ...]  # a template that has all of these uses the format
    begin: str = ""
    call_begin: str = ""
    name_end: str = ""
    call_end: str = ""
    separator: str = ""
    end: str = ""
    arguments_key: str = "arguments"
    other_openings: tuple[str, ...] = ()  # what models also write for `opening`
    may_be_bare: bool = False  # calls that start an answer need no `opening`
    id_marker: str = ""  # an id of the model's own may follow the name
    id_length: int | None = None  # of the call ids that the template accepts
    is_numbered: bool = False  # `:N` follows the name, and a call's id is `functions.NAME:N`
    is_tagged: bool = False  # a BODY is as in tagged.py

    @cached_property
    def opening(self) -> str:
        """The marker that ends the text and starts the calls."""
        return str(MARKER.findall(self.begin + self.call_begin)[0])

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.opening, *self.other_openings)

    @property
    def after_opening(self) -> str:
        """What lies between the opening and the first body."""
        return (self.begin + self.call_begin).removeprefix(self.opening)

    @cached_property
    def markers(self) -> frozenset[str]:
        literals = (self.begin, self.call_begin, self.name_end, self.call_end, self.end, self.id_marker)
        return frozenset(MARKER.findall(" ".join(literals + self.other_openings)))

    def around_arguments(self, name: str) -> tuple[str, str]:
        """A body's text before its arguments, and after them."""
        if self.name_end:
            return name + self.name_end, ""
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": ', "}"

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """From each call's name and arguments."""
        if self.is_numbered:
            calls = [(f"{name}:{number}", arguments) for number, (name, arguments) in enumerate(calls)]
        bodies = (
            write_function(name, arguments) if self.is_tagged else arguments.join(self.around_arguments(name))
            for name, arguments in calls
        )
        return (
            self.begin + self.separator.join(self.call_begin + b + self.call_end for b in bodies) + self.end
        )


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    name: str
    begin: str
    end: str
    gap: str = ""  # between `end` and the answer

    @property
    def markers(self) -> frozenset[str]:
        return frozenset((self.begin, self.end))


HERMES = ToolFormat(
    name="hermes",
    signs=("<tool_call>",),
    call_begin="<tool_call>\n",
    call_end="\n</tool_call>",
    separator="\n",
)
GENERIC = replace(HERMES, name="generic", signs=())
_DEEPSEEK = ToolFormat(
    name="deepseek_v31",
    signs=("<｜tool▁sep｜>",),
    begin="<｜tool▁calls▁begin｜>",
    call_begin="<｜tool▁call▁begin｜>",
    name_end="<｜tool▁sep｜>",
    call_end="<｜tool▁call▁end｜>",
    end="<｜tool▁calls▁end｜>",
)
# gpt-oss's calls and reasoning are messages on channels, which harmony.py reads.
HARMONY = ToolFormat(
    name="harmony",
    signs=("<|channel|>", "<|message|>"),
    call_begin="<|channel|>commentary to=functions.",
    name_end=" <|constrain|>json<|message|>",
    call_end="<|call|>",
    separator="<|start|>assistant",
)
HARMONY_REASONING = ReasoningFormat(
    name="harmony", begin="<|channel|>analysis<|message|>", end="<|end|><|start|>assistant"
)
# In the order in which their signs are looked for.
TOOL_FORMATS = {
    format.name: format
    for format in (
        HARMONY,
        ToolFormat(
            name="mistral_args",
            signs=("[TOOL_CALLS]", "[ARGS]"),
            call_begin="[TOOL_CALLS]",
            name_end="[ARGS]",
            id_marker="[CALL_ID]",
            id_length=9,
        ),
        ToolFormat(
            name="mistral",
            signs=("[TOOL_CALLS]",),
            begin="[TOOL_CALLS] [",
            separator=", ",
            end="]",
            id_length=9,
        ),
        replace(
            _DEEPSEEK,
            name="deepseek_v3",
            signs=("<｜tool▁sep｜>", "```json"),
            call_begin="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
            name_end="\n```json\n",
            call_end="\n```<｜tool▁call▁end｜>",
            separator="\n",
        ),
        _DEEPSEEK,
        ToolFormat(
            name="granite",
            signs=("<|tool_call|>", "<|start_of_role|>"),
            begin="<|tool_call|>[",
            separator=", ",
            end="]",
            other_openings=("<tool_call>",),
            may_be_bare=True,
        ),
        ToolFormat(
            name="kimi_k2",
            signs=("<|tool_calls_section_begin|>",),
            begin="<|tool_calls_section_begin|>",
            call_begin="<|tool_call_begin|>functions.",
            name_end="<|tool_call_argument_begin|>",
            call_end="<|tool_call_end|>",
            end="<|tool_calls_section_end|>",
            is_numbered=True,
        ),
        replace(HERMES, name="qwen3_coder", signs=("<tool_call>", FUNCTION, PARAMETER), is_tagged=True),
        HERMES,
        ToolFormat(
            name="llama3_json",
            signs=("<|start_header_id|>", "ipython"),
            begin="<|python_tag|>",
            separator="; ",
            arguments_key="parameters",
            may_be_bare=True,
        ),
        GENERIC,
    )
}
REASONING_FORMATS = {
    "think": ReasoningFormat(name="think", begin="<think>", end="</think>", gap="\n\n"),
    "mistral": ReasoningFormat(name="mistral", begin="[THINK]", end="[/THINK]"),
    "harmony": HARMONY_REASONING,
}
# Templates with these may share a sign with a format of JSON, but ask for arguments that are not JSON.
_FOREIGN_SIGNS = ("<function=", "<arg_key>")


def choose_tool_format(template: str, parser: str | None) -> ToolFormat:
    candidates = [TOOL_FORMATS[name] for name in (TOOL_PARSERS[parser] if parser else TOOL_FORMATS)]
    shown = (each for each in candidates if all(sign in template for sign in each.signs))
    format = next(shown, candidates[-1])
    is_foreign = not format.is_tagged and any(sign in template for sign in _FOREIGN_SIGNS)
    return GENERIC if parser is None and is_foreign else format


def choose_reasoning_format(template: str, parser: str | None) -> ReasoningFormat | None:
    if parser:
        return next((REASONING_FORMATS[name] for name in REASONING_PARSERS[parser]), None)
    shown = (each for each in REASONING_FORMATS.values() if each.begin in template or each.end in template)
    return next(shown, None)


def choose_formats(
    template: str, tool_parser: str | None, reasoning_parser: str | None
) -> tuple[ToolFormat, ReasoningFormat | None]:
    """Harmony shapes a whole answer, so it serves for both or for neither."""
    tools = choose_tool_format(template, tool_parser)
    reasoning = choose_reasoning_format(template, reasoning_parser)
    if tools is not HARMONY and reasoning is not HARMONY_REASONING:
        return tools, reasoning
    if (tool_parser and tools is not HARMONY) or (
        reasoning_parser and reasoning not in (None, HARMONY_REASONING)
    ):
        raise SetupError(
            "The harmony format, of gpt-oss, cannot be mixed with another for tool calls or reasoning.",
            "Leave out --tool-call-parser and --reasoning-parser, or give both.",
        )
    return HARMONY, reasoning if reasoning_parser else HARMONY_REASONING
