"""Servers with short deadlines, which a busy machine must not trip.

The launcher and the hosts run `install` as they start, through a sitecustomize.py.
"""

import sys
import time
from contextlib import contextmanager
from pathlib import Path

from support.stand_ins import at_start

_HOLD = "hold-starts"
_GRACE_S = 120


def forgiving_stalls(folder):
    """The environment for such a server. It adds to what `with_worker` or a `Brake` has put in the folder."""
    return at_start(folder, f"import support.stalls\nsupport.stalls.install({str(folder)!r})\n")


@contextmanager
def starts_held(folder):
    """Meanwhile, a new host of such a server has a process, but gets no further."""
    (folder / _HOLD).touch()
    try:
        yield
    finally:
        (folder / _HOLD).unlink()


def install(folder):
    if "greenroom.cli" in sys.orig_argv:
        _forgive_silence()
    while "greenroom.actors.host_main" in sys.orig_argv and Path(folder, _HOLD).exists():
        time.sleep(0.01)


def _forgive_silence():
    """Time passes for a host only while it is stopped by a signal, or is heard from."""
    from greenroom.actors import shutdown
    from greenroom.actors.groups import Child
    from greenroom.actors.supervisor import Supervisor

    heard, receive, tick = set(), Supervisor._receive, Child.tick

    def note(supervisor, host, to, message):
        heard.add(host)
        receive(supervisor, host, to, message)

    def tick_unless_stalled(child, limits):
        if child.name in heard or (child.process and child.process.is_frozen):
            heard.discard(child.name)
            tick(child, limits)

    Supervisor._receive, Child.tick, shutdown._GRACE_S = note, tick_unless_stalled, _GRACE_S
