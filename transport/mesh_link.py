"""The link between this node and one other, as a series of sessions.

Each end has a random token, and greets the other with it. A session is a pair of tokens, and begins for an
end when its own comes back. Within it frames are numbered, so they arrive in order and with none missing.
An end that notices any break takes a new token. That ends the session for the other end too, as soon as it
hears the new token or has heard nothing for too long, and no frame of the old session fits a later one.
"""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass

import zmq

from greenroom.spec.topology import Supervision
from greenroom.transport.curve import Curve
from greenroom.transport.mesh_frames import Beat, Body, Bye, Data, Hello, Numbered, encode_frame
from greenroom.transport.mesh_sockets import Outbox
from greenroom.transport.rate_limit import Warnings


@dataclass(frozen=True)
class OwnEnd:
    """What all of a node's links share."""

    node: str
    address: str
    introduction: bytes
    curve: Curve
    limits: Supervision
    warnings: Warnings

    def frame(self, body: Body) -> bytes:
        return encode_frame(self.node, self.address, body)


class MeshLink:
    """`ended(link, reason)` is told when a session ends, and is never called from within `send`."""

    def __init__(
        self, own: OwnEnd, node: str, address: str, ended: Callable[["MeshLink", str], None]
    ) -> None:
        self.node = node
        self.address = address
        self._own = own
        self._ended = ended
        self._begin()

    def _begin(self, was_up: bool = False) -> None:
        self._was_just_up = was_up
        self.is_up = False
        self._token = 1 + secrets.randbits(62)
        self._their_token = 0
        self._num_sent = self._num_received = 0
        self._has_overflowed = False
        self._timeout_s = self._own.limits.hang_timeout_s
        self._silent_s = 0.0  # counted in beats, so that a suspended machine first reads what it was sent
        # A new connection holds no old frame, and none of TCP's back-off.
        self._outbox = Outbox(self._own.curve, self.address, self._connection_event)
        self._greet()

    def reset(self, reason: str) -> None:
        was_up = self.is_up
        self._outbox.close()
        self._begin(was_up)
        if was_up:
            self._ended(self, reason)

    def close(self) -> None:
        self.is_up, self._token = False, 0
        self._outbox.close()

    def beat(self, beat: Beat) -> bool:
        """False if the other end has been silent for too long."""
        self._silent_s += self._own.limits.heartbeat_s
        if self._silent_s > self._timeout_s:
            return False
        if self.is_up:
            self.send(beat)
        else:
            self._greet()
        return True

    def send(self, content: Beat | Bye | Data) -> None:
        if not self.is_up or self._has_overflowed:
            return
        frame = self._own.frame(Numbered(self._token, self._their_token, self._num_sent, content))
        self._num_sent += 1
        if not self._outbox.send(frame):
            self._has_overflowed = True
            asyncio.get_running_loop().call_soon(self._overflowed, self._token)

    def is_news(self, hello: Hello) -> bool:
        """Whether a greeting is of no session that is under way."""
        return not (self.is_up and hello.token == self._their_token)

    def answer(self, hello: Hello) -> None:
        """To the greeting of a node that is welcome, while the link is down. It may be up afterwards."""
        is_new, self._their_token = hello.token != self._their_token, hello.token
        if hello.echo == self._token:
            self.is_up, self._silent_s = True, 0.0
            self._timeout_s = max(self._timeout_s, hello.timeout_s)  # each end beats at its own pace
        if is_new or self.is_up:
            self._greet()

    def accepts(self, frame: Numbered) -> bool:
        """Whether it is the session's next frame."""
        if not self.is_up or (frame.token, frame.echo) != (self._their_token, self._token):
            return False
        if frame.number != self._num_received:
            self.reset("a message from it was lost")
            return False
        self._num_received += 1
        self._silent_s = 0.0
        return True

    def _greet(self) -> None:
        own = self._own
        hello = Hello(self.node, self._token, self._their_token, own.limits.hang_timeout_s, own.introduction)
        self._outbox.send(own.frame(hello))

    def _overflowed(self, token: int) -> None:
        if token == self._token:
            self.reset("it does not read what it is sent")

    def _connection_event(self, event: int) -> None:
        if event == zmq.EVENT_DISCONNECTED:
            if self.is_up:
                self.reset("the connection closed")
        elif not self._was_just_up:  # or the handshake met the closing socket of a node that is going
            self._own.warnings.warn(
                f"The handshake with node {self.node} at {self.address} failed. "
                "If that node is running, it holds another link key"
            )
