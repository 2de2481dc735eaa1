"""From deltas to OpenAI's response objects. A whole response is built like a stream of one chunk."""

import codecs
import secrets
import time
from collections import Counter, defaultdict
from typing import ClassVar

from greenroom.gateway.errors import Json, openai_error
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.openai.chat_prompt import text_of
from greenroom.gateway.openai.requests import ChatBody, CompletionBody, SamplingBody, StreamOptions
from greenroom.gateway.service import event
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import Delta, EncodedPrompt, ScoredToken

_DONE = b"data: [DONE]\n\n"


def join_deltas(deltas: list[Delta]) -> list[Delta]:
    """One delta for each choice, holding all of that choice's."""
    by_index: dict[int, list[Delta]] = defaultdict(list)
    for delta in deltas:
        by_index[delta.index].append(delta)
    return [
        Delta(
            own[0].request_id,
            index,
            "".join(delta.text for delta in own),
            [token for delta in own for token in delta.token_ids],
            own[-1].finish_reason,
            own[-1].stop_reason,
            [token for delta in own for token in delta.logprobs or ()],
            [token for delta in own for token in delta.prompt_logprobs or ()],
            parts=[part for delta in own for part in delta.meaning()],
        )
        for index, own in sorted(by_index.items())
    ]


def _text(token: ScoredToken) -> str:
    return token.piece.decode(errors="replace")


class ChoicesReply:
    """What the two endpoints' responses share."""

    object_names: ClassVar[tuple[str, str]]  # of a whole response, and of a chunk

    def __init__(self, body: SamplingBody, model: str, exchange: Exchange) -> None:
        self._body = body
        self._exchange = exchange
        self._opened: set[int] = set()
        self._tokens_told = 0
        self._options = body.stream_options or StreamOptions()
        self._prompt_scores: dict[int, list[ScoredToken]] = defaultdict(list)
        name = self.object_names[body.stream]
        self._head = {
            "id": exchange.request.request_id,
            "object": name,
            "created": int(time.time()),
            "model": exchange.remarks.get("model", model),
        }

    def _usage(self, completion_tokens: int) -> Json:
        exchange = self._exchange
        return {
            "prompt_tokens": exchange.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": exchange.prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": exchange.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": min(exchange.reasoning_tokens, completion_tokens)
            },
        }

    def whole(self, deltas: list[Delta]) -> Json:
        return self.render(join_deltas(deltas)) | {"usage": self._usage(self._exchange.completion_tokens)}

    def start(self) -> bytes:
        """Nothing, since clients time the first chunk as the first token."""
        return b""

    def events(self, delta: Delta) -> bytes:
        # The exchange may be ahead of this count, if the client reads slowly.
        self._tokens_told += len(delta.token_ids)
        if not (
            (delta.text if delta.parts is None else delta.parts)
            or delta.finish_reason
            or delta.logprobs
            or (delta.token_ids and self._body.return_token_ids)
        ):
            self._prompt_scores[delta.index] += delta.prompt_logprobs or ()
            return b""
        chunk = self.render([delta])
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._usage(self._tokens_told)
        return event(chunk)

    def end(self) -> bytes:
        if not self._options.include_usage:
            return _DONE
        usage = {"choices": [], "usage": self._usage(self._exchange.completion_tokens)}
        return event(self._head | self._exchange.remarks | usage) + _DONE

    def failure(self, error: RequestError) -> bytes:
        return event(openai_error(error)) + _DONE

    def render(self, deltas: list[Delta]) -> Json:
        response = self._head.copy()
        choices = response["choices"] = []
        for delta in deltas:
            choice: Json = {"index": delta.index}
            if delta.index in self._opened:
                self._fill(choice, delta)
            else:
                self._opened.add(delta.index)
                response |= self._exchange.remarks
                prompt = self._exchange.prompts[delta.index // self._body.n]
                scores = self._prompt_scores.pop(delta.index, []) + (delta.prompt_logprobs or [])
                self._open(response, choice, delta, prompt, scores)
                if delta.index == 0 and self._exchange.diagnostics:
                    response["prompt_cache_diagnostics"] = self._exchange.diagnostics
            choice["finish_reason"] = self._finish_reason(delta)
            if delta.finish_reason:
                choice["stop_reason"] = delta.stop_reason
                response |= self._exchange.remarks
            if self._body.return_token_ids:
                choice["token_ids"] = delta.token_ids
            choices.append(choice)
        return response

    def _finish_reason(self, delta: Delta) -> str | None:
        return delta.finish_reason

    def _fill(self, choice: Json, delta: Delta) -> None:
        raise NotImplementedError

    def _open(
        self, response: Json, choice: Json, delta: Delta, prompt: EncodedPrompt, scores: list[ScoredToken]
    ) -> None:
        """Fills a choice for the first time, with what is said once about its prompt."""
        raise NotImplementedError

    def _prompt_fields(self, prompt: EncodedPrompt, scores: list[ScoredToken]) -> Json:
        fields: Json = {} if prompt.token_ids is None else {"prompt_token_ids": prompt.token_ids}
        if (count := self._body.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = [None] + [
                {
                    str(each.id): {"logprob": each.logprob, "rank": each.rank, "decoded_token": _text(each)}
                    for each in (token, *token.alternatives[:count])
                }
                for token in scores[1:]
            ]
        return fields


class _Offsets:
    """Where tokens start, in characters. Tokens that share a character start at the same one."""

    def __init__(self) -> None:
        self._characters = 0
        self._undecoded = b""

    def advance(self, piece: bytes) -> int:
        start, data = self._characters, self._undecoded + piece
        if self._undecoded and piece and piece[0] & 0xC0 != 0x80:
            start += 1  # the character before was left unfinished, and reads as U+FFFD
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._characters += len(text)
        self._undecoded = data[used:]
        return start


class CompletionReply(ChoicesReply):
    object_names = ("text_completion", "text_completion")

    def __init__(self, body: CompletionBody, model: str, exchange: Exchange) -> None:
        super().__init__(body, model, exchange)
        self._alternatives = body.logprobs
        self._offsets: dict[int, _Offsets] = defaultdict(_Offsets)

    def _fill(self, choice: Json, delta: Delta) -> None:
        choice["text"] = delta.text
        choice["logprobs"] = self._logprobs(delta.index, delta.logprobs or [])

    def _open(
        self, response: Json, choice: Json, delta: Delta, prompt: EncodedPrompt, scores: list[ScoredToken]
    ) -> None:
        choice["text"] = (prompt.text or "") + delta.text
        choice["logprobs"] = self._logprobs(
            delta.index, (scores if self._body.echo else []) + (delta.logprobs or [])
        )
        choice |= self._prompt_fields(prompt, scores)

    def _logprobs(self, index: int, tokens: list[ScoredToken]) -> Json | None:
        if self._alternatives is None:
            return None
        return {
            "tokens": [_text(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else self._top(token) for token in tokens],
            "text_offset": [self._offsets[index].advance(token.piece) for token in tokens],
        }

    def _top(self, token: ScoredToken) -> Json:
        top: Json = {}
        for each in (*token.alternatives[: self._alternatives], token):
            # Parts of characters all read alike. The likeliest stays.
            top.setdefault(_text(each), each.logprob)
        return top


class ChatReply(ChoicesReply):
    object_names = ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: ChatBody, model: str, exchange: Exchange) -> None:
        super().__init__(body, model, exchange)
        self._field = "delta" if body.stream else "message"
        self._with_logprobs = body.logprobs
        self._with_reasoning = body.include_reasoning
        self._num_calls: Counter[int] = Counter()  # by choice
        last = body.messages[-1]
        self._echoed = text_of(last) if body.echo and last.role == "assistant" else ""

    def _finish_reason(self, delta: Delta) -> str | None:
        ended_itself = delta.finish_reason == "stop" and delta.stop_reason is None
        return "tool_calls" if ended_itself and self._num_calls[delta.index] else delta.finish_reason

    def _message(self, delta: Delta) -> Json:
        if delta.parts is None:
            return {"content": delta.text}
        texts: dict[str, list[str]] = {"text": [], "reasoning": []}
        calls: list[Json] = []
        for part in delta.parts:
            if part.kind in texts:
                texts[part.kind].append(part.text)
                continue
            if part.kind == "call":
                self._num_calls[delta.index] += 1
                function = {"name": part.text, "arguments": ""}
                calls.append(
                    {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
                )
            elif calls:
                calls[-1]["function"]["arguments"] += part.text
            else:  # it goes on from an earlier chunk
                calls.append({"function": {"arguments": part.text}})
            if self._body.stream:
                calls[-1]["index"] = self._num_calls[delta.index] - 1
        content, reasoning = "".join(texts["text"]), "".join(texts["reasoning"])
        message: Json = {"content": content or (None if calls or reasoning else "")}
        if reasoning and self._with_reasoning:  # clients differ on its name
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return message

    def _fill(self, choice: Json, delta: Delta) -> None:
        choice[self._field] = self._message(delta)
        choice["logprobs"] = None
        if self._with_logprobs:
            content = [
                self._entry(token) | {"top_logprobs": list(map(self._entry, token.alternatives))}
                for token in delta.logprobs or ()
            ]
            choice["logprobs"] = {"content": content}

    def _open(
        self, response: Json, choice: Json, delta: Delta, prompt: EncodedPrompt, scores: list[ScoredToken]
    ) -> None:
        self._fill(choice, delta)
        message = choice[self._field] = {"role": "assistant"} | choice[self._field]
        if self._echoed:
            message["content"] = self._echoed + (message["content"] or "")
        response |= self._prompt_fields(prompt, scores)

    @staticmethod
    def _entry(token: ScoredToken) -> Json:
        return {"token": _text(token), "logprob": token.logprob, "bytes": list(token.piece)}
