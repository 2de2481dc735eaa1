"""GEAR at 4 bits: a tile is a rounded backbone, plus a low-rank fit of its error, plus a few outliers.

Keys are rounded by channel and values by token, in every layer. A tile has only 16 tokens, over which
the usual rank 4 in 16 bits and 2% of outliers would add 5.6 bits to each number. Rank 1 in 4 bits and
0.8% add 0.6. No recent tokens are kept whole: those are still in the device's pool.
"""

import numpy as np

from greenroom.kv.codecs.block_values import Array
from greenroom.kv.codecs.tiles import TileCodec
from greenroom.kv.codecs.uniform import Uniform
from greenroom.spec.block_layout import PAGE_TOKENS, BlockLayout

_OVER_TOKENS, _OVER_CHANNELS = -2, -1
_POWER_ITERATIONS = 6


class Gear(TileCodec):
    version = 1  # of the default arguments; others are for measuring what each part gives

    def __init__(self, layout: BlockLayout, rank: int = 1, outlier_share: float = 1 / 128) -> None:
        def formats(channels: int) -> tuple[_Parts, _Parts]:
            outliers = round(outlier_share * PAGE_TOKENS * channels)
            return _Parts(channels, _OVER_TOKENS, rank, outliers), _Parts(
                channels, _OVER_CHANNELS, rank, outliers
            )

        super().__init__(layout, formats)


class _Parts:
    def __init__(self, channels: int, axis: int, rank: int, outliers: int) -> None:
        self._axis = axis
        self._rank = rank
        self._outliers = outliers
        self._backbone = Uniform(PAGE_TOKENS, channels, axis)
        self._left = Uniform(PAGE_TOKENS, 1, _OVER_TOKENS)
        self._right = Uniform(1, channels, _OVER_CHANNELS)
        self.record = np.dtype(
            [
                ("backbone", self._backbone.record),
                ("left", self._left.record, (rank,)),
                ("right", self._right.record, (rank,)),
                ("places", "<u2", (outliers,)),
                ("outliers", "<f2", (outliers,)),  # which holds those of a 16-bit cache exactly
            ]
        )

    def encode(self, tiles: Array, records: Array) -> None:
        # A median, since an outlier drags its group's mean away from all the others.
        medians = np.sort(tiles, self._axis).take([tiles.shape[self._axis] // 2], self._axis)
        distances = np.abs(tiles - medians).reshape(len(tiles), -1)
        records["places"] = np.sort(np.argpartition(-distances, self._outliers)[:, : self._outliers])
        places = _places(records, tiles)
        records["outliers"] = tiles[places]

        rest = tiles.copy()
        rest[places] = np.broadcast_to(medians, tiles.shape)[places]  # within the range of the others
        self._backbone.encode(rest, records["backbone"])
        error = rest - self._backbone.decode(records["backbone"])
        for index in range(self._rank):
            error[places] = 0
            self._fit(error, records["left"][:, index], records["right"][:, index])
            error -= self._term(records, index)

    def decode(self, records: Array) -> Array:
        tiles = self._backbone.decode(records["backbone"])
        for index in range(self._rank):
            tiles += self._term(records, index)
        tiles[_places(records, tiles)] = records["outliers"]
        return tiles

    def _fit(self, error: Array, left: Array, right: Array) -> None:
        """The error's leading singular pair, by power iteration from its largest row."""
        gram = error @ error.swapaxes(1, 2)
        largest = gram.diagonal(axis1=1, axis2=2).argmax(axis=1)
        direction = np.eye(PAGE_TOKENS, dtype=np.float32)[largest, :, None]
        for _ in range(_POWER_ITERATIONS):
            direction = gram @ direction
            direction /= _nonzero(np.abs(direction).max(axis=1, keepdims=True))
        self._left.encode(direction, left)
        # Least squares against the left factor as it will be decoded.
        row = self._left.decode(left).swapaxes(1, 2)
        self._right.encode(row @ error / _nonzero(np.square(row).sum(axis=2, keepdims=True)), right)

    def _term(self, records: Array, index: int) -> Array:
        left, right = records["left"][:, index], records["right"][:, index]
        term: Array = self._left.decode(left) * self._right.decode(right)
        return term


def _places(records: Array, tiles: Array) -> tuple[Array, Array, Array]:
    tokens, channels = np.divmod(records["places"], tiles.shape[-1])
    return np.arange(len(tiles))[:, None], tokens, channels


def _nonzero(divisors: Array) -> Array:
    return np.where(divisors > 0, divisors, 1)
