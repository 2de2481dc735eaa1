"""Rewrites a block for an engine with another layout or KV type, where `mixed_numerics` allows it."""

from greenroom.kv.codecs.block_values import any_layer_runs
from greenroom.spec.block_layout import BlockLayout, LayerLayout, head_bytes


def common_layout(layout: BlockLayout) -> BlockLayout:
    """That of an inexact block in a tier, whichever engine wrote it. A change needs a new inexact key."""
    layers = (
        LayerLayout(heads, dim, 2 * heads * layout.block_size * head_bytes(dim, "float16"))
        for heads, dim in _shapes(layout)
    )
    return BlockLayout("rows", "float16", layout.block_size, tuple(layers))


def _shapes(layout: BlockLayout) -> list[tuple[int, int]]:
    return [(layer.kv_heads, layer.head_dim) for layer in layout.layers]


class Converter:
    """Two threads may use it at once."""

    def __init__(self, source: BlockLayout, target: BlockLayout) -> None:
        if source.block_size != target.block_size or _shapes(source) != _shapes(target):
            raise ValueError("its blocks have another number of tokens, layers or heads")
        self._runs = None
        if source != target:
            self._runs = list(zip(any_layer_runs(source), any_layer_runs(target), strict=True))

    def convert(self, block: bytes | memoryview, target: memoryview) -> None:
        if self._runs is None:
            target[:] = block
            return
        for theirs, ours in self._runs:
            ours.write(theirs.read(block), target)
