"""The flags that say how to load a model, for every command that loads one."""

import argparse
from collections.abc import Callable

from greenroom.spec.options import FLOAT_BYTES, QUANTIZATIONS, WEIGHT_CACHE_MODES, WorkerOptions
from greenroom.spec.sizes import parse_size

_DTYPES = {"auto": None, "half": "float16", "float": "float32"} | {name: name for name in FLOAT_BYTES}


def integer(low: int, high: int = 2**31 - 1, step: int = 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high or int(text) % step:
            kind = "a whole number" if step == 1 else f"a multiple of {step}"
            raise argparse.ArgumentTypeError(f"{text!r} is not {kind} from {low} to {high}")
        return int(text)

    return parse


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_model_argument(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    meaning = "a Hugging Face id, a folder, a GGUF file, or ID:FILE.gguf"
    parser.add_argument("model", nargs="?" if optional else None, metavar="MODEL", help=meaning)


def add_loading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--revision", help="the branch, tag or commit of a hub model")
    add("--dtype", choices=_DTYPES, default="auto", help="how weights are held (default: as stored)")
    add("--quantization", choices=QUANTIZATIONS, help="round the weights to 8 or 4 bits while loading")
    add("--max-model-len", type=integer(2), metavar="N", help="the longest sequence (default: the model's)")
    add(
        "--kv-cache-dtype",
        choices=_DTYPES,
        default="auto",
        help="default: float16, or float32 with float32 weights",
    )
    add(
        "--kv-cache-size",
        type=size,
        metavar="SIZE",
        help="such as 256MB (default: half the memory left free)",
    )
    add(
        "--weight-cache",
        choices=WEIGHT_CACHE_MODES,
        default="map",
        help="how packed weights on disk are used (default: %(default)s)",
    )
    add(
        "--weight-cache-size",
        type=size,
        default=WorkerOptions().weight_cache_bytes,
        metavar="SIZE",
        help="the most disk that they take (default: 20GB)",
    )
    add("--backend", metavar="NAME", help="cpu or reference (default: cpu, if it was built)")
    add("--threads", type=integer(1, 1024), metavar="N", help="compute threads (default: the usable cores)")


def worker_options(arguments: argparse.Namespace) -> WorkerOptions:
    return WorkerOptions(
        backend=arguments.backend,
        threads=arguments.threads,
        dtype=_DTYPES[arguments.dtype],
        quantization=arguments.quantization,
        kv_cache_dtype=_DTYPES[arguments.kv_cache_dtype],
        kv_cache_bytes=arguments.kv_cache_size,
        max_model_len=arguments.max_model_len,
        weight_cache=arguments.weight_cache,
        weight_cache_bytes=arguments.weight_cache_size,
    )
