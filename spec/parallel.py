"""How one engine's model is divided among its ranks. docs/parallelism.md is the manual."""

import msgspec

LAYOUT_KEYS = ("tensor_parallel_size", "pipeline_parallel_size", "decode_context_parallel_size")
MOST_RANKS = 256


class Layout(msgspec.Struct, frozen=True):
    """Each of `pipeline` stages has `tensor` ranks. Runs of `context` of those divide KV by position."""

    tensor: int = 1
    pipeline: int = 1
    context: int = 1

    @classmethod
    def of(cls, tensor: int | None, pipeline: int | None, context: int | None) -> "Layout":
        """From the values of LAYOUT_KEYS."""
        return cls(tensor or context or 1, pipeline or 1, context or 1)

    @property
    def num_ranks(self) -> int:
        return self.tensor * self.pipeline
