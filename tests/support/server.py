"""A real `greenroom serve` or `greenroom node`, in processes of its own, for black-box tests."""

import contextlib
import functools
import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil

PATIENCE_S = 120  # only a failing test waits this long
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_MOST_CLAIMS = 400  # far more than one module takes
_claims = []  # descriptors


def wait_until(predicate, timeout_s=PATIENCE_S):
    """Returns the predicate's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{predicate} was still false after {timeout_s} s")
        time.sleep(0.02)
    return value


class Server:
    """`with Server(model, *flags) as server:` enters once it is healthy, or at once with `wait=False`."""

    wait_until = staticmethod(wait_until)

    def __init__(self, model, *flags, env=None, wait=True):
        flags = [str(flag) for flag in flags]
        named = "--served-model-name" in flags
        self.model = flags[flags.index("--served-model-name") + 1] if named else str(model)
        self._arguments = ["serve", *([str(model)] if model else []), "--port", "0", *flags]
        self._env = env or {}
        self._wait = wait

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="gr-", dir="/tmp"))  # short, to hold the server's sockets
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "greenroom.cli", *self._arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"TMPDIR": str(self.folder)} | self._env,
                start_new_session=True,
            )
        try:
            if self._wait:
                self.wait_healthy()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        if self.process.poll() is None or self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._last_log = self.log()
        print(self._last_log)  # pytest shows it if the test failed
        shutil.rmtree(self.folder, ignore_errors=True)

    def log(self):
        path = self.folder / "log"
        return path.read_text(errors="replace") if path.exists() else self._last_log

    def wait_healthy(self):
        def healthy():
            assert self.process.poll() is None, f"The server exited:\n{self.log()}"
            if not (found := re.search(r"Serving .* at (http://[^\s,]+:\d+)", self.log())):
                return False
            self.url = found[1]
            with contextlib.suppress(ConnectionError, urllib.error.URLError):
                return self.get("/health") == (200, {"status": "ok"})

        wait_until(healthy)

    @functools.cached_property
    def client(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=PATIENCE_S)

    def open(self, path, body=None, headers=None):
        """The response, of any status, still unread. A body makes it a POST; bytes go as they are."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | (headers or {})
        request = urllib.request.Request(self.url + path, data, headers)
        try:
            return _HTTP.open(request, timeout=PATIENCE_S)
        except urllib.error.HTTPError as error:
            return error

    def post(self, path, body):
        """The status, and the JSON that came back (or the text, if it is not JSON)."""
        with self.open(path, body) as response:
            text = response.read().decode()
            is_json = response.headers.get_content_type() == "application/json"
            return response.status, json.loads(text) if is_json else text

    def get(self, path):
        return self.post(path, None)

    def actors(self):
        """The rows of /admin/actors."""
        return self.get("/admin/actors")[1]

    def actor(self, kind):
        return next(row for row in self.actors() if row["kind"] == kind)

    def wait_engines(self, count):
        """An engine reaches its router a moment after its host counts as running."""

        def states():
            return [row["state"] for row in self.get("/admin/engines")[1]["engines"]]

        wait_until(lambda: states() == ["serving"] * count)

    def metric(self, name, **labels):
        """The sum of the samples with this name, such as "vllm:prompt_tokens_total", and these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, f"there is no metric {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def processes(self):
        """The ids of the living processes in the server's session, orphans included."""
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.process.pid and psutil.Process(pid).status() != "zombie":
                    found.append(pid)
        return found


class Node(Server):
    """Enters at once, since it may need other nodes. Only the gateway's can `wait_healthy`."""

    def __init__(self, topology, name, key, model, *flags, env=None):
        super().__init__(model, *flags, env=env, wait=False)
        self._arguments[:1] = ["node", str(topology), "--name", name, "--link-key", str(key)]

    def wait_log(self, text, count=1):
        def is_logged():
            has_exited = self.process.poll() is not None
            found = self.log().count(text) >= count
            assert found or not has_exited, f"The node exited:\n{self.log()}"
            return found

        wait_until(is_logged)


def free_addresses(count):
    """Loopback addresses for nodes, below the ports that the system hands out to connections.

    A port lies unused until its node starts, and between restarts. So its UDP twin is held as a claim,
    which keeps every test process from choosing it again.
    """
    found = []
    while len(found) < count:
        address = ("127.0.0.1", random.SystemRandom().randrange(20000, 32000))
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(address)
            with socket.socket() as probe:
                probe.bind(address)
        except OSError:
            claim.close()
        else:
            _claims.append(claim.detach())
            found.append(f"127.0.0.1:{address[1]}")
    while len(_claims) > _MOST_CLAIMS:
        os.close(_claims.pop(0))
    return found
