"""The private folder that holds a running server's sockets."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from greenroom.spec.errors import SetupError

DEPLOYMENT_FILE = "deployment.msgpack"
_PREFIX = "greenroom-run-"
_LONGEST_PARENT = 40  # a socket's whole path must fit in about 100 bytes
# Its input closes when this process ends, however it does. A shell needs far less memory than Python.
_SWEEP = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1"'


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned(parent: Path) -> None:
    """Removes this user's folders that hold no lock: their servers were killed, with their sweepers."""
    for old in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            # The file is written under the lock, so a folder without it may be one that is just being made.
            if (old / DEPLOYMENT_FILE).stat().st_uid == os.getuid():
                with _locked(old):
                    shutil.rmtree(old)


@contextlib.contextmanager
def _swept(folder: Path) -> Iterator[None]:
    """Removes the folder even after SIGKILL, from a session that a signal to the server's group spares."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # with no shell, the next server removes it
            command = ["/bin/sh", "-c", _SWEEP, "greenroom-sweeper", str(folder)]
            quiet = subprocess.DEVNULL
            stack.enter_context(
                subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
                )
            )
        yield


@contextlib.contextmanager
def run_folder() -> Iterator[Path]:
    try:
        parent = Path(tempfile.gettempdir())
        if len(os.fsencode(parent)) > _LONGEST_PARENT:
            parent = Path("/tmp")
        _remove_abandoned(parent)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    except OSError as error:
        raise SetupError(
            f"Cannot make a folder for the server's sockets: {error.strerror}.",
            f"Set TMPDIR to a writable folder whose path has at most {_LONGEST_PARENT} characters.",
        ) from None
    with _locked(folder), _swept(folder):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
