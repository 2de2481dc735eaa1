"""CURVE for TCP links. All nodes hold one key pair, and accept no peer but one that proves to hold it too."""

import os
import struct
from pathlib import Path

import msgspec
import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from greenroom.spec.errors import SetupError
from greenroom.spec.toml_files import check_version, read_toml
from greenroom.transport.contexts import close_context, open_context

LINK_KEY_VERSION = 1
_SECRET_CHARACTERS = 40
_COPY_AGAIN = "Copy the file from another node again, or make a new one for all with `greenroom keygen FILE`."


class LinkKey(msgspec.Struct, frozen=True):
    public: bytes  # both in Z85
    secret: bytes

    def __repr__(self) -> str:
        return f"LinkKey(public={self.public!r})"


def write_link_key(path: Path) -> None:
    """Makes a new key, in a new file that only this user can read."""
    public, secret = (half.decode() for half in zmq.curve_keypair())
    text = (
        "# A Greenroom link key. Whoever holds it can join the cluster and read its traffic.\n"
        f'version = {LINK_KEY_VERSION}\npublic = "{public}"\nsecret = "{secret}"\n'
    )
    try:
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(text)
    except FileExistsError:
        raise SetupError(
            f"{path} already exists, and a key is never overwritten.",
            "Name another file, or remove that one.",
        ) from None
    except OSError as error:
        raise SetupError(
            f"Cannot write {path}: {error.strerror}.", "Name a new file in a folder that you may write to."
        ) from None


def read_link_key(path: Path) -> LinkKey:
    """An error quotes nothing of the key."""
    raw = read_toml(path, "link key", secret=True)
    try:
        check_version(raw, LINK_KEY_VERSION)
    except SetupError as error:
        raise SetupError(f"In the link key {path}: {error}") from None
    if "secret" not in raw:
        raise SetupError(f"{path} is not a link key: it has no `secret`.", _COPY_AGAIN)
    if not _is_z85_key(secret := raw["secret"]):
        raise SetupError(
            f"The link key {path} is damaged: `secret` is not {_SECRET_CHARACTERS} characters of Z85.",
            _COPY_AGAIN,
        )
    public = zmq.curve_public(secret.encode())
    # It follows from the secret, so it shows a changed character here, and not later as a refusal.
    if raw.get("public", public.decode()) != public.decode():
        raise SetupError(f"The link key {path} is damaged: `public` does not match `secret`.", _COPY_AGAIN)
    return LinkKey(public, secret.encode())


def _is_z85_key(value: object) -> bool:
    try:
        return isinstance(value, str) and len(value) == _SECRET_CHARACTERS and bool(z85.decode(value))
    except (KeyError, ValueError, struct.error):
        return False


class Curve:
    """Makes sockets that speak only to the holders of the key."""

    def __init__(self, key: LinkKey) -> None:
        self._key = key
        self._context = open_context()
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
        close_context(self._context)
