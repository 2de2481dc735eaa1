"""What a model asks for its parameters: by their Hugging Face names, with the shapes it expects."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cache, partial
from typing import Any, Protocol, Self

import numpy as np

from greenroom.kernels.backend import Backend, Packer
from greenroom.kernels.ops import GatedMlp, Matrix, Vector
from greenroom.kernels.weights import GROUP, Array, Dense, Packed, Weight
from greenroom.spec.errors import SetupError
from greenroom.spec.options import WorkerOptions
from greenroom.spec.parallel import Share
from greenroom.spec.sizes import ceil_div
from greenroom.workers.loading.shares import (
    Cut,
    ExpertReader,
    ExpertsElsewhere,
    Origin,
    Summand,
    VocabularyPart,
)

_CURE = "Check that the weights and the configuration belong to the same model."


class TensorSource(Protocol):
    def __contains__(self, name: Any, /) -> bool: ...
    def read(self, name: str) -> Weight: ...

    def census(self) -> Counter[str]:
        """How many weights there are in each format, of those that the model loads."""


def stored_name(source: Container[str], name: str) -> str:
    """A checkpoint that also reads images keeps its text model under a longer name."""
    names = (name, f"language_model.{name}", name.replace("model.", "model.language_model.", 1))
    return next((each for each in names if each in source), name)


def layer_number(name: str) -> int:
    return int(re.findall(r"layers\.(\d+)", name)[0])


class Weights:
    """`packed` may hold matrices from an earlier start, and gains those that are packed now.

    Without it, a matrix lasts only while it is used.

    A block that tensor-parallel ranks can divide reads its first matrices `by_outputs` and its last
    `by_inputs`. Any other is whole on every rank.
    """

    share = Share()
    _cut: Cut | None = None
    _quantization: str | None = None
    _adapt: Callable[[Matrix, Origin], Matrix] | None = None

    def __init__(
        self, source: TensorSource, backend: Backend, options: WorkerOptions, packed: dict[str, Packed] | None
    ) -> None:
        self.share = options.share
        self._source = source
        self._backend = backend
        self._packer = backend if isinstance(backend, Packer) else None
        self._dtype = options.dtype
        self._quantization = options.quantization
        self._packed = packed

    def __contains__(self, name: str) -> bool:
        return stored_name(self._source, name) in self._source

    def by_outputs(self, count: int, size: int = 1) -> Self:
        """Matrices from this view have the rank's part of `count` runs of `size` outputs, such as heads."""
        return self._cutting(count, size, of_inputs=False)

    def by_inputs(self, count: int, size: int) -> Self:
        return self._cutting(count, size, of_inputs=True)

    def for_mlp(self, inner: int) -> tuple[Self, Self]:
        """Both views, in whole groups, so that each rank quantises the weights as one worker would."""
        count = ceil_div(inner, GROUP)
        if count < self.share.layout.tensor:
            return self, self
        return self.by_outputs(count, GROUP), self.by_inputs(count, GROUP)

    def undivided(self) -> Self:
        whole = copy.copy(self)
        whole.share = Share()
        return whole

    def adapting(self, adapt: Callable[[Matrix, Origin], Matrix] | None) -> Self:
        """The model gets what `adapt` makes of each matrix that is rows of a linear layer, experts aside."""
        view = copy.copy(self)
        view._adapt = adapt
        return view

    def _cutting(self, count: int, size: int, of_inputs: bool) -> Self:
        if self.share.layout.tensor == 1:
            return self
        view, part = copy.copy(self), self.share.part(count)
        view._cut = Cut(slice(part.start * size, part.stop * size), of_inputs)
        return view

    def vocabulary(self, layer: str, tokens: int, width: int) -> Matrix:
        matrix = self.by_outputs(tokens).matrix(layer, tokens, width)
        return matrix if self.share.layout.tensor == 1 else VocabularyPart(matrix)

    def experts(self, block: str, count: int, read: ExpertReader) -> Sequence[GatedMlp]:
        if self.share.has_experts:
            return read(self.adapting(None), range(count))
        elsewhere = ExpertsElsewhere()
        elsewhere.layer = layer_number(block)
        return elsewhere

    def require(self, names: Iterable[str]) -> None:
        if missing := min((name for name in names if name not in self), default=None):
            raise SetupError(f"The checkpoint lacks the tensor {missing}.", _CURE)

    def array(self, name: str, shape: tuple[int, ...]) -> Array:
        """In 32-bit floats, for a model to rearrange and give to `as_vector` or `derived`."""
        return self._read(name, shape).to_float32()

    def as_vector(self, values: Array) -> Vector:
        return self._backend.vector(np.ascontiguousarray(values, np.float32).reshape(-1))

    def vector(self, name: str, size: int, offset: float = 0.0) -> Vector:
        values = self.array(name, (size,))[self._cut.own if self._cut else ...]
        return self.as_vector(values + offset if offset else values)

    def constant(self, value: float, size: int) -> Vector:
        return self.as_vector(np.full(size, value))

    def matrix(
        self, layer: str, outputs: int, inputs: int, *, bias: bool = False, exact: bool = False
    ) -> Matrix:
        name = f"{layer}.weight"
        offsets = self._read(f"{layer}.bias", (outputs,)).to_float32() if bias else None
        if exact:
            return self.exact_matrix(name, outputs, inputs, offsets)
        shape = (outputs, inputs)
        origin = self._origin(name, shape)
        return self._place(name, lambda: self._convert(self._own(self._read(name, shape))), offsets, origin)

    def exact_matrix(self, name: str, outputs: int, inputs: int, bias: Array | None = None) -> Matrix:
        """A matrix that is never quantised, for small ones that decide much, as a router does."""
        shape = (outputs, inputs)
        return self._place(name, lambda: self._read(name, shape), bias, self._origin(name, shape))

    def slices(
        self, name: str, shape: tuple[int, ...], indices: list[Any], bias: Array | None = None
    ) -> list[Matrix]:
        """Matrices that the checkpoint stacks in one tensor."""
        stack = cache(lambda: self._read(name, shape))

        def load(index: Any) -> Weight:
            return self._convert(self._own(stack().select(index)))

        return [
            self._place(
                f"{name}[{index}]",
                partial(load, index),
                None if bias is None else bias[index],
                self._origin(name, shape, index),
            )
            for index in indices
        ]

    def derived(
        self, name: str, shape: tuple[int, ...], parts: dict[str, Callable[[Array], Array]]
    ) -> list[Matrix]:
        """Matrices that each function cuts or turns out of one tensor. Their labels must differ."""
        whole = cache(lambda: self._read(name, shape))
        values = cache(lambda: whole().to_float32())

        def load(make: Callable[[Array], Array]) -> Weight:
            part = Dense("float32", np.ascontiguousarray(make(values())))
            return self._convert(part.convert(whole().format if isinstance(whole(), Dense) else "bfloat16"))

        return [self._place(f"{name}:{label}", partial(load, make)) for label, make in parts.items()]

    def _own(self, weight: Weight) -> Weight:
        is_quantized = not isinstance(weight, Dense) or self._will_quantize(weight)
        return self._cut.matrix(weight, in_groups=is_quantized) if self._cut else weight

    def _will_quantize(self, weight: Dense) -> bool:
        return bool(self._quantization) and weight.shape[-1] % GROUP == 0

    def _origin(self, name: str, shape: tuple[int, ...], rows: Any = ...) -> Origin | None:
        if not (self._adapt and name.endswith(".weight")):
            return None
        whole = Origin(name.removesuffix(".weight"), shape, np.arange(shape[0])[rows], slice(None))
        return self._cut.origin(whole) if self._cut else whole

    def _place(
        self, key: str, load: Callable[[], Weight], bias: Array | None = None, origin: Origin | None = None
    ) -> Matrix:
        cut = self._cut
        matrix = self._load(key, load, cut.bias(bias) if cut and bias is not None else bias)
        if self._adapt and origin:
            matrix = self._adapt(matrix, origin)
        return Summand(matrix) if cut and cut.of_inputs else matrix

    def _load(self, key: str, load: Callable[[], Weight], bias: Array | None) -> Matrix:
        if self._packer is None or self._packed is None:
            return self._backend.matrix(load(), bias)
        if key not in self._packed:
            self._packed[key] = self._packer.pack(load())
        return self._packer.bind(self._packed[key], bias)

    def _read(self, name: str, shape: tuple[int, ...]) -> Weight:
        self.require([name])
        weight = self._source.read(stored_name(self._source, name))
        if weight.shape != shape:
            raise SetupError(f"The tensor {name} has the shape {weight.shape}, not {shape}.", _CURE)
        return weight

    def _convert(self, weight: Weight) -> Weight:
        if not isinstance(weight, Dense):
            return weight
        if self._quantization and self._will_quantize(weight):
            return self._backend.quantize(weight, self._quantization)
        return weight.convert(self._dtype or weight.format)
