"""A sequence that has the whole cache to itself, and so needs no scheduler."""

from array import array

from greenroom.kernels.backend import SequenceState, Span
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.sizes import ceil_div
from greenroom.transport.messages import CacheInfo
from greenroom.workers.runner import Runner


class LoneSequence:
    """Block i of group 0 is the pool's block i. Each other group goes round a share of the rest."""

    def __init__(self, runner: Runner, cache: CacheInfo, tokens: list[int], prompt_length: int = 0) -> None:
        self._size, lengths = cache.block_size, cache.tails.lengths
        count = ceil_div(len(tokens), self._size)
        tables, first = [array("i", range(count))], count
        spare = (cache.num_blocks - count - cache.tails.least_blocks(count)) // max(1, len(lengths))
        for length in lengths:
            share = min(count, length + 2 + spare)
            tables.append(array("i", (first + index % share for index in range(count))))
            first += share
        self._most_blocks = 2 + spare if lengths else count + 1  # that one span may touch
        sampler = runner.backend.sampler(SamplingParams(temperature=0), prompt_length or len(tokens))
        self.state = SequenceState(array("i", tokens), tables, sampler)

    def spans(self, start: int, end: int, most_rows: int, has_outputs: bool) -> list[Span]:
        """To be run in order, one a step."""
        rows = min(most_rows, max(1, self._most_blocks - 1) * self._size)
        counts = ((first, min(rows, end - first)) for first in range(start, end, rows))
        return [(self.state, first, count, count * has_outputs) for first, count in counts]
