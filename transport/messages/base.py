"""What every message is made of."""

import msgspec

PROTOCOL_VERSION = 1


class Record(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A part of a message."""


class Message(msgspec.Struct, frozen=True, array_like=True, gc=False, tag=True):
    pass
