"""The model's hidden states for each example, in a file of its own."""

import io
import shutil

import numpy as np

from greenroom.kernels.weights import Array
from greenroom.spec.errors import SetupError
from greenroom.spec.sizes import format_size
from greenroom.workers.training.examples import Example
from greenroom.workers.training.shape import HeadShape
from greenroom.workers.training.work_folder import WorkFolder, write_whole


class StateFiles:
    """A file has the float16 rows that `Recorder.take` gives."""

    def __init__(self, folder: WorkFolder, shape: HeadShape) -> None:
        self.shape, self._path = shape, folder.path / "states"
        folder.agree(self._path, {"the tapped layers": shape.taps})
        self._path.mkdir(exist_ok=True)

    def __contains__(self, example: Example) -> bool:
        return (self._path / example.name).exists()

    def write(self, example: Example, states: Array) -> None:
        np.save(file := io.BytesIO(), states)
        write_whole(self._path / example.name, file.getvalue())

    def read(self, example: Example) -> Array:
        path = self._path / example.name
        try:
            states: Array = np.load(path).reshape(len(example.tokens) - 1, self.shape.tapped)
        except (OSError, ValueError, EOFError):
            raise SetupError(f"{path} is damaged.", "Delete it, and it is made again.") from None
        return states

    def check_space(self, tokens: int) -> None:
        needed = 2 * tokens * self.shape.tapped
        if needed > (free := shutil.disk_usage(self._path).free):
            raise SetupError(
                f"The hidden states of about {tokens:,} tokens need {format_size(needed)}, "
                f"and {self._path} has {format_size(free)} free.",
                "Make room, give an --output on another disk, or lower --prompts.",
            )
