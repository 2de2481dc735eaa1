"""Tells a router such as llm-d's which blocks this engine holds. docs/kv-cache.md has the format."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import msgspec
import zmq

from greenroom.kv.keys import BlockKey
from greenroom.spec.errors import SetupError
from greenroom.spec.options import EventOptions

DEVICE = "device"
_MEDIA = {DEVICE: "GPU", "ram": "CPU", "disk": "STORAGE", "remote": "REMOTE"}  # llm-d calls any pool GPU
_MOST_QUEUED = 100_000  # for a subscriber, which notices a loss by the numbering
_LORA_ID_DIGITS = 7  # of an adapter's id. The number is positive and fits 32 bits, as vLLM's do


def _hash(key: BlockKey) -> int:
    return int.from_bytes(key[-8:])


class EventLog:
    def __init__(self, options: EventOptions, block_size: int) -> None:
        self._topic = options.topic.encode()
        self.block_size = block_size
        self.adapter_names: dict[str, str] = {}  # by id
        self._numbers = itertools.count()
        self._events: list[dict[str, Any]] = [{"type": "AllBlocksCleared"}]  # whatever an earlier engine held
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUB)
        self._socket.setsockopt(zmq.SNDHWM, _MOST_QUEUED)
        self._socket.setsockopt(zmq.LINGER, 0)
        try:
            (self._socket.bind if "*" in options.endpoint else self._socket.connect)(options.endpoint)
        except zmq.ZMQError as error:
            raise SetupError(
                f"Cannot publish KV events at {options.endpoint!r}: {error}.",
                "Give --kv-events tcp://HOST:PORT to connect to, or tcp://*:PORT to listen on.",
            ) from None

    def stored(
        self,
        place: str,
        keys: Sequence[BlockKey],
        parent: BlockKey | None,
        tokens: list[int],
        adapter: str = "",
    ) -> None:
        """An adapter that has lost its name goes by its id, so that its blocks are never taken for others."""
        self._events.append(
            {
                "type": "BlockStored",
                "block_hashes": list(map(_hash, keys)),
                "parent_block_hash": parent and _hash(parent),
                "token_ids": tokens,
                "block_size": self.block_size,
                "lora_id": 1 + int(adapter[:_LORA_ID_DIGITS], 16) if adapter else None,
                "medium": _MEDIA[place],
                "lora_name": self.adapter_names.get(adapter, adapter) or None,
            }
        )

    def removed(self, place: str, keys: Sequence[BlockKey]) -> None:
        events, medium = self._events, _MEDIA[place]
        if not (events and events[-1]["type"] == "BlockRemoved" and events[-1]["medium"] == medium):
            events.append({"type": "BlockRemoved", "block_hashes": [], "medium": medium})
        events[-1]["block_hashes"] += map(_hash, keys)

    def tier_changed(self, tier: str, stored: Sequence[BlockKey], removed: Sequence[BlockKey]) -> None:
        """With no tokens: a subscriber knows these blocks by their hashes, from when the pool had them."""
        if stored:
            self.stored(tier, stored, None, [])
        if removed:
            self.removed(tier, removed)

    def flush(self) -> None:
        """Never blocks."""
        if self._events:
            batch, self._events = msgspec.msgpack.encode([time.time(), self._events, 0]), []
            self._socket.send_multipart([self._topic, next(self._numbers).to_bytes(8), batch])
