"""Shows a stage's progress, and adds its time and tokens to those of earlier runs."""

import sys
import time
from typing import Any

from tqdm import tqdm

from greenroom.spec.text_files import read_json_object
from greenroom.workers.training.work_folder import WorkFolder, write_json

_NOTE_EVERY_S = 2


def costs(folder: WorkFolder) -> dict[str, Any]:
    return read_json_object(folder.path / "costs.json", optional=True)


class Meter:
    def __init__(self, folder: WorkFolder, stage: str, unit: str, total: int, done: int = 0) -> None:
        self._folder, self._stage, self._tokens = folder, stage, 0
        self._cpu, self._wall = time.process_time(), time.monotonic()
        pause = 0.2 if sys.stderr.isatty() else 30  # a log need not have every change
        self.bar = tqdm(
            None, stage, total, unit=unit, initial=done, mininterval=pause, maxinterval=60, smoothing=0
        )

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, *error: object) -> None:
        self.bar.close()
        self._note()

    def add(self, tokens: int) -> None:
        self.bar.update()
        self._tokens += tokens
        if time.monotonic() - self._wall > _NOTE_EVERY_S:
            self._note()

    def _note(self) -> None:
        cpu, wall, noted = time.process_time(), time.monotonic(), costs(self._folder)
        more = {"cpu_s": cpu - self._cpu, "wall_s": wall - self._wall, "tokens": self._tokens}
        so_far = noted.get(self._stage, {})
        noted[self._stage] = {name: round(so_far.get(name, 0) + value, 2) for name, value in more.items()}
        write_json(self._folder.path / "costs.json", noted)
        self._cpu, self._wall, self._tokens = cpu, wall, 0
