"""From deltas to a Response object and its events. Each block is one output item."""

import itertools
import secrets
import time
from collections.abc import Callable
from typing import Any

from greenroom.gateway.blocks import Block, BlockReply, Events
from greenroom.gateway.errors import Json, renamed
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.responses.mcp_history import new_round_mark
from greenroom.gateway.responses.requests import ResponseBody
from greenroom.gateway.responses.tools import ToolSet, custom_input
from greenroom.gateway.responses.translate import FIELD_NAMES
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import Delta, ScoredToken

OUT_OF_TOKENS = "max_output_tokens"


def _scored(token: ScoredToken) -> Json:
    text = token.piece.decode(errors="replace")
    return {"token": text, "logprob": token.logprob, "bytes": list(token.piece)}


def _settings(body: ResponseBody, tools: ToolSet, exchange: Exchange) -> Json:
    """What a response repeats of its request."""
    sampling = exchange.request.sampling
    return {
        "model": body.model or exchange.model.names[0],
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "store": body.store,
        "background": False,
        "truncation": "disabled",
        "max_output_tokens": body.max_output_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_logprobs": body.top_logprobs,
        "tools": tools.offered,
        "max_tool_calls": body.max_tool_calls,
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": body.text.format or {"type": "text"}, "verbosity": body.text.verbosity},
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "metadata": body.metadata,
    }


class ResponseReply(BlockReply):
    def __init__(
        self, body: ResponseBody, tools: ToolSet, keep: Callable[[Json], None], exchange: Exchange
    ) -> None:
        """`keep` gets the finished response before the client does, which may name it at once."""
        super().__init__(exchange)
        self._tools = tools
        self._keep = keep
        self._rounds = [exchange]
        self._mark = new_round_mark()
        self._sequence_numbers = itertools.count()
        self._untold_scores: list[ScoredToken] = []  # of tokens whose text has not come yet
        self._items: list[Json] = []
        self.response: Json = {
            "id": exchange.request.request_id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": None,
        } | _settings(body, tools, exchange)

    def _answer(self) -> Json:
        return self.response

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}

    def _item_event(self, kind: str, block: Block, **fields: Any) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._last_item_event(kind, **fields)

    def _last_item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _add_item(self, item: Json) -> Json:
        self._items.append(item)
        return self._event("output_item.added", output_index=len(self._items) - 1, item=item)

    def _item_done(self) -> Json:
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _new_id(self, prefix: str) -> str:
        return f"{prefix}_{self._mark}{secrets.token_hex(8)}"

    def advance(self, delta: Delta) -> Events:
        self._untold_scores += (delta.logprobs or [])[delta.reasoning_tokens :]
        yield from super().advance(delta)
        if self._block and self._block.kind == "call":
            self._untold_scores.clear()  # a call has no place for them

    def _on_start(self) -> Events:
        self.response |= {"prompt_cache_diagnostics": self._exchange.diagnostics} | self._exchange.remarks
        yield self._event("created", response=self.response)
        yield self._event("in_progress", response=self.response)

    def _on_open(self, block: Block) -> Events:
        item: Json = self._new_item(block) | {"status": "in_progress"}
        yield self._add_item(item)
        if block.kind != "call":
            part: Json = {"type": "reasoning_text", "text": ""}
            if block.kind == "text":
                part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            item["content"].append(part)
            yield self._item_event("content_part.added", block, part=part)

    def _new_item(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "message", "id": self._new_id("msg"), "role": "assistant", "content": []}
        if block.kind == "reasoning":
            return {"type": "reasoning", "id": self._new_id("rs"), "summary": [], "content": []}
        tool = self._tools.origin(block.name)
        call = {"call_id": self._new_id("call"), "name": tool.name}
        if tool.namespace:
            call["namespace"] = tool.namespace
        if tool.type == "custom":
            return {"type": "custom_tool_call", "id": self._new_id("ctc"), **call, "input": ""}
        return {"type": "function_call", "id": self._new_id("fc"), **call, "arguments": ""}

    def _on_piece(self, block: Block, piece: str) -> Events:
        item = self._items[-1]
        match item["type"]:
            case "message":
                scores = [
                    _scored(token) | {"top_logprobs": list(map(_scored, token.alternatives))}
                    for token in self._untold_scores
                ]
                self._untold_scores.clear()
                item["content"][0]["logprobs"] += scores
                yield self._item_event("output_text.delta", block, delta=piece, logprobs=scores)
            case "reasoning":
                yield self._item_event("reasoning_text.delta", block, delta=piece)
            case "function_call":
                yield self._item_event("function_call_arguments.delta", block, delta=piece)

    def _on_close(self, block: Block) -> Events:
        item, text = self._items[-1], block.text
        match item["type"]:
            case "message":
                if self._untold_scores and self._last and self._last.finish_reason:
                    yield from self._on_piece(block, "")  # of last tokens that have no text
                scores = item["content"][0]["logprobs"]
                yield self._item_event("output_text.done", block, text=text, logprobs=scores)
            case "reasoning":
                yield self._item_event("reasoning_text.done", block, text=text)
            case "function_call":
                item["arguments"] = text
                yield self._item_event(
                    "function_call_arguments.done", block, name=item["name"], arguments=text
                )
            case "custom_tool_call":  # its input is known only once its arguments are whole
                item["input"] = custom_input(text)
                yield self._item_event("custom_tool_call_input.delta", block, delta=item["input"])
                yield self._item_event("custom_tool_call_input.done", block, input=item["input"])
        for part in item.get("content", ()):
            part["text"] = text
            yield self._item_event("content_part.done", block, part=part)
        item["status"] = "incomplete" if block.cut_off else "completed"
        yield self._item_done()

    def _on_end(self) -> Events:
        yield from self._conclude(self.shortfall)

    @property
    def shortfall(self) -> str | None:
        """Why the model's answer is incomplete, if it is."""
        reason = self._last.finish_reason if self._last else None
        if reason == "length":
            return None if self._exchange.request.prewarm else OUT_OF_TOKENS
        return "abort" if reason == "abort" else None

    def _conclude(self, shortfall: str | None) -> Events:
        if shortfall:
            self.response |= {"status": "incomplete", "incomplete_details": {"reason": shortfall}}
        else:
            self.response |= {"status": "completed", "completed_at": int(time.time())}
        self.response |= self._totals()
        self._keep(self.response)
        yield self._event(self.response["status"], response=self.response)

    def _on_failure(self, error: RequestError) -> Events:
        yield from self._close(cut_off=True)
        error = renamed(error, FIELD_NAMES)
        code = "invalid_prompt" if error.status < 500 else "server_error"
        problem = {"code": code, "message": error.message, "param": error.param}
        self.response |= {"status": "failed", "error": problem} | self._totals()
        yield self._event("failed", response=self.response)

    def token_counts(self) -> dict[str, int]:
        names = ("prompt_tokens", "cached_tokens", "completion_tokens")
        return {name: sum(getattr(each, name) for each in self._rounds) for name in names}

    def _totals(self) -> Json:
        """The usage of all the rounds, and their remarks, of which the latest stand."""
        prompt, cached, completion = self.token_counts().values()
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": completion,
            "output_tokens_details": {
                "reasoning_tokens": sum(each.reasoning_tokens for each in self._rounds)
            },
            "total_tokens": prompt + completion,
        }
        diagnostics = next((each.diagnostics for each in self._rounds if each.diagnostics), None)
        remarks = {name: value for each in self._rounds for name, value in each.remarks.items()}
        return {"usage": usage, "prompt_cache_diagnostics": diagnostics} | remarks
