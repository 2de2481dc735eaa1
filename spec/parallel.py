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


class Share(msgspec.Struct, frozen=True):
    """One rank's place. Rank 0 is the worker, which samples, so stages are counted from the highest ranks."""

    layout: Layout = Layout()
    rank: int = 0
    has_experts: bool = True  # or else expert workers have them

    @property
    def stage(self) -> int:
        return self.layout.pipeline - 1 - self.rank // self.layout.tensor

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.layout.tensor

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.rank < self.layout.tensor

    def part(self, count: int) -> range:
        """Of things that a stage's ranks divide. If there are too few, neighbours share one."""
        first, end = ((self.tensor_rank + each) * count // self.layout.tensor for each in (0, 1))
        return range(first, max(end, first + 1))

    def neighbours(self, count: int) -> range:
        """The run of this many ranks that it is in."""
        first = self.rank // count * count
        return range(first, first + count)
