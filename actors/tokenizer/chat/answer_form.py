"""What one chat answer may hold besides plain text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from greenroom.actors.tokenizer.chat.formats import ReasoningFormat, ToolFormat


@dataclass(frozen=True, kw_only=True)
class AnswerForm:
    reasoning: ReasoningFormat | None = None
    reasoning_begun: bool = False  # by the prompt
    tools: ToolFormat | None = None
    tool_parameters: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # schemas, by tool
    only_calls: bool = False  # so what is not a call is one that was cut off, and is no text
    constrained: bool = False  # its text obeys a constraint, so none of it may be trimmed or read as a call
    has_channels: bool = False  # it is in the harmony format
    text_begun: bool = False  # by the prompt, in that format
    # The markers that are tokens. Only the token is then the marker, and the same text spelt out is text.
    marker_ids: Mapping[str, int] = field(default_factory=dict)

    @property
    def is_plain(self) -> bool:
        return self.reasoning is None and self.tools is None and not self.has_channels

    @property
    def allows_bare_calls(self) -> bool:
        return self.tools is not None and self.tools.may_be_bare and not self.constrained
