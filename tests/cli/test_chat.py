"""`greenroom chat` as a real process, against a real server and a scripted one."""

import contextlib
import json
import os
import pty
import select
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.server import PATIENCE_S, Server, wait_until
from support.serving import frozen

KEY = "a-key-for-the-chat-tests"
SHORT = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b1m\x08\r\u202e"
SHOWN = r"\x1b]0;title\x07\x1b[2J\x9b1m\x08\u202e"
UP, CTRL_A, CTRL_C, CTRL_D = "\x1b[A", "\x01", "\x03", "\x04"
# Ctrl-C becomes a signal only for a process whose controlling terminal this is. Tests that run as a
# background job inherit that signal ignored.
TAKE_TERMINAL = """
import fcntl, os, signal, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execv(sys.argv[1], sys.argv[1:])
"""


def command(url, *flags):
    return [sys.executable, "-P", "-m", "greenroom.cli", "chat", "--url", url, *flags]


def environment(**variables):
    kept = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    return kept | {"TERM": "xterm", "PYTHONUTF8": "1", "INPUTRC": os.devnull} | variables


def chat(url, *flags, piped="", **variables):
    env = environment(**variables)
    return subprocess.run(
        command(url, *flags), input=piped, env=env, capture_output=True, encoding="utf-8", timeout=PATIENCE_S
    )


class Terminal:
    def __init__(self, descriptor, process):
        self.descriptor, self.process, self._unread = descriptor, process, b""

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def read_until(self, text):
        while text.encode() not in self._unread:
            assert select.select([self.descriptor], [], [], PATIENCE_S)[0], self._unread
            self._unread += os.read(self.descriptor, 4096)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode(errors="replace")

    def enter(self, keys):
        """What is shown up to the next prompt."""
        self.type(f"{keys}\n")
        self.read_until("\n")
        return self.read_until("> ")


@contextlib.contextmanager
def terminal(url, *flags):
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-c", TAKE_TERMINAL, *command(url, *flags)]
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(arguments, env=environment(), start_new_session=True, **streams) as process:
        os.close(theirs)
        try:
            session = Terminal(ours, process)
            session.read_until("> ")
            yield session
        finally:
            process.kill()
            os.close(ours)


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny, "--threads", 1, "--kv-cache-size", "64MB") as running:
        yield running


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        cards = [{"id": "encoder", "task": "embed"}, {"id": "talker", "task": "generate"}]
        self.reply(200, json.dumps({"data": cards}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(body)
        said = body["messages"][-1]["content"]
        if said == "refuse":
            return self.reply(400, json.dumps({"error": {"message": f"No{HOSTILE}"}}))
        deltas = {
            "think": [{"reasoning": "hmm", "reasoning_content": "hmm"}, {"content": "yes"}],
            "attack": [{"content": character} for character in HOSTILE],
        }.get(said, [{"content": said.upper()}])
        events = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
        self.reply(200, events + ("" if said in ("cut", "stall") else "data: [DONE]\n\n"))
        # Until the client leaves. Python misses a signal that comes just as it goes to sleep, so wake it.
        with contextlib.suppress(OSError):
            while said == "stall" and not select.select([self.connection], [], [], 0.1)[0]:
                self.wfile.write(b": still here\n\n")
        return None

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as mock:
        mock.seen, mock.url = [], f"http://127.0.0.1:{mock.server_port}"
        mock.last_texts = lambda: [message["content"] for message in mock.seen[-1]["messages"]]
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.shutdown()


def test_a_quick_or_piped_message_gets_the_servers_answer(server):
    letters = server.post("/tokenize", {"prompt": "q x z j k v w"})[1]["tokens"]
    fields = SHORT | {"logit_bias": dict.fromkeys(letters, 100)}  # a random model also writes controls
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Two\nlines"}]
    [choice] = server.post("/v1/chat/completions", fields | {"messages": messages})[1]["choices"]
    flags = ("--system-prompt", "Be brief.", "--extra-body", json.dumps(fields))
    for done in (
        chat(server.url, *flags, "-q", "Two\nlines"),
        chat(server.url, *flags, piped="Two\nlines\n"),
    ):
        assert (done.returncode, done.stdout) == (0, choice["message"]["content"] + "\n")
        assert "reached the limit" in done.stderr


def test_ctrl_c_stops_the_servers_work_and_the_chat_goes_on(tiny):
    flags = ("--threads", 1, "--kv-cache-size", "16MB", "--topology", "split", "--enable-log-requests")
    with Server(tiny, *flags) as slow, terminal(slow.url, "--extra-body", json.dumps(SHORT)) as session:
        with frozen(slow.actor("worker")["pid"]):  # so that the answer cannot end first
            session.type("Hello\n")
            wait_until(lambda: "Hello" in slow.log())
            session.read_until("Hello")
            session.type(CTRL_C)
            session.read_until("> ")
            wait_until(lambda: slow.metric("vllm:request_success_total", finished_reason="abort") == 1)
        session.type("Again\n")
        session.read_until("reached the limit")
        session.read_until("> ")
        assert slow.log().count("Hello") == 1  # a turn with no answer is dropped
        session.type(CTRL_D)
        assert session.process.wait(PATIENCE_S) == 0


def test_keys_come_from_the_flag_or_the_environment(tiny):
    flags = ("-q", "Hi", "--extra-body", json.dumps(SHORT))
    with Server(tiny, "--threads", 1, "--kv-cache-size", "16MB", "--api-key", KEY) as locked:
        refused = chat(locked.url, *flags)
        assert refused.returncode == 1 and "HTTP 401" in refused.stderr and "--api-key" in refused.stderr
        assert chat(locked.url, *flags, OPENAI_API_KEY=KEY).returncode == 0
        assert chat(locked.url, *flags, "--api-key", KEY, GREENROOM_API_KEY="wrong").returncode == 0


def test_failures_are_messages(server, scripted):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # ours, and not listening
        down = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        for url, flags, words in [
            (down, ["-q", "Hi"], "that the server is up"),
            (down, ["-q", "Hi", "--model", "any"], "that the server is up"),
            (server.url, ["-q", "Hi", "--model", "absent"], "HTTP 404"),
            (server.url, [], "The message is empty"),
            (server.url, ["-q", "Hi", "--extra-body", '{"n": 2}'], "cannot set `n`"),
            (scripted.url, ["-q", "cut"], "ended before"),
        ]:
            done = chat(url, *flags)
            assert done.returncode == 1 and done.stderr.startswith("error: ") and words in done.stderr


def test_a_pipe_gets_the_answer_alone_from_the_first_model_that_generates(scripted):
    done = chat(scripted.url, "-q", "think")
    assert (done.stdout, done.stderr, scripted.seen[0]["model"]) == ("yes\n", "hmm\n", "talker")


def test_a_reader_that_has_left_is_no_error(scripted):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        arguments = command(scripted.url, "-q", "Hi")
        done = subprocess.run(arguments, env=environment(), stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_servers_text_cannot_drive_the_terminal(scripted):
    with terminal(scripted.url) as session:
        assert SHOWN in session.enter("attack")
        assert r"error: HTTP 400: No\x1b]0;title\x07" in session.enter("refuse")
    assert r"No\x1b]0;title\x07" in chat(scripted.url, "-q", "refuse").stderr


def test_a_conversation_in_a_terminal(scripted):
    with terminal(scripted.url, "--system-prompt", "Shout.") as session:
        assert "\x1b[2mhmm\x1b[0m\r\nyes\r\n" in session.enter("think")
        assert "error" in session.enter("refuse")
        assert "not a command" in session.enter("/claer")
        session.type("stall\n")
        session.read_until("STALL")
        session.type(CTRL_C)
        session.read_until("> ")
        assert "DO STALL" in session.enter(f"{UP}{CTRL_A}do ")
        assert scripted.last_texts() == ["Shout.", "think", "yes", "stall", "STALL", "do stall"]
        session.enter("/clear")
        session.enter("again")
        assert scripted.last_texts() == ["Shout.", "again"]
        session.type("/exit\n")
        assert session.process.wait(PATIENCE_S) == 0
