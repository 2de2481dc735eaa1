"""From a chat to its prompt's text, and to the form that its answer may take."""

import json
import logging
from collections.abc import Iterable
from typing import Any

from greenroom.actors.tokenizer.chat import harmony, harmony_prompt
from greenroom.actors.tokenizer.chat.answer_form import AnswerForm
from greenroom.actors.tokenizer.chat.control_tokens import ControlTokens
from greenroom.actors.tokenizer.chat.formats import HARMONY, choose_formats
from greenroom.actors.tokenizer.chat.template import ChatTemplate
from greenroom.actors.tokenizer.chat.tool_prompt import ToolPrompter
from greenroom.spec.errors import RequestError
from greenroom.spec.options import ChatOptions
from greenroom.spec.vocabulary import Vocabulary
from greenroom.transport.messages import ChatPrompt

log = logging.getLogger(__name__)


class ChatRenderer:
    def __init__(self, vocabulary: Vocabulary, source: str, options: ChatOptions) -> None:
        self._template = ChatTemplate(source, vocabulary.named_tokens)
        self._added_ids = vocabulary.added_ids
        self._allows_auto = options.auto_tool_choice
        self._tools, self._reasoning = choose_formats(
            source, options.tool_call_parser, options.reasoning_parser
        )
        self._has_channels = self._tools is HARMONY
        self._reasoning_markers = frozenset[str]()
        if self._reasoning and not self._has_channels:
            self._reasoning_markers = self._reasoning.markers
        # Not every copy of gpt-oss lists the token that ends a call among those that stop it.
        self.stop_ids = set(self._ids_of(harmony.STOPS if self._has_channels else ()).values())
        self._prompter = ToolPrompter(self._template, self._tools, "tool" in source)
        markers = self._tools.markers | self._reasoning_markers | {"<tool_response>", "</tool_response>"}
        self.control_tokens = ControlTokens(vocabulary, source, markers)
        reasoning = self._reasoning.name if self._reasoning else "none"
        log.info("Tool call format: %s. Reasoning format: %s.", self._tools.name, reasoning)

    def render(self, prompt: ChatPrompt) -> str:
        """The text has seams, and is for `control_tokens` to encode."""
        shield = self.control_tokens.shield
        variables = json.loads(prompt.variables)
        messages = list(map(self._shield_message, variables.pop("messages")))
        tools = shield(json.loads(prompt.tools.definitions)) if prompt.tools else []
        if self._has_channels:
            messages, tools = harmony_prompt.adapt_messages(messages), harmony_prompt.adapt_tools(tools)
        variables = shield(variables) | self._prompter.variables(messages, tools)
        return self._template.render(variables, prompt.continue_final_message)

    def _shield_message(self, message: dict[str, Any]) -> dict[str, Any]:
        # Templates find an earlier answer's reasoning by its markers, which cannot end a turn.
        spared = self._reasoning_markers if message["role"] == "assistant" else frozenset()
        shield = self.control_tokens.shield
        return {
            key: shield(value, spared) if key == "content" else shield(value)
            for key, value in message.items()
        }

    def answer_form(self, prompt: ChatPrompt, rendered: str, constrained: bool) -> AnswerForm:
        use = prompt.tools if prompt.tools and prompt.tools.choice != "none" else None
        if use and use.choice == "auto" and not self._allows_auto:
            raise RequestError(
                '`tool_choice` cannot be "auto", since the server has --no-enable-auto-tool-choice. '
                'Use "required" or "none", or name a tool.',
                "tool_choice",
            )
        open_kind = harmony.open_message(rendered) if self._has_channels else None
        if self._has_channels:
            may_reason, begun, markers = True, open_kind == "reasoning", harmony.MARKERS
        else:
            may_reason, begun = self._reasoning_state(prompt, rendered)
            markers = (self._tools.markers if use else frozenset()) | (
                self._reasoning_markers if may_reason else set()
            )
        functions = [tool["function"] for tool in json.loads(use.definitions)] if use else []
        return AnswerForm(
            reasoning=self._reasoning if may_reason else None,
            reasoning_begun=begun,
            tools=self._tools if use else None,
            tool_parameters={each["name"]: each.get("parameters", {}) for each in functions},
            only_calls=use is not None and use.choice == "required",
            constrained=constrained,
            has_channels=self._has_channels,
            text_begun=open_kind == "text",
            marker_ids=self._ids_of(markers),
        )

    def _ids_of(self, markers: Iterable[str]) -> dict[str, int]:
        return {marker: self._added_ids[marker] for marker in markers if marker in self._added_ids}

    def _reasoning_state(self, prompt: ChatPrompt, rendered: str) -> tuple[bool, bool]:
        """Whether the answer may hold reasoning, and whether the prompt has begun it."""
        if self._reasoning is None:
            return False, False
        begin, end, tail = self._reasoning.begin, self._reasoning.end, rendered.rstrip()
        if tail.endswith((begin, end)):
            return (tail.endswith(begin),) * 2
        if prompt.continue_final_message and (
            said := json.loads(prompt.variables)["messages"][-1]["content"]
        ):
            return (said.rfind(begin) > said.rfind(end),) * 2
        return True, False
