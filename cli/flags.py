"""The flags that say how to load a model, for every command that loads one."""

import argparse
import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from greenroom.spec.block_layout import FLOAT_BYTES, KV_BYTES, PAGE_TOKENS
from greenroom.spec.machine import parse_device
from greenroom.spec.options import (
    QUANTIZATIONS,
    SPARSE_BUDGET,
    SPARSE_METHODS,
    SPARSE_THRESHOLD,
    WEIGHT_CACHE_MODES,
    WorkerOptions,
)
from greenroom.spec.sizes import parse_size
from greenroom.spec.sparse_plan import check_sparse_options

_DTYPES = {"auto": None, "half": "float16", "float": "float32"} | {name: name for name in FLOAT_BYTES}
_KV_DTYPES = _DTYPES | {name: name for name in KV_BYTES} | {"fp8_e4m3": "fp8"}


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


def device(text: str) -> str | None:
    try:
        return parse_device(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def number(allows: Callable[[float], bool], kind: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if allows(float(text)):
                return float(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a number {kind}")

    return parse


seconds = number(lambda count: 0 < count <= 1e6, "of seconds above 0 and at most 1000000")


def flag_name(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def add_model_argument(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    meaning = "a Hugging Face id, a folder, a GGUF file, or ID:FILE.gguf"
    parser.add_argument("model", nargs="?" if optional else None, metavar="MODEL", help=meaning)


def add_sizing_arguments(add: Callable[..., object]) -> None:
    """Those that decide how much memory a model takes."""
    add("--revision", help="the branch, tag or commit of a hub model")
    add("--dtype", choices=_DTYPES, default="auto", help="how weights are held (default: as stored)")
    add("--quantization", choices=QUANTIZATIONS, help="round the weights to 8 or 4 bits while loading")
    add("--max-model-len", type=integer(2), metavar="N", help="the longest sequence (default: the model's)")
    add(
        "--kv-cache-dtype",
        choices=_KV_DTYPES,
        default="auto",
        help="default: float16, or float32 with float32 weights; on a GPU, the activations' type",
    )
    add(
        "--kv-cache-size",
        type=size,
        metavar="SIZE",
        help="such as 256MB (default: half the memory left free, or the rest of a GPU's budget)",
    )


def add_loading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add_sizing_arguments(add)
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
    add = parser.add_argument_group("device").add_argument
    add("--device", type=device, help="cpu, cuda or cuda:N (default: a GPU, if there is one)")
    add("--backend", metavar="NAME", help="cpu, triton, reference or transformers (default: what fits)")
    add("--threads", type=integer(1, 1024), metavar="N", help="for each engine (default: its share of cores)")
    for flag, meaning in (
        ("--exact", "the same answer bit for bit on a GPU too, at a cost in speed"),
        ("--enforce-eager", "capture no GPU graphs"),
    ):
        add(flag, action=argparse.BooleanOptionalAction, default=False, help=meaning)
    add_gpu_share_argument(add)
    add_sparse_arguments(parser)


def add_sparse_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sparse attention").add_argument
    add("--sparse-attention", choices=SPARSE_METHODS, help="read only some of the KV cache, which is lossy")
    add(
        "--sparse-budget",
        type=integer(64, 2**30, PAGE_TOKENS),
        metavar="N",
        help=f"tokens that a query reads, with quest or rocketkv (default: {SPARSE_BUDGET})",
    )
    add(
        "--sparse-threshold",
        type=number(lambda factor: 0 <= factor <= 1e9, "from 0 to 1000000000"),
        metavar="X",
        help=f"skip-softmax drops pages under X / context of the top weight (default: {SPARSE_THRESHOLD:g})",
    )
    add(
        "--hisparse",
        type=size,
        metavar="SIZE",
        help="keep the KV of layers that select pages in this much host memory, and not on the GPU",
    )


def add_gpu_share_argument(add: Callable[..., object]) -> None:
    add(
        "--gpu-memory-utilization",
        type=number(lambda share: 0 < share <= 1, "above 0 and at most 1"),
        metavar="SHARE",
        help="the most of the card's memory to take, for everything (default: 0.9)",
    )


def sizing_options(arguments: argparse.Namespace) -> WorkerOptions:
    options = WorkerOptions(
        dtype=_DTYPES[arguments.dtype],
        quantization=arguments.quantization,
        kv_cache_dtype=_KV_DTYPES[arguments.kv_cache_dtype],
        kv_cache_bytes=arguments.kv_cache_size,
        max_model_len=arguments.max_model_len,
        gpu_memory_utilization=arguments.gpu_memory_utilization,
        sparse_attention=arguments.sparse_attention,
        sparse_budget=arguments.sparse_budget,
        sparse_threshold=arguments.sparse_threshold,
        hisparse_bytes=arguments.hisparse,
    )
    check_sparse_options(options)
    return options


def worker_options(arguments: argparse.Namespace) -> WorkerOptions:
    return replace(
        sizing_options(arguments),
        device=arguments.device,
        backend=arguments.backend,
        threads=arguments.threads,
        weight_cache=arguments.weight_cache,
        weight_cache_bytes=arguments.weight_cache_size,
        exact=arguments.exact,
        enforce_eager=arguments.enforce_eager,
    )
