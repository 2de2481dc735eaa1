"""A window: the way to another process's staging memory. Every failure is an OSError."""

from typing import Protocol


class Window(Protocol):
    def read(self, slots: list[int]) -> list[memoryview]:
        """Each slot's bytes, to be copied before the next read and before the slots are given back.

        It takes no target, so an answer that comes after its deadline has nothing to overwrite.
        """

    def close(self) -> None:
        """From any thread. A call that is waiting fails soon, and so does every later one."""


class WritableWindow(Window, Protocol):
    """Writing takes two steps, so that a block can be read from a tier straight into shared memory."""

    def buffers(self, slots: list[int]) -> list[memoryview]:
        """Where to put the slots' new bytes."""

    def commit(self, slots: list[int], buffers: list[memoryview]) -> None:
        """One at a time. One that failed may yet land, but never after a later one."""


def closed_error() -> OSError:
    return ConnectionAbortedError("the connection has been closed")
