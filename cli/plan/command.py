"""Say what a model's weights and KV cache take, and how many sequences fit. It reads only a config."""

import argparse

import msgspec

from greenroom.cli.flags import (
    add_gpu_share_argument,
    add_sizing_arguments,
    add_sparse_arguments,
    integer,
    size,
    sizing_options,
)
from greenroom.cli.hub import find_config
from greenroom.cli.lora_flags import add_lora_arguments, with_lora
from greenroom.cli.parallel_flags import add_parallel_arguments, flagged_layout
from greenroom.cli.plan.devices import CARDS, device_or_card, find_target
from greenroom.cli.plan.report import describe
from greenroom.cli.results import show
from greenroom.spec.block_layout import PAGE_TOKENS
from greenroom.spec.errors import SetupError
from greenroom.spec.options import BatchOptions
from greenroom.spec.parallel import LAYOUT_KEYS

USAGE = "MODEL [--device DEVICE] [--memory SIZE] [--length N] [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a Hugging Face id, a folder, a config.json or a GGUF file"
    )
    add = parser.add_argument_group("plan").add_argument
    add("--device", type=device_or_card, help=f"cpu, cuda:N, {', '.join(CARDS)} (default: this machine's)")
    add(
        "--memory",
        type=size,
        metavar="SIZE",
        help="the machine's free memory, or with a GPU all of the card's",
    )
    add("--length", type=integer(1), metavar="N", help="tokens in a sequence (default: --max-model-len)")
    add("--json", action="store_true", help="print the figures as JSON")

    add, defaults = parser.add_argument_group("as for serve").add_argument, BatchOptions()
    add_sizing_arguments(add)
    add_gpu_share_argument(add)
    for flag, kind, default, meaning in (
        ("--max-num-seqs", integer(1, 65536), defaults.max_num_seqs, "the most sequences in a step"),
        ("--max-num-batched-tokens", integer(1, 2**20), 0, "the most tokens in a step"),
        (
            "--block-size",
            integer(PAGE_TOKENS, 1024, PAGE_TOKENS),
            defaults.block_size,
            "tokens in a KV block",
        ),
    ):
        add(flag, type=kind, default=default, metavar="N", help=meaning)
    add_lora_arguments(parser, with_modules=False)
    add_sparse_arguments(parser)
    add_parallel_arguments(parser, LAYOUT_KEYS)


def run(arguments: argparse.Namespace) -> None:
    from greenroom.cli.plan.figures import make_plan  # every command loads this module, and needs no models

    target = find_target(arguments.device, arguments.memory)
    if arguments.gpu_memory_utilization and not target.is_gpu:
        raise SetupError("--gpu-memory-utilization is for a GPU.", "Leave it out, or name one with --device.")
    batch = BatchOptions(
        max_num_seqs=arguments.max_num_seqs,
        max_num_batched_tokens=arguments.max_num_batched_tokens,
        block_size=arguments.block_size,
    )
    path = find_config(arguments.model, arguments.revision)
    options = with_lora(sizing_options(arguments), arguments)
    plan = make_plan(path, options, batch, target, arguments.length, flagged_layout(arguments))
    show(msgspec.json.format(msgspec.json.encode(plan).decode()) if arguments.json else describe(plan))
