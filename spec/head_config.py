"""A drafting head's checkpoint: what kind it is, and how it fits its model."""

import msgspec


class HeadCheckpoint(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    kind: str
