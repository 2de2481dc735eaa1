"""/v1/embeddings, in OpenAI's form."""

import base64
import math
import struct
from typing import Annotated, ClassVar, Literal

from aiohttp import web
from msgspec import Meta

from greenroom.gateway.bodies import Int32
from greenroom.gateway.pooling.vectors import FLOAT_BYTES, MAX_INPUTS, PoolingBody, pool, to_floats
from greenroom.gateway.route import Call
from greenroom.gateway.service import Service, write_whole
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import Prompt, TextPrompt, TokenPrompt

Input = str | Annotated[list[str | Int32 | list[Int32]], Meta(min_length=1)]


class EmbeddingsBody(PoolingBody, kw_only=True):
    idle: ClassVar = {"embed_dtype": ("float32",), "endianness": ("little", "native")}

    input: Input
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    add_special_tokens: bool = True


async def embed(service: Service, call: Call) -> web.StreamResponse:
    body: EmbeddingsBody = call.body
    pooled = await pool(service, call, "embed", _prompts(body.input), "input", body.add_special_tokens)
    vectors = pooled.vectors
    if body.dimensions is not None:
        vectors = [_shortened(vector, body.dimensions) for vector in vectors]
    encode = to_floats if body.encoding_format == "float" else _to_base64
    data = [
        {"object": "embedding", "index": index, "embedding": encode(vector)}
        for index, vector in enumerate(vectors)
    ]
    return await write_whole(call, pooled.envelope | {"object": "list", "data": data})


def _prompts(given: Input) -> list[Prompt]:
    if isinstance(given, str):
        return [TextPrompt(given)]
    if token_ids := [item for item in given if isinstance(item, int)]:
        if len(token_ids) < len(given):
            raise RequestError("`input` mixes single token ids with strings or lists.", "input")
        return [TokenPrompt(token_ids)]
    if len(given) > MAX_INPUTS:
        raise RequestError(f"`input` has {len(given)} items; the most is {MAX_INPUTS}.", "input")
    whole = (item for item in given if not isinstance(item, int))
    return [TextPrompt(item) if isinstance(item, str) else TokenPrompt(item) for item in whole]


def _shortened(vector: bytes, dimensions: int) -> bytes:
    """The first values, scaled to unit length."""
    if dimensions > (size := len(vector) // FLOAT_BYTES):
        raise RequestError(
            f"`dimensions` is {dimensions}, but this model's vectors have {size}.", "dimensions"
        )
    values = to_floats(vector[: dimensions * FLOAT_BYTES])
    length = math.hypot(*values) or 1.0
    return struct.pack(f"<{dimensions}f", *(value / length for value in values))


def _to_base64(vector: bytes) -> str:
    return base64.b64encode(vector).decode()
