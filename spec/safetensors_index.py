"""Where each tensor of a safetensors checkpoint lies, read from the headers alone."""

import math
from pathlib import Path

import msgspec

from greenroom.spec.errors import SetupError
from greenroom.spec.text_files import read_json_object

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_LARGEST_HEADER = 100_000_000  # the format's own limit
_REDOWNLOAD = "Delete the file and download or copy it again."


class TensorInfo(msgspec.Struct, frozen=True):
    path: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def weight_file_names(folder: Path) -> list[str]:
    if not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    try:
        weight_map = read_json_object(folder / INDEX_FILE).get("weight_map")
        return sorted(set(msgspec.convert(weight_map, dict[str, str]).values()))
    except msgspec.ValidationError:
        raise SetupError(f"{folder / INDEX_FILE} has no usable weight_map.", _REDOWNLOAD) from None


def index_safetensors(folder: Path) -> dict[str, TensorInfo]:
    tensors: dict[str, TensorInfo] = {}
    for name in weight_file_names(folder):
        try:
            tensors |= index_file(folder / name)
        except OSError as error:
            raise SetupError(
                f"Cannot read the weights {folder / name}: {error.strerror}.",
                "Download the whole model in safetensors form; pickled .bin files are never loaded.",
            ) from None
    return tensors


def index_file(path: Path) -> dict[str, TensorInfo]:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= _LARGEST_HEADER else b""
    try:
        entries = msgspec.json.decode(header, type=dict[str, object])
        entries.pop("__metadata__", None)
        parsed = msgspec.convert(entries, dict[str, _Entry])
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise SetupError(f"{path} is truncated, or is not a safetensors file.", _REDOWNLOAD) from None
    base = 8 + length
    tensors = {
        name: TensorInfo(str(path), e.dtype, e.shape, base + e.data_offsets[0], base + e.data_offsets[1])
        for name, e in parsed.items()
    }
    needed = max((tensor.end for tensor in tensors.values()), default=base)
    if needed > size:
        raise SetupError(f"{path} is truncated: it has {size:,} of {needed:,} bytes.", _REDOWNLOAD)
    return tensors
