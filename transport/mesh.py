"""One encrypted link from this node to each other: who is let in, and how nodes find each other."""

import asyncio
import logging
from typing import Protocol

import msgspec

from greenroom.spec.topology import Supervision
from greenroom.transport.curve import Curve, LinkKey
from greenroom.transport.mesh_frames import (
    Beat,
    Body,
    Bye,
    Data,
    Frame,
    Hello,
    Numbered,
    Refusal,
    decode_body,
    decode_frame,
)
from greenroom.transport.mesh_link import MeshLink, OwnEnd
from greenroom.transport.mesh_sockets import Inbox, send_once
from greenroom.transport.messages import PROTOCOL_VERSION
from greenroom.transport.rate_limit import RateLimit, Warnings
from greenroom.transport.reading import MALFORMED

log = logging.getLogger(__name__)

MAX_NODES = 256  # a link takes three of the 1,023 sockets that ZeroMQ allows
_REFUSAL_PERIOD_S = 1.0
_GOODBYE_S, _GOODBYE_POLL_S = 1.0, 0.01


class Member(Protocol):
    """The mesh's user. `objection` and `receive` may raise what a malformed frame does."""

    def objection(self, node: str, introduction: bytes) -> str | None:
        """Why the node may not link to this one, in words that make sense on both."""

    def node_up(self, node: str, introduction: bytes) -> None: ...

    def node_down(self, node: str) -> None:
        """Nothing that it sent before will arrive any more, and it sees this node go down too."""

    def receive(self, node: str, payload: msgspec.Raw) -> None: ...


class Mesh:
    def __init__(
        self,
        member: Member,
        node: str,
        addresses: dict[str, str],
        introduction: bytes,
        key: LinkKey,
        limits: Supervision,
        listen: str | None = None,
    ) -> None:
        """`addresses` has the declared nodes, with this one. Others are known only while they answer."""
        self._member = member
        self._declared = addresses
        self._own = OwnEnd(node, addresses[node], introduction, Curve(key), limits, Warnings(log))
        self._warn = self._own.warnings.warn
        self._refusals = RateLimit(_REFUSAL_PERIOD_S)
        self._is_closing = False
        try:
            self._inbox = Inbox(self._own.curve, listen or addresses[node], self._receive, self._wrong_key)
        except BaseException:
            self._own.curve.close()
            raise
        self._links: dict[str, MeshLink] = {}
        for other, address in addresses.items():
            self._reach(other, address)
        self._timer = asyncio.get_running_loop().call_later(limits.heartbeat_s, self._beat)

    def send(self, node: str, message: object) -> None:
        """Never blocks. The message arrives in order, or the node goes down."""
        if link := self._links.get(node):
            link.send(Data(msgspec.Raw(msgspec.msgpack.encode(message))))

    async def close(self) -> None:
        """Waits a moment for the others to end their sessions, which shows that they have read everything."""
        self._is_closing = True
        self._timer.cancel()
        for link in self._links.values():
            link.send(Bye())
        for _ in range(round(_GOODBYE_S / _GOODBYE_POLL_S)):
            if any(link.is_up for link in self._links.values()):
                await asyncio.sleep(_GOODBYE_POLL_S)
        for link in self._links.values():
            link.close()
        self._inbox.close()
        self._own.curve.close()

    def _reach(self, node: str, address: str) -> None:
        if node != self._own.node and node not in self._links and len(self._links) < MAX_NODES:
            self._links[node] = MeshLink(self._own, node, address, self._session_ended)

    def _news(self) -> Beat:
        return Beat({node: link.address for node, link in self._links.items() if link.is_up})

    def _beat(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._own.limits.heartbeat_s, self._beat)
        beat = self._news()
        for node, link in list(self._links.items()):
            if link.beat(beat):
                continue
            if link.is_up:
                link.reset("it has been silent for too long (hang_timeout_s)")
            elif node in self._declared:
                self._warn(f"Waiting for node {node} at {link.address}")
                link.reset("")
            else:
                self._links.pop(node).close()

    def _session_ended(self, link: MeshLink, reason: str) -> None:
        if not self._is_closing:
            log.warning("Node %s is down: %s", link.node, reason)
        self._member.node_down(link.node)

    def _wrong_key(self) -> None:
        self._warn("Refused a connection from a peer that does not hold this node's link key")

    def _receive(self, data: bytes) -> None:
        try:
            frame = decode_frame(data)
            if frame.version == PROTOCOL_VERSION:
                self._handle(frame, decode_body(frame.body))
            else:
                self._other_version(frame)
        except MALFORMED as error:  # if it was one of a session's, the next number shows the gap
            self._warn("Ignored a malformed frame from another node", error)

    def _other_version(self, frame: Frame) -> None:
        try:
            self._refused_by(frame, msgspec.msgpack.decode(frame.body, type=Refusal))
        except MALFORMED:
            self._refuse(
                frame,
                f"node {frame.node} speaks protocol version {frame.version} and node {self._own.node} "
                f"version {PROTOCOL_VERSION}. Run one release of Greenroom on both",
            )

    def _handle(self, frame: Frame, body: Body) -> None:
        match body:
            case Numbered() if (link := self._links.get(frame.node)) and link.accepts(body):
                self._take(link, body.content)
            case Hello():
                self._greeted(frame, body)
            case Refusal():
                self._refused_by(frame, body)

    def _take(self, link: MeshLink, content: Beat | Bye | Data) -> None:
        match content:
            case Data(payload):
                try:
                    self._member.receive(link.node, payload)
                except MALFORMED as error:
                    self._warn(f"Could not read a message from node {link.node}", error)
                    link.reset("a message from it was lost")
            case Beat(nodes):
                for node, address in nodes.items():
                    self._reach(node, address)
            case Bye():
                link.reset("it has left")

    def _greeted(self, frame: Frame, hello: Hello) -> None:
        node = frame.node
        if reason := self._mistaken_identity(frame, hello):
            self._refuse(frame, reason)
            return
        if link := self._links.get(node):
            if not link.is_news(hello):
                return
            if link.is_up:
                link.reset("it restarted, or found the link broken")
        if self._is_closing:
            return
        if reason := self._member.objection(node, hello.introduction):
            self._refuse(frame, reason)
            return
        if link and link.address != frame.address:  # a node that joined has come back elsewhere
            self._links.pop(node).close()
        self._reach(node, frame.address)
        link = self._links[node]
        link.answer(hello)
        if link.is_up:
            log.info("Node %s is up, at %s", node, link.address)
            link.send(self._news())
            self._member.node_up(node, hello.introduction)

    def _mistaken_identity(self, frame: Frame, hello: Hello) -> str | None:
        own, link = self._own, self._links.get(frame.node)
        if hello.to != own.node:
            return f"the node at {own.address} is {own.node}, not {hello.to}. Correct the topology"
        holder = link.address if link and link.is_up else self._declared.get(frame.node, frame.address)
        if holder != frame.address or frame.node == own.node:
            return (
                f"the name {frame.node} belongs to the node at {holder}. Choose another, or use that address"
            )
        if link is None and len(self._links) >= MAX_NODES:
            return f"node {own.node} already has {MAX_NODES} links"
        return None

    def _refuse(self, frame: Frame, reason: str) -> None:
        self._warn(f"Refused node {frame.node} at {frame.address}: {reason}")
        if self._refusals.allows(frame.address):
            send_once(self._own.curve, frame.address, self._own.frame(Refusal(reason)))

    def _refused_by(self, frame: Frame, refusal: Refusal) -> None:
        self._warn(f"Node {frame.node} at {frame.address} refuses this node: {refusal.reason[:400]}")
