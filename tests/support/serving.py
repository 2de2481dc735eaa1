"""Requests and topologies that the tests of the process layer share."""

import json
import os
import signal
import textwrap
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from greenroom.actors.topologies import SHIPPED
from support.server import wait_until
from support.stand_ins import with_actors_named

KINDS = ("gateway", "tokenizer", "router", "scheduler", "worker", "drafter")
POISON = 13
# It dies once for each file in a folder, when a sequence has generated as many tokens as the file's name
# says, and always of a prompt that holds the poison twice.
_DYING_WORKER = """
    import os, pathlib

    class Odd(Worker):
        prompts = {{}}

        def handle(self, message):
            if isinstance(message, Step):
                self.prompts |= {{new.slot: new.prompt_length for new in message.admissions}}
                if any(new.token_ids[:2] == [{poison}] * 2 for new in message.admissions):
                    os._exit(1)
                generated = max(start - self.prompts[slot] for slot, start, *_ in message.spans)
                for order in pathlib.Path({folder!r}).iterdir():
                    if generated >= int(order.name):
                        order.unlink()
                        os._exit(1)
            super().handle(message)
"""


def supervised(folder, name, **limits):
    """The flags for a shipped topology with other supervision limits."""
    path = folder / f"{name}.toml"
    lines = [f"{key} = {value}" for key, value in limits.items()]
    path.write_text("\n".join([SHIPPED[name].read_text(), "[supervision]", *lines]))
    return "--topology", path


def body(**fields):
    return {"prompt": "The licence", "max_tokens": 12, "seed": 5, "ignore_eos": True, "logprobs": 2} | fields


def answer(server, **fields):
    status, reply = server.post("/v1/completions", body(**fields))
    assert status == 200, reply
    return reply["choices"]


def endless_stream(server):
    """A stream that has begun, and is far too long to end while nobody reads it."""
    stream = server.open("/v1/completions", body(stream=True, n=32, max_tokens=4000, logprobs=20))
    assert stream.readline().startswith(b"data: {")
    return stream


def read_events(stream):
    """The rest of a stream's events. It must end properly."""
    with stream:
        *events, last = [line.removeprefix(b"data: ") for line in stream.read().splitlines() if line]
    assert last == b"[DONE]"
    return [json.loads(event) for event in events]


def killing(server, kind):
    return partial(os.kill, server.actor(kind)["pid"], signal.SIGKILL)


def _has_stopped(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    return True


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: _has_stopped(pid))  # the other threads run on until one has taken the signal
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def with_worker(folder, source):
    """The environment in which hosts run `source`'s subclass of the real worker."""
    imports = "import threading, time\nfrom greenroom.workers.actor import Step, Worker\n"
    (folder / "odd_worker.py").write_text(imports + textwrap.dedent(source))
    return with_actors_named(folder, worker="odd_worker:Odd")


def with_dying_worker(folder, orders):
    return with_worker(folder, _DYING_WORKER.format(poison=POISON, folder=str(orders)))
