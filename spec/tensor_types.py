"""The types of a safetensors file's tensors."""

from typing import NamedTuple


class TensorType(NamedTuple):
    torch_name: str
    size: int  # in bytes
    not_finite: int = 0  # the bits that are all set in each NaN and infinity, and in nothing else


TENSOR_TYPES = {
    "F32": TensorType("float32", 4, 0x7F800000),
    "F16": TensorType("float16", 2, 0x7C00),
    "BF16": TensorType("bfloat16", 2, 0x7F80),
    "F8_E4M3": TensorType("float8_e4m3fn", 1, 0x7F),
    "F8_E5M2": TensorType("float8_e5m2", 1, 0x7C),
    "F8_E8M0": TensorType("float8_e8m0fnu", 1, 0xFF),
    "I64": TensorType("int64", 8),
    "I32": TensorType("int32", 4),
    "I16": TensorType("int16", 2),
    "I8": TensorType("int8", 1),
    "U8": TensorType("uint8", 1),
    "BOOL": TensorType("bool", 1),
}
TORCH_NAMES = {kind.torch_name: name for name, kind in TENSOR_TYPES.items()}
CONVERTIBLE = {"F32", "F16", "BF16"}  # a model that has one of these can take any
