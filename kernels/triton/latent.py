"""PLACEHOLDER"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from greenroom.kernels.triton.recorder import Recorder


class LatentRecorder:
    def __init__(self, ops: "Recorder") -> None:
        self._ops = ops
