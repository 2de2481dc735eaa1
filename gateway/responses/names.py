"""What a Responses request calls each part of the chat that it became."""

from typing import ClassVar

from greenroom.gateway.responses.requests import CallItem, McpUse, MessageItem, ReasoningItem, ResponseBody
from greenroom.gateway.responses.tools import ToolSet
from greenroom.gateway.responses.translate import input_items, placed_messages
from greenroom.gateway.sessions.changes import Names


class ResponseNames(Names):
    effort: ClassVar = "reasoning.effort"
    verbosity: ClassVar = "text.verbosity"

    def __init__(self, body: ResponseBody, num_earlier: int, tools: ToolSet) -> None:
        """`num_earlier` messages come from `previous_response_id`."""
        super().__init__(body.chat_template_kwargs)
        self._input = body.input
        self._num_earlier = num_earlier
        self._tools = tools

    def instructions(self) -> str:
        return "instructions"

    def message(self, index: int, piece: int) -> str:
        if (index := index - self._num_earlier) < 0:
            return "previous_response_id"
        items = input_items(self._input)
        groups = [places for _, places in placed_messages(items)]
        if isinstance(self._input, str) or index >= len(groups):
            return "input"
        # A message's pieces are its reasoning, its text, and then each of its calls.
        kind, skipped = (
            (CallItem | McpUse, piece - 2) if piece >= 2 else ((ReasoningItem, MessageItem)[piece], 0)
        )
        places = [place for place in groups[index] if isinstance(items[place], kind)]
        return f"input[{places[skipped] if skipped < len(places) else groups[index][0]}]"

    def tool(self, index: int) -> str:
        given, member = self._tools.places[index]
        return f"tools[{given}]" if member is None else f"tools[{given}].tools[{member}]"
