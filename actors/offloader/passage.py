"""The way between one engine's staging memory and the tiers: a window, a change of layout, a codec."""

import contextlib
import ctypes
import logging
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from greenroom.actors.offloader.level import Done, Level
from greenroom.kv.codecs import open_codec
from greenroom.kv.convert import Converter, common_layout
from greenroom.kv.keys import BlockKey
from greenroom.kv.tiers.tier import Block
from greenroom.spec.model_config import ModelConfig
from greenroom.spec.options import ServedModel
from greenroom.transport.actor import Runtime
from greenroom.transport.messages import OpenTiers, Store
from greenroom.transport.windows.window import WritableWindow

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def attention_crossover(config: ModelConfig) -> float:
    """The position at which a token's attention takes as much arithmetic as its products."""
    heads_width = config.num_attention_heads * config.head_dim
    projections = 2 * (heads_width + config.num_key_value_heads * config.head_dim)
    mlp = 3 * config.intermediate_size * max(1, config.num_experts_per_tok)
    return config.hidden_size * (projections + mlp) / (2 * heads_width)


def reuse_freed_memory() -> None:
    """glibc would give each block's copy back to the system, and take page faults for the next."""
    with contextlib.suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


class Passage:
    def __init__(
        self, runtime: Runtime, opening: OpenTiers, window: WritableWindow, model: ServedModel
    ) -> None:
        own, losses = opening.staging.layout, opening.staging.losses
        layout = common_layout(own) if losses.mixed_numerics else own  # in the tiers
        self.window = window
        self.model_key = opening.model_key
        self.block_size = layout.block_size
        self.blocks_at_once = opening.staging.blocks_at_once
        self.is_open = True
        self._runtime = runtime
        self._scheduler = opening.scheduler
        self._size = layout.size
        self._codec = open_codec(losses.codec, layout) if losses.codec else None
        self._to_tiers = Converter(own, layout) if own != layout else None
        self._from_tiers = Converter(layout, own) if own != layout else None
        self._cost_per_block = layout.block_size / attention_crossover(model.checkpoint.config)

    def close(self) -> None:
        self.is_open = False
        self.window.close()

    def tell(self, message: object) -> None:
        self._runtime.send(self._scheduler, message)

    def run(self, job: Callable[[], Result], then: Callable[[Result | None], None]) -> None:
        """Uses the window on this engine's own thread, so that a frozen one holds up no tier and no other.

        `then` gets None if that failed, or if the passage has closed: the slots may since hold other blocks.
        """

        def attempt() -> Done:
            try:
                result = job()
            except OSError as error:
                if self.is_open:
                    log.warning("Could not exchange KV blocks with %s: %s", self._scheduler, error)
                return Done(partial(then, None))
            return Done(lambda: then(result if self.is_open else None))

        self._runtime.run_side_job(attempt, f"window-{self._scheduler}")

    def stored_size(self, level: Level) -> int:
        return self._codec.size if self._codec and level.is_cold else self._size

    def take(self, store: Store) -> list[Block]:
        """Copies them, so that the slots are free at once however slow a tier is."""
        pairs = zip(store.links, self.window.read(store.slots), strict=True)
        return [
            Block(key, parent, self._copy(view), 1 + index * self._cost_per_block)
            for (key, parent, index), view in pairs
        ]

    def write(self, level: Level, blocks: list[Block]) -> list[BlockKey]:
        if self._codec and level.is_cold:
            blocks = [block._replace(data=self._codec.encode(block.data)) for block in blocks]
        return level.tier.write(blocks)

    def read(self, level: Level, keys: list[BlockKey], targets: list[memoryview]) -> int:
        if self._from_tiers is None:
            return self._decode(level, keys, targets)
        common = [memoryview(bytearray(self._size)) for _ in keys]
        count = self._decode(level, keys, common)
        for block, target in zip(common[:count], targets, strict=False):
            self._from_tiers.convert(block, target)
        return count

    def _copy(self, view: memoryview) -> bytes:
        if self._to_tiers:
            self._to_tiers.convert(view, common := memoryview(bytearray(self._size)))
            return bytes(common)
        return bytes(view)

    def _decode(self, level: Level, keys: list[BlockKey], targets: list[memoryview]) -> int:
        if not (self._codec and level.is_cold):
            return level.tier.read(keys, targets)
        encoded = [memoryview(bytearray(self._codec.size)) for _ in keys]
        count = level.tier.read(keys, encoded)
        for data, target in zip(encoded[:count], targets, strict=False):
            self._codec.decode(data, target)
        return count
