"""A drafting head's checkpoint: what kind it is, and how it fits its model. head_formats.py reads one."""

from typing import Any, Literal, NamedTuple

import msgspec

from greenroom.spec.cache_shape import Store, attention_store
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.families.deepseek import DeepseekDetails
from greenroom.spec.model_config import Size

Kind = Literal["eagle3", "peagle", "dflash", "dspark", "mtp"]
EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"
_ROWS = 256  # of one of a head's passes, each of which has logits


class Switches(msgspec.Struct, frozen=True, kw_only=True):
    """The names are those of a `speculators` config.json. Each kind reads its own."""

    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    mask_token_id: int = 0
    block_size: Size = 8
    sample_from_anchor: bool = False  # a block's row guesses the token after its own, and not its own
    sliding_window_non_causal: bool = False
    markov_rank: int = 0
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False
    # The rest tell formats apart.
    anchors_windows: bool = True  # all rows of a block see the same context
    reads_normed_state: bool = False  # it takes the model's last state after the model's last norm


class HeadLimits(NamedTuple):
    guesses: int  # for one sequence in one round
    positions: int  # that it then writes to
    chains: int  # sequences that it guesses for at once
    rows: int  # of its widest pass
    slots: int  # sequences that the model runs at once


class HeadCheckpoint(msgspec.Struct, frozen=True, kw_only=True):
    """Its layers are numbered on from the model's, in `weights.config` and in the names of its tensors."""

    kind: Kind
    weights: Checkpoint
    first_layer: int
    taps: tuple[int, ...]  # it reads the model's hidden state after each of these numbers of layers
    switches: Switches = Switches()
    token_ids: tuple[int, ...] = ()  # of its logits, if it has a smaller vocabulary than the model
    most_guesses: int | None = None  # where its training or its block sets a limit

    @property
    def path(self) -> str:
        return self.weights.path

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.weights.config.num_hidden_layers)

    @property
    def vocab_size(self) -> int:
        return len(self.token_ids) or self.weights.config.vocab_size

    @property
    def is_latent(self) -> bool:
        return "latent" in (self.weights.config.details or {})

    @property
    def stores(self) -> tuple[Store, ...]:
        """All are kept for every token, also outside a window, and so lie in cache group 0."""
        config = self.weights.config
        if self.is_latent:
            return tuple(map(config.details_as(DeepseekDetails).latent.store, self.layers))
        return tuple(attention_store(i, config.num_key_value_heads, config.head_dim) for i in self.layers)

    def limits(self, most_tokens: int, slots: int) -> HeadLimits:
        guesses = min(most_tokens, self.most_guesses or most_tokens)
        positions = self.switches.block_size if self.kind in ("dflash", "dspark") else guesses
        rows_each = 1 if self.kind in ("eagle3", "mtp") else positions
        chains = max(1, min(slots, _ROWS // rows_each))
        return HeadLimits(guesses, positions, chains, chains * rows_each, slots)

    def identity(self) -> tuple[Any, ...]:
        """With its weights, this decides what it leaves in a block."""
        return self.kind, self.weights.config.identity(), self.weights.quantization, self.taps, self.switches
