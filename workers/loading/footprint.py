"""What a checkpoint's weights become under the options, known before any is read."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from greenroom.spec.block_layout import FLOAT_BYTES
from greenroom.spec.options import WorkerOptions


class Footprint(NamedTuple):
    weight_bytes: int
    main_format: str
    activation_dtype: str
    default_kv_dtype: str


def footprint(
    stored: Counter[str], options: WorkerOptions, bytes_per_weight: Callable[[str], float], on_gpu: bool
) -> Footprint:
    """`stored` counts the weights in each format."""
    wanted = options.quantization or options.dtype
    loaded: Counter[str] = Counter()
    for format, count in stored.items():
        loaded[wanted if wanted and format in FLOAT_BYTES else format] += count
    size = int(sum(count * bytes_per_weight(format) for format, count in loaded.items()))
    main = loaded.most_common(1)[0][0] if loaded else "float32"
    if not on_gpu:
        return Footprint(size, main, "float32", "float32" if main == "float32" else "float16")
    # Beside quantised weights, only a model that was made in float16 is known to fit its range.
    beside_codes = options.dtype or ("float16" if stored["float16"] > stored["bfloat16"] else "bfloat16")
    activations = main if main in FLOAT_BYTES else beside_codes
    return Footprint(size, main, activations, activations)
