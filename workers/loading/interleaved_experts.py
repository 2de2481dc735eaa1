"""gpt-oss's stacks of experts, shown as the separate matrices that other checkpoints hold.

A layer has two stacks, and in `gate_up_proj` the outputs alternate between the gate and the up projection.
In floats a stack is [expert][input][output]. In MXFP4 it is [expert][output][group of 32 inputs], with
16 bytes of codes in `<stack>_blocks` and an exponent in `<stack>_scales`.
"""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from greenroom.kernels.weights import GROUP, Dense, Quantized, Weight
from greenroom.spec.errors import SetupError
from greenroom.spec.safetensors_index import TensorInfo
from greenroom.workers.loading.quantized_layer import StoredLayer
from greenroom.workers.loading.quantized_layouts import bit_fields, powers_of_two
from greenroom.workers.loading.safetensors import map_array
from greenroom.workers.loading.weights import TensorSource

_SEPARATE = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")
_OUTPUTS = {"gate": slice(0, None, 2), "up": slice(1, None, 2), "down": slice(None)}


class _Cut(NamedTuple):
    tensor: str
    expert: int
    outputs: slice


class InterleavedExperts:
    def __init__(self, source: TensorSource, tensors: dict[str, TensorInfo]) -> None:
        self._source = source
        self._tensors = tensors

    def __contains__(self, name: str) -> bool:
        return name in self._source or self._find(name) is not None

    def census(self) -> Counter[str]:
        blocks = (info for name, info in self._tensors.items() if name.endswith("_proj_blocks"))
        return self._source.census() + Counter(mxfp4=sum(2 * info.elements for info in blocks))

    def read(self, name: str) -> Weight:
        if (cut := self._find(name)) is None:
            return self._source.read(name)
        if cut.tensor.endswith("_blocks"):
            return self._four_bits(cut)
        stack = self._source.read(cut.tensor)
        assert isinstance(stack, Dense)
        return Dense(stack.format, np.ascontiguousarray(stack.values[cut.expert].T[cut.outputs]))

    def _find(self, name: str) -> _Cut | None:
        if not (match := _SEPARATE.fullmatch(name)):
            return None
        block, expert, part, kind = match.groups()
        stack = f"{block}.down_proj" if part == "down" else f"{block}.gate_up_proj"
        for tensor in [f"{stack}_bias"] if kind == "bias" else [stack, f"{stack}_blocks"]:
            info = self._tensors.get(tensor)
            if info and len(info.shape) > 1 and int(expert) < info.shape[0]:
                return _Cut(tensor, int(expert), _OUTPUTS[part])
        return None

    def _four_bits(self, cut: _Cut) -> Quantized:
        scales_name = f"{cut.tensor.removesuffix('_blocks')}_scales"
        blocks, exponents = self._tensors[cut.tensor], self._tensors.get(scales_name)
        damaged = SetupError(
            f"The tensors {cut.tensor} and {scales_name} are not MXFP4.", "Download them again."
        )
        if exponents is None or blocks.dtype != "U8" or len(blocks.shape) != 4 or not blocks.elements:
            raise damaged
        if blocks.shape != (*exponents.shape, GROUP // 2):
            raise damaged
        pairs = map_array(cut.tensor, blocks, np.uint8)[cut.expert, cut.outputs]
        scales = powers_of_two(map_array(scales_name, exponents, np.uint8)[cut.expert, cut.outputs])
        if not np.isfinite(scales).all():
            raise damaged
        shape = (len(scales), scales.shape[1] * GROUP)
        # The kernels' levels are twice the codes' values.
        layer = StoredLayer(
            "mxfp4", shape, (1, GROUP), lambda: bit_fields(pairs, 4).reshape(shape), scales, multiplier=0.5
        )
        return layer.to_quantized()
