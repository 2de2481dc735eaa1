"""Shared memory through which KV blocks pass between a worker and an offloader, so that no message holds one.

The worker makes it and the scheduler lends out its slots. It has no name in any folder, so nothing
is left behind, however its users end.
"""

import mmap
import os
import secrets
from pathlib import Path

from greenroom.spec.block_layout import BlockLayout
from greenroom.transport.messages import StagingInfo


class Staging:
    def __init__(self, info: StagingInfo, descriptor: int) -> None:
        self.info = info
        self._size = info.layout.size
        # Its pages are mapped now, and not one fault at a time under the first request.
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        self._memory = memoryview(mmap.mmap(descriptor, info.num_slots * self._size, flags))

    @classmethod
    def create(cls, layout: BlockLayout, num_slots: int) -> "Staging":
        name = f"greenroom-kv-{secrets.token_hex(8)}"
        descriptor = os.memfd_create(name)  # open for as long as this process lives
        os.posix_fallocate(descriptor, 0, num_slots * layout.size)
        return cls(StagingInfo(f"/proc/{os.getpid()}/fd/{descriptor}", name, num_slots, layout), descriptor)

    @classmethod
    def open(cls, info: StagingInfo) -> "Staging":
        if info.name not in str(Path(info.path).readlink()):  # its maker has died, and another has its id
            raise FileNotFoundError(f"{info.path} is no longer the worker's memory")
        with Path(info.path).open("r+b") as file:
            return cls(info, file.fileno())

    def views(self, slots: list[int]) -> list[memoryview]:
        return [self._memory[slot * self._size : (slot + 1) * self._size] for slot in slots]
