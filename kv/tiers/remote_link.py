"""One connection to a Valkey or Redis server, for one thread.

The valkey package connects, logs in and packs commands. Replies are read here, because its parser copies a
large value several times and has no deadline for a whole exchange.
"""

import io
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from greenroom.kv.tiers.tier import TierError
from greenroom.spec.errors import SetupError

Command = tuple[str | bytes | int, ...]

_TLS_SCHEMES = ("valkeys", "rediss")
_OPTIONS = ("db", "username", "password")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_check_hostname")
_LONGEST_LINE = 4096
_CHUNK = 1 << 20


def check_url(url: str) -> None:
    """No message quotes any part of the URL: in a malformed one, any part may be the password."""
    if fault := _fault(url):
        raise SetupError(
            f"The URL of the remote KV store {fault}.",
            "Write valkey://[[USER]:PASSWORD@]HOST[:PORT][/DB], valkeys:// for TLS, or unix:///PATH. "
            "redis:// and rediss:// work too. Percent-encode punctuation in a password.",
        )
    if find_spec("valkey") is None:
        raise SetupError(
            "A remote KV store needs the valkey package.", "Install it: pip install 'greenroom[remote]'"
        )


def _fault(url: str) -> str | None:
    try:
        parts = urlsplit(url)
        port = parts.port
        options = dict(parse_qsl(parts.query, keep_blank_values=True))
    except ValueError:
        return "has a bad host or port"
    if parts.scheme not in ("valkey", "redis", "unix", *_TLS_SCHEMES) or url != url.strip():
        return "has no known scheme"
    if parts.scheme == "unix":
        if parts.hostname or not parts.path:
            return "names no socket by its absolute path"
    elif not parts.hostname or port == 0:
        return "has a bad host or port"
    databases = [options.get("db", "0"), "0" if parts.scheme == "unix" else parts.path[1:] or "0"]
    if not all(each.isascii() and each.isdigit() for each in databases):
        return "has a database that is not a number"
    allowed = _OPTIONS + (_TLS_OPTIONS if parts.scheme in _TLS_SCHEMES else ())
    if parts.fragment or not options.keys() <= set(allowed):
        return f"has an option other than {', '.join(allowed)}"
    return None


class Refusal(NamedTuple):
    """An error reply's first word. The rest may quote what was sent."""

    code: str


class Bulk(NamedTuple):
    """A string reply whose bytes are still to be taken, by `Link.take`."""

    size: int


Reply = int | bytes | Refusal | Bulk | list["Reply"] | None


class _Stream(io.RawIOBase):
    """A socket on which everything ends by one deadline."""

    def __init__(self, sock: socket.socket) -> None:
        self.deadline = 0.0
        self._socket = sock

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._arm()
        if count := self._socket.recv_into(buffer):
            return count
        raise TierError("the store closed the connection")

    def send(self, data: bytes) -> None:
        self._arm()
        self._socket.sendall(data)

    def _arm(self) -> None:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._socket.settimeout(left)


class Link:
    _stream: _Stream
    _reader: "io.BufferedReader[_Stream]"

    def __init__(self, url: str, timeout_s: float) -> None:
        import valkey  # optional, and slow to import

        self._errors = valkey.exceptions
        self._timeout_s = timeout_s
        pool = valkey.ConnectionPool.from_url(url)  # type: ignore[no-untyped-call]
        options = pool.connection_kwargs
        if urlsplit(url).scheme in _TLS_SCHEMES:
            options.setdefault("ssl_check_hostname", True)  # the package's default accepts any name
        # Without a library name, connecting takes two round trips fewer.
        self._connection = pool.connection_class(
            **options,
            socket_timeout=timeout_s,
            socket_connect_timeout=timeout_s,
            lib_name=None,
            lib_version=None,
        )

    @contextmanager
    def exchange(self) -> Iterator[None]:
        """What is done inside ends within the timeout, and fails only with TierError."""
        deadline = time.monotonic() + self._timeout_s
        try:
            self._connect()
            self._stream.deadline = deadline
            yield
        except BaseException as error:
            self.close()  # replies may be unread, and must not answer later commands
            if isinstance(error, OSError | ValueError | self._errors.ValkeyError):
                raise TierError(self._describe(error)) from None
            raise

    def send(self, commands: Sequence[Command]) -> None:
        for piece in self._connection.pack_commands(commands):
            self._stream.send(piece)

    def call(self, commands: Sequence[Command]) -> list[Any]:
        """One round trip for them all. Their replies must be short."""
        self.send(commands)
        return [self._whole(self.reply()) for _ in commands]

    def reply(self) -> Reply:
        line = self._reader.readline(_LONGEST_LINE)
        kind, rest = line[:1], line[1:-2]
        if kind == b"+":
            return rest
        if kind == b":":
            return int(rest)
        if kind == b"$":
            return Bulk(int(rest)) if int(rest) >= 0 else None
        if kind == b"*":
            return [self._whole(self.reply()) for _ in range(int(rest))]
        if kind == b"-":
            return Refusal(rest.partition(b" ")[0].decode("ascii"))
        raise ValueError

    def take(self, bulk: Bulk, *targets: memoryview | bytearray) -> None:
        """Moves its bytes straight from the socket into the targets, and discards what is left over."""
        left = bulk.size + 2 - sum(self._reader.readinto(target) for target in targets)
        while left > 0:
            left -= len(self._reader.read(min(left, _CHUNK)))

    def close(self) -> None:
        self._connection.disconnect()

    def _whole(self, reply: Reply) -> Reply:
        if not isinstance(reply, Bulk):
            return reply
        if reply.size > _LONGEST_LINE:
            raise ValueError
        return self._reader.read(reply.size + 2)[:-2]

    def _connect(self) -> None:
        if self._connection._sock is not None:
            # A store that has restarted, or that closes idle connections, is not out of order.
            try:
                if not self._connection.can_read():
                    return
            except self._errors.ConnectionError:
                pass
            self.close()
        self._connection.connect()
        self._stream = _Stream(self._connection._sock)
        self._reader = io.BufferedReader(self._stream)

    def _describe(self, error: BaseException) -> str:
        """The package's own messages may quote the server, and the server may quote the password."""
        if isinstance(error, self._errors.AuthenticationError):
            return "the store refused the user or password"
        if isinstance(error, TimeoutError | self._errors.TimeoutError):
            return f"the store did not answer within {self._timeout_s:g} s"
        if isinstance(cause := error if isinstance(error, OSError) else error.__context__, OSError):
            return f"cannot reach the store: {cause.strerror or type(cause).__name__}"
        if isinstance(error, ValueError | self._errors.InvalidResponse):
            return "the store does not answer as Valkey or Redis does"
        return f"the store refused the connection ({type(error).__name__})"
