"""The records on disk: files of JSON lines, of which the oldest are deleted."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from greenroom.spec.records import RECORD_FILES, record_lines

_FILES = 16  # that fill the folder


class Folder:
    """No line is ever added after one that may be torn: a new process, or a failed write, starts a file."""

    def __init__(self, path: Path, most_bytes: int) -> None:
        self._path = path
        self._most_bytes = most_bytes
        self._file: Path | None = None
        self._room = 0  # in that file

    def lines_of_newest(self, enough_bytes: int) -> Iterator[bytes]:
        """From the oldest on, of as many of the newest files as hold this much."""
        files = []
        for file in sorted(self._path.glob(RECORD_FILES), reverse=True):
            files.append(file)
            if (enough_bytes := enough_bytes - file.stat().st_size) <= 0:
                break
        return (line for file in reversed(files) for _, line in record_lines(file))

    def append(self, line: bytes) -> None:
        size = len(line) + 1
        if size > self._most_bytes:
            raise OSError(f"A record of {size} bytes is more than --record-dir-size")
        file, self._file = self._file, None
        if file is None or size > self._room:
            self._room = max(size, self._most_bytes // _FILES)
            file = self._make_room(self._room)
        with open(file, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
            output.write(line + b"\n")
        self._file, self._room = file, self._room - size

    def _make_room(self, size: int) -> Path:
        """Returns a new file's path. Its name is later than the others, even if the clock went back."""
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        sizes = {file: file.stat().st_size for file in sorted(self._path.glob(RECORD_FILES))}
        stamps = (file.stem.removeprefix("records-") for file in sizes)
        stamp = max([time.time_ns(), *(int(each) + 1 for each in stamps if each.isdecimal())])
        excess = sum(sizes.values()) + size - self._most_bytes
        for file, held in sizes.items():
            if excess <= 0:
                break
            file.unlink(missing_ok=True)
            excess -= held
        return self._path / RECORD_FILES.replace("*", f"{stamp:020}")
