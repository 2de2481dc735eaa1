"""Each op as its definition, computed at once in 32-bit floats."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from greenroom.kernels.backend import Span
from greenroom.kernels.ops import SILU, Activation, AttentionLayer, Gate, GatedMlp, Gating, Routing
from greenroom.kernels.reference.cache import ReferenceCache
from greenroom.kernels.reference.draft import ReferenceDraftOps
from greenroom.kernels.reference.latent import ReferenceLatentOps
from greenroom.kernels.reference.lora import ReferenceLoraOps
from greenroom.kernels.reference.parallel import ReferenceParallelOps
from greenroom.kernels.reference.recurrent import ReferenceRecurrentOps
from greenroom.kernels.reference.routing import route
from greenroom.kernels.reference.sparse import ReferenceSparseOps, Votes
from greenroom.kernels.weights import Array
from greenroom.spec.encoder_config import Pooling

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {"gelu": functional.gelu, "tanh": torch.tanh}
_POOLINGS: dict[Pooling, Callable[[Tensor], Tensor]] = {
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.amax(0),
}


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class ReferenceOps:
    """The ops of one step. The cache and the votes outlive it."""

    def __init__(
        self, spans: list[Span], cache: ReferenceCache, tick: Callable[[], None], votes: Votes
    ) -> None:
        self._votes = votes
        self.spans = spans
        self.cache = cache
        self.tick = tick
        self.counts = [count for _, _, count, _ in spans]

    @property
    def latent(self) -> ReferenceLatentOps:
        return ReferenceLatentOps(self)

    @property
    def recurrent(self) -> ReferenceRecurrentOps:
        return ReferenceRecurrentOps(self)

    @property
    def sparse(self) -> ReferenceSparseOps:
        return ReferenceSparseOps(self, self._votes)

    @property
    def draft(self) -> ReferenceDraftOps:
        return ReferenceDraftOps(self)

    @property
    def parallel(self) -> ReferenceParallelOps:
        return ReferenceParallelOps(self)

    @property
    def lora(self) -> ReferenceLoraOps:
        return ReferenceLoraOps(self)

    def tokens(self) -> list[int]:
        return [token for state, at, count, _ in self.spans for token in state.tokens[at : at + count]]

    def embed(self, table: Linear, scale: float = 1.0) -> Tensor:
        return table.weight[self.tokens()] * scale

    def rotation(self, frequencies: Array, scale: float) -> Tensor:
        positions = torch.cat([torch.arange(start, start + count) for _, start, count, _ in self.spans])
        angles = positions[:, None].float() * torch.from_numpy(frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        heads = torch.unflatten(x, -1, (x.shape[-1] // len(weight), len(weight)))
        return (heads * (heads.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight).flatten(-2)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, epsilon)

    def linear(self, x: Tensor, matrix: Linear, scale: float = 1.0, add_to: Tensor | None = None) -> Tensor:
        self.tick()
        y = functional.linear(x, matrix.weight, matrix.bias) * scale
        return y if add_to is None else add_to + y

    def linears(self, x: Tensor, matrices: Sequence[Linear]) -> list[Tensor]:
        return [self.linear(x, matrix) for matrix in matrices]

    def activated(self, x: Tensor, matrix: Linear, activation: Activation) -> Tensor:
        return _ACTIVATIONS[activation](self.linear(x, matrix))

    def swiglu(self, x: Tensor, gate: Linear, up: Linear, gating: Gating = SILU) -> Tensor:
        return self.apply_gating(self.linear(x, gate), self.linear(x, up), gating)

    def apply_gating(self, gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
        slope, cubic, limit, shift = gating
        g, u = gate.clamp(max=limit), up.clamp(-limit, limit)
        return g * (g * (slope + cubic * g * g)).sigmoid() * (u + shift)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def gated(self, x: Tensor, gate: Tensor, function: Gate) -> Tensor:
        return x * (functional.silu(gate) if function == "silu" else gate.sigmoid())

    def by_span(self, x: Tensor) -> Iterator[tuple[Span, Tensor]]:
        return zip(self.spans, torch.split(x, self.counts), strict=True)

    def rotated(self, x: Tensor, rotation: Tensor, head_dim: int) -> Tensor:
        return _rotate(torch.unflatten(x, -1, (-1, head_dim)), rotation)

    def write(self, q: Tensor, k: Tensor, v: Tensor, rotation: Tensor, layer: AttentionLayer) -> Tensor:
        """The first half of attention. Returns the rotated queries, by head."""
        q, k = (self.rotated(x, rotation, layer.head_dim) for x in (q, k))
        for (state, start, _, _), new in self.by_span(torch.cat([k, v.reshape(k.shape)], dim=1)):
            self.cache.write_rows(layer.store, state, start, new)
        return q

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotation: Tensor,
        layer: AttentionLayer,
        sinks: Tensor | None = None,
    ) -> Tensor:
        q, outputs = self.write(q, k, v, rotation, layer), []
        for (state, start, count, _), queries in self.by_span(q):
            self.tick()
            first = max(0, start + 1 - layer.window) if layer.window else 0
            own = self.cache.read(layer.store, state, first, start + count)
            keys, values = own.repeat_interleave(layer.heads // layer.kv_heads, dim=1).chunk(2, dim=1)
            hidden = _hidden(layer, torch.arange(start, start + count), torch.arange(first, start + count))
            scores = torch.einsum("qhd,khd->hqk", queries, keys) * layer.scale
            scores = scores.masked_fill(hidden, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(queries), 1)], dim=-1)
            weights = scores.softmax(-1)[..., : len(own)]
            outputs.append(torch.einsum("hqk,khd->qhd", weights, values).flatten(1))
        return torch.cat(outputs)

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
        chosen, weights = route(router_logits, routing)
        total = torch.zeros_like(x)
        for index in sorted(set(chosen.flatten().tolist())):
            rows, ranks = (chosen == index).nonzero(as_tuple=True)
            gate, up, down = experts[index]
            output = self.linear(self.swiglu(x[rows], gate, up, gating), down)
            total[rows] += output * weights[rows, ranks, None]
        return scale * total if add_to is None else add_to + scale * total

    def output_rows(self, x: Tensor) -> Tensor:
        chunks = zip(torch.split(x, self.counts), self.spans, strict=True)
        return torch.cat([chunk[count - outputs :] for chunk, (_, _, count, outputs) in chunks])

    def embed_places(self, x: Tensor, positions: Linear, first_position: int, segments: Linear) -> Tensor:
        places = []
        for state, _, count, _ in self.spans:
            segment = torch.zeros(count, dtype=torch.long)
            if state.second_segment is not None and len(segments.weight) > 1:
                segment[state.second_segment :] = 1
            places.append(
                segments.weight[segment] + positions.weight[first_position : first_position + count]
            )
        return x + torch.cat(places)

    def bidirectional_attention(self, q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float) -> Tensor:
        by_sequence = (torch.split(torch.unflatten(x, -1, (heads, -1)), self.counts) for x in (q, k, v))
        outputs = []
        for queries, keys, values in zip(*by_sequence, strict=True):
            self.tick()
            weights = (torch.einsum("qhd,khd->hqk", queries, keys) * scale).softmax(-1)
            outputs.append(torch.einsum("hqk,khd->qhd", weights, values).flatten(1))
        return torch.cat(outputs)

    def pool(self, x: Tensor, pooling: Pooling) -> Tensor:
        return torch.stack([_POOLINGS[pooling](rows) for rows in torch.split(x, self.counts)])


def _hidden(layer: AttentionLayer, queries: Tensor, keys: Tensor) -> Tensor:
    """[query][key], from the positions of a span and of the keys up to its end."""
    queries = queries[:, None]
    hidden = (keys < layer.first_key) & (keys != queries)
    if not layer.sees_ahead:
        hidden |= keys > queries
    if layer.window:
        hidden |= keys <= (queries[0] if layer.is_anchored else queries) - layer.window
    return hidden


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    first, second, rest = heads.tensor_split([cos.shape[-1], rotation.shape[-1]], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
