"""/v1/rerank, in the form that Cohere, Jina and vLLM share."""

import math
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from greenroom.gateway.bodies import MAX_BODY_BYTES, Count, Strict
from greenroom.gateway.errors import Json
from greenroom.gateway.pooling.vectors import MAX_INPUTS, PoolingBody, pool, to_floats
from greenroom.gateway.route import Call
from greenroom.gateway.service import Service, write_whole
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import PairPrompt, Prompt


class Document(Strict):
    text: str


class RerankBody(PoolingBody, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(min_length=1, max_length=MAX_INPUTS)]
    top_n: Count = 0  # 0 is all
    return_documents: bool = True


async def rerank(service: Service, call: Call) -> web.StreamResponse:
    body: RerankBody = call.body
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    # Every pair carries the query, so a small body could otherwise become a huge message.
    if len(body.query) * len(texts) > MAX_BODY_BYTES:
        raise RequestError(
            f"`query` has {len(body.query)} characters. With {len(texts)} documents, "
            f"the most is {MAX_BODY_BYTES // len(texts)}.",
            "query",
        )
    pairs: list[Prompt] = [PairPrompt(body.query, text) for text in texts]
    pooled = await pool(service, call, "score", pairs, "documents")
    logits = [to_floats(vector)[0] for vector in pooled.vectors]
    results: list[Json] = []
    # The sort is stable, so equal scores keep the order of their documents.
    for index in sorted(range(len(texts)), key=lambda index: -logits[index])[: body.top_n or None]:
        results.append({"index": index, "relevance_score": _sigmoid(logits[index])})
        if body.return_documents:
            results[-1]["document"] = {"text": texts[index]}
    return await write_whole(call, pooled.envelope | {"results": results})


def _sigmoid(logit: float) -> float:
    decay = math.exp(-abs(logit))  # which cannot overflow
    return (1 if logit >= 0 else decay) / (1 + decay)
