"""The size of a head, which follows its model's."""

import math

import msgspec

from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.sizes import ceil_div

EPSILON = 1e-6
ROPE_THETA = 1e6  # most channels barely turn, so that a key can be found by its content from far away


class HeadShape(msgspec.Struct, frozen=True, kw_only=True):
    taps: tuple[int, ...]  # after how many layers each hidden state is read. The last is the model's last
    hidden: int
    inner: int
    heads: int  # each with its own keys and values, since a token reaches the layer only as a value
    head_dim: int
    vocabulary: int

    @property
    def tapped(self) -> int:
        """The width of the taps side by side."""
        return len(self.taps) * self.hidden


def head_shape(checkpoint: Checkpoint, vocabulary: int | None) -> HeadShape:
    config = checkpoint.config
    hidden, layers = config.hidden_size, config.num_hidden_layers
    if vocabulary is None:  # the LM head then costs a guess about 3% of what a step costs the model
        weights = sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())
        vocabulary = min(max(weights // (36 * hidden) // 1024 * 1024, 4096), 32000, config.vocab_size)
    elif vocabulary > config.vocab_size:
        raise SetupError(
            f"--draft-vocab-size {vocabulary} is more than the model's {config.vocab_size} tokens.",
            "Lower it.",
        )
    head_dim = 64 if hidden <= 1024 else 128
    heads = min(ceil_div(hidden, head_dim), 12)
    while hidden % heads:  # transformers insists
        heads -= 1
    return HeadShape(
        taps=tuple(sorted({min(2, layers // 4), layers * 3 // 4, layers})),
        hidden=hidden,
        inner=ceil_div(hidden * 8 // 3, 64) * 64,
        heads=heads,
        head_dim=head_dim,
        vocabulary=vocabulary,
    )
