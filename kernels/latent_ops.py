"""The ops of attention in which all heads share one cached vector, an entry, as both key and value.

A row sees an entry once all the tokens that it stands for are at or before the row's position.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from greenroom.kernels.ops import Matrix, Tensor, Vector
from greenroom.kernels.weights import Array
from greenroom.spec.cache_shape import Store

SHUT = -1e4  # a router's logit whose score is 0


class Turning(NamedTuple):
    """RoPE on each head's channels from `first` on, as many as the rotation is wide."""

    rotation: Tensor
    first: int
    interleaved: bool  # neighbours turn together, and not the two halves


class PartNorm(NamedTuple):
    """An RMS norm of the first channels, as many as the weight has."""

    weight: Vector
    epsilon: float


@dataclass(frozen=True)
class LatentLayer:
    heads: int
    scale: float
    lasting: Store | None  # of the whole sequence
    recent: Store | None = None  # of the tokens within its reach
    # Tokens before this are seen only by their own queries. It does not touch what a selection lists.
    first_key: int = 0


class Compression(NamedTuple):
    """What the tokens of a group have written, in 32-bit floats."""

    values: Store
    gates: Store
    every: int
    overlaps: bool  # it pools the first halves of the group before with its own second halves

    @property
    def width(self) -> int:
        return self.values.width // (1 + self.overlaps)


class Mixing(NamedTuple):
    """Turns z = scales * logits + biases into weights for n streams. There may be just the first n.

    n for reading: sigmoid(z) + epsilon
    n for writing: 2 * sigmoid(z)
    n² for carrying: each row's softmax(z) + epsilon, whose columns and rows are then divided in turn by
    their sum + epsilon, which is Sinkhorn's way to a matrix that neither grows nor shrinks the streams
    """

    streams: int
    scales: Vector
    biases: Vector
    epsilon: float
    iterations: int


class LatentOps(Protocol):
    def turn(self, x: Tensor, heads: int, turning: Turning, backwards: bool = False) -> Tensor: ...

    def by_head(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        """Cuts x into equal parts, and maps each with its own matrix."""

    def write(
        self, store: Store, x: Tensor, turning: Turning | None = None, norm: PartNorm | None = None
    ) -> None:
        """Each row that is the last of an entry's tokens becomes that entry, normed and then turned."""

    def select(self, queries: Tensor, weights: Tensor, store: Store, count: int) -> Tensor:
        """The `count` entries with the highest Σ over heads of weight * max(0, query · entry), for `attend`.

        Ties go to the earliest. They are listed in their own order, so choosing all changes no bit.
        """

    def attend(
        self,
        queries: Tensor,
        layer: LatentLayer,
        rest: Tensor | None = None,
        selection: Tensor | None = None,
        sinks: Vector | None = None,
    ) -> Tensor:
        """One softmax for each head, over the recent entries and the lasting ones, or those selected.

        A head of `queries` meets an entry's first channels, which are its value too. One of `rest` meets
        the others. A head's sink is one more score, with no value.
        """

    # The next two give something only in the rows that end a group of `every` tokens.

    def group_rotation(self, frequencies: Array, scale: float, every: int) -> Tensor:
        """The rotation of the group's first position."""

    def compress(self, compression: Compression, bias: Vector) -> Tensor:
        """Σ over the group's tokens of softmax(gate + bias[place in the group]) * value, in each channel."""

    # In the rest, a row of `streams` is several residual streams side by side.

    def repeat(self, x: Tensor, count: int) -> Tensor: ...

    def mixing(self, logits: Tensor, how: Mixing) -> Tensor: ...

    def read_streams(self, streams: Tensor, weights: Tensor, count: int) -> Tensor:
        """Σ over i of reading[i] * stream i, with the weights that `mixing` gave."""

    def write_streams(self, streams: Tensor, weights: Tensor, branch: Tensor) -> Tensor:
        """Stream j becomes writing[j] * branch + Σ over i of carrying[i][j] * stream i."""

    def by_token(self, router_logits: Tensor, table: Array) -> Tensor:
        """Each logit becomes SHUT, except those of the experts in table[token]."""
