"""Digests of a prompt's tokens and of the request's parts, from which the gateway explains a cache miss."""

import re
from array import array
from hashlib import blake2b
from typing import Any

import msgspec

from greenroom.transport.messages import DIGEST_BYTES, ChatPrompt, Fingerprint, Generate, TextPrompt

Json = dict[str, Any]

# A template may open the assistant's turn otherwise than it writes a finished one.
_OPEN_CHAT_TOKENS = 16
_OPEN_TEXT_TOKENS = 2  # more text may merge with the last word


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=DIGEST_BYTES).digest()


def _of_json(value: object) -> bytes:
    """The order of keys counts, since templates keep it."""
    return _digest(msgspec.json.encode(value))


class Fingerprinter:
    def __init__(self, template: str | None) -> None:
        # What the template never mentions cannot change a prompt, and must not be blamed for a miss.
        self._read = frozenset(re.findall(r"\w+", template or ""))

    def fingerprint(self, request: Generate, token_ids: list[int], block_size: int) -> bytes:
        """Of a request with one prompt."""
        [prompt], tokens = request.prompts, array("i", token_ids)
        ends = range(block_size, len(tokens) + 1, block_size)
        blocks = b"".join(_digest(tokens[end - block_size : end].tobytes()) for end in ends)
        switches: dict[str, bool | int | None] = {
            "add_special_tokens": request.text.add_special_tokens,
            "truncate_prompt_tokens": request.text.truncate_prompt_tokens,
        }
        if not isinstance(prompt, ChatPrompt):
            open_tokens = _OPEN_TEXT_TOKENS if isinstance(prompt, TextPrompt) else 0
            return msgspec.msgpack.encode(Fingerprint(len(tokens), open_tokens, block_size, blocks, switches))
        variables = msgspec.json.decode(prompt.variables)
        messages, instructions = variables.pop("messages"), ""
        if spans := request.outline.system_spans if request.outline else ():
            instructions, *texts = (messages[0]["content"][start:end] for start, end in spans)
            messages[:1] = ({"role": "system", "content": text} for text in texts)
        switches["continue_final_message"] = prompt.continue_final_message
        switches["add_generation_prompt"] = variables.pop("add_generation_prompt", None)
        tools = msgspec.json.decode(prompt.tools.definitions) if prompt.tools else []
        fingerprint = Fingerprint(
            len(tokens),
            _OPEN_CHAT_TOKENS,
            block_size,
            blocks,
            switches,
            instructions=_of_json(instructions),
            messages=list(map(self._message, messages)),
            tools=[(tool["function"]["name"], _of_json(tool)) for tool in tools],
            variables={name: _of_json(value) for name, value in variables.items() if name in self._read},
            has_effort="reasoning_effort" in variables,
        )
        return msgspec.msgpack.encode(fingerprint)

    def _message(self, message: Json) -> bytes:
        def read(*names: str) -> list[object]:
            return [message.get(name) for name in names if name in self._read]

        text = [message["role"], message["content"], *read("name", "tool_call_id")]
        calls = (call if "id" in self._read else call["function"] for call in message.get("tool_calls", ()))
        return b"".join(map(_of_json, (read("reasoning", "reasoning_content"), text, *calls)))
