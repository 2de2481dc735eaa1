"""Workers that a test can slow or stop, since a tiny model ends its longest answer within a second.

Freezing a worker could come too late for that, and would alarm its supervisor.
"""

import json
import os
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from greenroom.spec.errors import SetupError
from greenroom.workers.actor import Step, Worker
from support.files import write_whole
from support.stand_ins import with_actors

POSITION = 78  # of the token at which a sequence stops
_ORDERS = "GREENROOM_TEST_BRAKE"  # names a folder, whose files are the orders in force
_POLL_S = 0.01
_LOOK_AGAIN = "look again"


class Brake:
    """It acts on the workers of the servers that have its `env`."""

    def __init__(self, folder):
        self.env = with_actors(folder, worker=BrakedWorker) | {_ORDERS: str(folder)}
        self._folder = folder

    def slowing(self, position=0, step_s=0.05):
        """Within the block, a step is slow if one of its sequences has reached this position."""
        return self._order("slow", [position, step_s])

    def on_answers(self):
        """Within the block, a sequence with a shorter prompt begins, and cannot end if it is longer."""
        return self._order("stop", POSITION)

    def on_starts(self):
        """Within the block, no new worker finishes its start."""
        return self._order("stuck", True)

    def loading_only(self, weights):
        """Within the block, a new worker fails on any other weights."""
        return self._order("loads", str(weights))

    @contextmanager
    def _order(self, name, value):
        write_whole(path := self._folder / name, json.dumps(value))
        try:
            yield
        finally:
            path.unlink()


def _order(name):
    with suppress(FileNotFoundError):
        return json.loads(Path(os.environ[_ORDERS], name).read_bytes())
    return None


def _reaches(step, position):
    return any(start >= position for _, start, *_ in step.spans)


class BrakedWorker(Worker):
    def __init__(self, runtime, deployment):
        while _order("stuck"):
            time.sleep(_POLL_S)
        if _order("loads") not in (None, deployment.model_of(runtime.name).checkpoint.path):
            raise SetupError("These weights do not load.")
        self._put_off = []  # a step that reached the stop, and all that followed it
        super().__init__(runtime, deployment)

    def handle(self, message):
        if message == _LOOK_AGAIN and _order("stop"):
            self.post(_LOOK_AGAIN, _POLL_S)
        elif message == _LOOK_AGAIN:
            messages, self._put_off = self._put_off, []
            for each in messages:
                super().handle(each)
        elif self._put_off:
            self._put_off.append(message)
        elif isinstance(message, Step) and (stop := _order("stop")) and _reaches(message, stop):
            self._put_off.append(message)
            self.post(_LOOK_AGAIN, _POLL_S)
        else:
            if isinstance(message, Step) and (slow := _order("slow")) and _reaches(message, slow[0]):
                self.run_job(partial(time.sleep, slow[1]))
            super().handle(message)
