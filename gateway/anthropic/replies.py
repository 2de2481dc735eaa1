"""From deltas to a Message object and its events. Each block is one content block."""

import secrets
from collections.abc import Mapping

import msgspec

from greenroom.gateway.anthropic.errors import anthropic_error
from greenroom.gateway.anthropic.requests import MessagesBody
from greenroom.gateway.anthropic.signatures import signature_of
from greenroom.gateway.anthropic.translate import field_names
from greenroom.gateway.blocks import Block, BlockReply, Events
from greenroom.gateway.errors import Json, renamed
from greenroom.gateway.exchange import Exchange
from greenroom.spec.errors import RequestError


def _tool_input(arguments: str) -> Mapping[str, object]:
    """It must be an object, even for a call that was cut off. Values stay as the model wrote them."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return {}


def _delta(block: Block, kind: str, **fields: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}}


class MessageReply(BlockReply):
    def __init__(self, body: MessagesBody, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._body = body
        self._shows_thinking = not (body.thinking and body.thinking.display == "omitted")
        self._edits: Json = {"context_management": {"applied_edits": []}} if body.context_management else {}
        self._content: list[Json] = []
        self._message: Json = {
            "id": exchange.request.request_id,
            "type": "message",
            "role": "assistant",
            "model": body.model or exchange.model.names[0],
            "content": self._content,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _answer(self) -> Json:
        return self._message

    def _on_start(self) -> Events:
        usage = self._input_usage() | {"output_tokens": 0}
        yield {"type": "message_start", "message": self._message | self._exchange.remarks | {"usage": usage}}

    def _on_open(self, block: Block) -> Events:
        content: Json
        match block.kind:
            case "text":
                content = {"type": "text", "text": ""}
            case "reasoning":
                content = {"type": "thinking", "thinking": "", "signature": ""}
            case "call":
                id = f"toolu_{secrets.token_hex(12)}"
                content = {"type": "tool_use", "id": id, "name": block.name, "input": {}}
        self._content.append(content)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _on_piece(self, block: Block, piece: str) -> Events:
        match block.kind:
            case "text":
                yield _delta(block, "text_delta", text=piece)
            case "reasoning" if self._shows_thinking:
                yield _delta(block, "thinking_delta", thinking=piece)
            case "call":
                yield _delta(block, "input_json_delta", partial_json=piece)

    def _on_close(self, block: Block) -> Events:
        content = self._content[-1]
        match block.kind:
            case "text":
                content["text"] = block.text
            case "reasoning":
                shown, omitted = (block.text, "") if self._shows_thinking else ("", block.text)
                content |= {"thinking": shown, "signature": signature_of(omitted)}
                yield _delta(block, "signature_delta", signature=content["signature"])
            case "call":
                content["input"] = _tool_input(block.text)
        yield {"type": "content_block_stop", "index": block.index}

    def _on_end(self) -> Events:
        reason, sequence = self._stop()
        stop = {"stop_reason": reason, "stop_sequence": sequence}
        usage = self._input_usage() | {
            "output_tokens": self._exchange.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self._exchange.reasoning_tokens},
        }
        closing = {"usage": usage, **self._edits, **self._exchange.remarks}
        self._message |= stop | closing
        yield {"type": "message_delta", "delta": stop, **closing}
        yield {"type": "message_stop"}

    def _on_failure(self, error: RequestError) -> Events:
        """The open block stays open, since agents run a tool as soon as its block is closed."""
        yield anthropic_error(renamed(error, field_names(self._body)))

    def _stop(self) -> tuple[str, str | None]:
        assert self._last is not None
        if self._last.finish_reason == "abort":
            return "pause_turn", None
        if self._last.finish_reason == "length":
            had_room = self._exchange.completion_tokens >= self._body.max_tokens
            as_asked = had_room or self._exchange.request.prewarm
            return "max_tokens" if as_asked else "model_context_window_exceeded", None
        if isinstance(self._last.stop_reason, str):
            return "stop_sequence", self._last.stop_reason
        return "tool_use" if any(each["type"] == "tool_use" for each in self._content) else "end_turn", None

    def _input_usage(self) -> Json:
        """The three add up to the prompt."""
        cached = self._exchange.cached_tokens
        return {
            "input_tokens": self._exchange.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
        }
