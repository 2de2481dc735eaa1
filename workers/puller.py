"""Copies blocks from other engines' staging memory into this worker's, beside the steps.

Each lender has a thread of its own, so one that is frozen holds up no other.
"""

import logging
import threading
from functools import partial

from greenroom.kv.convert import Converter
from greenroom.transport.actor import Runtime
from greenroom.transport.messages import BlocksPulled, Losses, PullBlocks, StagingInfo
from greenroom.transport.staging import Staging
from greenroom.transport.windows import Windows
from greenroom.transport.windows.window import Window, closed_error

log = logging.getLogger(__name__)


class Source:
    """One lender's memory, until the first failure. The pulls queued behind that one then fail at once."""

    def __init__(self, info: StagingInfo, own: Staging, windows: Windows, converts: bool) -> None:
        self.info = info
        self.is_closed = False
        self._own = own
        self._windows = windows
        self._converts = converts
        self._window: Window | None = None  # opened by the first pull, since that can take a while
        self._lock = threading.Lock()

    def pull(self, order: PullBlocks) -> BlocksPulled:
        try:
            self._copy(order)
        except Exception as error:  # whatever a lender sends, the borrower can still compute
            if not self.is_closed:
                log.warning("Could not copy KV blocks from %s: %s. Computing instead.", order.lender, error)
            self.close()
            return BlocksPulled(order.number, is_whole=False)
        return BlocksPulled(order.number, is_whole=True)

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            if self._window:
                self._window.close()

    def _copy(self, order: PullBlocks) -> None:
        if self.info.layout != self._own.info.layout and not self._converts:
            raise ValueError("its blocks have another layout")
        converter = Converter(self.info.layout, self._own.info.layout)
        if self._window is None and not self.is_closed:
            self._window = self._windows.open_to_pull(self.info)
        if self._window is None or self.is_closed:
            raise closed_error()
        blocks = self._window.read(order.their_slots)
        for block, target in zip(blocks, self._own.views(order.slots), strict=True):
            converter.convert(block, target)


class Puller:
    def __init__(self, runtime: Runtime, own: Staging, windows: Windows, losses: Losses) -> None:
        self._runtime = runtime
        self._open = partial(Source, own=own, windows=windows, converts=losses.mixed_numerics)
        self._sources: dict[str, Source] = {}
        self._down: set[str] = set()

    def pull(self, order: PullBlocks) -> None:
        """The actor gets `BlocksPulled`."""
        source = self._sources.get(order.lender)
        if source is None or source.is_closed or source.info != order.staging:
            self._close(order.lender)
            source = self._sources[order.lender] = self._open(order.staging)
        if order.lender in self._down:  # no later news would close its window
            self._close(order.lender)
        self._runtime.run_side_job(partial(source.pull, order), f"pull-{order.lender}")

    def peer_up(self, name: str) -> None:
        self._down.discard(name)

    def peer_down(self, name: str) -> None:
        self._down.add(name)
        self._close(name)

    def _close(self, lender: str) -> None:
        if source := self._sources.pop(lender, None):
            source.close()
