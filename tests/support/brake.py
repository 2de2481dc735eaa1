"""A worker that a test can slow down, since a tiny model ends its longest answer within a second."""

import json
import os
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from greenroom.workers.actor import Step, Worker
from support.files import write_whole


class BrakedWorker(Worker):
    def __init__(self, runtime, deployment):
        super().__init__(runtime, deployment)
        self._brake = Path(os.environ["TMPDIR"], "brake")  # which is the server's folder

    def handle(self, message):
        if isinstance(message, Step):
            with suppress(FileNotFoundError):
                position, step_s = json.loads(self._brake.read_bytes())
                if any(start >= position for _, start, *_ in message.spans):
                    self.run_job(partial(time.sleep, step_s))
        super().handle(message)


@contextmanager
def braked(server, position=0, step_s=0.05):
    """Slows the steps of a sequence that has reached this position. The server needs a `BrakedWorker`."""
    write_whole(brake := server.folder / "brake", json.dumps([position, step_s]))
    try:
        yield
    finally:
        brake.unlink()
