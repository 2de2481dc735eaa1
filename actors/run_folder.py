"""The private folder that holds a running server's sockets."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

DEPLOYMENT_FILE = "deployment.msgpack"
_PREFIX = "greenroom-run-"
_LONGEST_PARENT = 40  # a socket's whole path must fit in about 100 bytes


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def run_folder() -> Iterator[Path]:
    """Also removes the folders of this user's servers that were killed, and so hold no lock."""
    parent = Path(tempfile.gettempdir())
    if len(os.fsencode(parent)) > _LONGEST_PARENT:
        parent = Path("/tmp")
    for old in parent.glob(f"{_PREFIX}*/{DEPLOYMENT_FILE}"):
        with contextlib.suppress(OSError), _locked(old.parent):
            if old.stat().st_uid == os.getuid():
                shutil.rmtree(old.parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with _locked(folder):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
