"""A request's prompt, read once for the signals, the session rule, the cache and the modes."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import msgspec
from blake3 import blake3

from greenroom.spec.errors import RequestError
from greenroom.transport.messages import ChatPrompt, Generate, TextPrompt

Json = dict[str, Any]
BYTES_PER_TOKEN = 4  # a guess, since no model's tokenizer has seen the prompt yet


@dataclass(frozen=True)
class Conversation:
    """A plain text reads as one message from the user."""

    is_chat: bool
    variables: Json  # of the chat template, but for the messages
    messages: list[Json]
    tools: list[str]  # that may be called
    digests: list[bytes]  # for each count of messages from 0, of those and the tools
    sizes: list[int]  # in bytes, in the same way

    def last(self, role: str) -> int | None:
        indices = reversed(range(len(self.messages)))
        return next((index for index in indices if self.messages[index]["role"] == role), None)

    @property
    def turn(self) -> list[Json]:
        """Up to the user's latest message. Signals read only this, so tool results change no decision."""
        index = self.last("user")
        return self.messages if index is None else self.messages[: index + 1]

    @property
    def question(self) -> str:
        return str(self.turn[-1]["content"])

    @property
    def in_tool_loop(self) -> bool:
        index = self.last("assistant")
        return self.messages[-1]["role"] == "tool" or (
            index is not None and "tool_calls" in self.messages[index]
        )

    @property
    def awaits_answer(self) -> bool:
        """Whether it is a chat that ends with the user's words."""
        ends_with_user = self.messages[-1]["role"] == "user"
        return self.is_chat and ends_with_user and bool(self.variables.get("add_generation_prompt"))

    def extended(self, addition: str) -> ChatPrompt:
        """With more at the end of the last message, so that all before it stays a cached prefix."""
        *earlier, last = self.messages
        messages = [*earlier, last | {"content": f"{last['content']}\n\n{addition}"}]
        return ChatPrompt(msgspec.json.encode(self.variables | {"messages": messages}))


def read_conversation(request: Generate) -> Conversation:
    prompt, definitions, tools = request.prompts[0], b"", []
    if len(request.prompts) > 1 or not isinstance(prompt, ChatPrompt | TextPrompt):
        raise RequestError(
            "A virtual model takes no token ids or batch as `prompt`. Name a served one.", "prompt"
        )
    variables: Json
    if isinstance(prompt, TextPrompt):
        variables = {"messages": [{"role": "user", "content": prompt.text}]}
    else:
        variables = msgspec.json.decode(prompt.variables)
        if use := prompt.tools:
            definitions = use.definitions
            names = [tool["function"]["name"] for tool in msgspec.json.decode(definitions)]
            tools = [] if use.choice == "none" else list(use.only or names)
    messages = variables.pop("messages")
    # Reasoning and the calls' ids are left out: clients drop the one, and may renumber the other.
    gists = (
        [each["role"], each["content"], [call["function"] for call in each.get("tool_calls", ())]]
        for each in messages
    )
    pieces = [definitions, *map(msgspec.json.encode, gists)]
    hasher, digests = blake3(), []
    for piece in pieces:
        digests.append(hasher.update(piece).digest(16))
    sizes = list(accumulate(map(len, pieces)))
    return Conversation(isinstance(prompt, ChatPrompt), variables, messages, tools, digests, sizes)
