"""Processes that a host started and that outlive it, such as a grammar's trial or an MCP server.

Each ends by itself once its host is gone, but not at once. On Linux the launcher becomes their parent, so
it can see to it that none is left when it exits.
"""

import asyncio
import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Container
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_S = 2.0  # longer than the toolbox's leash gives an MCP server
_POLL_S = 0.005


def _children() -> set[int]:
    """Zombies too. psutil would read every process's file, which is slow and may be forbidden."""
    found: set[int] = set()
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            found.update(map(int, (thread / "children").read_text().split()))
    return found


class Orphans:
    """Made before the first host. From then on, any new child of this process is a host or an orphan."""

    def __init__(self) -> None:
        self._spared = _children()  # such as the run folder's sweeper
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)

    def reap(self, hosts: Container[int]) -> None:
        """Removes the zombies of those that have ended. A host's status is left for its own waiter."""
        with contextlib.suppress(ChildProcessError):
            while sys.platform == "linux":
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                if ended is None or ended.si_pid in hosts:
                    break
                os.waitpid(ended.si_pid, 0)

    async def end(self) -> None:
        """Once no host is left. One in a session of its own is another's program, and has time to tidy up."""
        deadline = time.monotonic() + _GRACE_S
        # The children of one that ends are the next round's orphans.
        while orphans := _children() - self._spared:
            for orphan in orphans:
                try:
                    if os.getsid(orphan) == os.getsid(0) or time.monotonic() > deadline:
                        os.kill(orphan, signal.SIGKILL)
                except OSError:  # as when it has become another user's
                    self._spared.add(orphan)
            await asyncio.sleep(_POLL_S)
            self.reap(hosts=())
