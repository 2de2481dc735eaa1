"""The reader of each checkpoint format, imported only when it is needed."""

from collections.abc import Callable
from pkgutil import resolve_name

from greenroom.spec.checkpoint import Checkpoint
from greenroom.workers.loading.deepseek_tensors import DeepseekTensors
from greenroom.workers.loading.interleaved_experts import InterleavedExperts
from greenroom.workers.loading.weights import TensorSource

SOURCES = {
    "safetensors": "greenroom.workers.loading.safetensors:SafetensorsSource",
    "quantized": "greenroom.workers.loading.quantized:QuantizedSource",
    "gguf": "greenroom.workers.loading.gguf:GgufSource",
}


def open_source(checkpoint: Checkpoint) -> TensorSource:
    reader: Callable[[Checkpoint], TensorSource] = resolve_name(SOURCES[checkpoint.format])
    if checkpoint.config.family == "deepseek_v4":
        return DeepseekTensors(checkpoint, reader)
    source = reader(checkpoint)
    return InterleavedExperts(source, checkpoint.tensors) if checkpoint.config.family == "gpt_oss" else source
