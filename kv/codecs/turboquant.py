"""TurboQuant at 4 bits: rotate each vector so that its coordinates look Gaussian, and round each alone.

Keys and values are treated alike, and every layer is compressed: keeping SmolLM2-135M's outer four whole
costs a third more bytes, and removes under a tenth of the divergence. There is no 1-bit residual.

One step is added to the method. A tile's tokens share much of their energy, so their mean is coded
as a 17th vector, and a token is coded as its difference from that. A token may opt out, which matters
for the attention sink: it is far from the mean, and every query reads it.
"""

import hashlib

import numpy as np

from greenroom.kv.codecs.block_values import Array
from greenroom.kv.codecs.nibbles import Codebook, pack, packed_shape
from greenroom.kv.codecs.tiles import TileCodec
from greenroom.spec.block_layout import PAGE_TOKENS, BlockLayout

# The Lloyd-Max quantiser of a unit Gaussian, whose mean squared error is 0.0095.
_POSITIVE = np.array([0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326], np.float32)
_LEVELS = np.concatenate([-_POSITIVE[::-1], _POSITIVE])
_BOUNDARIES = (_LEVELS[:-1] + _LEVELS[1:]) / 2
_CODEBOOK = Codebook(_LEVELS)


class TurboQuant(TileCodec):
    version = 1

    def __init__(self, layout: BlockLayout) -> None:
        super().__init__(layout, lambda channels: (_Rotated(channels),) * 2)


class _Rotated:
    def __init__(self, channels: int) -> None:
        self._channels = channels
        self._rotation = _rotation(channels)
        self._inverse = self._rotation.T.copy()
        vector = np.dtype([("scale", "<f2"), ("codes", "u1", packed_shape(channels))])
        self.record = np.dtype(
            [
                ("mean", vector, (1,)),
                ("centred", "u1", (PAGE_TOKENS // 8,)),
                ("tokens", vector, (PAGE_TOKENS,)),
            ]
        )

    def encode(self, tiles: Array, records: Array) -> None:
        rotated = _product(tiles, self._rotation)
        self._round(rotated.mean(axis=1, keepdims=True), records["mean"])
        # From the mean as it will be decoded, so that its error does not add to the tokens'.
        differences = rotated - self._restore(records["mean"])
        centred = _energy(differences) < _energy(rotated)
        records["centred"] = np.packbits(centred, axis=1)
        differences[~centred] = rotated[~centred]
        self._round(differences, records["tokens"])

    def decode(self, records: Array) -> Array:
        rotated = self._restore(records["tokens"])
        centred = np.unpackbits(records["centred"], axis=1).astype(np.float32)
        rotated += centred[..., None] * self._restore(records["mean"])
        return _product(rotated, self._inverse)

    def _round(self, vectors: Array, stored: Array) -> None:
        energy = _energy(vectors)
        spread = np.sqrt(energy / self._channels)
        standard = vectors / np.where(spread > 0, spread, 1)[..., None]
        codes = np.zeros(vectors.shape, np.uint8)
        for boundary in _BOUNDARIES:  # several times faster than a binary search
            codes += (standard > boundary).view(np.uint8)
        stored["codes"] = packed = pack(codes)
        # This scale restores the vector's length, so decoding need not renormalise.
        stored["scale"] = np.sqrt(energy / _energy(_CODEBOOK.unpack(packed, self._channels)))

    def _restore(self, stored: Array) -> Array:
        vectors = _CODEBOOK.unpack(stored["codes"], self._channels)
        vectors *= stored["scale"].astype(np.float32)[..., None]
        return vectors


def _rotation(channels: int) -> Array:
    """Random signs, then a DCT-IV: it spreads a channel as a Hadamard matrix does, but has every size.

    The signs come from a hash, since stored blocks outlive any one version of numpy's generators.
    """
    noise = np.frombuffer(hashlib.shake_128(b"turboquant").digest(channels), np.uint8)
    centres = np.arange(channels) + 0.5
    cosines = np.cos(np.pi / channels * np.outer(centres, centres)) * np.sqrt(2 / channels)
    rotation: Array = np.where(noise[:, None] & 1, cosines, -cosines).astype(np.float32)
    return rotation


def _product(tiles: Array, matrix: Array) -> Array:
    product: Array = tiles.reshape(-1, len(matrix)) @ matrix  # one large product, not one a tile
    return product.reshape(tiles.shape)


def _energy(vectors: Array) -> Array:
    energy: Array = np.einsum("...i,...i->...", vectors, vectors)
    return energy
