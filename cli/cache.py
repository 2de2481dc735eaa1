"""Show, verify or prune a KV cache on disk. Servers may be using it meanwhile."""

import argparse
import re
import shlex
import sys
import time
from pathlib import Path

from greenroom.cli.flags import size
from greenroom.kv.tiers.disk_catalog import Catalog
from greenroom.kv.tiers.disk_folder import INCOMING, SUBFOLDER, SUBFOLDER_PREFIX, VERSION, Folder
from greenroom.kv.tiers.disk_models import forget_models, read_models
from greenroom.kv.tiers.disk_survey import survey
from greenroom.kv.tiers.tier import TierError
from greenroom.spec.errors import SetupError
from greenroom.spec.sizes import format_size

USAGE = "{show,verify,prune} DIR [--size SIZE]"
_LOCK_WAIT_S = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "action",
        choices=("show", "verify", "prune"),
        help="say what it holds; check every block, changing nothing; or remove what is unsound",
    )
    add("folder", type=Path, metavar="DIR", help="the folder given to --kv-disk-dir")
    add("--size", type=size, metavar="SIZE", help="with prune: also evict down to this size (0 empties it)")


def run(arguments: argparse.Namespace) -> None:
    root = arguments.folder
    if arguments.size is not None and arguments.action != "prune":
        raise SetupError(f"--size does nothing with {arguments.action}.", "Use it with prune.")
    try:
        others = _other_versions(root)
        with Folder(root) as folder:
            if arguments.action == "show":
                _show(folder, others)
            elif arguments.action == "verify":
                _verify(folder)
            else:
                _prune(folder, arguments.size)
    except BrokenPipeError:
        sys.exit(1)
    except OSError as error:
        raise SetupError(f"Cannot {arguments.action} {root}: {error.strerror}.") from None
    except TierError as error:
        raise SetupError(f"Cannot prune {root}: {error}.", "Try again, or stop that process.") from None


def _other_versions(root: Path) -> list[str]:
    """Raises unless this version is there."""
    cure = "Name the folder that was given to --kv-disk-dir."
    if not root.is_dir():
        raise SetupError(f"{root} is not a folder.", cure)
    names = sorted(path.name for path in root.iterdir() if re.fullmatch(SUBFOLDER_PREFIX + r"\d+", path.name))
    if not names:
        raise SetupError(f"{root} is not a KV cache: it has no {SUBFOLDER} in it.", cure)
    if SUBFOLDER not in names:
        raise SetupError(
            f"{root} holds only {', '.join(names)}, and this Greenroom reads format version {VERSION}.",
            "Use the Greenroom that wrote it.",
        )
    return [name for name in names if name != SUBFOLDER]


def _show(folder: Folder, others: list[str]) -> None:
    found = survey(folder, whole=False)
    rows = [
        ("version", str(VERSION)),
        ("blocks", f"{len(found.files):,}"),
        ("size", format_size(found.used_bytes)),
    ]
    if found.chains:
        rows.append(("chains", f"{len(found.chains):,}, the longest of {_blocks(max(found.chains))}"))
    if times := sorted(status.st_mtime for status in found.files.values()):
        newest, median, oldest = (_age(times[at]) for at in (-1, len(times) // 2, 0))
        rows.append(("ages", f"newest {newest}, median {median}, oldest {oldest}"))
    if unsound := len(found.damaged) + len(found.stranded):
        rows.append(("unsound", f"at least {_blocks(unsound)}; verify names them"))
    rows += [("model", f"{model.name} ({model.key[:12]})") for model in read_models(folder)]
    rows += [("ignored", f"{name}, of another format version") for name in others]
    for label, value in rows:
        print(f"{label:<9}{value}")


def _verify(folder: Folder) -> None:
    found = survey(folder, whole=True)
    problems = [f"{key.hex()} is damaged: {how}" for key, how in found.damaged.items()]
    problems += [f"{key.hex()} is stranded: an ancestor is missing or damaged" for key in found.stranded]
    if folder.has_leftover():
        problems.append(f"{INCOMING} is left over from a write that did not finish")
    checked = f"Checked {_blocks(len(found.files))} ({format_size(found.used_bytes)})"
    if not problems:
        print(f"{checked}: nothing is wrong.")
        return
    print(*problems, sep="\n")
    print(f"{checked}: {len(found.damaged):,} damaged, {len(found.stranded):,} stranded.")
    print(f"To clean up: greenroom cache prune {shlex.quote(str(folder.path.parent))}")
    sys.exit(1)


def _prune(folder: Folder, most_bytes: int | None) -> None:
    # The slow part is done before the lock is taken, so that servers go on writing.
    damaged = {} if most_bytes == 0 else survey(folder, whole=True).damaged
    catalog = Catalog()
    with catalog.changing(folder, _LOCK_WAIT_S):  # which itself removes leftovers and stranded blocks
        for key in damaged:
            catalog.remove_if_damaged(key)
        if most_bytes is not None:
            catalog.shrink(most_bytes)
        if most_bytes == 0:
            forget_models(folder)
    left = f"{_blocks(len(catalog.index))} ({format_size(catalog.index.used_bytes)})"
    print(f"Removed {_blocks(catalog.files_deleted)}, leaving {left}.")


def _blocks(count: int) -> str:
    return "1 block" if count == 1 else f"{count:,} blocks"


def _age(written: float) -> str:
    seconds = max(0.0, time.time() - written)
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"
