"""Multi-token prediction: one more layer of the model's own kind, which was trained with it."""

from greenroom.kernels.ops import Ops, Tensor
from greenroom.spec.head_config import HeadCheckpoint, HeadLimits
from greenroom.workers.heads.attention import GatedWriter, LatentWriter, PlainWriter, Writer
from greenroom.workers.heads.stepping import FIRST_KEY, SteppingHead
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.deepseek import feed_forward as deepseek_feed_forward
from greenroom.workers.models.llama import Block, Llama, Mlp, RmsNorm
from greenroom.workers.models.qwen3_5 import feed_forward as qwen_feed_forward


def _blocks(checkpoint: HeadCheckpoint, weights: Weights) -> tuple[Writer, Block]:
    layer = (checkpoint.weights.config, weights, checkpoint.first_layer)
    if checkpoint.is_latent:
        return LatentWriter(*layer, first_key=FIRST_KEY), deepseek_feed_forward(*layer)
    if checkpoint.weights.config.family == "qwen3":
        return PlainWriter(*layer, first_key=FIRST_KEY), Mlp(*layer)
    return GatedWriter(*layer, first_key=FIRST_KEY), qwen_feed_forward(*layer)


class Mtp(SteppingHead):
    def __init__(
        self, checkpoint: HeadCheckpoint, weights: Weights, model: Llama, limits: HeadLimits
    ) -> None:
        super().__init__(checkpoint, weights, model, limits)
        config, name = self.config, f"model.layers.{checkpoint.first_layer}"
        self.token_norm, self.state_norm, self.norm = (
            RmsNorm(config, weights, f"{name}.{part}") for part in ("enorm", "hnorm", "shared_head.norm")
        )
        self.projection = weights.matrix(f"{name}.eh_proj", config.hidden_size, 2 * config.hidden_size)
        self.attention, self.feed_forward = _blocks(checkpoint, weights)

    def fuse(self, ops: Ops, states: list[Tensor]) -> Tensor:
        return self.model.norm(ops, states[0]) if self.switches.reads_normed_state else states[0]

    def write(self, ops: Ops, previous: Tensor) -> None:
        normed = self.attention.norm(ops, self._input(ops, previous))
        self.attention.write(ops, normed, ops.rotation(*self.rope))

    def step(self, ops: Ops, previous: Tensor) -> tuple[Tensor, Tensor]:
        x = self.attention(ops, self._input(ops, previous), ops.rotation(*self.rope))
        normed = self.norm(ops, self.feed_forward(ops, x))
        return normed, normed

    def _input(self, ops: Ops, previous: Tensor) -> Tensor:
        both = [self.token_norm(ops, ops.embed(self.embedding)), self.state_norm(ops, previous)]
        return ops.linear(ops.draft.join(both), self.projection)
