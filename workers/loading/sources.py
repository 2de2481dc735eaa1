"""The reader of each checkpoint format, imported only when it is needed."""

from importlib import import_module

from greenroom.spec.checkpoint import Checkpoint
from greenroom.workers.loading.weights import TensorSource

SOURCES = {
    "safetensors": "greenroom.workers.loading.safetensors:SafetensorsSource",
    "quantized": "greenroom.workers.loading.quantized:QuantizedSource",
    "gguf": "greenroom.workers.loading.gguf:GgufSource",
}


def open_source(checkpoint: Checkpoint) -> TensorSource:
    module, _, name = SOURCES[checkpoint.format].partition(":")
    source: TensorSource = getattr(import_module(module), name)(checkpoint)
    return source
