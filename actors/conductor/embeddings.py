"""Texts as unit vectors, from a served encoder. One that is down or slow fails no request."""

import asyncio
import contextlib
import logging
import secrets
from dataclasses import dataclass
from heapq import nlargest
from itertools import islice
from statistics import fmean

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from greenroom.actors.conductor.job import Job
from greenroom.actors.conductor.signals import Value
from greenroom.actors.conductor.subcalls import Subcalls
from greenroom.spec.auto import AutoSpec
from greenroom.spec.errors import RequestError
from greenroom.spec.records import EXAMPLES_PREFIX
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Generate, Progress, Prompt, Subcall, TextOptions, TextPrompt
from greenroom.transport.rate_limit import Warnings

log = logging.getLogger(__name__)

Vectors = NDArray[np.float32]
_MOST_CHARACTERS_A_TOKEN = 16  # so that the tokenizer reads little that it will cut off
_UNKNOWN_TOKENS = {"[UNK]", "<unk>"}
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.1, 30.0
_warnings = Warnings(log)


@dataclass(frozen=True)
class Embedded:
    rows: Vectors
    version: str  # of the encoder
    has_unknown: bool  # some of the text is not in its vocabulary, and all such text looks alike


def cosines(rows: Vectors, vector: Vectors) -> Vectors:
    # Not `@`, whose BLAS would start threads that spin on the engines' cores.
    return np.asarray(np.einsum("ij,j->i", rows, vector))


async def _embed(subcalls: Subcalls, gateway: str, call: Subcall) -> Embedded:
    received: list[Progress] = []

    async def keep(progress: Progress) -> None:
        received.append(progress)

    await subcalls.run(gateway, call, keep)
    vectors = {delta.index: delta.vector for each in received for delta in each.deltas if delta.vector}
    if len(vectors) < len(call.request.prompts):
        raise RequestError("The encoder gave no vector.", status=503)
    rows = np.stack([np.frombuffer(vectors[index], "<f4") for index in sorted(vectors)])
    lengths = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.float32(1e-12))
    tokens = {token for prompt in received[0].prompts or () for token in prompt.token_strs or ()}
    return Embedded(np.nan_to_num(rows / lengths), received[-1].version, bool(tokens & _UNKNOWN_TOKENS))


def _request(id: str, texts: list[str], most_tokens: int | None) -> Generate:
    end = most_tokens and most_tokens * _MOST_CHARACTERS_A_TOKEN
    prompts: list[Prompt] = [TextPrompt(text[:end]) for text in texts]
    options = TextOptions(truncate_prompt_tokens=most_tokens, return_token_strs=True)
    return Generate(id, prompts, 1, SamplingParams(), options, 0, None)


async def embed_question(
    job: Job, encoder: str, purpose: str, most_tokens: int | None, timeout_s: float
) -> Embedded | None:
    parent = job.request
    bare = _request(f"{parent.request_id}.{purpose}", [job.conversation.question], most_tokens)
    request = replace(bare, priority=parent.priority, scope=parent.scope, trace=parent.trace)
    try:
        async with asyncio.timeout(timeout_s):
            return await _embed(
                job.subcalls, job.order.gateway, Subcall(parent.request_id, encoder, request, purpose)
            )
    except (RequestError, TimeoutError) as error:
        _warnings.warn(f"Going on without the encoder {encoder!r}", str(error) or "It is too slow.")
        return None


class Examples:
    """The similarity signals' phrases, embedded once for each version of the encoder."""

    def __init__(self, auto: AutoSpec, encoder: str, subcalls: Subcalls) -> None:
        self._auto = auto
        self._encoder = encoder
        self._subcalls = subcalls
        self._attempt: asyncio.Task[Embedded | None] | None = None

    async def warm_up(self, gateway: str) -> None:
        """So that the first request need not wait for them. The encoder may still be loading."""
        delay = _FIRST_RETRY_S
        while await self._embedded(gateway, None) is None:
            await asyncio.sleep(delay := min(1.2 * delay, _LONGEST_RETRY_S))

    async def similarities(self, job: Job) -> dict[str, Value]:
        auto, order = self._auto, job.order
        question = examples = None
        now = asyncio.get_running_loop().time
        deadline = now() + auto.encoder_timeout_s
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                examples = await self._embedded(order.gateway, order.versions[self._encoder])
        if examples:
            question = await embed_question(
                job, self._encoder, "embed", auto.embedded_tokens, deadline - now()
            )
        if not (question and examples and question.version == examples.version):
            return dict.fromkeys(auto.similarities)
        remaining = iter(cosines(examples.rows, question.rows[0]).tolist())
        return {
            name: round(fmean(nlargest(each.neighbours, list(islice(remaining, len(each.examples))))), 4)
            for name, each in auto.similarities.items()
        }

    async def _embedded(self, gateway: str, version: str | None) -> Embedded | None:
        """Requests share one attempt, which goes on if they leave."""
        if self._attempt and self._attempt.done():
            if (found := self._attempt.result()) and version in (None, found.version):
                return found
            self._attempt = None
        self._attempt = self._attempt or asyncio.create_task(self._embed_all(gateway))
        return await asyncio.shield(self._attempt)

    async def _embed_all(self, gateway: str) -> Embedded | None:
        texts = [text for signal in self._auto.similarities.values() for text in signal.examples]
        request = _request(f"{EXAMPLES_PREFIX}{secrets.token_hex(16)}", texts, self._auto.embedded_tokens)
        try:
            return await _embed(self._subcalls, gateway, Subcall(None, self._encoder, request, "examples"))
        except RequestError as error:
            if error.status != 503:
                _warnings.warn(f"The encoder {self._encoder!r} refused the examples", error.message)
            return None
