"""Tensors of a safetensors checkpoint that was quantised by another tool."""

import math
from collections import Counter

from greenroom.kernels.weights import Weight
from greenroom.spec.checkpoint import Checkpoint
from greenroom.workers.loading.quantized_layouts import LayerReader
from greenroom.workers.loading.safetensors import FLOAT_FORMATS, SafetensorsSource


class QuantizedSource(SafetensorsSource):
    """Shows the tensors of each quantised layer as one `<layer>.weight`. The rest are read as they are."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.quantization is not None
        super().__init__(checkpoint)
        self._layers: dict[str, LayerReader] = {}
        for name, info in checkpoint.tensors.items():
            layer, _, part = name.rpartition(".")
            is_narrow = part == "weight" and info.dtype not in FLOAT_FORMATS
            if (is_narrow or part in ("qweight", "weight_packed")) and name not in self._unused:
                self._layers[f"{layer}.weight"] = LayerReader(
                    layer, checkpoint.tensors, checkpoint.quantization
                )

    def __contains__(self, name: str) -> bool:
        return name in self._layers or super().__contains__(name)

    def census(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for reader in self._layers.values():
            layer = reader.read()
            counts[layer.format] += math.prod(layer.shape)
        for name, info in self._tensors.items():
            # A quantised layer's scales are counted with its codes.
            is_counted = f"{name.rpartition('.')[0]}.weight" in self._layers
            if info.dtype in FLOAT_FORMATS and not is_counted and name not in self._unused:
                counts[FLOAT_FORMATS[info.dtype]] += info.elements
        return counts

    def read(self, name: str) -> Weight:
        return self._layers[name].read().to_quantized() if name in self._layers else super().read(name)
