"""Each op as its definition, computed at once in 32-bit floats."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from greenroom.kernels.backend import Capacity, Span
from greenroom.kernels.ops import Activation, AttentionLayer, GatedMlp
from greenroom.kernels.reference.cache import empty_cache, narrow, widen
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
    """The ops of one step. `caches` outlives it, and holds each layer's keys and values."""

    def __init__(
        self, spans: list[Span], capacity: Capacity, caches: dict[int, Tensor], tick: Callable[[], None]
    ) -> None:
        self._spans = spans
        self._capacity = capacity
        self._caches = caches
        self._tick = tick
        self._counts = [count for _, _, count, _ in spans]

    def embed(self, table: Linear, scale: float = 1.0) -> Tensor:
        ids = [
            token for state, start, count, _ in self._spans for token in state.tokens[start : start + count]
        ]
        return table.weight[ids] * scale

    def rotation(self, frequencies: Array, scale: float) -> Tensor:
        positions = torch.cat([torch.arange(start, start + count) for _, start, count, _ in self._spans])
        angles = positions[:, None].float() * torch.from_numpy(frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        heads = torch.unflatten(x, -1, (x.shape[-1] // len(weight), len(weight)))
        return (heads * (heads.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight).flatten(-2)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, epsilon)

    def linear(self, x: Tensor, matrix: Linear, scale: float = 1.0, add_to: Tensor | None = None) -> Tensor:
        self._tick()
        y = functional.linear(x, matrix.weight, matrix.bias) * scale
        return y if add_to is None else add_to + y

    def linears(self, x: Tensor, matrices: Sequence[Linear]) -> list[Tensor]:
        return [self.linear(x, matrix) for matrix in matrices]

    def activated(self, x: Tensor, matrix: Linear, activation: Activation) -> Tensor:
        return _ACTIVATIONS[activation](self.linear(x, matrix))

    def swiglu(self, x: Tensor, gate: Linear, up: Linear) -> Tensor:
        return functional.silu(self.linear(x, gate)) * self.linear(x, up)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotation: Tensor,
        layer: AttentionLayer,
        sinks: Tensor | None = None,
    ) -> Tensor:
        q, k, v = (torch.unflatten(x, -1, (-1, layer.head_dim)) for x in (q, k, v))
        q, k = _rotate(q, rotation), _rotate(k, rotation)
        cache = self._cache_of(layer)
        slots = [self._slots(span, layer.cache_group) for span in self._spans]
        new_slots = torch.cat([own[-count:] for own, count in zip(slots, self._counts, strict=True)])
        cache[new_slots] = narrow(torch.stack([k, v], dim=1), cache.dtype)
        outputs = []
        for queries, own in zip(torch.split(q, self._counts), slots, strict=True):
            self._tick()
            keys, values = widen(cache[own]).repeat_interleave(layer.heads // layer.kv_heads, dim=2).unbind(1)
            positions = torch.arange(len(own))
            distance = positions[-len(queries) :, None] - positions
            hidden = (distance < 0) | (distance >= (layer.window or len(own)))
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
        top_k: int,
        scale: float,
        add_to: Tensor,
    ) -> Tensor:
        chosen = router_logits.argsort(dim=-1, descending=True, stable=True)[:, :top_k]
        weights = router_logits.gather(-1, chosen).softmax(-1)
        total = torch.zeros_like(add_to)
        for index in sorted(set(chosen.flatten().tolist())):
            rows, ranks = (chosen == index).nonzero(as_tuple=True)
            gate, up, down = experts[index]
            total[rows] += self.linear(self.swiglu(x[rows], gate, up), down) * weights[rows, ranks, None]
        return add_to + scale * total

    def output_rows(self, x: Tensor) -> Tensor:
        chunks = zip(torch.split(x, self._counts), self._spans, strict=True)
        return torch.cat([chunk[count - outputs :] for chunk, (_, _, count, outputs) in chunks])

    def embed_places(self, x: Tensor, positions: Linear, first_position: int, segments: Linear) -> Tensor:
        places = []
        for state, _, count, _ in self._spans:
            segment = torch.zeros(count, dtype=torch.long)
            if state.second_segment is not None and len(segments.weight) > 1:
                segment[state.second_segment :] = 1
            places.append(
                segments.weight[segment] + positions.weight[first_position : first_position + count]
            )
        return x + torch.cat(places)

    def bidirectional_attention(self, q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float) -> Tensor:
        by_sequence = (torch.split(torch.unflatten(x, -1, (heads, -1)), self._counts) for x in (q, k, v))
        outputs = []
        for queries, keys, values in zip(*by_sequence, strict=True):
            self._tick()
            weights = (torch.einsum("qhd,khd->hqk", queries, keys) * scale).softmax(-1)
            outputs.append(torch.einsum("hqk,khd->qhd", weights, values).flatten(1))
        return torch.cat(outputs)

    def pool(self, x: Tensor, pooling: Pooling) -> Tensor:
        return torch.stack([_POOLINGS[pooling](rows) for rows in torch.split(x, self._counts)])

    def _cache_of(self, layer: AttentionLayer) -> Tensor:
        if layer.index not in self._caches:
            capacity = self._capacity
            shape = (capacity.num_blocks * capacity.block_size, 2, layer.kv_heads, layer.head_dim)
            self._caches[layer.index] = empty_cache(shape, capacity.kv_dtype)
        return self._caches[layer.index]

    def _slots(self, span: Span, group: int) -> Tensor:
        """Where the cache holds each of the sequence's tokens so far."""
        state, start, count, _ = span
        positions, size = torch.arange(start + count), self._capacity.block_size
        return torch.tensor(state.block_tables[group].tolist())[positions // size] * size + positions % size


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
