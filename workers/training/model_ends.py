"""The model's first and last matrices, which are all of it that training needs."""

import torch
from torch import Tensor

from greenroom.kernels.reference.backend import ReferenceBackend
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.options import WorkerOptions
from greenroom.workers.loading.sources import open_source
from greenroom.workers.loading.weights import Weights


class ModelEnds:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config = checkpoint.config
        backend = ReferenceBackend(torch.get_num_threads())
        self._weights = Weights(open_source(checkpoint), backend, WorkerOptions(), {})

    def embedding(self) -> Tensor:
        return self._table("model.embed_tokens")

    def lm_head(self) -> Tensor:
        """It gives the logits of a last state that is divided by its RMS."""
        config = self._config
        norm = self._weights.array("model.norm.weight", (config.hidden_size,)) + config.norm_offset
        rows = self.embedding() if config.tie_word_embeddings else self._table("lm_head")
        return rows.mul_(torch.from_numpy(norm) / config.logits_scaling)

    def _table(self, name: str) -> Tensor:
        shape = (self._config.vocab_size, self._config.hidden_size)
        return torch.from_numpy(self._weights.array(f"{name}.weight", shape))
