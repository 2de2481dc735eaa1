"""A draft model's sequences and their blocks. It has a prefix cache of its own, scoped as the model's is."""

from array import array
from dataclasses import dataclass, field

from greenroom.kv.keys import BlockKey, block_key
from greenroom.kv.pool import BlockPool
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.sizes import ceil_div
from greenroom.transport.messages import CacheInfo


@dataclass(slots=True, eq=False)
class Stream:
    id: int
    tokens: "array[int]"
    params: SamplingParams
    sampler: object
    scope_key: BlockKey
    blocks: list[int] = field(default_factory=list)
    num_computed: int = 0  # of its tokens, and never the last
    num_published: int = 0  # blocks
    keys: list[BlockKey] = field(default_factory=list)

    @property
    def lag(self) -> int:
        return len(self.tokens) - self.num_computed


class DraftCache:
    """Windows are kept whole, so that a block here stands for one in each cache group."""

    def __init__(self, cache: CacheInfo, reuses_prefixes: bool) -> None:
        self._groups = 1 + len(cache.tails.lengths)
        self._reuses_prefixes = reuses_prefixes
        self.size = cache.block_size
        self.pool = BlockPool(cache.num_blocks // self._groups)
        self.longest = min(cache.max_model_len, self.pool.num_blocks * self.size)

    def tables(self, blocks: list[int]) -> "list[array[int]]":
        if (groups := self._groups) == 1:
            return [array("i", blocks)]
        return [array("i", [block * groups + group for block in blocks]) for group in range(groups)]

    def cover(self, blocks: list[int], positions: int) -> bool:
        """Adds all the blocks that are lacking, or none."""
        lacking = ceil_div(positions, self.size) - len(blocks)
        if positions > self.longest or lacking > self.pool.num_free:
            return False
        blocks += [self.pool.allocate() for _ in range(lacking)]
        return True

    def adopt(self, stream: Stream) -> None:
        """Skips as much of it as is cached."""
        first = stream.num_computed // self.size
        if hits := self.pool.find(self._keys(stream, (len(stream.tokens) - 1) // self.size)[first:]):
            self.pool.share(hits)
            self.pool.release(stream.blocks[first : first + len(hits)])
            stream.blocks[first : first + len(hits)] = hits
            stream.num_published = first + len(hits)
            stream.num_computed = stream.num_published * self.size

    def advance(self, stream: Stream, num_computed: int) -> None:
        stream.num_computed, first, end = num_computed, stream.num_published, num_computed // self.size
        if self._reuses_prefixes and end > first:
            for block, key in zip(stream.blocks[first:end], self._keys(stream, end)[first:], strict=True):
                self.pool.publish(block, key)
            stream.num_published = end

    def release(self, stream: Stream) -> None:
        self.pool.release(stream.blocks)
        stream.blocks, stream.num_computed, stream.num_published = [], 0, 0

    def _keys(self, stream: Stream, end: int) -> list[BlockKey]:
        keys = stream.keys
        for start in range(len(keys) * self.size, end * self.size, self.size):
            parent = keys[-1] if keys else stream.scope_key
            keys.append(block_key(parent, stream.tokens[start : start + self.size].tolist()))
        return keys[:end]
