"""Runs a stdio MCP server, and ends its whole process group when the toolbox goes, even by SIGKILL.

A parent-death signal would reach only the first process, and launchers such as npx start the server as
a second. This runs as `python -I -S leash.py PROGRAM ARGUMENT...`, as the leader of a new group.
"""

import os
import select
import signal
import subprocess
import sys
import threading
import time

_GRACE_S = 1.0  # a server that sees its input end should exit by itself


def _end_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)


def _watch_input() -> None:
    """Only the toolbox holds the other end. Waiting for the hang-up takes none of the server's bytes."""
    poll = select.poll()
    poll.register(0, select.POLLHUP)
    poll.poll()
    time.sleep(_GRACE_S)
    _end_group()


def main(command: list[str]) -> None:
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # the host's lifeline, and perhaps the server's port
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # hosts block SIGINT
    threading.Thread(target=_watch_input, daemon=True).start()
    try:
        if status := subprocess.call(command):
            sys.stderr.write(f"Exited with status {status}\n")
    except OSError as error:
        sys.stderr.write(f"Could not be run: {error.strerror}\n")
    _end_group()


if __name__ == "__main__":
    main(sys.argv[1:])
