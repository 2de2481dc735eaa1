"""The latent ops as their definitions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from greenroom.kernels.backend import Span
from greenroom.kernels.latent_ops import SHUT, Compression, LatentLayer, Mixing, PartNorm, Turning
from greenroom.kernels.weights import Array
from greenroom.spec.cache_shape import Store

if TYPE_CHECKING:
    from greenroom.kernels.reference.ops import Linear, ReferenceOps


class ReferenceLatentOps:
    def __init__(self, ops: "ReferenceOps") -> None:
        self._ops = ops

    def turn(self, x: Tensor, heads: int, turning: Turning, backwards: bool = False) -> Tensor:
        cos, sin = turning.rotation[:, None].chunk(2, dim=-1)
        sin, pairs = -sin if backwards else sin, torch.arange(cos.shape[-1])
        first = turning.first + (2 * pairs if turning.interleaved else pairs)
        second = first + (1 if turning.interleaved else len(pairs))
        turned = _heads(x, heads).clone()
        a, b = turned[..., first], turned[..., second]
        turned[..., first], turned[..., second] = a * cos - b * sin, b * cos + a * sin
        return turned.flatten(1)

    def by_head(self, x: Tensor, matrices: Sequence["Linear"]) -> Tensor:
        return torch.cat(list(map(self._ops.linear, x.chunk(len(matrices), dim=-1), matrices)), dim=-1)

    def write(
        self, store: Store, x: Tensor, turning: Turning | None = None, norm: PartNorm | None = None
    ) -> None:
        if norm:
            size = len(norm.weight)
            x = torch.cat([self._ops.rms_norm(x[:, :size], *norm), x[:, size:]], dim=-1)
        if turning:
            x = self.turn(x, 1, turning)
        for (state, start, _, _), rows in self._ops.by_span(x):
            self._ops.cache.write_rows(store, state, start, rows[:, None])

    def select(self, queries: Tensor, weights: Tensor, store: Store, count: int) -> Tensor:
        heads, chosen = _heads(queries, weights.shape[1]), []
        for span, rows in self._ops.by_span(torch.arange(len(heads))):
            entries, visible = self._read(store, span)
            scores = (weights[rows, :, None] * (heads[rows] @ entries.T).relu()).sum(1)
            order = scores.masked_fill(~visible, -torch.inf).argsort(dim=-1, descending=True, stable=True)
            chosen.append(torch.nn.functional.pad(order[:, :count], (0, max(0, count - len(entries)))))
        return torch.cat(chosen)

    def attend(
        self,
        queries: Tensor,
        layer: LatentLayer,
        rest: Tensor | None = None,
        selection: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        heads = torch.cat([_heads(x, layer.heads) for x in (queries, rest) if x is not None], dim=-1)
        outputs = []
        for span, rows in self._ops.by_span(torch.arange(len(heads))):
            self._ops.tick()
            first_keys = (layer.first_key, layer.first_key if selection is None else 0)
            stores = zip((layer.recent, layer.lasting), first_keys, strict=True)
            sources = [self._read(store, span, first_key) for store, first_key in stores if store]
            if selection is not None and (visible := sources[-1][1]).numel():
                visible &= torch.zeros_like(visible).scatter(1, selection[rows], True)
            entries, visible = torch.cat([e for e, _ in sources]), torch.cat([v for _, v in sources], dim=1)
            scores = (heads[rows] @ entries.T * layer.scale).masked_fill(~visible[:, None], -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None].expand(len(rows), -1, 1)], dim=-1)
            values = entries[:, : queries.shape[1] // layer.heads]
            outputs.append((scores.softmax(-1)[..., : len(entries)] @ values).flatten(1))
        return torch.cat(outputs)

    def group_rotation(self, frequencies: Array, scale: float, every: int) -> Tensor:
        positions = torch.cat([torch.arange(start, start + count) for _, start, count, _ in self._ops.spans])
        angles = (positions // every * every)[:, None].float() * torch.from_numpy(frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def compress(self, compression: Compression, bias: Tensor) -> Tensor:
        every, width = compression.every, compression.width
        out = torch.zeros(sum(self._ops.counts), width)
        for (state, start, count, _), rows in self._ops.by_span(out):
            for end in range((start // every + 1) * every, start + count + 1, every):
                first = max(0, end - every * (1 + compression.overlaps))
                values, gates = (
                    self._ops.cache.read(each, state, first, end)[:, 0] for each in compression[:2]
                )
                gates = gates + bias.view(every, -1).repeat(len(gates) // every, 1)
                values, gates = (
                    torch.cat([x[:-every, :width], x[-every:, -width:]]) for x in (values, gates)
                )
                rows[end - 1 - start] = (gates.softmax(0) * values).sum(0)
        return out

    def repeat(self, x: Tensor, count: int) -> Tensor:
        return x.repeat(1, count)

    def mixing(self, logits: Tensor, how: Mixing) -> Tensor:
        count, scales, biases, epsilon, iterations = how
        reading, writing, carrying = (logits * scales + biases).tensor_split([count, 2 * count], dim=-1)
        carrying = _heads(carrying, count).softmax(-1) + epsilon
        for axis in [1, *[2, 1] * (iterations - 1)]:
            carrying = carrying / (carrying.sum(axis, keepdim=True) + epsilon)
        return torch.cat([reading.sigmoid() + epsilon, 2 * writing.sigmoid(), carrying.flatten(1)], dim=-1)

    def read_streams(self, streams: Tensor, weights: Tensor, count: int) -> Tensor:
        return (weights[:, :count, None] * _heads(streams, count)).sum(1)

    def write_streams(self, streams: Tensor, weights: Tensor, branch: Tensor) -> Tensor:
        count = streams.shape[1] // branch.shape[1]
        carried = _heads(weights[:, 2 * count :], count).mT @ _heads(streams, count)
        return (carried + weights[:, count : 2 * count, None] * branch[:, None]).flatten(1)

    def by_token(self, router_logits: Tensor, table: Array) -> Tensor:
        listed = torch.from_numpy(table[self._ops.tokens()]).long()
        return torch.full_like(router_logits, SHUT).scatter(1, listed, router_logits.gather(1, listed))

    def _read(self, store: Store, span: Span, first_key: int = 0) -> tuple[Tensor, Tensor]:
        """The entries that any row of the span sees, and which of them each does."""
        state, start, count, _ = span
        reach = start + count if store.reach is None else store.reach
        first, end = max(0, start - reach), (start + count) // store.every
        last_tokens = (torch.arange(first, end) + 1) * store.every - 1
        distances = torch.arange(start, start + count)[:, None] - last_tokens
        visible = (distances == 0) | ((distances > 0) & (distances <= reach) & (last_tokens >= first_key))
        return self._ops.cache.read(store, state, first, end)[:, 0], visible


def _heads(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, -1, (heads, x.shape[-1] // heads))
