"""Train a small EAGLE-3 head on a model's own answers, for --draft-model."""

import argparse
from pathlib import Path

from greenroom.cli.flags import add_loading_arguments, add_model_argument, integer, number, seconds

USAGE = "MODEL --data FILE [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add = parser.add_argument_group("answers").add_argument
    add("--data", type=Path, required=True, metavar="FILE", help="JSONL: a conversation or a prompt a line")
    add("--prompts", type=integer(2), metavar="N", help="use only the file's first N (default: all)")
    add(
        "--temperature",
        type=number(lambda value: 0 <= value <= 2, "from 0 to 2"),
        default=0.6,
        metavar="X",
        help="of the model's answers (default: %(default)s)",
    )
    add("--max-tokens", type=integer(1), default=256, metavar="N", help="of an answer (default: %(default)s)")
    add = parser.add_argument_group("training").add_argument
    add(
        "--output",
        type=Path,
        default=Path("drafter"),
        metavar="DIR",
        help="for the head, and the work files from which a run resumes (default: %(default)s)",
    )
    add(
        "--epochs",
        type=number(lambda count: 0 < count <= 1000, "above 0 and at most 1000"),
        default=5.0,
        metavar="X",
        help="passes over the answers, those of earlier runs included (default: %(default)g)",
    )
    add(
        "--learning-rate",
        type=number(lambda rate: 0 < rate <= 1, "above 0 and at most 1"),
        default=0.02,
        metavar="X",
        help="Muon's, at its peak (default: %(default)s)",
    )
    add(
        "--draft-vocab-size",
        type=integer(32),
        metavar="N",
        help="how many tokens the head can guess (default: from 4096 to 32000, by the model's size)",
    )
    add("--seed", type=integer(0), default=0, metavar="N", help="of the first weights and the batches")
    add(
        "--checkpoint-interval",
        type=seconds,
        default=180.0,
        metavar="SECONDS",
        help="between checkpoints, each of which also writes the head (default: %(default)g)",
    )
    add_loading_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from greenroom.cli.train_drafter.stages import train_drafter  # every command loads this module

    train_drafter(arguments)
