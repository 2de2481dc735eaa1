"""The flags for speculation, and whether a draft model suits its target."""

import argparse
from pathlib import Path

from greenroom.cli.flags import flag_name, integer
from greenroom.cli.hub import find_drafter
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.families.foreign import TRANSFORMERS
from greenroom.spec.head_config import HeadCheckpoint
from greenroom.spec.options import MOST_DRAFT_TOKENS, QUANTIZATIONS, SPECULATION_MODES, DraftOptions
from greenroom.spec.topology import Topology

DRAFT_FLAGS = ("draft_model", "draft_quantization", "num_speculative_tokens")
_AS_STORED = "none"


def add_draft_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("speculation").add_argument
    add(
        "--speculative",
        choices=SPECULATION_MODES,
        default="auto",
        help="auto: the better of suffix decoding and any --draft-model, for each request (default: auto)",
    )
    add(
        "--draft-model",
        metavar="NAME",
        help="a small model with the same tokenizer, a head in the speculators format, or mtp for its own",
    )
    add(
        "--draft-quantization",
        choices=(*QUANTIZATIONS, _AS_STORED),
        help="of the draft model's weights, which changes no answer (default: q8_0)",
    )
    add(
        "--num-speculative-tokens",
        type=integer(1, MOST_DRAFT_TOKENS),
        metavar="N",
        help=f"the most guesses for a sequence in a step (default: {MOST_DRAFT_TOKENS})",
    )


def check_draft_flags(flags: argparse.Namespace, topology: Topology, model: str) -> None:
    mode = flags.speculative
    unused = {"off": DRAFT_FLAGS, "suffix": DRAFT_FLAGS[:2]}.get(mode, ())
    if idle := next((key for key in unused if getattr(flags, key) is not None), None):
        raise SetupError(f"{flag_name(idle)} does nothing with --speculative {mode}.", "Leave one out.")
    if flags.draft_model is None:
        if mode == "model" or flags.draft_quantization:
            wanting = "--speculative model" if mode == "model" else "--draft-quantization"
            raise SetupError(f"{wanting} needs --draft-model.", "Name one, or leave that out.")
        if mode == "suffix" or flags.num_speculative_tokens:
            wanting = "--speculative suffix" if mode == "suffix" else "--num-speculative-tokens"
            check_drafter(topology, model, wanting)


def check_drafter(topology: Topology, model: str, wanting: str) -> None:
    placed = topology.placing(model, True)
    if placed.serving(model, "worker") and not placed.serving(model, "drafter"):
        raise SetupError(f"{wanting} needs a drafter.", "Add an actor of that kind to the topology.")


def draft_options(flags: argparse.Namespace, target: Checkpoint) -> DraftOptions:
    """May download."""
    most_tokens = flags.num_speculative_tokens or MOST_DRAFT_TOKENS
    if flags.draft_model is None:
        return DraftOptions(most_tokens=most_tokens)
    quantization = None if flags.draft_quantization == _AS_STORED else flags.draft_quantization or "q8_0"
    try:
        found = find_drafter(flags.draft_model, target)
    except SetupError as error:
        raise SetupError(f"With --draft-model: {error}") from None
    if isinstance(found, HeadCheckpoint):
        return DraftOptions(head=found, quantization=quantization, most_tokens=most_tokens)
    _check_draft_model(flags.draft_model, found, target)
    if found.config.family == TRANSFORMERS or found.format != "safetensors":  # these load as they are stored
        quantization = quantization if flags.draft_quantization else None
    return DraftOptions(model=found, quantization=quantization, most_tokens=most_tokens)


def _check_draft_model(name: str, draft: Checkpoint, target: Checkpoint) -> None:
    from greenroom.spec.vocabulary import load_vocabulary  # every command loads this module

    if draft.task != "generate":
        raise SetupError(f"The draft model {name} is an encoder.", "Name a model that generates text.")
    if any(store.every != 1 for store in draft.config.cache_stores):
        raise SetupError(
            f"The draft model {name} has recurrent or compressed layers, which cannot undo a guess.",
            "Use a model with attention alone, or a head. The target's own may do: --draft-model mtp.",
        )
    ours, theirs = (load_vocabulary(Path(each.path)) for each in (target, draft))
    # Tokens that were added may differ, as between a base model and one tuned from it.
    size = min(target.config.vocab_size, draft.config.vocab_size)
    ids = sorted(set(range(size)) - {*ours.added_ids.values(), *theirs.added_ids.values()})
    for id, own, other in zip(ids, ours.spellings(ids), theirs.spellings(ids), strict=True):
        if own and other and own != other:
            raise SetupError(
                f"The draft model {name} has another tokenizer: its token {id} is {other!r}, not {own!r}.",
                "Use a smaller model of the same family, or train a head with `greenroom train-drafter`.",
            )
