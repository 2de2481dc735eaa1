"""`greenroom bench` as a user runs it, against a mock server and the real one."""

import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from greenroom.cli.main import main
from support.server import Server

TEXT = {"choices": [{"text": "a"}]}
END = {"choices": [{"text": "", "finish_reason": "length"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 5}}
# What the mock streams for these prompts.
STREAMS = {
    "cut": [TEXT],
    "crash": [TEXT, {"error": {"message": "the worker died"}}],
    "odd": [{"choices": 3}],
    "silent": [],
    "no usage": [TEXT, TEXT, TEXT, END],
}


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.reply(200, '{"data": [{"id": "mock"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        self.server.gate.wait(60)
        prompt = str(body.get("prompt"))
        if prompt == "busy":
            return self.reply(429, '{"error": {"message": "slow down"}}')
        if prompt == "hang":
            return self.rfile.read()  # until the client gives up
        events = STREAMS.get(prompt, [TEXT, TEXT, END, USAGE])
        if "messages" in body:
            deltas = [{"role": "assistant", "content": ""}, {"reasoning_content": "a"}, {"content": "b"}]
            events = [*({"choices": [{"delta": delta}]} for delta in deltas), END, USAGE]
        return self.reply(200, ": hello\r\n\r\n" + "".join(f"data: {json.dumps(e)}\r\n\r\n" for e in events))


class Mock(ThreadingHTTPServer):
    request_queue_size = 256


@pytest.fixture
def mock():
    with Mock(("127.0.0.1", 0), Handler) as server:
        server.seen, server.gate = [], threading.Barrier(1)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def bench(monkeypatch, tmp_path):
    def run(url, *flags):
        out = tmp_path / "result.json"
        monkeypatch.setattr(sys, "argv", ["greenroom", "bench", url, *map(str, flags), "--json", str(out)])
        main()
        return json.loads(out.read_text())

    return run


def prompts_file(folder, *prompts):
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
    return "--workload", "jsonl", "--file", folder / "prompts.jsonl"


def test_prompts_follow_the_seed(bench, mock):
    for seed in (1, 1, 2):
        result = bench(mock.url, "--requests", 2, "--input-len", 9, "--output-len", 5, "--seed", seed)
    prompts = [tuple(body["prompt"]) for body in mock.seen]
    assert prompts[:2] == prompts[2:4] and len(set(prompts)) == 4
    sent = {(b["path"], b["model"], len(b["prompt"]), b["max_tokens"], b["ignore_eos"]) for b in mock.seen}
    assert sent == {("/v1/completions", "mock", 9, 5, True)}
    assert (result["completed"], result["prompt_tokens"], result["output_tokens"]) == (2, 14, 10)


def test_chat_with_a_key_and_extra_fields(bench, mock):
    flags = ["--chat", "--api-key", "sesame", "--extra-body", '{"ignore_eos": null, "top_k": 3}']
    result = bench(f"{mock.url}/api/v2/chat/completions", "--requests", 1, "--model", "named", *flags)
    [body] = mock.seen
    assert (body["path"], body["key"], body["model"]) == (
        "/api/v2/chat/completions",
        "Bearer sesame",
        "named",
    )
    assert len(body["messages"][0]["content"].split()) == 256
    assert body["top_k"] == 3 and "ignore_eos" not in body
    assert len(result["requests"][0]["arrivals"]) == 2  # the role is no token
    assert "sesame" not in json.dumps(result)


@pytest.mark.parametrize(("load", "most"), [(["--concurrency", 3], 3), (["--rate", 1000], 120)])
def test_how_many_are_open_at_once(bench, mock, load, most):
    mock.gate = threading.Barrier(most)  # nothing is answered until this many wait
    requests = bench(mock.url, "--requests", 120, *load)["requests"]
    assert max(sum(r["sent"] <= at["sent"] < r["ended"] for r in requests) for at in requests) == most


def test_a_trace_is_sent_no_sooner_than_its_times(bench, mock, tmp_path):
    line = {"input_length": 600, "output_length": 2, "hash_ids": [0, 1]}
    (tmp_path / "trace").write_text("\n".join(json.dumps(line | {"timestamp": at}) for at in (0, 3000)))
    result = bench(mock.url, "--workload", "mooncake", "--file", tmp_path / "trace", "--speed", 10)
    assert result["requests"][1]["sent"] > 0.29
    assert mock.seen[0]["prompt"] == mock.seen[1]["prompt"]


def test_failures_are_counted_by_cause(bench, mock, tmp_path):
    workload = prompts_file(tmp_path, "busy", "busy", *STREAMS)
    with pytest.raises(SystemExit, match="6 of 7 requests failed") as exit:
        bench(mock.url, *workload, "--plot", tmp_path / "run.png")
    for cause in (
        "2 x HTTP 429: slow down",
        "ended before",
        "worker died",
        "not a completion",
        "no streamed",
    ):
        assert cause in exit.value.code
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["without_usage"], result["output_tokens"]) == (1, 1, 3)
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_a_server_that_never_answers(bench, mock, tmp_path):
    flags = ["--model", "mock", "--timeout", 0.2, "--plot", tmp_path / "run.svg"]
    with pytest.raises(SystemExit, match=r"1 x No complete reply within 0\.2 s"):
        bench(mock.url, *prompts_file(tmp_path, "hang"), *flags)


def test_a_closed_pipe_does_not_lose_the_results(mock, tmp_path):
    command = [sys.executable, "-P", "-m", "greenroom.cli", "bench", mock.url, "--json", tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert json.loads((tmp_path / "out").read_text())["completed"] == 32


def test_a_server_that_is_not_up(bench):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(SystemExit, match="that the server is up"):
            bench(f"http://127.0.0.1:{unheard.getsockname()[1]}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prefix-len 4", "Give --workload shared-prefix"),
        ("--workload jsonl", "--file"),
        ("--workload mooncake --file trace --speed 2 --rate 1", "Give only one"),
        ("--token-ids 9 3", "greater HIGH"),
        ("--rate nan", "above 0"),
        ("--goodput speed:3", "ttft:500"),
        ("--plot absent/run.png", "can be written to"),
        ("--plot run.txt", ".png"),
        ("--plot run.png", "pip install matplotlib"),
    ],
)
def test_mistakes_are_explained_before_anything_is_sent(bench, mock, monkeypatch, capsys, flags, message):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit) as exit:
        bench(mock.url, *flags.split())
    assert message in f"{exit.value.code} {capsys.readouterr().err}"
    assert not mock.seen


def test_against_the_real_server(bench, tiny):
    lengths = ["--requests", 6, "--input-len", 20, "--output-len", 12]
    sharing = ["--workload", "shared-prefix", "--prefix-len", 64, "--prefixes", 2, "--token-ids", 3, 400]
    with Server(tiny, "--threads", 1) as server:
        result = bench(server.url, *lengths, *sharing, "--goodput", "e2e:1e8")
        assert server.metric("vllm:generation_tokens_total") == result["output_tokens"] == 6 * 12
        assert (result["prompt_tokens"], result["cached_tokens"]) == (6 * 84, 4 * 64)
        assert result["goodput"]["share"] == 1
        assert bench(server.url, *lengths, "--chat", "--concurrency", 3)["output_tokens"] == 6 * 12


def test_other_commands_do_not_pay_for_the_imports():
    every = "[__import__('greenroom.cli.' + module) for module in COMMANDS.values()]"
    code = f"import sys; from greenroom.cli.main import COMMANDS; {every}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True)
    assert not {"aiohttp", "numpy", "tqdm", "matplotlib", "tokenizers"} & set(loaded.stdout.split())
