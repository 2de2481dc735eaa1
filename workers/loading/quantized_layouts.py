"""How AWQ, GPTQ, compressed-tensors and FP8 checkpoints lay a layer out in tensors."""

from collections.abc import Callable

import numpy as np

from greenroom.kernels.weights import CODE_FORMATS, GROUP, Array, Dense
from greenroom.spec.errors import SetupError
from greenroom.spec.quantization import USE_ANOTHER, Quantization
from greenroom.spec.safetensors_index import TensorInfo
from greenroom.workers.loading.quantized_layer import StoredLayer
from greenroom.workers.loading.safetensors import FLOAT_FORMATS, map_array

_NUMPY_TYPES = {
    "I8": np.int8,
    "U8": np.uint8,
    "I32": np.int32,
    "I64": np.int64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": np.uint16,
    "F8_E4M3": np.uint8,
    "F8_E8M0": np.uint8,
}
# Which nibble of an AWQ word holds each of its eight outputs: the even ones come first.
_AWQ_NIBBLES = [output // 2 + output % 2 * 4 for output in range(8)]


def bit_fields(words: Array, bits: int) -> Array:
    """The 4-bit or 8-bit fields of each row's words, lowest first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    wide = octets.astype(np.uint16)
    nibbles: Array = (wide | wide << 4) & 0x0F0F
    return nibbles.view(np.uint8)


def powers_of_two(exponents: Array) -> Array:
    """Of bare exponents, biased as a float32's are."""
    powers: Array = (exponents.astype(np.uint32) << 23).view(np.float32)
    return powers


def _awq_fields(words: Array) -> Array:
    return bit_fields(words, 4).reshape(-1, 8).take(_AWQ_NIBBLES, axis=1).reshape(len(words), -1)


def _offset_binary(signed: Array) -> Array:
    codes: Array = signed.view(np.uint8) ^ 0x80
    return codes


class LayerReader:
    """Reads the tensors `<layer>.<part>`, and checks that they fit each other."""

    def __init__(self, layer: str, tensors: dict[str, TensorInfo], quantization: Quantization) -> None:
        self._layer = layer
        self._tensors = tensors
        self._quantization = quantization

    def read(self) -> StoredLayer:
        if self._quantization.method == "awq":
            return self._awq()
        if self._quantization.method == "gptq":
            return self._gptq()
        if not self._has("weight_packed"):
            return self._bytes()
        return (
            self._packed_integers() if self._info("weight_packed").dtype == "I32" else self._packed_floats()
        )

    def _awq(self) -> StoredLayer:
        """A row for each input, with outputs packed into words."""
        words = self._matrix("qweight", "I32")
        shape = (words.shape[1] * 8, words.shape[0])
        zeros = _awq_fields(self._matrix("qzeros", "I32"))
        return self._assemble("q4_0", shape, lambda: _awq_fields(words).T, self._scales("scales").T, zeros.T)

    def _gptq(self) -> StoredLayer:
        """A column for each output, with inputs packed into words. Zero points are packed by output."""
        bits, words = self._quantization.bits, self._matrix("qweight", "I32")
        shape = (words.shape[1], words.shape[0] * 32 // bits)
        zeros = (bit_fields(self._matrix("qzeros", "I32"), bits) + self._quantization.zero_offset) & (
            2**bits - 1
        )
        scales = self._scales("scales")
        return self._assemble(f"q{bits}_0", shape, lambda: bit_fields(words.T, bits), scales.T, zeros.T)

    def _packed_integers(self) -> StoredLayer:
        """A row for each output, with inputs packed into words. Zero points are packed by output."""
        words, sizes = (
            self._matrix("weight_packed", "I32"),
            self._array("weight_shape", "I64", "I32").tolist(),
        )
        outputs = len(words)
        bits = next((b for b in (4, 8) if sizes == [outputs, words.shape[1] * 32 // b]), None)
        if bits is None:
            raise self._mismatch(f"has packed weights that do not fill the shape {sizes} with 4 or 8 bits")
        zeros = None
        if self._has("weight_zero_point"):
            if self._info("weight_zero_point").dtype == "I32":
                zeros = bit_fields(self._matrix("weight_zero_point", "I32").T, bits).T[:outputs]
            else:
                zeros = self._array("weight_zero_point", "I8").astype(np.int16) + 2 ** (bits - 1)
        shape, scales = (outputs, sizes[1]), self._scales("weight_scale")
        return self._assemble(f"q{bits}_0", shape, lambda: bit_fields(words, bits), scales, zeros)

    def _packed_floats(self) -> StoredLayer:
        """Two E2M1 floats to a byte. The kernels' levels are twice their values."""
        pairs = self._matrix("weight_packed", "U8")
        format, multiplier = "mxfp4", 0.5
        if self._info("weight_scale").dtype == "F8_E4M3":
            divisor = self._scales("weight_global_scale")
            if divisor.size != 1 or divisor.item() <= 0:
                raise self._mismatch("has a weight_global_scale that is not one positive number")
            format, multiplier = "nvfp4", 0.5 / divisor.item()
        shape, scales = (len(pairs), pairs.shape[1] * 2), self._scales("weight_scale")
        return self._assemble(format, shape, lambda: bit_fields(pairs, 4), scales, multiplier=multiplier)

    def _bytes(self) -> StoredLayer:
        """One signed integer or E4M3 float for each weight."""
        values = self._matrix("weight", "I8", "F8_E4M3")
        shape = (values.shape[0], values.shape[1])
        # Despite its name, weight_scale_inv multiplies too.
        scales = self._scales("weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale")
        if self._info("weight").dtype == "F8_E4M3":
            return self._assemble("fp8", shape, lambda: values, scales)
        zeros = (
            _offset_binary(self._array("weight_zero_point", "I8")) if self._has("weight_zero_point") else None
        )
        return self._assemble("q8_0", shape, lambda: _offset_binary(values), scales, zeros)

    def _assemble(
        self,
        format: str,
        shape: tuple[int, int],
        unpack_codes: Callable[[], Array],
        scales: Array,
        zeros: Array | None = None,
        multiplier: float = 1.0,
    ) -> StoredLayer:
        if shape[1] % GROUP:
            raise self._unsupported(f"has {shape[1]} inputs, not a multiple of {GROUP}")
        if zeros is not None:
            zeros = zeros.reshape(-1, 1) if zeros.ndim < 2 else zeros
            if zeros.shape != scales.shape:
                raise self._mismatch(f"has {zeros.shape} zero points for {scales.shape} scales")
        tile, span = self._tile(shape, scales.shape), CODE_FORMATS[format].span
        if tile[1] % span:
            raise self._unsupported(f"has the group size {tile[1]}, not a multiple of {span}")
        for part in filter(self._has, ("g_idx", "weight_g_idx")):
            if not np.array_equal(self._array(part, "I32", "I64"), np.arange(shape[1]) // tile[1]):
                raise self._unsupported(f"is in activation order (act-order, desc_act: see its {part})")
        return StoredLayer(format, shape, tile, unpack_codes, scales, zeros, multiplier)

    def _tile(self, shape: tuple[int, int], counts: tuple[int, ...]) -> tuple[int, int]:
        outputs, inputs = shape
        fitting = {
            (min(rows, outputs), min(columns, inputs))
            for rows, columns in (shape, (1, inputs), *self._quantization.tiles)
            if (-(-outputs // rows), -(-inputs // columns)) == counts
        }
        if len(fitting) != 1:
            raise self._mismatch(f"has {counts} scales for {shape} weights, which fits no single group size")
        return fitting.pop()

    def _scales(self, part: str) -> Array:
        """As a float32 matrix."""
        stored, dtype = self._array(part, *FLOAT_FORMATS, "F8_E4M3", "F8_E8M0", "U8"), self._info(part).dtype
        stored = stored.reshape(-1, 1) if stored.ndim < 2 else stored
        if dtype in FLOAT_FORMATS:
            scales = Dense(FLOAT_FORMATS[dtype], stored).to_float32()
        elif dtype == "F8_E4M3":
            scales = CODE_FORMATS["fp8"].levels[stored]
        else:
            scales = powers_of_two(stored)
        if not np.isfinite(scales).all():
            raise self._mismatch(f"has values in {part} that are not finite")
        return scales

    def _matrix(self, part: str, *dtypes: str) -> Array:
        array = self._array(part, *dtypes)
        if array.ndim != 2:
            raise self._unsupported(f"has a {part} of the shape {array.shape}, not one matrix")
        return array

    def _array(self, part: str, *dtypes: str) -> Array:
        info = self._info(part)
        if info.dtype not in dtypes:
            raise self._unsupported(f"has a {part} of the type {info.dtype}")
        if info.elements == 0:
            raise self._mismatch(f"has an empty {part}")
        return map_array(f"{self._layer}.{part}", info, _NUMPY_TYPES[info.dtype])

    def _has(self, part: str) -> bool:
        return f"{self._layer}.{part}" in self._tensors

    def _info(self, part: str) -> TensorInfo:
        if not self._has(part):
            raise self._mismatch(f"lacks its tensor {part}")
        return self._tensors[f"{self._layer}.{part}"]

    def _unsupported(self, fact: str) -> SetupError:
        return SetupError(f"The layer {self._layer} {fact}, which Greenroom cannot run.", USE_ANOTHER)

    def _mismatch(self, fact: str) -> SetupError:
        return SetupError(
            f"The layer {self._layer} {fact}.",
            "Check that the quantization_config belongs to these weights, or download them again.",
        )
