"""Starting, watching and ending one host's process."""

import asyncio
import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from greenroom.spec.errors import SetupError

# Idle library thread pools would compete with the kernels' threads.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_PR_SET_PDEATHSIG = 1


def _death_signal() -> Callable[[], object] | None:
    """Has the kernel end the child with its parent, even one that froze before it ran any Python."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))


class HostProcess:
    def __init__(self, folder: Path, name: str, incarnation: int, listener: socket.socket | None) -> None:
        # Each end of the lifeline learns of the other's death when it closes.
        self._lifeline, theirs = socket.socketpair()
        self._lifeline.setblocking(False)
        descriptors = [theirs.fileno(), *([listener.fileno()] if listener else [])]
        arguments = [str(folder), name, str(incarnation), *map(str, descriptors)]
        # Ctrl-C reaches the whole process group. Hosts inherit this mask, and leave it to the supervisor.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "greenroom.actors.host_main", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=_ENVIRONMENT | dict(os.environ),
                preexec_fn=_death_signal(),  # one C call, which takes no lock that another thread could hold
            )
        except OSError as error:
            self._lifeline.close()
            raise SetupError(
                f"Cannot start a process for host {name}: {error.strerror}.",
                "Free some memory, or raise the limits on processes and open files.",
            ) from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self.pid = self._process.pid

    def kill(self) -> None:
        self._process.kill()

    @property
    def is_frozen(self) -> bool:
        try:
            return bool(psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)
        except psutil.Error:
            return False

    async def wait(self) -> tuple[str, str]:
        """How the process ended, and the setup error that it reported, if any."""
        words = b""
        with self._lifeline:
            while data := await asyncio.get_running_loop().sock_recv(self._lifeline, 4096):
                words += data
        code = await asyncio.to_thread(self._process.wait)
        killed = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else None
        return killed or f"exited with status {code}", words.decode(errors="replace")
