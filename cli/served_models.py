"""The models that a server runs: MODEL with its flags, and each [models.NAME] table of the topology.

A table's keys are those same flags, so one parser checks both.
"""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from greenroom.cli.draft_flags import DRAFT_FLAGS, add_draft_arguments, draft_options
from greenroom.cli.flags import add_loading_arguments, flag_name, integer, worker_options
from greenroom.cli.hub import find_checkpoint
from greenroom.cli.kv_flags import (
    KV_FLAGS,
    add_kv_arguments,
    disk_folder,
    event_options,
    session_options,
    tier_options,
)
from greenroom.cli.lora_flags import LORA_FLAGS, add_lora_arguments, lora_modules, named_adapters, with_lora
from greenroom.cli.parallel_flags import PARALLEL_FLAGS, add_parallel_arguments
from greenroom.cli.routing_flags import HANDOFF_FLAGS, add_routing_arguments, routing_options
from greenroom.spec.block_layout import PAGE_TOKENS
from greenroom.spec.chat_formats import REASONING_PARSERS, TOOL_PARSERS
from greenroom.spec.errors import SetupError
from greenroom.spec.options import (
    CPU_STEP_TOKENS,
    GPU_STEP_TOKENS,
    BatchOptions,
    ChatOptions,
    ServedModel,
)
from greenroom.spec.text_files import read_text
from greenroom.spec.toml_files import check_keys
from greenroom.spec.topology import MAIN_MODEL, MODEL_KINDS, Topology

# The flags that mean nothing to an encoder.
_FOR_GENERATION = (
    "chat_template",
    "tool_call_parser",
    "reasoning_parser",
    "enable_auto_tool_choice",
    "kv_cache_dtype",
    "kv_cache_size",
    "block_size",
    *DRAFT_FLAGS,
    *KV_FLAGS,
    *HANDOFF_FLAGS,
    *PARALLEL_FLAGS,
    *LORA_FLAGS,
)
_LISTS = (
    "api_key",
    "served_model_name",
    "lora_modules",
    "allowed_origins",
)  # the flags that take several words


def add_served_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("chat").add_argument
    add(
        "--served-model-name", nargs="+", metavar="NAME", help="the model's names in the API (default: MODEL)"
    )
    add("--chat-template", metavar="FILE", help="a Jinja file, or a template itself, in place of the model's")
    for flag, names in (("--tool-call-parser", TOOL_PARSERS), ("--reasoning-parser", REASONING_PARSERS)):
        add(flag, choices=names, metavar="NAME", help=f"{', '.join(names)} (default: from the template)")
    add(
        "--enable-auto-tool-choice",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="the model may decide whether to call a tool; on by default",
    )
    add_loading_arguments(parser)
    add, defaults = parser.add_argument_group("scheduling").add_argument, BatchOptions()
    for flag, kind, meaning in (
        ("max_num_seqs", integer(1, 65536), "the most sequences in a step"),
        ("block_size", integer(PAGE_TOKENS, 1024, PAGE_TOKENS), "tokens in a KV block"),
    ):
        name, default = f"--{flag.replace('_', '-')}", getattr(defaults, flag)
        add(name, type=kind, default=default, metavar="N", help=f"{meaning} (default: {default})")
    add(
        "--max-num-batched-tokens",
        type=integer(1, 2**20),
        default=0,
        metavar="N",
        help=f"the most tokens in a step (default: {CPU_STEP_TOKENS}, or {GPU_STEP_TOKENS} on a GPU)",
    )
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True, help="on by default")
    add_draft_arguments(parser)
    add_kv_arguments(parser)
    add_routing_arguments(parser)
    add_parallel_arguments(parser)
    add_lora_arguments(parser)


class _TableParser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        add_served_model_arguments(self)
        self.defaults = vars(self.parse_args([]))

    def error(self, message: str) -> NoReturn:
        key, _, problem = message.removeprefix("argument --").partition(": ")
        raise SetupError(f"`{key.partition('/')[0].replace('-', '_')}`: {problem}.", "Correct that key.")

    def parse_table(self, name: str, table: dict[str, Any], folder: Path) -> argparse.Namespace:
        check_keys(table, ("path", *self.defaults), "the table")
        if not isinstance(path := table.get("path"), str) or not path:
            raise SetupError("`path` must name the model.", "Give it what MODEL would be, in quotes.")
        words = []
        for key, value in ({"served_model_name": name} | table).items():
            flag = key.replace("_", "-")
            if isinstance(self.defaults.get(key), bool):
                if not isinstance(value, bool):
                    raise SetupError(f"`{key}` must be true or false, without quotes.", "Correct that key.")
                words.append(f"--{flag}" if value else f"--no-{flag}")
            elif key == "served_model_name" and isinstance(value, list):
                words += [f"--{flag}", *map(str, value)]
            elif key == "lora_modules" and isinstance(value, list):
                modules = [str(each).partition("=") for each in value]
                words += [
                    f"--{flag}",
                    *(f"{name}{sign}{at and _beside(folder, at)}" for name, sign, at in modules),
                ]
            elif key != "path":
                if isinstance(value, bool | list | dict):
                    raise SetupError(f"`{key}` must be a string or a number.", "Correct that key.")
                if key in ("chat_template", "draft_model"):
                    value = _beside(folder, str(value))
                elif key == "kv_disk_dir" and value:
                    value = folder / disk_folder(str(value))
                words.append(f"--{flag}={value}")
        return self.parse_args(words, argparse.Namespace(model=_beside(folder, path)))

    def changed(self, flags: argparse.Namespace, keys: tuple[str, ...] = ()) -> str | None:
        """A flag that does not have its default, if there is one."""
        found = (key for key in keys or self.defaults if getattr(flags, key) != self.defaults[key])
        return next(map(flag_name, found), None)


def _beside(folder: Path, name: str) -> str:
    """A relative path in a topology starts from the file's folder, if it is there."""
    try:
        return str(folder / name) if (folder / name).exists() else name
    except (OSError, ValueError):  # a template's own text may be no possible name
        return name


def model_flags(arguments: argparse.Namespace, topology: Topology) -> dict[str, argparse.Namespace]:
    """Each model's flags, by its name in the topology."""
    parser, models = _TableParser(), {}
    if arguments.model is not None:
        arguments.served_model_name = arguments.served_model_name or [arguments.model]
        models[MAIN_MODEL] = arguments
    elif not topology.models or topology.serving(MAIN_MODEL, *MODEL_KINDS):
        cure = "Name one, or use a topology whose actors all serve [models.NAME] tables."
        if greedy := next((key for key in _LISTS if len(getattr(arguments, key) or ()) > 1), None):
            cure = f"Put it first: {flag_name(greedy)} takes every word that follows it."
        raise SetupError("No MODEL is given.", cure)
    elif flag := parser.changed(arguments):
        raise SetupError(f"{flag} describes MODEL, and none is given.", "Put it in a [models.NAME] table.")
    models |= table_flags(topology, arguments.topology)
    _check_names(models)
    for flags in models.values():
        if flags.chat_template is not None and "{" not in flags.chat_template:
            flags.chat_template = read_text(Path(flags.chat_template))
    return models


def table_flags(topology: Topology, file: str) -> dict[str, argparse.Namespace]:
    parser, models = _TableParser(), {}
    for name, table in topology.models.items():
        try:
            models[name] = parser.parse_table(name, table, Path(file).parent)
        except SetupError as error:
            raise SetupError(f"In [models.{name}] of the topology {file}: {error}") from None
    _check_names(models)
    return models


def _check_names(models: dict[str, argparse.Namespace]) -> None:
    names = [name for flags in models.values() for name in set(flags.served_model_name)]
    names += [name for flags in models.values() for name, _ in lora_modules(flags)]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise SetupError(f"Two models are both named {twice!r}.", "Change one's served_model_name.")


def served_model(flags: argparse.Namespace, for_generation: str | None) -> ServedModel:
    """May download it. `for_generation` is a part of its topology that no encoder can use."""
    checkpoint = find_checkpoint(flags.model, flags.revision, flags.backend)
    if checkpoint.task != "generate":
        idle = for_generation or (
            "--speculative"
            if flags.speculative == "suffix"
            else _TableParser().changed(flags, _FOR_GENERATION)
        )
        if idle:
            raise SetupError(f"{idle} does not apply to {flags.model}, an encoder.", "Leave it out.")
    return ServedModel(
        checkpoint=checkpoint,
        names=tuple(flags.served_model_name),
        chat=ChatOptions(
            template=flags.chat_template,
            tool_call_parser=flags.tool_call_parser,
            reasoning_parser=flags.reasoning_parser,
            auto_tool_choice=flags.enable_auto_tool_choice,
        ),
        speculative=flags.speculative,
        draft=draft_options(flags, checkpoint),
        batch=BatchOptions(**{name: getattr(flags, name) for name in BatchOptions.__struct_fields__}),
        worker=with_lora(worker_options(flags), flags),
        tiers=tier_options(flags),
        sessions=session_options(flags),
        kv_events=event_options(flags),
        routing=routing_options(flags),
        adapters=named_adapters(flags),
    )
