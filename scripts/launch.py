"""Real servers for the scripts that drive several engines, and what those scripts read from them."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from greenroom.cli.bench.client import ReplyError

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREENROOM = (sys.executable, "-P", "-m", "greenroom.cli")
PATIENCE_S = 300
_ADMIN_TIMEOUT_S = 20
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Json = dict[str, Any]


class ServerError(Exception):
    pass


class Server:
    """`greenroom serve` or `greenroom node`, in a session of its own. Leaving `with` kills what is left."""

    def __init__(
        self, arguments: Sequence[object], log: Path, temporary: Path, prefix: Sequence[str] = ()
    ) -> None:
        self.log = log
        self.url = ""
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*prefix, *GREENROOM, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | {"TMPDIR": str(temporary)},
                start_new_session=True,
            )

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def processes(self) -> list[psutil.Process]:
        """The launcher and its descendants. Only they can be in its session, and orphans stay in it."""
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.process.pid and (each := psutil.Process(pid)).status() != "zombie":
                    found.append(each)
        return found

    def check_running(self) -> None:
        if (status := self.process.poll()) is not None:
            tail = self.log.read_text(errors="replace")[-2000:]
            raise ServerError(f"The server {self.log.stem} exited with status {status}:\n{tail}")

    def wait_healthy(self, *other_nodes: "Server") -> None:
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            for server in (self, *other_nodes):
                server.check_running()
            if found := re.search(
                r"Serving .* at (http://[^\s,]+:\d+)", self.log.read_text(errors="replace")
            ):
                self.url = found[1]
                with contextlib.suppress(OSError):
                    if self.get("/health")["status"] == "ok":
                        return
            time.sleep(0.05)
        raise ServerError(f"The server {self.log.stem} was not healthy within {PATIENCE_S} s.")

    def get(self, path: str) -> Any:
        with _HTTP.open(self.url + path, timeout=_ADMIN_TIMEOUT_S) as response:
            text = response.read().decode()
            return json.loads(text) if response.headers.get_content_type() == "application/json" else text

    def metrics(self) -> dict[str, float]:
        """Each one's sum over its labels."""
        sums: dict[str, float] = defaultdict(float)
        for family in text_string_to_metric_families(self.get("/metrics")):
            for sample in family.samples:
                sums[sample.name] += sample.value
        return dict(sums)


async def stream(session: aiohttp.ClientSession, url: str, body: Json) -> AsyncGenerator[Json, None]:
    """Whole chunks, where the benchmark's client keeps only their times. Closing it hangs up."""
    fields = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    async with session.post(url, json=body | fields) as response:
        if response.status != 200:
            raise ReplyError(f"HTTP {response.status}: {await response.text()}")
        is_done = False
        async for line in response.content:
            if line.startswith(b"data: [DONE]"):
                is_done = True
            elif line.startswith(b"data: "):
                if "error" in (chunk := json.loads(line[6:])):
                    raise ReplyError(f"Error in the stream: {chunk['error']}")
                yield chunk
        if not is_done:
            raise ReplyError("The stream was cut short")
