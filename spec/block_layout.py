"""What a KV block's bytes are, once it has left its device: each layer's part in turn.

Within a layer, a head's channels are padded to a multiple of 16, and the padding may hold anything.
For a cache of floats the order is:

    "pages"   [16 tokens' page][head]: keys [channel][token], then values [token][channel]
    "rows"    [keys, values][head][token][channel]

"fp8" is such a float: E4M3, with no scale. In "int8", a number is a signed code times a float32 scale,
which is 1/127 of the largest size in that token's key, or value, of that head. Scales follow their codes:

    "pages"   [16 tokens' page][head]: keys [channel][token], scales [token],
                                       then values [token][channel], scales [token]
    "rows"    [keys, values][head]: codes [token][channel], scales [token]

A model that keeps anything else, or has several cache groups, has opaque blocks: one "layer" of no heads.
"""

from typing import Literal

import msgspec

from greenroom.spec.sizes import round_up

FLOAT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
KV_BYTES = FLOAT_BYTES | {"fp8": 1, "int8": 1}
KV_SCALE_BYTES = {"int8": 4}  # beside each token's key, and its value, in each head
PAGE_TOKENS = 16  # a block is a whole number of these

Order = Literal["pages", "rows"]  # the CPU's, or a GPU's


class LayerLayout(msgspec.Struct, frozen=True, array_like=True):
    kv_heads: int
    head_dim: int
    size: int  # bytes


class BlockLayout(msgspec.Struct, frozen=True, array_like=True):
    order: Order
    dtype: str
    block_size: int
    layers: tuple[LayerLayout, ...]

    @property
    def size(self) -> int:
        return sum(layer.size for layer in self.layers)

    @property
    def is_opaque(self) -> bool:
        return not all(layer.kv_heads for layer in self.layers)


def head_bytes(head_dim: int, kv_dtype: str) -> int:
    """Of one token's key, or its value, in one head."""
    return round_up(head_dim, PAGE_TOKENS) * KV_BYTES[kv_dtype] + KV_SCALE_BYTES.get(kv_dtype, 0)
