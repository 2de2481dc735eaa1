"""Shows a server's text so that it cannot drive the terminal."""

import os
import re
import sys
from typing import TextIO

# The C0 and C1 controls but for tab and newline, and the marks that reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"


def neutralised(text: str) -> str:
    """Works on single characters, so a sequence that is split between chunks is no different."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


class Screen:
    """The answer goes to standard output and all else to standard error, so a pipe gets only the answer."""

    def __init__(self) -> None:
        self._open_line: TextIO | None = None  # the stream that has an unfinished line

    def answer(self, text: str) -> None:
        self._write(sys.stdout, text)

    def reasoning(self, text: str) -> None:
        self._write(sys.stderr, text, dim=sys.stderr.isatty() and os.environ.get("TERM") != "dumb")

    def note(self, text: str) -> None:
        self.end_line()
        self._write(sys.stderr, f"{text}\n")

    def end_line(self) -> None:
        stream, self._open_line = self._open_line, None
        if stream:
            print(file=stream, flush=True)

    def _write(self, stream: TextIO, text: str, dim: bool = False) -> None:
        if not (text := neutralised(text)):
            return
        if self._open_line is not stream:
            self.end_line()
        self._open_line = None if text.endswith("\n") else stream
        text = text.encode(stream.encoding, "replace").decode(stream.encoding)
        # Each piece resets its own style, so that Ctrl-C cannot leave the terminal dim.
        stream.write(f"{_DIM}{text}{_PLAIN}" if dim else text)
        stream.flush()
