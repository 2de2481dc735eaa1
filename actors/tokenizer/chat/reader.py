"""Reads text that is still arriving. A method that needs more text yields, and goes on when there is more.

So a parser built on it reads as straight code, and cannot depend on where the text was split.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]

SPACE = " \t\r\n"
_SPACES = re.compile(f"[{SPACE}]*")
_FLAG = 0xD800  # decoded text never has a surrogate
_UNFLAG = {_FLAG + code: code for code in range(128)}
_FLAGGED = f"{chr(_FLAG)}-{chr(_FLAG + 127)}"
_NAME = re.compile(f"[^{SPACE}<\\[{{{_FLAGGED}]*")
_LABEL = re.compile(f"[^\n<>{_FLAGGED}]*")
_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r'["\\]')
# A stray backslash ends a value. Otherwise every opening in one long string could be read to its end.
_OUTSIDE_STRINGS = re.compile(f'["{{}}\\[\\]<`\\\\{_FLAGGED}]')
_DEEPEST = 64  # of a value that may be read again. An opening such as `[TOOL_CALLS][{` could nest for ever


def flagged(marker: str) -> str:
    """Stands for the marker as a token. It is as long as the marker, and no text equals it."""
    return chr(_FLAG + ord(marker[0])) + marker[1:]


def unflagged(text: str) -> str:
    return text if text.isascii() else text.translate(_UNFLAG)


class Reader:
    def __init__(self) -> None:
        self.ended = False
        self.position = 0  # set it back to read again what has not been committed
        self.ran_out = False  # the text ended where more of what was being read could have followed
        self._text = ""
        self._committed = 0

    def add(self, text: str) -> None:
        self._text += text

    def commit(self) -> str:
        """What was read since the last commit, which can now not be read again."""
        read = self._text[self._committed : self.position]
        if 2 * self.position >= len(self._text):  # so that a long rest is not copied for every word
            self._text, self.position = self._text[self.position :], 0
        self._committed = self.position
        return read

    def rewind(self) -> None:
        self.position = self._committed

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.position == len(self._text) and not self.ended:
            yield
        self.ran_out |= self.position == len(self._text)
        return self._text[self.position : self.position + 1]

    def take(self, literal: str) -> Reading[bool]:
        """Reads the literal if it is next."""
        while (ahead := self._text[self.position : self.position + len(literal)]) != literal:
            if not literal.startswith(ahead):
                return False
            if self.ended:
                self.ran_out = True
                return False
            yield
        self.position += len(literal)
        return True

    def take_any(self, literals: Sequence[str]) -> Reading[bool]:
        for literal in literals:
            if (yield from self.take(literal)):
                return True
        return False

    def spaces(self) -> Reading[str]:
        return self._run(_SPACES)

    def name(self) -> Reading[str]:
        return self._run(_NAME)

    def label(self) -> Reading[str]:
        """The rest of a tag, short of its `>`."""
        return self._run(_LABEL)

    def _run(self, characters: re.Pattern[str]) -> Reading[str]:
        start = self.position
        while True:
            run = characters.match(self._text, self.position)
            assert run is not None  # it matches nothing at least
            self.position = run.end()
            if self.position < len(self._text) or self.ended:
                self.ran_out |= self.position == len(self._text)
                return self._text[start : self.position]
            yield

    def pass_on_rest(self, emit: Callable[[str], None]) -> Reading[None]:
        while (yield from self.peek()):
            self.position = len(self._text)
            emit(self.commit())

    def pass_on_until(self, literals: Sequence[str], emit: Callable[[str], None]) -> Reading[bool]:
        """Stops short of the whitespace before a literal or the end. Returns whether a literal follows."""
        initials = re.escape("".join(literal[0] for literal in literals))
        harmless = re.compile(f"[^{SPACE}{initials}]*")
        while True:
            yield from self.spaces()
            if (found := (yield from self.take_any(literals))) or not (yield from self.peek()):
                self.rewind()
                return found
            run = harmless.match(self._text, self.position + 1)
            assert run is not None
            self.position = run.end()
            emit(self.commit())

    def pass_on_through(self, literals: Sequence[str], emit: Callable[[str], None]) -> Reading[bool]:
        """Passes on all before a literal, and reads that too. One that is cut off is dropped."""
        harmless = re.compile(f"[^{re.escape(''.join(literal[0] for literal in literals))}]*")
        while not (found := (yield from self.take_any(literals))) and not self.ran_out:
            run = harmless.match(self._text, self.position + 1)
            assert run is not None
            self.position = run.end()
            emit(self.commit())
        self.position = self.position if found else len(self._text)
        self.commit()
        return found

    def json_value(self, emit: Callable[[str], None] | None = None) -> Reading[str | None]:
        """Reads one value, checking only its quotes and brackets. None means that it did not close.

        With `emit`, it is committed and passed on as it comes.
        """
        start = self.position
        if (yield from self.peek()) not in ('"', "{", "["):
            return (yield from self._run(_SCALAR)) or None
        depth, in_string, escaped, closed = 0, False, False, False
        while not closed and (emit or depth <= _DEEPEST) and (yield from self.peek()):
            if escaped:
                self.position, escaped = self.position + 1, False
            elif found := (_IN_STRING if in_string else _OUTSIDE_STRINGS).search(self._text, self.position):
                self.position = found.start()
                if not in_string and found[0] not in '"{}[]':  # the value should have closed by here
                    break
                self.position += 1
                escaped, in_string = found[0] == "\\", in_string != (found[0] == '"')
                depth += (found[0] in "{[") - (found[0] in "}]")
                closed = not depth and not in_string
            else:
                self.position = len(self._text)
            if emit:
                emit(self.commit())
        if emit:
            emit(self.commit())
        return self._text[start : self.position] if closed else None
