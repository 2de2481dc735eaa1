"""CURVE for TCP links. All nodes hold one key pair, and accept no peer but one that proves to hold it too."""

from pathlib import Path

import msgspec
import zmq
from zmq.auth.thread import ThreadAuthenticator

from greenroom.spec.toml_files import read_toml


class LinkKey(msgspec.Struct, frozen=True):
    public: bytes  # both in Z85
    secret: bytes


def read_link_key(path: Path) -> LinkKey:
    secret = read_toml(path, "link key")["secret"].encode()
    return LinkKey(zmq.curve_public(secret), secret)


class Curve:
    """Makes sockets that speak only to the holders of the key."""

    def __init__(self, key: LinkKey) -> None:
        self._key = key
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.IPV6, 1)
        self._authenticator: ThreadAuthenticator | None = None

    def server(self, kind: int) -> "zmq.Socket[bytes]":
        """To be bound."""
        if self._authenticator is None:
            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.start()
            self._authenticator.configure_curve_callback(credentials_provider=self)
        socket = self._context.socket(kind)
        socket.curve_secretkey, socket.curve_server = self._key.secret, True
        return socket

    def client(self, kind: int) -> "zmq.Socket[bytes]":
        """To be connected."""
        socket = self._context.socket(kind)
        socket.curve_secretkey = self._key.secret
        socket.curve_publickey = socket.curve_serverkey = self._key.public
        return socket

    def callback(self, domain: str, key: bytes) -> bool:
        """The authenticator's question: whether a client with this public key may connect."""
        return key == self._key.public

    def close(self) -> None:
        if self._authenticator:
            self._authenticator.stop()
        self._context.destroy()
