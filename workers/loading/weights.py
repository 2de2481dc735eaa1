"""What a model asks for its parameters: by their Hugging Face names, with the shapes it expects."""

from collections import Counter
from typing import Any, Protocol

from greenroom.kernels.backend import Backend
from greenroom.kernels.ops import Matrix, Vector
from greenroom.kernels.weights import GROUP, Dense, Weight
from greenroom.spec.errors import SetupError


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool: ...
    def read(self, name: str) -> Weight: ...

    def census(self) -> Counter[str]:
        """How many weights there are in each format."""


class Weights:
    def __init__(
        self, source: TensorSource, backend: Backend, dtype: str | None, quantization: str | None
    ) -> None:
        self._source = source
        self._backend = backend
        self._dtype = dtype
        self._quantization = quantization

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def vector(self, name: str, size: int) -> Vector:
        return self._backend.vector(self._read(name, (size,)).to_float32())

    def matrix(self, layer: str, outputs: int, inputs: int, *, bias: bool = False) -> Matrix:
        offsets = self._read(f"{layer}.bias", (outputs,)).to_float32() if bias else None
        return self._backend.matrix(self._convert(self._read(f"{layer}.weight", (outputs, inputs))), offsets)

    def exact_matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        """A matrix that is never quantised, for small ones that decide much, as a router does."""
        return self._backend.matrix(self._read(name, (outputs, inputs)))

    def slices(self, name: str, shape: tuple[int, ...], indices: list[Any]) -> list[Matrix]:
        """Matrices that the checkpoint stacks in one tensor."""
        stack = self._read(name, shape)
        return [self._backend.matrix(self._convert(stack.select(index))) for index in indices]

    def _read(self, name: str, shape: tuple[int, ...]) -> Weight:
        cure = "Check that the weights and the configuration belong to the same model."
        if name not in self._source:
            raise SetupError(f"The checkpoint lacks the tensor {name}.", cure)
        weight = self._source.read(name)
        if weight.shape != shape:
            raise SetupError(f"The tensor {name} has the shape {weight.shape}, not {shape}.", cure)
        return weight

    def _convert(self, weight: Weight) -> Weight:
        if not isinstance(weight, Dense):
            return weight
        if self._quantization and weight.shape[-1] % GROUP == 0:
            return self._backend.quantize(weight, self._quantization)
        return weight.convert(self._dtype or weight.format)
