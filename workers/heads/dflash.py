"""DFlash: one pass over a block, the newest token and then masks, makes all of a round's guesses.

Every layer attends to keys and values that come straight from the model's states, and to the block's own.
A second pass picks the tokens. It runs at the positions before theirs, where the sampler has their noise.
"""

from greenroom.kernels.draft_ops import Pass, Ring
from greenroom.kernels.ops import Ops, Tensor
from greenroom.spec.head_config import HeadCheckpoint, HeadLimits
from greenroom.workers.drafting.chain import Chain
from greenroom.workers.heads.attention import PlainWriter
from greenroom.workers.heads.head import Head
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.llama import Llama, Mlp, RmsNorm


class DFlash(Head):
    def __init__(
        self, checkpoint: HeadCheckpoint, weights: Weights, model: Llama, limits: HeadLimits
    ) -> None:
        super().__init__(checkpoint, weights, model, limits)
        config, switches, hidden = self.config, self.switches, self.config.hidden_size

        def attention(index: int) -> PlainWriter:
            slides = config.windows[index] is not None
            ahead, anchored = (
                not slides or switches.sliding_window_non_causal,
                slides and switches.anchors_windows,
            )
            return PlainWriter(config, weights, index, sees_ahead=ahead, is_anchored=anchored)

        self.fc = weights.matrix("fc", hidden, len(self.taps) * hidden)
        self.hidden_norm = RmsNorm(config, weights, "hidden_norm")
        self.layers = [(attention(index), Mlp(config, weights, index)) for index in checkpoint.layers]
        self.norm = RmsNorm(config, weights, "norm")
        self.outputs = Ring("outputs", limits.chains, switches.block_size, hidden)
        self.offset = 0 if switches.sample_from_anchor else 1  # from a token to the row that guesses the next

    def follow(self, ops: Ops, states: list[Tensor]) -> None:
        context = self.hidden_norm(ops, ops.linear(ops.draft.join(states), self.fc))
        rotation = ops.rotation(*self.rope)
        for attention, _ in self.layers:
            attention.write(ops, context, rotation)

    def block(self, ops: Ops) -> None:
        x, rotation = ops.embed(self.embedding), ops.rotation(*self.rope)
        for attention, mlp in self.layers:
            x = mlp(ops, attention(ops, x, rotation))
        self.keep(ops, self.norm(ops, x))

    def keep(self, ops: Ops, outputs: Tensor) -> None:
        ops.draft.remember(self.outputs, outputs)

    def pick(self, ops: Ops) -> Tensor:
        return self.logits(ops, ops.draft.recall(self.outputs, self.offset))

    def passes(self) -> list[Pass]:
        rows = self.limits.rows
        return [Pass(self.block, rows, 0), Pass(self.pick, rows, rows)]

    def extend(self, chains: list[Chain]) -> None:
        self.run_block(chains)
        spans = [(chain.state, chain.num_known - 1, chain.most, chain.most) for chain in chains]
        self.run_masked(self.executors[1], chains, spans)

    def run_block(self, chains: list[Chain]) -> None:
        """A block that has no room is cut short, which can only make its guesses worse."""
        for place, chain in enumerate(chains):
            chain.state.slot = place  # these rings last one round, and so need few slots
        size = self.switches.block_size
        spans = [(chain.state, chain.num_known - 1, min(size, chain.room), 0) for chain in chains]
        self.run_masked(self.executors[0], chains, spans)
