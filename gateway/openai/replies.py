"""From deltas to OpenAI's response objects. A whole response is built like a stream of one chunk."""

import codecs
import time
from collections import defaultdict
from typing import Any, ClassVar

from greenroom.gateway.exchange import Exchange
from greenroom.gateway.openai.requests import Body, ChatBody, CompletionBody
from greenroom.gateway.openai.translate import template_message
from greenroom.transport.messages import Delta, EncodedPrompt, ScoredToken

Json = dict[str, Any]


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
        )
        for index, own in sorted(by_index.items())
    ]


def _text(token: ScoredToken) -> str:
    return token.piece.decode(errors="replace")


class Reply:
    """What the two endpoints' responses share."""

    object_names: ClassVar[tuple[str, str]]  # of a whole response, and of a chunk

    def __init__(self, body: Body, exchange: Exchange, model: str) -> None:
        self._body = body
        self._exchange = exchange
        self._opened: set[int] = set()
        self._tokens_told = 0
        self._prompt_scores: dict[int, list[ScoredToken]] = defaultdict(list)
        name = self.object_names[body.stream]
        self._head = {
            "id": exchange.request.request_id,
            "object": name,
            "created": int(time.time()),
            "model": model,
        }

    def _usage(self, completion_tokens: int) -> Json:
        exchange = self._exchange
        return {
            "prompt_tokens": exchange.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": exchange.prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": exchange.cached_tokens},
        }

    def usage_chunk(self) -> Json:
        return self._head | {"choices": [], "usage": self._usage(self._exchange.completion_tokens)}

    def whole(self, deltas: list[Delta]) -> Json:
        return self.render(join_deltas(deltas)) | {"usage": self._usage(self._exchange.completion_tokens)}

    def chunk(self, delta: Delta) -> Json | None:
        """None if there is nothing to tell yet. Clients time the first chunk as the first token."""
        if (
            delta.text
            or delta.finish_reason
            or delta.logprobs
            or (delta.token_ids and self._body.return_token_ids)
        ):
            return self.render([delta])
        self._prompt_scores[delta.index] += delta.prompt_logprobs or ()
        return None

    def chunk_with_usage(self, delta: Delta) -> Json | None:
        """Counts the tokens up to this chunk. The exchange may be ahead, if the client reads slowly."""
        self._tokens_told += len(delta.token_ids)
        chunk = self.chunk(delta)
        return chunk and chunk | {"usage": self._usage(self._tokens_told)}

    def render(self, deltas: list[Delta]) -> Json:
        response = self._head.copy()
        choices = response["choices"] = []
        for delta in deltas:
            choice: Json = {"index": delta.index}
            if delta.index in self._opened:
                self._fill(choice, delta)
            else:
                self._opened.add(delta.index)
                prompt = self._exchange.prompts[delta.index // self._body.n]
                scores = self._prompt_scores.pop(delta.index, []) + (delta.prompt_logprobs or [])
                self._open(response, choice, delta, prompt, scores)
            choice["finish_reason"] = delta.finish_reason
            if delta.finish_reason:
                choice["stop_reason"] = delta.stop_reason
            if self._body.return_token_ids:
                choice["token_ids"] = delta.token_ids
            choices.append(choice)
        return response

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


class CompletionReply(Reply):
    object_names = ("text_completion", "text_completion")

    def __init__(self, body: CompletionBody, exchange: Exchange, model: str) -> None:
        super().__init__(body, exchange, model)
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


class ChatReply(Reply):
    object_names = ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: ChatBody, exchange: Exchange, model: str) -> None:
        super().__init__(body, exchange, model)
        self._field = "delta" if body.stream else "message"
        self._with_logprobs = body.logprobs
        last = body.messages[-1]
        self._echoed = template_message(last)["content"] if body.echo and last.role == "assistant" else ""

    def _fill(self, choice: Json, delta: Delta) -> None:
        choice[self._field] = {"content": delta.text}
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
        choice[self._field] = {"role": "assistant", "content": self._echoed + delta.text}
        response |= self._prompt_fields(prompt, scores)

    @staticmethod
    def _entry(token: ScoredToken) -> Json:
        return {"token": _text(token), "logprob": token.logprob, "bytes": list(token.piece)}
