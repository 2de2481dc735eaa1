"""PLACEHOLDER"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from greenroom.kernels.cpu.recorder import Recorder


class RecurrentRecorder:
    def __init__(self, ops: "Recorder") -> None:
        self._ops = ops
