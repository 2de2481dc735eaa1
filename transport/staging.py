"""Shared memory through which KV blocks enter and leave a worker, so that no message holds one.

The worker makes it and the scheduler lends out its slots. It has no name in any folder, so nothing
is left behind, however its users end. Others reach it through a window: see transport/windows.
"""

import mmap
import os
import secrets
from pathlib import Path

from greenroom.spec.block_layout import BlockLayout
from greenroom.transport.messages import StagingInfo


def check_slots(info: StagingInfo, slots: list[int]) -> None:
    if not all(0 <= slot < info.num_slots for slot in slots):
        raise OSError(f"a slot is outside the staging memory, which has {info.num_slots}")


class Staging:
    """It is unmapped when the last reference to it, or to one of its views, has gone."""

    def __init__(self, info: StagingInfo, descriptor: int) -> None:
        self.info = info
        self._size = info.layout.size
        # Its pages are mapped now, and not one fault at a time under the first request.
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        self.memory = memoryview(mmap.mmap(descriptor, info.num_slots * self._size, flags))

    @classmethod
    def create(cls, layout: BlockLayout, num_slots: int, node: str = "") -> "Staging":
        name = f"greenroom-kv-{secrets.token_hex(8)}"
        descriptor = os.memfd_create(name)  # open for as long as this process lives
        os.posix_fallocate(descriptor, 0, num_slots * layout.size)
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        return cls(StagingInfo(path, name, num_slots, layout, node), descriptor)

    @classmethod
    def open(cls, info: StagingInfo) -> "Staging":
        # Its maker may have died, and another have its id.
        if not str(Path(info.path).readlink()).startswith(f"/memfd:{info.name} "):
            raise FileNotFoundError(f"{info.path} is no longer the worker's memory")
        with Path(info.path).open("r+b") as file:
            if os.fstat(file.fileno()).st_size != info.num_slots * info.layout.size:
                raise OSError(f"{info.path} is not of the size described")
            return cls(info, file.fileno())

    def views(self, slots: list[int]) -> list[memoryview]:
        check_slots(self.info, slots)
        return [self.memory[slot * self._size : (slot + 1) * self._size] for slot in slots]
