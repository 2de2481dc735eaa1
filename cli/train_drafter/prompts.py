"""Reads a JSONL file of conversations or prompts, and renders them as the server would."""

import json
from pathlib import Path
from typing import Any

import msgspec

from greenroom.actors.tokenizer.chat.renderer import ChatRenderer
from greenroom.gateway.openai.chat_prompt import chat_prompt
from greenroom.gateway.openai.requests import ChatBody
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import RequestError, SetupError
from greenroom.spec.options import ChatOptions
from greenroom.spec.text_files import read_text
from greenroom.spec.vocabulary import load_vocabulary

_FIELDS = ("messages", "conversations", "conversation", "prompt", "question", "instruction", "text", "turns")
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's
_CHAT_SETTINGS = ("tools", "chat_template_kwargs", "reasoning_effort")
_FORM = (
    'Write one JSON object a line: {"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'
)


class PromptReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._vocabulary = load_vocabulary(Path(checkpoint.path))
        self._vocab_size = checkpoint.config.vocab_size
        source = self._vocabulary.chat_template
        self._renderer = ChatRenderer(self._vocabulary, source, ChatOptions()) if source else None
        ends_of_calls = self._renderer.stop_ids if self._renderer else set()
        self.stop_ids = tuple(sorted(self._vocabulary.eos_ids(checkpoint) | ends_of_calls))

    def read(self, path: Path, most: int | None = None) -> list[list[int]]:
        # Not splitlines, which also splits at characters that a JSON string may hold.
        lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
        if not lines:
            raise SetupError(f"{path} has no prompts.", _FORM)
        prompts = []
        for number, line in lines[:most]:
            try:
                prompts.append(self._encode(json.loads(line)))
            except json.JSONDecodeError as error:
                problem = f"Line {number} of {path} is not JSON: {error.msg} (column {error.colno})."
                raise SetupError(problem, _FORM) from None
            except (ValueError, RecursionError, RequestError) as error:
                reason = error.message if isinstance(error, RequestError) else str(error)
                raise SetupError(
                    f"Line {number} of {path} is not usable: {reason.rstrip('.')}.", _FORM
                ) from None
        return prompts

    def _encode(self, record: Any) -> list[int]:
        if isinstance(record, list) and not all(isinstance(each, dict) for each in record):
            raise ValueError("it is a list of something other than messages")  # such as all the prompts
        record = record if isinstance(record, dict) else {"prompt": record}
        messages = _messages(record)
        if self._renderer:
            settings = {name: record[name] for name in _CHAT_SETTINGS if record.get(name)}
            body = msgspec.convert({"messages": messages} | settings, ChatBody)
            tokens = self._renderer.control_tokens.encode(self._renderer.render(chat_prompt(body)), False)
        elif len(messages) == 1 and isinstance(text := messages[0]["content"], str):
            tokens = self._vocabulary.encode(text, add_special_tokens=True)
        else:
            raise ValueError("it is a conversation, and the model has no chat template")
        if not tokens or max(tokens) >= self._vocab_size:
            raise ValueError("the tokenizer makes nothing of it that the model can read")
        return tokens


def _messages(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Without any final answer, since the model is to give its own."""
    field = next((name for name in _FIELDS if record.get(name)), None)
    if field is None:
        raise ValueError(f"it has nothing under any of {', '.join(_FIELDS)}")
    value = record[field]
    if isinstance(value, list) and isinstance(value[0], str):  # a user's turns, without the answers between
        value = value[0]
    if isinstance(value, str):
        if field == "instruction" and record.get("input"):
            value = f"{value}\n\n{record['input']}"
        value = [{"role": "user", "content": value}] if value.strip() else []
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise ValueError(f"`{field}` is neither text nor a list of messages")
    messages = list(map(_message, value))
    while messages and messages[-1].get("role") == "assistant":
        messages.pop()
    if not messages:
        raise ValueError("it has nothing to answer")
    json.dumps(messages, ensure_ascii=False).encode()  # raises on half of a surrogate pair
    if isinstance(system := record.get("system"), str) and system and messages[0].get("role") != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """Data sets keep notes of their own in messages, which the API would refuse."""
    role = str(given.get("role", given.get("from"))).lower()
    kept = ("name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content")
    message = {"role": _ROLES.get(role, role), "content": given.get("content", given.get("value"))}
    return message | {name: given[name] for name in kept if given.get(name)}
