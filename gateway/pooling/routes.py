"""The routes of encoders. Reranking answers at each path that vLLM, Jina or Cohere gives it."""

from functools import partial

from greenroom.gateway.pooling.embeddings import EmbeddingsBody, embed
from greenroom.gateway.pooling.rerank import RerankBody, rerank
from greenroom.gateway.route import Route
from greenroom.gateway.service import Service


def pooling_routes(service: Service) -> list[Route]:
    return [
        Route("POST", "/v1/embeddings", partial(embed, service), "A vector for each text", EmbeddingsBody),
        *(
            Route(
                "POST", path, partial(rerank, service), "Order documents by relevance to a query", RerankBody
            )
            for path in ("/v1/rerank", "/v2/rerank", "/rerank")
        ),
    ]
