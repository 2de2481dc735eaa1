"""Where a measuring command leaves its results: the terminal, and files."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from greenroom.spec.errors import SetupError


def show(text: str) -> None:
    """A reader that leaves early, such as `head`, must not cost a run its files or its exit status."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits


def result_path(text: str) -> Path:
    """Checked with the other flags, so that a slip does not cost a long run."""
    path = Path(text).expanduser()
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir() or path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that can be written to")
    return path


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.", "Choose another place.") from None


def write_json(path: Path, result: dict[str, Any]) -> None:
    with writing(path):
        path.write_text(json.dumps(result, indent=2, default=os.fspath) + "\n")
