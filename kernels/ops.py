"""The ops that models are written in.

A model sees neither the batch nor the cache. Its tensors have one row for each token of the step,
and the back end knows which token, position and blocks each row stands for. Tensors, matrices and
vectors are the back end's own objects, which a model only passes on.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from greenroom.kernels.weights import Array
from greenroom.spec.cache_shape import Store, Stripe, attention_store
from greenroom.spec.encoder_config import Pooling

if TYPE_CHECKING:
    from greenroom.kernels.draft_ops import DraftOps
    from greenroom.kernels.latent_ops import LatentOps
    from greenroom.kernels.lora_ops import LoraOps
    from greenroom.kernels.parallel_ops import ParallelOps
    from greenroom.kernels.recurrent_ops import RecurrentOps
    from greenroom.kernels.sparse_ops import SparseOps

Tensor = Any
Matrix = Any  # a linear map, with its bias if it has one
Vector = Any
Activation = Literal["gelu", "tanh"]
Scoring = Literal["softmax", "sigmoid", "sqrt_softplus"]
Gate = Literal["sigmoid", "silu"]


@dataclass(frozen=True)
class AttentionLayer:
    index: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # a query sees this many tokens, itself included
    stripe: tuple[int, int] | None = None  # the index and count of a Stripe, if it keeps just that
    # The rest are for drafting heads.
    first_key: int = 0  # positions before this are seen only by their own queries
    sees_ahead: bool = False  # a query also sees the later rows of its span
    is_anchored: bool = False  # its window begins where that of its span's first row does

    def __post_init__(self) -> None:
        assert self.first_key <= 1 or not self.sees_ahead  # so that every query sees one unbroken run

    @property
    def store(self) -> Store:
        store = attention_store(self.index, self.kv_heads, self.head_dim, self.window)
        return Stripe.of(store, *self.stripe) if self.stripe else store


class GatedMlp(NamedTuple):
    gate: Matrix
    up: Matrix
    down: Matrix


class Gating(NamedTuple):
    """g * sigmoid(slope * g + cubic * g³) * (u + shift), where the gate g is at most `limit`, as is |u|."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


SILU = Gating()
GELU_TANH = Gating(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


class Routing(NamedTuple):
    """A row goes to the `top_k` experts with the highest score + bias, and their scores weigh them."""

    top_k: int
    normalized: bool = True  # the weights of those chosen add up to 1
    scoring: Scoring = "softmax"  # of the logits. This one takes no bias and no groups
    bias: Vector | None = None
    # Only experts in the best `top_groups` runs may be chosen. A run counts as the sum of its best two.
    groups: int = 1
    top_groups: int = 1


class Ops(Protocol):
    @property
    def latent(self) -> "LatentOps": ...

    @property
    def recurrent(self) -> "RecurrentOps": ...

    @property
    def sparse(self) -> "SparseOps": ...

    @property
    def draft(self) -> "DraftOps": ...

    @property
    def parallel(self) -> "ParallelOps": ...

    @property
    def lora(self) -> "LoraOps": ...

    def embed(self, table: Matrix, scale: float = 1.0) -> Tensor:
        """scale * table[token], for each row's token."""

    def rotation(self, frequencies: Array, scale: float) -> Tensor:
        """scale * the cosines, then the sines, of each row's position * frequencies."""

    def rms_norm(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        """weight * x / sqrt(mean(x²) + epsilon). A weight narrower than x norms each head by itself."""

    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, epsilon: float) -> Tensor:
        """weight * (x - mean(x)) / sqrt(variance(x) + epsilon) + bias."""

    def linear(self, x: Tensor, matrix: Matrix, scale: float = 1.0, add_to: Tensor | None = None) -> Tensor:
        """add_to + scale * matrix(x)."""

    def linears(self, x: Tensor, matrices: Sequence[Matrix]) -> list[Tensor]:
        """matrix(x) for each matrix."""

    def activated(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        """activation(matrix(x))."""

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix, gating: Gating = SILU) -> Tensor:
        """gating(gate(x), up(x))."""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def gated(self, x: Tensor, gate: Tensor, function: Gate) -> Tensor:
        """x * function(gate). A gate of one column serves all."""

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotation: Tensor,
        layer: AttentionLayer,
        sinks: Vector | None = None,
    ) -> Tensor:
        """Rotates q and k, writes k and v to the cache, and attends causally to the cache.

        A rotation that is narrower than a head turns its first channels.
        All rows are written before any is read, so a row may see blocks that another sequence
        fills in the same step. A head's sink is one more score in its softmax, with no value.
        """

    def experts(
        self,
        x: Tensor,
        router_logits: Tensor,
        experts: Sequence[GatedMlp],
        routing: Routing,
        scale: float,
        add_to: Tensor | None,
        gating: Gating = SILU,
    ) -> Tensor:
        """add_to + scale * the weighed sum of the chosen experts' outputs."""

    def output_rows(self, x: Tensor) -> Tensor:
        """The rows that need logits."""

    # The rest are for encoders, whose steps hold whole sequences.

    def embed_places(self, x: Tensor, positions: Matrix, first_position: int, segments: Matrix) -> Tensor:
        """x + segments[1 in a pair's second text, else 0] + positions[first_position + position].

        A table of one segment serves both texts.
        """

    def bidirectional_attention(self, q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float) -> Tensor:
        """Each row attends to every row of its own sequence. Nothing is cached."""

    def pool(self, x: Tensor, pooling: Pooling) -> Tensor:
        """One row for each sequence."""
