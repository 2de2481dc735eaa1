"""PLACEHOLDER"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from greenroom.kernels.reference.ops import ReferenceOps


class ReferenceLatentOps:
    def __init__(self, ops: "ReferenceOps") -> None:
        self._ops = ops
