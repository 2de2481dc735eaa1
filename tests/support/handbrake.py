"""Stops answers midway. Freezing a worker could come too late for that, and would alarm its supervisor."""

import contextlib

from support.serving import with_worker

POSITION = 78  # of the token at which a sequence stops
# While the file `brake` exists, it puts off a step that reaches the position, and all that follows. While
# `stuck` does, it does not start. While `broken` does, it starts only on the weights that are named there.
_BRAKED_WORKER = """
    import pathlib
    from greenroom.spec.errors import SetupError

    BRAKE = pathlib.Path({brake!r})

    class Odd(Worker):
        put_off = ()

        def __init__(self, runtime, deployment):
            while BRAKE.with_name("stuck").exists():
                time.sleep(0.01)
            broken, path = BRAKE.with_name("broken"), deployment.model_of(runtime.name).checkpoint.path
            if broken.exists() and broken.read_text() != path:
                raise SetupError("These weights do not load.")
            super().__init__(runtime, deployment)

        def handle(self, message):
            if message == "look" and BRAKE.exists():
                self.post("look", 0.01)
            elif message == "look":
                messages, self.put_off = self.put_off, ()
                for each in messages:
                    super().handle(each)
            elif self.put_off:
                self.put_off += (message,)
            elif isinstance(message, Step) and any(s[1] >= {at} for s in message.spans) and BRAKE.exists():
                self.put_off = (message,)
                self.post("look", 0.01)
            else:
                super().handle(message)
"""


class Handbrake:
    """It acts on the workers of the servers that have its `env`."""

    def __init__(self, folder):
        self.env = with_worker(folder, _BRAKED_WORKER.format(brake=str(folder / "brake"), at=POSITION))
        self.broken = folder / "broken"
        self._folder = folder

    def on_answers(self):
        """Within the block, a sequence with a shorter prompt begins, and cannot end if it is longer."""
        return self._on("brake")

    def on_starts(self):
        """Within the block, no new worker finishes its start."""
        return self._on("stuck")

    @contextlib.contextmanager
    def _on(self, name):
        (self._folder / name).touch()
        try:
            yield
        finally:
            (self._folder / name).unlink()
