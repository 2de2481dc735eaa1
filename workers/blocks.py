"""The worker's part in moving KV: it copies blocks between its cache and the staging memory."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import blake3
import numpy as np
from msgspec.structs import replace

from greenroom.kernels.backend import BlockMover
from greenroom.kv.codecs import open_codec
from greenroom.kv.convert import common_layout
from greenroom.spec.block_layout import BlockLayout
from greenroom.spec.errors import SetupError
from greenroom.spec.sizes import ceil_div, format_size
from greenroom.transport.messages import BlocksMoved, CacheInfo, Losses, MoveBlocks
from greenroom.transport.staging import Staging

log = logging.getLogger(__name__)

# Blocks move between steps, so each part of the memory has room for a few full steps' worth.
_STEPS_STAGED, _LEAST_BYTES, _MOST_SLOTS = 2, 32 << 20, 1024
_TOUCHED_BYTES = 256 << 20


@dataclass(frozen=True)
class Moving:
    """An export that a device has yet to run."""

    number: int
    wait: Callable[[], None]

    def finish(self) -> BlocksMoved:
        self.wait()
        return BlocksMoved(self.number)


def marked(cache: CacheInfo, losses: Losses, layout: BlockLayout | None) -> CacheInfo:
    """Any block may be computed on top of an inexact one, so each kind of loss changes every key."""
    key = cache.model_key
    if layout and layout.is_opaque and (losses.codec or losses.mixed_numerics):
        raise SetupError(
            "--kv-codec and mixed_numerics rewrite keys and values, but this model's blocks hold more.",
            "Leave them out.",
        )
    if losses.mixed_numerics:
        log.warning("mixed_numerics is inexact: an answer may now depend on which engines computed it")
        # Deriving is a hash function of its own, so no exact key can come out of it.
        key = blake3.blake3(cache.weights_key, derive_key_context="greenroom mixed_numerics 1").digest()
    if losses.codec and layout:
        stored = common_layout(layout) if losses.mixed_numerics else layout
        mark = f"{losses.codec}/{open_codec(losses.codec, stored).version}"
        log.warning("--kv-codec %s is lossy: an answer may now depend on what was cached", losses.codec)
        key = blake3.blake3(key + mark.encode()).digest()
    return replace(cache, model_key=key)


def staging_slots(cache: CacheInfo, block_bytes: int, num_uses: int) -> int:
    """Each use, the tiers or other engines, has a part of the staging memory for each direction."""
    step_blocks = ceil_div(cache.default_step_tokens, cache.block_size)
    each_way = max(_STEPS_STAGED * step_blocks, _LEAST_BYTES // block_bytes)
    return 2 * num_uses * min(each_way, _MOST_SLOTS, cache.num_blocks)


class BlockPort:
    def __init__(self, executor: BlockMover, cache: CacheInfo, num_uses: int, node: str) -> None:
        self._executor = executor
        layout = executor.block_layout
        slots = staging_slots(cache, layout.size, num_uses)
        try:
            self.staging = Staging.create(layout, slots, node)
        except OSError as error:
            raise SetupError(
                f"Cannot get {format_size(slots * layout.size)} of shared memory: {error.strerror}.",
                "Free some, or lower --max-num-batched-tokens.",
            ) from None

    def touch(self, num_blocks: int) -> None:
        """Untouched memory is ten times slower to fill, and a new server's first act is to fill it."""
        blocks = list(range(min(num_blocks, _TOUCHED_BYTES // self.staging.info.layout.size, _MOST_SLOTS)))
        for first in range(0, len(blocks), step := self.staging.info.blocks_at_once):
            some = blocks[first : first + step]
            self.move(MoveBlocks(0, some, [0] * len(some), to_cache=True))

    def move(self, order: MoveBlocks) -> BlocksMoved | Moving:
        staged = [np.frombuffer(view, np.uint8) for view in self.staging.views(order.slots)]
        if order.to_cache:
            self._executor.import_blocks(order.blocks, staged)
        elif wait := self._executor.export_blocks(order.blocks, staged):
            return Moving(order.number, wait)
        return BlocksMoved(order.number)
