"""ZeroMQ links between hosts: one inbox a host, and one numbered PUSH link to each peer."""

import functools
import hashlib
import logging
import operator
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import zmq

from greenroom.transport.contexts import close_context, open_context
from greenroom.transport.messages import PROTOCOL_VERSION, WIRE_MESSAGES
from greenroom.transport.rate_limit import Warnings
from greenroom.transport.reading import MALFORMED, Reader

log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 256 << 20
MAX_QUEUED_MESSAGES = 100_000  # a peer this far behind loses messages, and notices the gap
_LONGEST_NAME = 32
_NO_WAIT = int(zmq.NOBLOCK)

decode_message = msgspec.msgpack.Decoder(functools.reduce(operator.or_, WIRE_MESSAGES)).decode


class Envelope(msgspec.Struct, array_like=True, gc=False):
    version: int
    sender: str
    sender_incarnation: int
    receiver_incarnation: int
    sequence: int
    to: str
    body: msgspec.Raw


@dataclass
class _Peer:
    incarnation: int
    socket: "zmq.Socket[bytes] | None" = None  # opened by the first send
    alive: bool = True
    num_sent: int = 0
    num_received: int = 0


def inbox_path(folder: Path, host: str, incarnation: int) -> Path:
    # A socket's whole path must fit in about 100 bytes, and a name that was made of others may be long.
    name = host if len(host) <= _LONGEST_NAME else hashlib.sha256(host.encode()).hexdigest()[:_LONGEST_NAME]
    return folder / f"{name}.{incarnation}"


def inbox_address(folder: Path, host: str, incarnation: int) -> str:
    return f"ipc://{inbox_path(folder, host, incarnation)}"


class Links:
    """`deliver(host, actor, message)` gets what a host sent, and `broken(host)` is told of a lost message."""

    def __init__(
        self,
        folder: Path,
        host: str,
        incarnation: int,
        deliver: Callable[[str, str, object], None],
        broken: Callable[[str], None],
    ) -> None:
        self._folder = folder
        self._host = host
        self._incarnation = incarnation
        self._deliver = deliver
        self._broken = broken
        self._peers: dict[str, _Peer] = {}
        self._early: list[Envelope] = []
        self._early_bytes = 0
        self._encode = msgspec.msgpack.Encoder().encode
        self._open = msgspec.msgpack.Decoder(Envelope).decode
        self._warn = Warnings(log).warn
        self._context = open_context()
        inbox = self._context.socket(zmq.PULL)
        inbox.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        inbox.bind(inbox_address(folder, host, incarnation))
        self._reader = Reader(inbox, self._receive)

    def connect(self, host: str, incarnation: int) -> None:
        """Makes this the host's current incarnation."""
        if host in self._peers and self._peers[host].incarnation == incarnation:
            return
        self.disconnect(host)
        self._peers[host] = _Peer(incarnation)
        early, self._early, self._early_bytes = self._early, [], 0
        for envelope in early:
            self._accept(envelope)

    def disconnect(self, host: str) -> None:
        if peer := self._peers.get(host):
            peer.alive = False
            if peer.socket is not None:
                peer.socket.close()

    def send(self, host: str, to: str, message: object) -> None:
        """Never blocks."""
        peer = self._peers.get(host)
        if peer is None or not peer.alive:
            return
        if peer.socket is None:
            peer.socket = self._context.socket(zmq.PUSH)
            peer.socket.setsockopt(zmq.SNDHWM, MAX_QUEUED_MESSAGES)
            peer.socket.setsockopt(zmq.RECONNECT_IVL, 20)
            peer.socket.connect(inbox_address(self._folder, host, peer.incarnation))
        # An Envelope, but with the body encoded in the same pass.
        fields = (
            PROTOCOL_VERSION,
            self._host,
            self._incarnation,
            peer.incarnation,
            peer.num_sent,
            to,
            message,
        )
        peer.num_sent += 1
        try:
            peer.socket.send(self._encode(fields), _NO_WAIT)
        except zmq.Again:
            self._warn(f"Dropped a message to host {host}, which is not reading")

    def close(self) -> None:
        self._reader.close()
        close_context(self._context)

    def _receive(self, frame: bytes) -> None:
        try:
            envelope = self._open(frame)
        except MALFORMED as error:
            self._warn("Ignored a malformed frame", error)
        else:
            self._accept(envelope)

    def _accept(self, envelope: Envelope) -> None:
        if envelope.version != PROTOCOL_VERSION:
            self._warn(f"Ignored a message in protocol version {envelope.version}, not {PROTOCOL_VERSION}")
            return
        if envelope.receiver_incarnation != self._incarnation:
            return
        peer = self._peers.get(envelope.sender)
        if peer is None or envelope.sender_incarnation > peer.incarnation:
            # The sender heard of this host before this host heard of the sender.
            if len(self._early) < MAX_QUEUED_MESSAGES and self._early_bytes < MAX_MESSAGE_BYTES:
                self._early.append(envelope)
                self._early_bytes += len(envelope.body) + len(envelope.sender) + len(envelope.to)
            return
        if envelope.sender_incarnation < peer.incarnation or not peer.alive:
            return
        try:
            message = decode_message(envelope.body)
        except MALFORMED as error:
            self._warn(f"Could not read a message from host {envelope.sender}", error)
            message = None
        if message is None or envelope.sequence != peer.num_received:
            self._broken(envelope.sender)
            self.disconnect(envelope.sender)
            return
        peer.num_received += 1
        self._deliver(envelope.sender, envelope.to, message)
