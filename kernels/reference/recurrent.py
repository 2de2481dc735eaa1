"""The convolution and the recurrence as their definitions, one token after another."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from greenroom.kernels.backend import Span
from greenroom.kernels.recurrent_ops import UNIT_EPSILON, RecurrentLayer
from greenroom.spec.cache_shape import MOST_STATE_GUESSES
from greenroom.spec.recurrent import Convolution

if TYPE_CHECKING:
    from greenroom.kernels.reference.ops import ReferenceOps


class ReferenceRecurrentOps:
    def __init__(self, ops: "ReferenceOps") -> None:
        self._ops = ops
        self._cache = ops.cache

    def convolve(self, x: Tensor, kernel: Tensor, shape: Convolution, layer: int) -> list[Tensor]:
        store, size, outputs = shape.store(layer), self._cache.block_size, []
        bias, *taps = kernel.view(-1, shape.width)
        for (sequence, start, count, _), new in self._ops.by_span(x):
            inputs = torch.cat([torch.zeros(shape.taps - 1, shape.width), new])
            for position in range(max(0, start + 1 - shape.taps), start):
                (ring,) = self._cache.read(store, sequence, position // size, position // size + 1)
                inputs[position - start - count] = ring[position % len(ring)]
            outputs.append(bias + sum(tap * inputs[i : i + count] for i, tap in enumerate(taps)))
            for block in range(start // size, (start + count - 1) // size + 1):
                (ring,) = self._cache.read(store, sequence, block, block + 1)
                for position in range(max(start, block * size), min(start + count, (block + 1) * size)):
                    ring[position % len(ring)] = new[position - start]
                self._cache.write(store, sequence, block, ring[None])
        return list(functional.silu(torch.cat(outputs)).split_with_sizes(shape.widths, dim=1))

    def recur(
        self, q: Tensor, k: Tensor, v: Tensor, time: Tensor, beta: Tensor | None, layer: RecurrentLayer
    ) -> Tensor:
        shape = layer.shape
        q, k = (torch.unflatten(x, 1, (shape.key_heads, -1)) for x in (q, k))
        strengths = dt = functional.softplus(time + layer.time_bias)
        if beta is not None:
            q, k = (x * (x.square().sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt() for x in (q, k))
            q, strengths = q * shape.key_dim**-0.5, beta.sigmoid()
        updates = torch.cat([k.flatten(1), v, (layer.rates * dt).exp(), strengths], dim=1)
        queries = torch.split(q.repeat_interleave(shape.heads // shape.key_heads, dim=1), self._ops.counts)
        spans = zip(self._ops.by_span(updates), queries, strict=True)
        out = torch.cat([self._scan(span, new, own, layer, beta is not None) for (span, new), own in spans])
        return out if layer.skip is None else out + layer.skip.repeat_interleave(shape.value_dim) * v

    def _scan(
        self, span: Span, updates: Tensor, queries: Tensor, layer: RecurrentLayer, is_delta: bool
    ) -> Tensor:
        self._ops.tick()
        (sequence, start, count, _), shape, size = span, layer.shape, self._cache.block_size
        store, settled = shape.store(layer.number), start + count - sequence.num_guesses
        before = (start - 1) // size
        entry = self._cache.read(store, sequence, before, before + 1) if start else torch.zeros(store.width)
        parts = entry.flatten().tensor_split([shape.state_size, -1])
        state = parts[0].view(shape.heads, shape.key_dim, -1)
        guesses = parts[1].view(MOST_STATE_GUESSES, -1)[:, : updates.shape[1]]
        lag = parts[2].view(torch.int32)

        def advanced(state: Tensor, update: Tensor) -> Tensor:
            widths = [shape.key_width, shape.value_width, shape.num_decays, shape.heads]
            k, v, decay, strength = update.split_with_sizes(widths)
            k = k.view(shape.key_heads, -1, 1).repeat_interleave(shape.heads // shape.key_heads, dim=0)
            state, v = state * decay.view(shape.heads, -1, 1), v.view(shape.heads, 1, -1)
            news = v - (state * k).sum(1, keepdim=True) if is_delta else v
            return state + k * strength.view(-1, 1, 1) * news

        for position in range(int(lag), start):
            state = advanced(state, guesses[position % MOST_STATE_GUESSES])
        for position in range(settled, start + count):
            guesses[position % MOST_STATE_GUESSES] = updates[position - start]
        outputs = []
        for end, (update, query) in enumerate(zip(updates, queries, strict=True), start + 1):
            state = advanced(state, update)
            outputs.append((state * query[..., None]).sum(1).flatten())
            if end == settled or (end < settled and end % size == 0):
                parts[0][:], lag[0] = state.flatten(), end
                self._cache.write(store, sequence, (end - 1) // size, entry.view(1, 1, -1))
        return torch.stack(outputs)
