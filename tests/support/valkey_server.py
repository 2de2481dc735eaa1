"""A real Valkey or Redis server for a test, on a Unix socket or on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

import pytest
import valkey

from support.server import PATIENCE_S, free_addresses

FETCHED = Path(__file__).parents[2] / "build/valkey/bin"


def find_program():
    for folder in (FETCHED, None):
        for name in ("valkey-server", "redis-server"):
            if program := shutil.which(name, path=folder):
                return program
    reason = "no valkey-server or redis-server in build/valkey/bin or on PATH: run scripts/fetch-valkey"
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


class ValkeyServer:
    """`options` are the server's own flags. `client` is for looking at the store, or damaging it."""

    def __init__(self, *options, tcp=False, password=None):
        self._program = find_program()
        self._options = [*options, *(["--requirepass", password] if password else [])]
        self._tcp = tcp
        self._password = password

    def __enter__(self):
        # Not under tmp_path, which may be too long for a socket's name.
        self._folder = Path(tempfile.mkdtemp(prefix="valkey-"))
        self._socket = str(self._folder / "socket")
        self.port = free_port() if self._tcp else 0
        login = f":{quote(self._password, safe='')}@" if self._password else ""
        self.url = f"valkey://{login}127.0.0.1:{self.port}" if self._tcp else f"unix://{login}{self._socket}"
        self.client = valkey.Valkey(unix_socket_path=self._socket, password=self._password, socket_timeout=10)
        self._start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self._folder)

    def kill(self):
        self.client.connection_pool.disconnect()
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def restart(self):
        """At the same address, and empty."""
        self.kill()
        self._start()

    def _start(self):
        log = self._folder / "log"
        address = ["--bind", "127.0.0.1", "--port", str(self.port), "--unixsocket", self._socket]
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [self._program, *address, "--save", "", *self._options],
                cwd=self._folder,
                stdout=output,
                stderr=output,
            )
        deadline = time.monotonic() + PATIENCE_S
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                self.client.ping()
                return
            except valkey.ConnectionError:
                time.sleep(0.01)
        self.kill()
        pytest.fail(f"the server did not start:\n{log.read_text()}")


def free_port():
    [address] = free_addresses(1)
    return int(address.rpartition(":")[2])


@pytest.fixture(name="store")
def store_fixture():
    """Import this into a test module, and ask for `store`."""
    with ValkeyServer() as server:
        yield server
