"""The flags that serve LoRA adapters beside a model."""

import argparse
import re
from pathlib import Path

import msgspec
from msgspec.structs import replace

from greenroom.cli.flags import flag_name, integer
from greenroom.spec.adapter import read_adapter
from greenroom.spec.errors import SetupError
from greenroom.spec.names import NAME_PATTERN
from greenroom.spec.options import NamedAdapter, WorkerOptions

LORA_FLAGS = ("enable_lora", "lora_modules", "max_loras", "max_lora_rank")


class _Module(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None


def add_lora_arguments(parser: argparse.ArgumentParser, with_modules: bool = True) -> None:
    add, defaults = parser.add_argument_group("LoRA").add_argument, WorkerOptions()
    add("--enable-lora", action=argparse.BooleanOptionalAction, default=False, help="serve LoRA adapters")
    if with_modules:
        add("--lora-modules", nargs="+", metavar="NAME=FOLDER", help="PEFT adapters to serve from the start")
    for flag, most, meaning in (
        ("max_loras", 256, "the most adapters loaded at once"),
        ("max_lora_rank", 1024, "the highest rank of any"),
    ):
        meaning += f" (default: {getattr(defaults, flag)})"
        add(flag_name(flag), type=integer(1, most), metavar="N", help=meaning)


def with_lora(options: WorkerOptions, flags: argparse.Namespace) -> WorkerOptions:
    given = [flag for flag in LORA_FLAGS[1:] if getattr(flags, flag, None)]
    if given and not flags.enable_lora:
        raise SetupError(f"{flag_name(given[0])} needs --enable-lora.", "Add that, or leave it out.")
    limits = {flag: getattr(flags, flag) for flag in given if flag != "lora_modules"}
    return replace(options, enable_lora=flags.enable_lora, **limits)


def lora_modules(flags: argparse.Namespace) -> list[tuple[str, str]]:
    """Each one's name and folder."""
    modules = [_module(text, flags) for text in flags.lora_modules or ()]
    return [(module.name, module.path) for module in modules]


def named_adapters(flags: argparse.Namespace) -> dict[str, NamedAdapter]:
    folders = {name: Path(path).absolute() for name, path in lora_modules(flags)}
    adapters = {
        name: NamedAdapter(str(path), read_adapter(path).content_id()) for name, path in folders.items()
    }
    most = flags.max_loras or WorkerOptions().max_loras
    if (count := len({adapter.id for adapter in adapters.values()})) > most:
        raise SetupError(f"--lora-modules has {count} adapters, and --max-loras is {most}.", "Raise it.")
    return adapters


def _module(text: str, flags: argparse.Namespace) -> _Module:
    cure = 'Give NAME=FOLDER, or {"name": ..., "path": ...}.'
    try:
        module = (
            msgspec.json.decode(text, type=_Module)
            if text.startswith("{")
            else _Module(*text.partition("=")[::2])
        )
    except (msgspec.DecodeError, UnicodeError) as error:
        raise SetupError(f"--lora-modules has {text!r}: {error}.", cure) from None
    if not module.path:
        raise SetupError(f"--lora-modules has {text!r}, which names no folder.", cure)
    if not re.search(NAME_PATTERN, module.name):
        raise SetupError(f"--lora-modules has the name {module.name!r}.", "Use letters, digits and _.:/@+-.")
    if module.base_model_name not in (None, flags.model, *flags.served_model_name):
        raise SetupError(
            f"--lora-modules gives {module.name!r} another model as its base, {module.base_model_name!r}.",
            "Leave out base_model_name.",
        )
    return module
