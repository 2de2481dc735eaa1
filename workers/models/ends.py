"""Where rows enter and leave a decoder: at its embedding and LM head, or at the edges of a pipeline stage."""

from typing import Protocol, cast

from greenroom.kernels.ops import Matrix, Ops, Tensor
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights


class StageOps(Protocol):
    def receive(self, width: int) -> Tensor:
        """The rows that the stage before sends."""

    def send(self, x: Tensor, /) -> None: ...


def stage(ops: Ops) -> StageOps:
    return cast(StageOps, ops)


def read_ends(config: ModelConfig, weights: Weights) -> tuple[Matrix | None, Matrix | None]:
    """The first stage has the embedding, and the last the head."""
    share, shape = weights.share, (config.vocab_size, config.hidden_size)
    embedding = weights.vocabulary("model.embed_tokens", *shape) if share.is_first_stage else None
    if not share.is_last_stage:
        return embedding, None
    if not config.tie_word_embeddings:
        return embedding, weights.vocabulary("lm_head", *shape)
    return embedding, embedding if share.is_first_stage else weights.vocabulary("model.embed_tokens", *shape)
