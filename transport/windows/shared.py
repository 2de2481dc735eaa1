"""A window within one node: the staging memory itself, mapped a second time."""

from greenroom.transport.messages import StagingInfo
from greenroom.transport.staging import Staging
from greenroom.transport.windows.window import closed_error


class SharedWindow:
    """It needs no fence: a writer on the same node is replaced only once it is dead."""

    def __init__(self, info: StagingInfo) -> None:
        self._staging: Staging | None = Staging.open(info)

    def read(self, slots: list[int]) -> list[memoryview]:
        if (staging := self._staging) is None:
            raise closed_error()
        return staging.views(slots)

    buffers = read

    def commit(self, slots: list[int], buffers: list[memoryview]) -> None:
        """The buffers were the slots."""

    def close(self) -> None:
        self._staging = None
