"""An EAGLE-3 head as it is trained.

Its inputs and its LM head are whitened, which is worth many passes over the data. The whitening and
the norms' weights can all be multiplied into the matrices, so export.py writes an ordinary head.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from greenroom.workers.training.shape import EPSILON, ROPE_THETA, HeadShape


def normed(x: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON)


@dataclass
class Chains:
    """Runs of guesses in the making. Each began at a row of the batch, and they are in that order."""

    origins: Tensor
    state: Tensor
    entries: list[Tensor]  # the keys and values that each one's earlier guesses left

    def only(self, kept: Tensor) -> "Chains":
        return Chains(self.origins[kept], self.state[kept], [entry[kept] for entry in self.entries])


@dataclass
class Context:
    """Sequences end to end. The row for position p has the token at p and the model's states at p - 1."""

    lengths: list[int]
    positions: Tensor
    inputs: Tensor  # each row's whitened embedding
    state: Tensor
    entries: Tensor  # [row, key or value, head, channel]


class Head(nn.Module):
    token_ids: Tensor  # the draft vocabulary, in rising order
    lm_head: Tensor  # the model's rows for it, whitened. They are not trained
    to_output: Tensor  # from the model's last state to the vector that gives its logits with `lm_head`
    state_scales: Tensor  # for each channel, before `state_basis`
    state_basis: Tensor
    embedding_basis: Tensor

    def __init__(self, shape: HeadShape, embedding: Tensor) -> None:
        super().__init__()
        self.shape, self.embedding = shape, embedding
        hidden, tapped, width = shape.hidden, shape.tapped, shape.heads * shape.head_dim
        self.token_ids = nn.Buffer(torch.zeros(shape.vocabulary, dtype=torch.long))
        self.lm_head = nn.Buffer(torch.zeros(shape.vocabulary, hidden))
        self.to_output = nn.Buffer(torch.zeros(hidden, hidden))
        self.state_scales = nn.Buffer(torch.zeros(tapped))
        self.state_basis = nn.Buffer(torch.zeros(tapped, tapped))
        self.embedding_basis = nn.Buffer(torch.zeros(hidden, hidden))
        self.fc = nn.Parameter(torch.zeros(hidden, tapped))
        self.q, self.k, self.v = (nn.Parameter(torch.zeros(width, 2 * hidden)) for _ in range(3))
        self.o = nn.Parameter(torch.zeros(hidden, width))
        self.gate, self.up = (nn.Parameter(torch.zeros(shape.inner, hidden)) for _ in range(2))
        self.down = nn.Parameter(torch.zeros(hidden, shape.inner))
        self.out = nn.Parameter(torch.zeros(hidden, hidden))

    def embed(self, tokens: Tensor) -> Tensor:
        return linear(normed(self.embedding[tokens.cpu()].to(tokens.device)), self.embedding_basis)

    def read(self, tokens: Tensor, states: Tensor, lengths: list[int]) -> Context:
        """The states are normed already, each tap by itself."""
        positions = torch.cat([torch.arange(1, 1 + length) for length in lengths]).to(tokens.device)
        inputs = self.embed(tokens)
        state = normed(linear(states * self.state_scales, self.fc @ self.state_basis))
        both = torch.cat([inputs, state.to(inputs.dtype)], -1)
        return Context(lengths, positions, inputs, state, self._entries(both, positions))

    def begin(self, context: Context, origins: Tensor) -> Chains:
        """Each chain's first guess."""
        return self._layer(context, Chains(origins, context.state[origins], []), 0)

    def extend(self, context: Context, chains: Chains) -> Chains:
        """Each chain's next guess, as it would be had the earlier ones been right."""
        return self._layer(context, chains, len(chains.entries) + 1)

    def output(self, chains: Chains) -> Tensor:
        """The logits are these rows times `lm_head`."""
        return linear(chains.state, self.out)

    def _layer(self, context: Context, chains: Chains, depth: int) -> Chains:
        inputs, positions = context.inputs[chains.origins + depth], context.positions[chains.origins] + depth
        both = torch.cat([inputs, chains.state.to(inputs.dtype)], -1)
        entries = [*chains.entries, self._entries(both, positions)] if depth else []
        queries = self._turned(linear(both, self.q), positions)
        x = chains.state + linear(_attend(context, chains.origins, queries, entries), self.o)
        inner = normed(x).to(inputs.dtype)
        x = x + linear(silu(linear(inner, self.gate)) * linear(inner, self.up), self.down)
        return Chains(chains.origins, normed(x), entries)

    def _entries(self, both: Tensor, positions: Tensor) -> Tensor:
        keys = self._turned(linear(both, self.k), positions)
        return torch.stack([keys, linear(both, self.v).view_as(keys)], 1)

    def _turned(self, x: Tensor, positions: Tensor) -> Tensor:
        dim = self.shape.head_dim
        frequencies = ROPE_THETA ** (-torch.arange(0, dim, 2, device=x.device) / dim)
        angles = (positions[:, None] * frequencies)[:, None]
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        first, second = torch.unflatten(x, 1, (-1, dim)).chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _attend(context: Context, origins: Tensor, queries: Tensor, entries: list[Tensor]) -> Tensor:
    """A chain sees its sequence up to its origin, and what it has left itself."""
    ends = torch.tensor(context.lengths, device=origins.device).cumsum(0)
    counts = torch.searchsorted(origins, ends).diff(prepend=ends.new_zeros(1)).tolist()
    by_chain = (torch.split(each, counts) for each in (context.positions[origins], queries, *entries))
    dtype = torch.float32 if queries.is_cpu else queries.dtype  # there, bfloat16 takes twice as long
    results = []
    for shared, positions, query, *own in zip(
        torch.split(context.entries, context.lengths), *by_chain, strict=True
    ):
        if len(query):
            earlier = torch.arange(len(shared), device=query.device) < positions[:, None]
            itself = torch.eye(len(query), dtype=torch.bool, device=query.device)
            keys, values = torch.cat([shared, *own]).to(dtype).permute(1, 2, 0, 3)[:, None]
            seen = torch.cat([earlier, *[itself] * len(own)], 1)
            with torch.autocast(query.device.type, enabled=False):
                mixed = scaled_dot_product_attention(
                    query.to(dtype).transpose(0, 1)[None], keys, values, seen
                )
            results.append(mixed[0].transpose(0, 1).flatten(1))
    return torch.cat(results)
