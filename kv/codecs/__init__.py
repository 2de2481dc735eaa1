"""Lossy codecs for the cold tiers. Each is imported only if it is chosen."""

from pkgutil import resolve_name
from typing import Protocol

from greenroom.spec.block_layout import BlockLayout

CODECS = {
    "turboquant": "greenroom.kv.codecs.turboquant:TurboQuant",
    "gear": "greenroom.kv.codecs.gear:Gear",
}


class Codec(Protocol):
    """Made from the layout of a cache of floats. Two threads may use it at once."""

    version: int  # raised whenever stored bytes would be read differently
    size: int  # of every encoded block

    def encode(self, block: bytes) -> bytes: ...
    def decode(self, data: bytes | memoryview, target: memoryview) -> None: ...


def open_codec(name: str, layout: BlockLayout) -> Codec:
    codec: Codec = resolve_name(CODECS[name])(layout)
    return codec
