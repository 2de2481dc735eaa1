"""What a model gets for weights that are not all in this process. workers/parallel/ops.py reads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from greenroom.kernels.ops import GatedMlp, Matrix
from greenroom.kernels.weights import CODE_FORMATS, GROUP, Array, Dense, Weight
from greenroom.spec.errors import SetupError

if TYPE_CHECKING:
    from greenroom.workers.loading.weights import Weights

ExpertReader = Callable[["Weights", Sequence[int]], list[GatedMlp]]  # of some of one layer's experts


@dataclass(frozen=True)
class Summand:
    """Some of a matrix's inputs. The ranks' products add up to the whole one's."""

    matrix: Matrix


@dataclass(frozen=True)
class VocabularyPart:
    """The rank's rows of an embedding or an LM head."""

    matrix: Matrix


class ExpertsElsewhere(tuple[GatedMlp, ...]):
    """None of a layer's experts."""

    layer: int


class Origin(NamedTuple):
    """Where in one of the model's linear layers a matrix is from."""

    module: str
    shape: tuple[int, ...]  # of the whole layer
    rows: Array
    columns: slice


class Cut(NamedTuple):
    """The outputs, or the inputs, that a rank has of a matrix."""

    own: slice
    of_inputs: bool

    def matrix(self, weight: Weight, in_groups: bool) -> Weight:
        if not self.of_inputs:
            return weight.select(self.own)
        if in_groups and (self.own.start % GROUP or self.own.stop % GROUP):
            raise SetupError(
                f"A rank's heads would split the groups of {GROUP} in which the weights are quantised.",
                "Choose a smaller tensor-parallel size, or weights that are not quantised.",
            )
        if isinstance(weight, Dense):
            return weight.select((slice(None), self.own))
        span = CODE_FORMATS[weight.format].span
        spans = slice(self.own.start // span, self.own.stop // span)
        minimums = None if weight.minimums is None else weight.minimums[:, spans]
        return replace(
            weight, codes=weight.codes[:, self.own], scales=weight.scales[:, spans], minimums=minimums
        )

    def origin(self, whole: Origin) -> Origin:
        return (
            whole._replace(columns=self.own) if self.of_inputs else whole._replace(rows=whole.rows[self.own])
        )

    def bias(self, values: Array) -> Array | None:
        """Of several summands, the first has it."""
        if self.of_inputs:
            return None if self.own.start else values
        return values[self.own]
