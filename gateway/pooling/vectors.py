"""What embeddings and reranking share: prompts go to an encoder, and a vector comes back for each."""

import secrets
import struct
from dataclasses import dataclass
from typing import Annotated, ClassVar

from msgspec import Meta

from greenroom.gateway.bodies import Body, Int32
from greenroom.gateway.errors import Json, renamed
from greenroom.gateway.route import Call
from greenroom.gateway.service import Service
from greenroom.spec.checkpoint import Task
from greenroom.spec.errors import RequestError
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Generate, Prompt, TextOptions

MAX_INPUTS = 2048  # OpenAI's own limit
FLOAT_BYTES = 4


class PoolingBody(Body, kw_only=True):
    harmless: ClassVar = frozenset({"user", "request_id", "cache_salt"})  # an encoder caches nothing

    model: str | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    priority: Int32 = 0


@dataclass(frozen=True)
class Pooled:
    vectors: list[bytes]  # in the order of the prompts
    envelope: Json  # the reply's id, model and usage


async def pool(
    service: Service,
    call: Call,
    task: Task,
    prompts: list[Prompt],
    field: str,
    add_special_tokens: bool = True,
) -> Pooled:
    """`field` is what an error in a prompt blames."""
    body: PoolingBody = call.body
    model = service.model(body.model, task)
    if body.truncate_prompt_tokens == 0:
        raise RequestError("`truncate_prompt_tokens` must be positive, or -1.", "truncate_prompt_tokens")
    request_id = f"{task}-{secrets.token_hex(16)}"
    text = TextOptions(add_special_tokens, body.truncate_prompt_tokens)
    request = Generate(request_id, prompts, 1, SamplingParams(), text, 0, None, priority=body.priority)
    try:
        exchange, deltas = await service.collect(call, model, request)
    except RequestError as error:
        raise renamed(error, {"prompt": field}) from None
    by_index = {delta.index: delta.vector for delta in deltas if delta.vector}
    usage = {"prompt_tokens": exchange.prompt_tokens, "total_tokens": exchange.prompt_tokens}
    envelope = {"id": request_id, "model": body.model or model.names[0], "usage": usage}
    return Pooled([by_index[index] for index in range(len(prompts))], envelope)


def to_floats(vector: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(vector) // FLOAT_BYTES}f", vector)
