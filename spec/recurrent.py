"""The shapes of layers that keep a state in place of every token's keys and values.

Each block has its own copy of a state, so a full block is a snapshot that any sequence can go on from.
A state cannot be wound back, so it takes in certain tokens only. What each guessed token would add is
kept beside it, and the next span replays as many of those as were accepted.
"""

from typing import NamedTuple

import msgspec

from greenroom.spec.cache_shape import MOST_STATE_GUESSES, Store, state_store
from greenroom.spec.model_config import Size
from greenroom.spec.sizes import round_up

TILE = 16  # channels that kernels take at once. A head is a whole number of tiles


class Convolution(msgspec.Struct, frozen=True):
    """Each channel of a token is mixed with the same channel of the `taps - 1` tokens before."""

    name: str
    taps: Size
    widths: tuple[Size, ...]  # of the parts that its output is cut into
    has_bias: bool = False

    @property
    def width(self) -> int:
        return sum(self.widths)

    def store(self, layer: int) -> Store:
        """A ring of the block's latest inputs, by position. Older ones are read from the block before."""
        return state_store(layer, self.name, self.taps - 1 + MOST_STATE_GUESSES, self.width)


class Update(NamedTuple):
    """Where each part of what one token does to a state begins, in floats. Its keys come first."""

    values: int
    decays: int
    strengths: int
    queries: int  # which a replay has no use for, so a guess is kept as far as here
    end: int


class Recurrence(msgspec.Struct, frozen=True):
    """Each head's state is a matrix of key_dim by value_dim. Runs of heads share their keys and queries."""

    key_heads: Size
    heads: Size
    key_dim: Size
    value_dim: Size
    decays_by_channel: bool = False  # of the key, and not only by head

    def __post_init__(self) -> None:
        if self.key_dim % TILE or self.value_dim % TILE:
            raise ValueError(f"the head sizes of its recurrent layers must be multiples of {TILE}")
        if self.heads % self.key_heads:
            raise ValueError("the key heads of its recurrent layers must divide their value heads")

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def num_decays(self) -> int:
        return self.heads * (self.key_dim if self.decays_by_channel else 1)

    @property
    def state_size(self) -> int:
        return self.key_dim * self.value_width

    @property
    def update(self) -> Update:
        decays = self.key_width + self.value_width
        strengths = decays + round_up(self.num_decays, TILE)
        queries = strengths + round_up(self.heads, TILE)
        return Update(self.key_width, decays, strengths, queries, queries + self.key_width)

    def store(self, layer: int) -> Store:
        """The state as [head][tile of values][key channel][TILE], a ring of guesses' updates by position,
        and an int32: the first position that the state has not taken in.
        """
        size = self.state_size + MOST_STATE_GUESSES * self.update.queries + 1
        return state_store(layer, "recurrence", 1, size)
