"""The toolbox's dealings with real MCP servers, well-behaved or not."""

import asyncio
import json
import logging
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

from greenroom.actors.toolbox import connection, leash, transports
from greenroom.actors.toolbox.server import AllowedServer
from greenroom.spec import clock
from greenroom.spec.mcp_servers import McpServer
from greenroom.transport.messages import (
    CONNECTION_CLOSED,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    TIMED_OUT,
    CallTool,
    ListTools,
)
from support import mcp_server
from support.server import wait_until

RUDE = (sys.executable, "-S", str(Path(mcp_server.__file__).with_name("rude_mcp_server.py")))
SECRET = "hunter2-hunter2"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("RUDE_TOKEN", SECRET)
    monkeypatch.setattr(connection, "_FIRST_PAUSE_S", 0)


@pytest.fixture
def port():
    with mcp_server.reserved_port() as port:
        yield port


def rude(**keys):
    tools = ("pid", "say", "absent", "die", "ignore")
    given = {"tools": tools, "command": RUDE, "env_from": {"TOKEN": "RUDE_TOKEN"}}
    return AllowedServer("rude", McpServer(**given | keys))


def call(server, tool, arguments="{}", tenant="a"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return server.call(CallTool("gateway", 0, tenant, "rude", tool, text))


def listing(server, tenant="a"):
    return server.list_tools(ListTools("gateway", 0, tenant, "rude"))


def text(words):
    return {"type": "text", "text": words}


async def test_only_allowed_tools_are_listed_or_called_and_only_for_allowed_tenants():
    server = rude(tenants=("a",))
    assert [tool.name for tool in (await listing(server)).tools] == ["pid", "say", "die", "ignore"]
    assert (await listing(server, "b")).tools == []
    refused = [call(server, "unlisted"), call(server, "pid", tenant="b"), call(server, "pid", "[1]")]
    assert [result.code for result in await asyncio.gather(*refused)] == [INVALID_PARAMS] * 3


@pytest.mark.parametrize(("shared", "num_processes"), [(False, 2), (True, 1)])
async def test_tenants_share_a_process_only_if_the_operator_says_so(shared, num_processes):
    server = rude(shared=shared)
    results = await asyncio.gather(*(call(server, "pid", tenant=tenant) for tenant in "abab"))
    assert len({int(result.text) for result in results}) == num_processes


async def test_results_become_bounded_text_without_secrets():
    server = rude(max_output_bytes=65)
    image = {"type": "image", "data": "AA==", "mimeType": "image/png"}
    file = {"type": "resource", "resource": {"uri": "file:///a", "text": "A"}}
    for said, expected in [
        ({"content": [text("Hi"), image, file]}, "Hi\n[image left out]\nA"),
        ({"content": [], "structuredContent": {"a": 1}}, '{"a":1}'),
        ({"content": [text(f"Bad token {SECRET}")]}, "Bad token [secret]"),
        ({"content": [text("é" * 100)]}, "é" * 27 + "\n[cut off]"),
    ]:
        assert (await call(server, "say", said)).text == expected
    assert (await call(server, "say", {"content": 7})).code == INTERNAL_ERROR


async def test_a_server_that_dies_fails_its_call_and_is_started_again(caplog):
    caplog.set_level(logging.INFO, "greenroom")
    server = rude()
    first = int((await call(server, "pid")).text)
    assert (await call(server, "die")).code == CONNECTION_CLOSED
    second = int((await call(server, "pid")).text)
    assert second != first
    assert "My token was [secret]" in caplog.text
    psutil.Process(second).kill()  # while idle, which a listing mends unseen
    assert (await listing(server)).error is None


async def test_a_server_that_dies_on_every_listing_is_started_ever_less_often(monkeypatch, tmp_path, caplog):
    async def is_started_at(time):
        nonlocal now
        now = time
        caplog.clear()
        assert (await listing(server)).error
        return caplog.text.count("Connected to")

    caplog.set_level(logging.INFO, "greenroom")
    monkeypatch.setattr(connection, "_FIRST_PAUSE_S", 1)
    (broken := tmp_path / "broken").touch()
    server, now = rude(env={"BROKEN_WHILE": str(broken)}), 0
    with clock.simulated(lambda: now):
        assert [await is_started_at(time) for time in (0, 0.9, 1, 2.9, 3)] == [1, 0, 1, 0, 1]
        broken.unlink()
        now = 7
        assert (await listing(server)).error is None
        broken.touch()  # one that has answered is replaced at once, and the pauses begin anew
        assert [await is_started_at(time) for time in (7, 7.9, 8)] == [1, 0, 1]


async def test_a_call_waits_for_a_slot_which_a_cancelled_call_frees():
    server = rude(max_concurrent_calls=1, shared=True)
    await listing(server)
    ignored, waiting = (asyncio.create_task(call(server, tool, tenant=tool)) for tool in ("ignore", "pid"))
    await listing(server)  # the server answers in order, so it would have answered by now
    assert not waiting.done()
    ignored.cancel()
    assert not (await waiting).is_error


async def test_a_call_that_is_never_answered_times_out():
    assert (await call(rude(timeout_s=0.2), "ignore")).code == TIMED_OUT


@pytest.mark.parametrize("is_calling", [False, True])
async def test_a_silent_server_is_replaced_unless_a_call_may_be_keeping_it_busy(is_calling):
    server = rude()
    silent = psutil.Process(int((await call(server, "pid")).text))
    silent.suspend()
    other = asyncio.create_task(call(server, "pid") if is_calling else listing(server))
    with pytest.raises(TimeoutError):
        async with server._connection("a").use(answer_within_s=0.05) as client:
            await client.list_tools(cache_mode="refresh")
    silent.resume()
    await other
    assert ((await call(server, "pid")).text == str(silent.pid)) == is_calling


async def test_a_secret_is_hidden_line_by_line_and_in_json(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "greenroom")
    monkeypatch.setenv("RUDE_TOKEN", key := 'first-line-of-key\nsecond "line" of it\nend')
    server, said = rude(), {"content": [], "structuredContent": {"key": key}}
    assert (await call(server, "say", said)).text == '{"key":"[secret]"}'
    await call(server, "die")
    await asyncio.to_thread(wait_until, lambda: "Exited with status" in caplog.text, 30)
    assert "line" not in " ".join(caplog.messages)


@pytest.mark.parametrize("program", ["exit(3)", "import sys; sys.stdin.read()"])
async def test_a_program_that_is_no_mcp_server_gives_an_error(program):
    server = rude(command=(sys.executable, "-S", "-c", program), connect_timeout_s=0.3)
    assert (await listing(server)).error == "The MCP server cannot be reached."


async def test_an_http_server_is_sent_its_token_and_is_found_again_after_it_was_down(tmp_path, port):
    with mcp_server.over_http(tmp_path, port):
        spec = McpServer(("whoami",), url=f"http://127.0.0.1:{port}/mcp", token_from="RUDE_TOKEN")
        server = AllowedServer("web", spec)
        assert json.loads((await call(server, "whoami")).text)["auth"] == "Bearer [secret]"
    assert (await listing(server)).error == "The MCP server cannot be reached."
    with mcp_server.over_http(tmp_path, port):
        assert not (await call(server, "whoami")).is_error


async def test_a_call_runs_once_after_an_http_server_forgot_its_session(tmp_path, port, monkeypatch, caplog):
    """Only the older protocol has sessions."""
    monkeypatch.setattr(transports, "Client", partial(transports.Client, mode="legacy"))
    with mcp_server.over_http(tmp_path, port):
        server = AllowedServer("web", McpServer(("add",), url=f"http://127.0.0.1:{port}/mcp"))
        assert (await call(server, "add", {"a": 1, "b": 1})).text == "2"
    with mcp_server.over_http(tmp_path, port):
        assert (await call(server, "add", {"a": 1, "b": 2})).text == "3"
    assert (tmp_path / "journal").read_text() == "add 1 1\nadd 1 2\n" and "was lost" in caplog.text


def test_a_grandchild_that_ignores_everything_ends_when_the_input_does():
    launcher = ["sh", "-c", '"$@"; true', "sh", *RUDE]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, leash.__file__, *launcher], start_new_session=True, **pipes
    ) as top:
        for name in ("pid", "linger"):
            request = {"id": 1, "method": "tools/call", "params": {"name": name, "arguments": {}}}
            print(json.dumps(request), file=top.stdin, flush=True)
        server = psutil.Process(int(json.loads(top.stdout.readline())["result"]["content"][0]["text"]))
        assert server.ppid() != top.pid
    wait_until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE, 30)
