"""EAGLE-3 and 3.1, and P-EAGLE, which makes all its guesses in one pass."""

from itertools import pairwise

import numpy as np

from greenroom.kernels.ops import Ops, Tensor
from greenroom.spec.head_config import HeadCheckpoint, HeadLimits
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.drafting.chain import Chain
from greenroom.workers.heads.attention import PlainWriter
from greenroom.workers.heads.stepping import FIRST_KEY, SteppingHead
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.llama import Llama, Mlp, RmsNorm


class Layer:
    """Llama's, but the caller norms the input of its attention."""

    def __init__(self, config: ModelConfig, weights: Weights, index: int, inputs: int) -> None:
        self.attention = PlainWriter(config, weights, index, inputs, first_key=FIRST_KEY)
        self.mlp = Mlp(config, weights, index)

    def __call__(self, ops: Ops, x: Tensor, normed: Tensor, rotation: Tensor) -> Tensor:
        mixed = self.attention.mix(ops, normed, rotation)
        return self.mlp(ops, ops.linear(mixed, self.attention.output, add_to=x))


class Eagle(SteppingHead):
    def __init__(
        self, checkpoint: HeadCheckpoint, weights: Weights, model: Llama, limits: HeadLimits
    ) -> None:
        super().__init__(checkpoint, weights, model, limits)
        config, switches, first = self.config, self.switches, checkpoint.first_layer
        hidden, count = config.hidden_size, len(self.taps)
        self.tap_norms = [RmsNorm(config, weights, f"fc_norm.{i}") for i in range(count) if switches.fc_norm]
        self.input_norm = None
        if switches.norm_before_fc:
            self.input_norm = RmsNorm(config, weights, "input_norm", count * hidden)
        self.fc = weights.matrix("fc", hidden, count * hidden)
        self.hidden_norm = RmsNorm(config, weights, f"model.layers.{first}.hidden_norm")
        # The first layer attends from the token and the state, side by side.
        self.layers = [
            Layer(config, weights, i, 2 * hidden if i == first else hidden) for i in checkpoint.layers
        ]
        self.norm = RmsNorm(config, weights, "norm")

    def fuse(self, ops: Ops, states: list[Tensor]) -> Tensor:
        if self.tap_norms:
            states = [norm(ops, state) for norm, state in zip(self.tap_norms, states, strict=True)]
        joined = ops.draft.join(states)
        return ops.linear(self.input_norm(ops, joined) if self.input_norm else joined, self.fc)

    def write(self, ops: Ops, previous: Tensor) -> None:
        _, normed, rotation = self._up_to_last_layer(ops, previous)
        self.layers[-1].attention.write(ops, normed, rotation)

    def step(self, ops: Ops, previous: Tensor) -> tuple[Tensor, Tensor]:
        x = self.layers[-1](ops, *self._up_to_last_layer(ops, previous))
        normed = self.norm(ops, x)
        return normed if self.switches.norm_output else x, normed

    def _up_to_last_layer(self, ops: Ops, previous: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rotation, state = ops.rotation(*self.rope), self.hidden_norm(ops, previous)
        normed = ops.draft.join([self.layers[0].attention.norm(ops, ops.embed(self.embedding)), state])
        x = state if self.switches.norm_before_residual else previous
        for layer, following in pairwise(self.layers):
            x = layer(ops, x, normed, rotation)
            normed = following.attention.norm(ops, x)
        return x, normed, rotation


class ParallelEagle(Eagle):
    """After the first row, a mask token and a learned state stand in for what is not yet known."""

    def __init__(
        self, checkpoint: HeadCheckpoint, weights: Weights, model: Llama, limits: HeadLimits
    ) -> None:
        super().__init__(checkpoint, weights, model, limits)
        masks = weights.array("mask_hidden", (1, 1, len(self.taps) * self.config.hidden_size))
        self.masks = [weights.as_vector(part) for part in np.split(masks, len(self.taps), axis=-1)]

    def guess(self, ops: Ops) -> Tensor:
        masked = self.fuse(ops, [ops.draft.fill(mask) for mask in self.masks])
        _, normed = self.step(ops, ops.draft.recall(self.states, -1, own=masked))
        return self.logits(ops, normed)

    def extend(self, chains: list[Chain]) -> None:
        spans = [(chain.state, chain.num_known - 1, chain.most, chain.most) for chain in chains]
        self.run_masked(self.executors[0], chains, spans)
