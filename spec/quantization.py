"""What the `quantization_config` of a config.json says, reduced to what the tensors cannot say."""

from collections.abc import Callable, Collection
from typing import Annotated, Any

import msgspec

from greenroom.spec.errors import SetupError

USE_ANOTHER = "Use a format in docs/quantized-checkpoints.md, or the 16-bit model with --quantization."
_Size = Annotated[int, msgspec.Meta(gt=0)]
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)


class Quantization(msgspec.Struct, frozen=True):
    method: str
    # The (outputs, inputs) that may share a scale, besides a whole row and a whole matrix. A layer's
    # scales do not tell, since the last tile can be cut short.
    tiles: tuple[tuple[int, int], ...] = ()
    bits: int = 0  # 0 where each layer's tensors tell
    zero_offset: int = 0  # added to each stored zero point


class _UnsupportedError(Exception):
    pass


def _require(field: str, value: object, allowed: Collection[object]) -> None:
    if value not in allowed:
        raise _UnsupportedError(f"{field} {value!r} (supported: {', '.join(map(str, allowed))})")


def _group_tiles(group_size: int | None) -> tuple[tuple[int, int], ...]:
    return ((1, group_size),) if group_size and group_size > 0 else ()


class _Awq(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str | None = None  # the newer name of `version`
    backend: str | None = None


def _awq(raw: object) -> Quantization:
    config = msgspec.convert(raw, _Awq)
    _require("AWQ version", (config.version or config.format or "gemm").lower(), ["gemm"])
    _require("AWQ bits", config.bits, [4])
    _require("AWQ zero_point", config.zero_point, [True])
    if config.backend == "llm-awq":
        raise _UnsupportedError("the AWQ backend 'llm-awq'")
    return Quantization("awq", _group_tiles(config.group_size), config.bits)


class _Gptq(msgspec.Struct):
    bits: int
    group_size: int = 128
    checkpoint_format: str | None = None
    format: str | None = None  # the newer name of `checkpoint_format`
    is_marlin_format: bool = False
    dynamic: dict[str, object] | None = None


def _gptq(raw: object) -> Quantization:
    config = msgspec.convert(raw, _Gptq)
    format = "marlin" if config.is_marlin_format else config.checkpoint_format or config.format or "gptq"
    _require("GPTQ checkpoint_format", format, ["gptq", "gptq_v2"])
    _require("GPTQ bits", config.bits, [4, 8])
    # A pattern that starts with "-:" only leaves layers unquantised, which their tensors show.
    if any(not pattern.startswith("-:") for pattern in config.dynamic or {}):
        raise _UnsupportedError("GPTQ settings that differ between layers ('dynamic')")
    return Quantization("gptq", _group_tiles(config.group_size), config.bits, int(format == "gptq"))


class _Fp8(msgspec.Struct):
    fmt: str = "e4m3"
    weight_block_size: tuple[_Size, _Size] | None = None


def _fp8(raw: object) -> Quantization:
    config = msgspec.convert(raw, _Fp8)
    _require("FP8 fmt", config.fmt, ["e4m3"])
    return Quantization("fp8", (config.weight_block_size,) if config.weight_block_size else ())


class _WeightScheme(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[_Size, _Size] | None = None


class _ConfigGroup(msgspec.Struct):
    weights: _WeightScheme | None = None
    format: str | None = None


class _CompressedTensors(msgspec.Struct):
    format: str = "dense"
    config_groups: dict[str, _ConfigGroup] = {}
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def _compressed_tensors(raw: object) -> Quantization:
    config = msgspec.convert(raw, _CompressedTensors)
    _require("the sparsity format", (config.sparsity_config or {}).get("format", "dense"), ["dense"])
    if config.transform_config:
        raise _UnsupportedError("rotated weights ('transform_config')")
    tiles: set[tuple[int, int]] = set()
    for group in config.config_groups.values():
        if scheme := group.weights:
            _require("the compressed-tensors format", group.format or config.format, _COMPRESSED_FORMATS)
            _require(
                "weights of type", f"{scheme.type}{scheme.num_bits}", ["int4", "int8", "float4", "float8"]
            )
            if scheme.type == "float" and not scheme.symmetric:
                raise _UnsupportedError("float weights with zero points")
            tiles.update(
                [scheme.block_structure] if scheme.block_structure else _group_tiles(scheme.group_size)
            )
    return Quantization("compressed-tensors", tuple(sorted(tiles)))


_PARSERS: dict[str, Callable[[object], Quantization]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": lambda raw: Quantization("mxfp4"),  # of gpt-oss's experts
}


def parse_quantization(model_config: dict[str, Any], source: str) -> Quantization | None:
    # Early compressed-tensors checkpoints use the second name.
    raw = model_config.get("quantization_config") or model_config.get("compression_config")
    if not raw:
        return None
    try:
        method = str(msgspec.convert(raw, dict[str, object]).get("quant_method")).lower()
        _require("quant_method", method, _PARSERS)
        return _PARSERS[method](raw)
    except _UnsupportedError as error:
        raise SetupError(f"{source} asks for {error}, which Greenroom cannot run.", USE_ANOTHER) from None
    except msgspec.ValidationError as error:
        raise SetupError(
            f"The quantization_config of {source} is not usable: {error}.", "Correct that value."
        ) from None
