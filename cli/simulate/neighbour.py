"""Another engine on the machine, which runs steps on request so that ours can be timed beside them."""

import contextlib
import select
import subprocess
import sys
from collections.abc import Iterator

import msgspec

from greenroom.cli.simulate.probe import Probe, Subject
from greenroom.spec.errors import SetupError

_GO, _STOP = b"go\n", b"stop\n"


class Neighbour:
    """Its process answers each line with one, and ends when its input does."""

    def __init__(self, subject: Subject) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._tell(msgspec.json.encode(subject) + b"\n")

    def close(self) -> None:
        with self._process:
            self._process.kill()

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self._tell(_GO)
        yield
        self._tell(_STOP)

    def _tell(self, line: bytes) -> None:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(line)
        if (answer := self._process.stdout.readline()) != b"\n":
            cause = answer.decode(errors="replace").strip() or "It ended."
            raise SetupError(f"Another engine could not run beside the first. {cause}", "Lower --engines.")


def main() -> None:
    lines = sys.stdin.buffer
    probe = Probe(msgspec.json.decode(lines.readline(), type=Subject), seed=1)
    # It spends as long on streams, which want the memory's bandwidth, as on prompts, which want arithmetic.
    kinds, spent = [probe.shapes(prompt_share=0), probe.shapes(prompt_share=1)], [0.0, 0.0]
    print(flush=True)
    for line in lines:
        print(flush=True)
        while line == _GO and not select.select([lines], [], [], 0)[0]:
            kind = spent.index(min(spent))
            spent[kind] += probe.time(next(kinds[kind])).seconds


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        print(*str(error).split(), flush=True)
    except KeyboardInterrupt:
        pass
