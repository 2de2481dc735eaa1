"""The tier on a Valkey server, or Redis 7 or later, which many Greenroom servers may share.

The store bounds itself and knows nothing of parents, so the order of eviction is put into expiry times: a
child expires before its parent, and a kept block after others. `maxmemory-policy volatile-ttl` evicts in
that order, and for the LRU policies chains are touched tip first. But a store evicts the worst of a sample,
so it may yet strand a child. That costs only space, until the child expires or its parent is written again.
"""

import logging
from collections import deque
from collections.abc import Sequence
from typing import Any

from blake3 import blake3

from greenroom.kv.keys import BlockKey
from greenroom.kv.tiers.remote_link import Bulk, Command, Link, Refusal, check_url
from greenroom.kv.tiers.tier import Block, TierError

__all__ = ["RemoteTier", "check_url"]

log = logging.getLogger(__name__)

_VERSION = 1  # in the name too, so that servers of two versions do not delete each other's values
_MAGIC = b"GRKV" + _VERSION.to_bytes(4, "little")
_HEADER_BYTES = len(_MAGIC) + 32
_LIFE_MS = 7 * 24 * 3600 * 1000
_ABSENT, _ETERNAL = -2, -1  # PEXPIRETIME's answers
_WRONG_TYPE = Refusal("WRONGTYPE")
_HINTS = {
    "OOM": "it is out of memory: set its maxmemory-policy to volatile-ttl",
    "NOAUTH": "it needs a password",
    "WRONGTYPE": "a block's name held another type of value, which is now deleted",
    "MOVED": "cluster mode is not supported",
    "ERR": "it must be Valkey, or Redis 7 or later",
}


def value_name(key: BlockKey) -> str:
    return f"greenroom:kv:{_VERSION}:{key.hex()}"


def _header(key: BlockKey, data: bytes | memoryview) -> bytes:
    """The checksum covers the key, so that a sound value under another's name is a miss."""
    checksum = blake3(_MAGIC + key)
    checksum.update(data)
    return _MAGIC + checksum.digest()


def _checked(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, Refusal):
            hint = f": {_HINTS[reply.code]}" if reply.code in _HINTS else ""
            raise TierError(f"the store answered {reply.code}{hint}")
    return replies


class RemoteTier:
    """Each call ends within the timeout. `read` may overwrite the target of the block that it stops at."""

    capacity_bytes: int | None = None
    used_bytes: int | None = None

    def __init__(self, url: str, timeout_s: float) -> None:
        check_url(url)
        self._reads = Link(url, timeout_s)
        self._others = Link(url, timeout_s)
        self._kept: set[BlockKey] = set()
        self._removed: deque[BlockKey] = deque()  # both threads add to it

    def read(self, keys: Sequence[BlockKey], targets: Sequence[memoryview]) -> int:
        link, filled = self._reads, 0
        replies, bad = [], []
        with link.exchange():
            # Not MGET: that would hide a value of the wrong type, which no write would ever replace.
            link.send([("GET", value_name(key)) for key in keys])
            for position, (key, target) in enumerate(zip(keys, targets, strict=True)):
                replies.append(reply := link.reply())
                if reply == _WRONG_TYPE:
                    bad.append(key)
                elif not isinstance(reply, Bulk):
                    continue
                elif position > filled:
                    link.take(reply)
                elif self._fill(key, reply, target.cast("B")):
                    filled += 1
                else:
                    log.warning("KV block %s in the store is damaged or foreign: deleted", key.hex()[:16])
                    bad.append(key)
            self._delete(link, bad)
            _checked(replies)
        return filled

    def use(self, chain: Sequence[BlockKey], first: int) -> int:
        """Even those before `first` are refreshed, or they would be older than their children."""
        link = self._others
        lengths: list[Command] = [("STRLEN", value_name(key)) for key in chain]
        renewals: list[Command] = [
            ("PEXPIRE", value_name(key), self._life_ms(key) - depth, "GT") for depth, key in enumerate(chain)
        ]
        with link.exchange():
            replies = link.call(lengths + renewals[::-1])
            found = replies[: len(chain)]
            self._delete(link, [key for key, each in zip(chain, found, strict=True) if each == _WRONG_TYPE])
            _checked(replies)
        return found.index(0) if 0 in found else len(chain)

    def write(self, blocks: Sequence[Block]) -> list[BlockKey]:
        link = self._others
        keys = list(dict.fromkeys(key for block in blocks for key in (block.parent, block.key) if key))
        with link.exchange():
            # Asking first spares sending what another server has written. Times are by the store's clock.
            questions: list[Command] = [("PEXPIRETIME", value_name(key)) for key in keys]
            (seconds, micros), *times = _checked(link.call([("TIME",), *questions]))
            now = int(seconds) * 1000 + int(micros) // 1000
            expiries = {key: time for key, time in zip(keys, times, strict=True) if time != _ABSENT}
            sent = []
            for key, parent, data, _ in blocks:
                if key in expiries or (parent is not None and parent not in expiries):
                    continue
                expiry = now + self._life_ms(key)
                if parent is not None and expiries[parent] != _ETERNAL:
                    expiry = min(expiry, expiries[parent] - 1)
                expiries[key] = expiry
                link.send([("SET", value_name(key), _header(key, data) + data, "NX", "PXAT", expiry)])
                sent.append(key)
            if not sent:
                return []
            link.send([("TOUCH", *map(value_name, reversed(keys)))])
            *answers, _ = _checked([link.reply() for _ in range(len(sent) + 1)])
        return [key for key, answer in zip(sent, answers, strict=True) if answer is not None]

    def retain(self, kept: Sequence[BlockKey], released: Sequence[BlockKey]) -> None:
        """A kept block lives twice as long, and not for ever, since its keeper may die.

        The store does not count keepers: one server's release undoes another's hold until its next `use`.
        """
        self._kept.difference_update(released)
        self._kept.update(kept)
        keys = [*reversed(released), *reversed(kept)]
        if keys:
            with self._others.exchange():
                _checked(self._others.call([("PEXPIRE", value_name(k), self._life_ms(k)) for k in keys]))

    def take_removed(self) -> list[BlockKey]:
        """Only those that this server deleted: the store does not say what it evicts."""
        return [self._removed.popleft() for _ in range(len(self._removed))]

    def close(self) -> None:
        self._reads.close()
        self._others.close()

    def _life_ms(self, key: BlockKey) -> int:
        return 2 * _LIFE_MS if key in self._kept else _LIFE_MS

    def _fill(self, key: BlockKey, value: Bulk, target: memoryview) -> bool:
        if value.size != _HEADER_BYTES + len(target):
            self._reads.take(value)
            return False
        header = bytearray(_HEADER_BYTES)
        self._reads.take(value, header, target)
        return header == _header(key, target)

    def _delete(self, link: Link, keys: list[BlockKey]) -> None:
        if keys:
            _checked(link.call([("UNLINK", *map(value_name, keys))]))
            self._removed.extend(keys)
