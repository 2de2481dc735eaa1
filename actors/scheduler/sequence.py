"""The scheduler's record of one sequence."""

from dataclasses import dataclass, field

from greenroom.kv.keys import BlockKey, block_key
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Scope
from greenroom.transport.tracing import record_span


@dataclass(slots=True, eq=False)
class Sequence:
    """Tokens known, and tokens computed. There are no phases: each step narrows the gap.

    num_computed <= num_scheduled <= len(tokens). The last token is always left to compute, since
    its logits give the next one.
    """

    id: int
    tokens: list[int]
    prompt_length: int
    sampling: SamplingParams
    max_tokens: int
    order: tuple[int, int]  # priority, then arrival; lower runs first
    scope: Scope
    scope_key: BlockKey
    arrived_at: float
    grammar: int | None = None  # its number
    trace: str = ""

    slot: int | None = None  # while running
    blocks: list[int] = field(default_factory=list)
    num_blocks_sent: int = 0  # how much of `blocks` the worker's table agrees with
    num_scheduled: int = 0
    num_computed: int = 0
    num_published: int = 0  # blocks
    draft: list[int] | None = None  # being verified by the step in flight
    forced: list[int] | None = None  # the next tokens, where its grammar leaves no choice

    num_to_score: int = 0  # prompt positions whose log-probability is still owed
    furthest: int = 0  # the most ever scheduled, so that finding its own blocks again is no hit
    num_cached: int = 0
    queued_s: float | None = None
    first_output_at: float | None = None
    _keys: list[BlockKey] = field(default_factory=list)

    @property
    def first_output_position(self) -> int:
        """The first position whose logits are needed, which no cached block can stand in for."""
        return len(self.tokens) - 1 - self.num_to_score

    @property
    def tokens_left(self) -> int:
        return self.prompt_length + self.max_tokens - len(self.tokens)

    def keys(self, first: int, end: int, block_size: int) -> list[BlockKey]:
        keys = self._keys
        while len(keys) < end:
            start = len(keys) * block_size
            keys.append(
                block_key(keys[-1] if keys else self.scope_key, self.tokens[start : start + block_size])
            )
        return keys[first:end]

    def record_spans(self) -> None:
        """Of the stages that it reached. Call this as it ends."""
        admitted_at = None if self.queued_s is None else self.arrived_at + self.queued_s
        record_span("scheduler.queue", self.trace, self.arrived_at, admitted_at)
        if admitted_at is not None:
            sizes = {"tokens": self.prompt_length, "cached_tokens": self.num_cached}
            record_span("engine.prefill", self.trace, admitted_at, self.first_output_at, **sizes)
        if self.first_output_at is not None:
            generated = len(self.tokens) - self.prompt_length
            record_span("engine.decode", self.trace, self.first_output_at, tokens=generated)
