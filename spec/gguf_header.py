"""The header of a GGUF file: its metadata, and where each tensor lies."""

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from greenroom.spec.errors import SetupError
from greenroom.spec.safetensors_index import TensorInfo

REDOWNLOAD = "Delete the file and download or copy it again."


class TensorType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int


TENSOR_TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    30: TensorType("BF16", 1, 2),
    8: TensorType("Q8_0", 32, 34),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    39: TensorType("MXFP4", 32, 17),
}
# Known only so that an error can name them.
_OTHER_TYPES = {
    **dict(enumerate(["Q8_1", "Q2_K", "Q3_K"], 9)),
    **dict(enumerate(["Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S"], 15)),
    **dict(enumerate(["IQ4_XS", "I8", "I16", "I32", "I64", "F64", "IQ1_M"], 23)),
    **dict(enumerate(["Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0", "TQ2_0"], 31)),
    **dict(enumerate(["NVFP4", "Q1_0"], 40)),
}
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PART_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]  # by their GGUF names, with the slowest axis first


class _Cursor:
    """Reads little-endian values in order. One that lies past the end raises `struct.error`."""

    def __init__(self, data: mmap.mmap, offset: int) -> None:
        self._data = data
        self.offset = offset

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        values = layout.unpack_from(self._data, self.offset)
        self.offset += layout.size
        return values

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def strings(self, count: int) -> list[str]:
        # A vocabulary is several hundred thousand strings, so this loop uses only locals.
        data, end, size, strings = self._data, self.offset, len(self._data), []
        read_length = struct.Struct("<Q").unpack_from
        for _ in range(count):
            start = end + 8
            end = start + read_length(data, end)[0]
            if end > size:
                raise struct.error
            strings.append(data[start:end].decode("utf-8", "replace"))
        self.offset = end
        return strings

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind == _ARRAY:
            return [self.values(self.number("I"), self.number("Q")) for _ in range(count)]
        return list(self.numbers(_NUMBER_CODES[kind], count))


def part_names(name: str) -> list[str]:
    """The names of all the files of a model, given that of any one. Large models come in parts."""
    match = _PART_NAME.fullmatch(name)
    if not match or not int(match[2]):
        return [name]
    return [f"{match[1]}-{part + 1:05}-of-{match[2]}.gguf" for part in range(int(match[2]))]


def read_header(path: Path) -> GgufHeader:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise SetupError(
                    f"{path} is not a GGUF file.", "Give a GGUF file, or a model's whole folder."
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                header, size = _parse(_Cursor(data, 4), path), len(data)
    except OSError as error:
        raise SetupError(
            f"Cannot read {path}: {error.strerror}.", "Check the path, and that any parts are side by side."
        ) from None
    except (struct.error, KeyError, TypeError, ValueError, RecursionError):
        raise SetupError(f"{path} is truncated, or its header is damaged.", REDOWNLOAD) from None
    needed = max((tensor.end for tensor in header.tensors.values()), default=0)
    if needed > size:
        raise SetupError(f"{path} is truncated: it has {size:,} of {needed:,} bytes.", REDOWNLOAD)
    return header


def _parse(cursor: _Cursor, path: Path) -> GgufHeader:
    version = cursor.number("I")
    if version not in (2, 3):
        found = f"GGUF version {version}" if version & 0xFFFF else "big-endian"
        raise SetupError(f"{path} is {found}.", "Use a little-endian file of version 2 or 3.")
    tensor_count, key_count = cursor.numbers("Q", 2)
    metadata = {}
    for _ in range(key_count):
        key = cursor.strings(1)[0]
        metadata[key] = cursor.values(cursor.number("I"), 1)[0]
    entries = []
    for _ in range(tensor_count):
        name = cursor.strings(1)[0]
        shape = cursor.numbers("Q", cursor.number("I"))[::-1]
        entries.append((name, shape, cursor.number("I"), cursor.number("Q")))
    _check_types({number for _, _, number, _ in entries}, path)

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment <= 0:
        raise ValueError
    base = cursor.offset + -cursor.offset % alignment
    tensors = {}
    for name, shape, number, offset in entries:
        kind = TENSOR_TYPES[number]
        if not shape or 0 in shape or shape[-1] % kind.block_weights or offset % alignment:
            raise ValueError
        size = math.prod(shape) // kind.block_weights * kind.block_bytes
        tensors[name] = TensorInfo(str(path), kind.name, shape, base + offset, base + offset + size)
    return GgufHeader(metadata, tensors)


def _check_types(numbers: set[int], path: Path) -> None:
    if unknown := sorted(numbers - TENSOR_TYPES.keys()):
        names = ", ".join(_OTHER_TYPES.get(number, f"number {number}") for number in unknown)
        raise SetupError(
            f"{path} has tensors of a type that Greenroom does not support: {names}.",
            "Use a Q4_K_M, Q5_K_M, Q6_K, Q8_0 or Q4_0 file. "
            f"The supported tensor types are {', '.join(kind.name for kind in TENSOR_TYPES.values())}.",
        )
