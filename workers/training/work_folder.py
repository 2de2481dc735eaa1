"""The files from which a run resumes. A kill at any moment leaves each of them usable."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from greenroom.spec.errors import SetupError
from greenroom.spec.text_files import read_json_object

VERSION = 1


def write_whole(path: Path, data: bytes) -> None:
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_whole(path, (json.dumps(value, indent=2) + "\n").encode())


class WorkFolder:
    """`work` in the output folder. One run at a time has it."""

    def __init__(self, output: Path) -> None:
        self.output, self.path = output, output / "work"
        self._settings = self.path / "settings.json"

    @contextmanager
    def held(self, model: str) -> Iterator[None]:
        if self.output.exists() and not self.path.is_dir() and any(self.output.iterdir()):
            raise SetupError(
                f"{self.output} holds files that this command did not write.", "Give --output a new folder."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(
                    f"Another run is using {self.output}.", "Wait for it, or give another --output."
                ) from None
            self.agree(self._settings, {"the work files' version": VERSION, "the model's digest": model})
            yield

    def agree(self, product: Path, settings: dict[str, Any]) -> None:
        """Notes what a file or folder depends on, and refuses to go on with one that was made otherwise."""
        noted, settings = read_json_object(self._settings, optional=True), json.loads(json.dumps(settings))
        earlier = noted.get(product.name, {}) if product.exists() else {}
        for name, value in settings.items():
            if earlier.get(name, value) != value:
                stale = self.path if product == self._settings else product
                raise SetupError(
                    f"{stale} was made with other settings: {name} was {earlier[name]}, and is now {value}.",
                    "Use the earlier setting, give another --output, or delete that to make it again.",
                )
        write_json(self._settings, noted | {product.name: settings})
