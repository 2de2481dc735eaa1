"""Finding models on disk, and on a mock hub on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from greenroom.cli.hub import find_checkpoint
from greenroom.spec.errors import SetupError
from support.checkpoints import write_checkpoint
from support.gguf_files import Type, convert
from support.tiny_heads import write_eagle3

COMMIT = "c0" * 20
# The hub's client reads its settings once, on import, so each look-up has a process of its own.
FIND = """
import sys
from greenroom.cli.hub import find_checkpoint, find_config, find_drafter
from greenroom.spec.errors import SetupError
try:
    print({found}, end="")
except SetupError as error:
    print("refused:", error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append(path)
        owner, name, *rest = f"{path}/".removeprefix("/api/models").split("/")[1:]
        folder = self.server.root / owner / name
        if not folder.is_dir():
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if rest[0] and rest[1] not in ("main", "v1", COMMIT):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}
        if rest[0] == "resolve":
            file = files.get("/".join(rest[2:-1]))
            if file is None:
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
            return self.reply(200, file.read_bytes(), {"ETag": f'"{digest(file)}"'})
        tree = [
            {"type": "file", "path": n, "size": f.stat().st_size, "oid": digest(f)} for n, f in files.items()
        ]
        info = {"id": f"{owner}/{name}", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
        return self.reply(200, json.dumps(tree if rest[0] == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body), "X-Repo-Commit": COMMIT}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


def digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.home, self.requests = folder / "hub", folder / "home", []

    def repo(self, name):
        (self.root / name).mkdir(parents=True)
        return self.root / name

    def find(self, *arguments, found="find_checkpoint(*sys.argv[1:]).path"):
        self.requests.clear()
        env = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        done = subprocess.run(
            [sys.executable, "-P", "-c", FIND.format(found=found), *arguments], env=env, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    def fetched(self):
        return {path.split("/", 5)[5] for path in self.requests if "/resolve/" in path}


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_named_file_is_fetched_and_only_once(hub, tiny):
    repo = hub.repo("me/tiny-GGUF")
    wanted = convert(tiny, repo / "q8.gguf", Type.Q8_0)
    convert(tiny, repo / "q4.gguf", Type.Q4_0)
    path = hub.find("me/tiny-GGUF:q8.gguf")
    assert Path(path).read_bytes() == wanted.read_bytes()
    assert hub.fetched() == {"q8.gguf"}
    assert hub.find("me/tiny-GGUF:q8.gguf") == path
    assert hub.requests == []


def test_every_part_is_fetched_at_the_revision(hub, tiny):
    convert(tiny, hub.repo("me/big/F32") / "m.gguf", split_max_tensors=11)
    path = hub.find("me/big:F32/m-00002-of-00002.gguf", "v1")
    assert path.endswith("F32/m-00001-of-00002.gguf")
    assert hub.fetched() == {"F32/m-00001-of-00002.gguf", "F32/m-00002-of-00002.gguf"}
    assert not any("/main" in request for request in hub.requests)
    assert len(find_checkpoint(path).tensors) == 21  # the cache's links still lead from part to part


def test_wrong_names_are_explained(hub, tiny):
    convert(tiny, hub.repo("me/tiny-GGUF") / "q8.gguf", Type.Q8_0)
    assert "no GGUF file 'Q8_0'.\nUse one of: q8.gguf." in hub.find("me/tiny-GGUF:Q8_0")
    assert "ID:FILE.gguf" in hub.find("me/tiny-GGUF")
    assert "no such model (HTTP 404)" in hub.find("me/other:q8.gguf")


def test_a_folder_is_fetched_without_other_weights(hub, tiny):
    repo = hub.repo("me/tiny")
    for file in tiny.iterdir():
        (repo / file.name).symlink_to(file)
    (repo / "pytorch_model.bin").write_bytes(b"never wanted")
    path = hub.find("me/tiny")
    assert (Path(path) / "model.safetensors").read_bytes() == (tiny / "model.safetensors").read_bytes()
    assert "pytorch_model.bin" not in hub.fetched()
    assert hub.find("me/tiny") == path
    assert hub.requests == []


def test_an_unsupported_model_is_refused_before_its_weights(hub):
    repo = hub.repo("me/mamba")
    (repo / "config.json").write_text('{"model_type": "mamba"}')
    (repo / "model.safetensors").write_bytes(b"never wanted")
    assert "architecture 'mamba'" in hub.find("me/mamba")
    assert hub.fetched() == {"config.json"}


@pytest.mark.parametrize("model", ["missing.gguf", "models/missing.gguf", "/no/such/folder", "a b" * 200])
def test_a_missing_path_is_not_taken_for_an_id(model, hub):
    assert "neither a folder, a file nor" in hub.find(model)
    assert hub.requests == []


def test_local_models_have_no_revisions(tiny):
    with pytest.raises(SetupError, match="Leave out --revision"):
        find_checkpoint(str(tiny), "main")


def test_a_plan_fetches_the_config_alone(hub, tiny):
    repo, config = hub.repo("me/tiny"), "find_config(*sys.argv[1:])"
    (repo / "config.json").write_bytes((tiny / "config.json").read_bytes())
    (repo / "model.safetensors").touch()
    assert hub.find("me/tiny", found=config).endswith("config.json") and hub.fetched() == {"config.json"}
    assert "is not downloaded" in hub.find("me/tiny:q8.gguf", found=config) and hub.requests == []


def test_a_heads_weights_are_fetched_once_and_only_if_it_fits(hub, tmp_path):
    write_eagle3(hub.repo("me/head"), write_checkpoint(model := tmp_path / "model"))
    write_checkpoint(other := tmp_path / "other", hidden_size=48)
    found = "find_drafter('me/head', find_checkpoint(sys.argv[1])).kind"
    assert "its hidden size is 96, not 48" in hub.find(other, found=found)
    assert hub.fetched() == {"config.json"}
    assert hub.find(model, found=found) == "eagle3"
    assert hub.fetched() - {"config.json"} == {"model.safetensors"}
    assert hub.find(model, found=found) == "eagle3"
    assert hub.requests == []
