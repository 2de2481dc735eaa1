"""Compiles a grammar for the worker, after a trial in a process of its own that has limits.

llguidance's own limits do not cover all that a grammar can cost: a long chain of rules overflows the
stack, and a long run of optional items takes gigabytes. In the worker, either would end every stream.
"""

import contextlib
import math
import os
import resource
import select
import signal
import subprocess
import sys
import threading
import time

import msgspec
import psutil
from llguidance import LLTokenizer

from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.vocabulary import read_tokenizer_json
from greenroom.workers.grammar import Grammar, GrammarError

_TRIAL_MEMORY_BYTES = 1 << 30
_TRIAL_CPU_SECONDS = 10
_TRIAL_STACK_BYTES = 4 << 20  # half of what a host's threads have


def _line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def _load_tokenizer(checkpoint: Checkpoint) -> LLTokenizer:
    text, ends = read_tokenizer_json(checkpoint)
    if not (eos_ids := sorted(ends)):
        raise GrammarError("the model has no end token, so it could not finish an answer")
    with contextlib.suppress(ValueError):  # the tokenizer has more tokens than the model has rows
        return LLTokenizer(text, checkpoint.config.vocab_size, eos_ids)
    try:
        return LLTokenizer(text, None, eos_ids)
    except ValueError as error:
        raise GrammarError(f"llguidance cannot use this model's tokenizer: {error}") from None


class GrammarCompiler:
    """Made before any stream starts: llguidance holds the GIL as it indexes the vocabulary."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._trials: subprocess.Popen[bytes] | None = None  # started by the first grammar
        self._tokenizer: LLTokenizer | str  # or why there is none, which only a grammar's sender need know
        try:
            self._tokenizer = _load_tokenizer(checkpoint)
        except GrammarError as error:
            self._tokenizer = str(error)

    def compile(self, source: str) -> Grammar:
        if isinstance(self._tokenizer, str):
            raise GrammarError(self._tokenizer)
        if fault := self._try(source):
            raise GrammarError(fault)
        return Grammar(self._tokenizer, self._checkpoint.config.vocab_size, source)

    def _try(self, source: str) -> str:
        """What is wrong with the grammar, or nothing."""
        request = _line(source)
        if self._trials is None or self._trials.poll() is not None:
            command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
            try:
                self._trials = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            except OSError as error:
                return f"no process could be started to try it in ({error.strerror})"
            request = _line(self._checkpoint) + request
        trials = self._trials
        assert trials.stdin and trials.stdout
        with contextlib.suppress(BrokenPipeError):
            trials.stdin.write(request)
            trials.stdin.flush()
            if answer := trials.stdout.readline():
                return msgspec.json.decode(answer, type=str)
        trials.communicate()
        return "it is too complex: compiling it took too much memory, stack or time"


def _limit(kind: int, value: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # it is lower already, or the system has no such limit
        resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def _die_with_worker() -> None:
    """Even in the middle of a trial."""
    watch = select.poll()
    watch.register(sys.stdin, select.POLLHUP)
    watch.poll()
    os._exit(0)


def _run_trials() -> None:
    checkpoint = msgspec.json.decode(sys.stdin.buffer.readline(), type=Checkpoint)
    tokenizer = _load_tokenizer(checkpoint)
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + _TRIAL_MEMORY_BYTES)
    for line in sys.stdin.buffer:
        _limit(resource.RLIMIT_CPU, math.ceil(time.process_time()) + _TRIAL_CPU_SECONDS)
        fault = ""
        try:
            Grammar(tokenizer, checkpoint.config.vocab_size, msgspec.json.decode(line, type=str))
        except GrammarError as error:
            fault = str(error)
        os.write(sys.stdout.fileno(), _line(fault))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a server that drains still needs it
    threading.stack_size(_TRIAL_STACK_BYTES)
    threading.Thread(target=_die_with_worker, daemon=True).start()
    threading.Thread(target=_run_trials).start()
