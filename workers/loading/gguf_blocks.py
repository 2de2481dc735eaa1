"""GGUF's quantised blocks, taken apart into codes and scales. No weight passes through a float."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from greenroom.kernels.weights import Array, Quantized

_CHUNK_WEIGHTS = 1 << 18  # unpacked at once, so that the temporaries stay in the processor's cache
_TOP_FLOAT16_EXPONENT = 15

Scaling = tuple[Array, Array | None, float]  # scales, minimums, multiplier


def _bytes(field: Array) -> Array:
    return np.ascontiguousarray(field).view(np.uint8)


def _spread(field: Array, bits: int, run: int) -> Array:
    """One byte for each code. A run of bytes holds its first `run` codes in the lowest bits, and so on."""
    packed = _bytes(field)
    # numpy is slow over short rows, so a whole run moves as one opaque item.
    codes = np.empty((packed.size // run, 8 // bits), f"V{run}")
    for part in range(8 // bits):
        codes[:, part] = (packed >> part * bits & (1 << bits) - 1).view(codes.dtype)
    return codes.view(np.uint8).ravel()


def _join(nibbles: Array, high_bits: Array) -> Array:
    codes: Array = nibbles | high_bits * 16
    return codes


def _q8_codes(blocks: Array) -> Array:
    return _bytes(blocks["low"]) ^ 0x80  # from two's complement to an offset of 128


def _q4_codes(blocks: Array) -> Array:
    return _spread(blocks["low"], 4, 16)


def _q5_codes(blocks: Array) -> Array:
    return _join(_q4_codes(blocks), np.unpackbits(_bytes(blocks["high"]), bitorder="little"))


def _q4_k_codes(blocks: Array) -> Array:
    return _spread(blocks["low"], 4, 32)


def _q5_k_codes(blocks: Array) -> Array:
    return _join(_q4_k_codes(blocks), _spread(blocks["high"], 1, 32))


def _q6_k_codes(blocks: Array) -> Array:
    return _join(_spread(blocks["low"], 4, 64), _spread(blocks["high"], 2, 32))


def _stored_scaling(blocks: Array) -> Scaling:
    return blocks["scale"], blocks["minimum"] if "minimum" in (blocks.dtype.names or ()) else None, 1.0


def _times(unit: Array, steps: Array) -> Array:
    """Rounded to float16, so off by at most 2**-11 of itself. A product that is subnormal is exact."""
    product: Array = (unit.astype(np.float32)[:, None] * steps).astype(np.float16)
    return product


def _k_scaling(blocks: Array) -> Scaling:
    """Each of eight groups has a 6-bit multiple of the block's scale, and another of its minimum."""
    # The first four groups have a byte for each, whose spare top bits extend the last four's nibbles.
    scales, minimums, nibbles = np.split(blocks["steps"], 3, axis=1)
    scales = np.hstack([scales & 63, scales >> 6 << 4 | nibbles & 15])
    minimums = np.hstack([minimums & 63, minimums >> 6 << 4 | nibbles >> 4])
    return _times(blocks["scale"], scales), _times(-blocks["minimum"], minimums), 1.0


def _q6_k_scaling(blocks: Array) -> Scaling:
    return _times(blocks["scale"], blocks["steps"]), None, 1.0


def _mxfp4_scaling(blocks: Array) -> Scaling:
    """Scales are powers of two with float32's range, so the largest is moved to the top of float16's."""
    exponents = blocks["exponent"].astype(np.int32) - 128  # the bias is 127, and the levels are doubled
    shift = int(exponents.max()) - _TOP_FLOAT16_EXPONENT
    return np.ldexp(np.float32(1), exponents - shift).astype(np.float16), None, 2.0**shift


@dataclass(frozen=True)
class BlockType:
    format: str  # a key of CODE_FORMATS
    fields: dict[str, str]  # in the order of the file; `low` and `high` are the bits of the codes
    codes: Callable[[Array], Array]
    scaling: Callable[[Array], Scaling] = _stored_scaling

    def unpack(self, data: Array, shape: tuple[int, ...]) -> Quantized:
        blocks = data.view(list(self.fields.items()))
        codes = np.empty(shape, np.uint8)
        by_block = codes.reshape(len(blocks), -1)
        step = _CHUNK_WEIGHTS // by_block.shape[1]
        for start in range(0, len(blocks), step):
            by_block[start : start + step].ravel()[:] = self.codes(blocks[start : start + step])
        scales, minimums, multiplier = self.scaling(blocks)
        rows = (*shape[:-1], -1)
        minimums = None if minimums is None else np.ascontiguousarray(minimums).reshape(rows)
        return Quantized(self.format, codes, np.ascontiguousarray(scales).reshape(rows), minimums, multiplier)


_SCALE = {"scale": "<f2"}
_AFFINE = _SCALE | {"minimum": "<f2"}
BLOCK_TYPES = {
    "Q8_0": BlockType("q8_0", _SCALE | {"low": "V32"}, _q8_codes),
    "Q4_0": BlockType("q4_0", _SCALE | {"low": "V16"}, _q4_codes),
    "Q4_1": BlockType("q4_1", _AFFINE | {"low": "V16"}, _q4_codes),
    "Q5_0": BlockType("q5_0", _SCALE | {"high": "V4", "low": "V16"}, _q5_codes),
    "Q5_1": BlockType("q5_1", _AFFINE | {"high": "V4", "low": "V16"}, _q5_codes),
    "Q4_K": BlockType("q4_1", _AFFINE | {"steps": "12u1", "low": "V128"}, _q4_k_codes, _k_scaling),
    "Q5_K": BlockType(
        "q5_1", _AFFINE | {"steps": "12u1", "high": "V32", "low": "V128"}, _q5_k_codes, _k_scaling
    ),
    "Q6_K": BlockType(
        "q6_k", {"low": "V128", "high": "V64", "steps": "16i1"} | _SCALE, _q6_k_codes, _q6_k_scaling
    ),
    "MXFP4": BlockType("mxfp4", {"exponent": "u1", "low": "V16"}, _q4_codes, _mxfp4_scaling),
}
