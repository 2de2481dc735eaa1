"""What one node's supervisor sends another's."""

from typing import Annotated

import msgspec

from greenroom.transport.messages import PROTOCOL_VERSION

NodeName = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_-]{1,32}\Z")]
Address = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_.:%\[\]-]{1,255}:[0-9]{1,5}\Z")]


class Frame(msgspec.Struct, array_like=True, gc=False):
    """This form and `Refusal` never change, so that any two releases can say that they differ."""

    version: int
    node: NodeName
    address: Address
    body: msgspec.Raw


class Refusal(msgspec.Struct, array_like=True, tag=True):
    reason: str


class Hello(msgspec.Struct, array_like=True, tag=True):
    to: NodeName
    token: int  # the sender's, new after every break
    echo: int  # the receiver's, or 0 until the sender has heard and accepted it
    timeout_s: Annotated[float, msgspec.Meta(gt=0, le=1e6)]
    introduction: bytes


class Beat(msgspec.Struct, array_like=True, tag=True):
    nodes: dict[NodeName, Address]  # those linked to the sender, so that two which joined it find each other


class Bye(msgspec.Struct, array_like=True, tag=True):
    pass


class Data(msgspec.Struct, array_like=True, tag=True, gc=False):
    payload: msgspec.Raw


class Numbered(msgspec.Struct, array_like=True, tag=True, gc=False):
    token: int
    echo: int
    number: int
    content: Beat | Bye | Data


Body = Refusal | Hello | Numbered
decode_frame = msgspec.msgpack.Decoder(Frame).decode
decode_body = msgspec.msgpack.Decoder(Body).decode


def encode_frame(node: str, address: str, body: Body) -> bytes:
    return msgspec.msgpack.encode((PROTOCOL_VERSION, node, address, body))
