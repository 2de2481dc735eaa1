"""Reads an adapter's tensors, and checks them against a model."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from greenroom.kernels.weights import NUMPY_TYPES, Array, Dense
from greenroom.spec.adapter import Adapter, read_tensor
from greenroom.spec.errors import SetupError
from greenroom.spec.safetensors_index import TensorInfo
from greenroom.workers.adapters.targets import module_key, why_not
from greenroom.workers.loading.safetensors import FLOAT_FORMATS

Shapes = Mapping[str, tuple[int, ...]]  # of the model's matrices that take adapters, by module key
_OTHER_BASE = "Use an adapter that was trained on this model, or merge it into its own with PEFT."


class Prepared(NamedTuple):
    """Plain arrays, which are good for any rank of the model that they were checked against."""

    id: str
    modules: dict[str, tuple[Array, Array]]  # A, and B times the scale, by module key


def prepare(adapter: Adapter, shapes: Shapes, max_rank: int, largest: float) -> Prepared:
    """`largest` is the greatest size of a value that the back end can hold."""
    if adapter.rank > max_rank:
        raise SetupError(
            f"The adapter {adapter.path} has the rank {adapter.rank}, and --max-lora-rank is {max_rank}.",
            f"Start the server with --max-lora-rank {adapter.rank}.",
        )
    keys = {name: _keys(adapter, name, shapes) for name in adapter.modules}
    read = cache(read_tensor)  # once, so that the id is that of the very bytes that are used

    def values(name: str, info: TensorInfo, scale: float) -> Array:
        format = FLOAT_FORMATS[info.dtype]
        stored = Dense(format, np.frombuffer(read(info), NUMPY_TYPES[format]).reshape(info.shape))
        with np.errstate(over="ignore", invalid="ignore"):
            scaled: Array = stored.to_float32() * np.float32(scale)
        if not np.abs(scaled).max() <= largest:
            raise SetupError(
                f"The adapter {adapter.path} has values in {name} that are not finite, or too large to hold.",
                "Its training may have diverged: use an earlier checkpoint.",
            )
        return scaled

    modules: dict[str, tuple[Array, Array]] = {}
    for name, module in adapter.modules.items():
        a, b = values(name, module.a, 1.0), values(name, module.b, module.scale)
        for key, rows in zip(keys[name], np.split(b, len(keys[name])), strict=True):
            if key in modules:
                raise SetupError(f"The adapter {adapter.path} changes {key} under two names.", _OTHER_BASE)
            modules[key] = a, rows
    return Prepared(adapter.content_id(read), modules)


def _keys(adapter: Adapter, name: str, shapes: Shapes) -> list[str]:
    """The model's modules among which this one's outputs are divided."""
    key, (a, b, _) = module_key(name) or "", adapter.modules[name]
    keys = [key]
    if key not in shapes and key.endswith(".gate_up_proj"):  # which transformers fuses as it loads
        keys = [key.replace("gate_up_proj", part) for part in ("gate_proj", "up_proj")]
    if not all(each in shapes for each in keys):
        raise SetupError(f"The adapter {adapter.path} changes {name}, but {why_not(name)}.", _OTHER_BASE)
    outputs, inputs = len(keys) * shapes[keys[0]][0], shapes[keys[0]][1]
    if (b.shape[0], a.shape[1]) != (outputs, inputs):
        raise SetupError(
            f"The adapter {adapter.path} is for another model: its {name} maps {a.shape[1]} values to "
            f"{b.shape[0]}, and this model's {inputs} to {outputs}.",
            _OTHER_BASE,
        )
    return keys
