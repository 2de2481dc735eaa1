import re
from pathlib import Path

import pytest

from greenroom.actors.topologies import SHIPPED
from greenroom.spec.errors import SetupError
from greenroom.spec.topology import HostSpec, Supervision
from greenroom.spec.topology_file import load_topology

TEXT = """version = 1
# Café
[hosts.a]
[hosts.b]
cores = [0, 1]
[actors]
gateway = { host = "a" }
tokenizer = { host = "a" }
router = { host = "a" }
scheduler = { host = "b" }
big = { kind = "worker", host = "b" }
[supervision]
hang_timeout_s = 3
"""
MANUAL = (Path(__file__).parents[2] / "docs/topology.md").read_text()


def load(folder, text, encoding="utf-8"):
    path = folder / "mine.toml"
    path.write_bytes(text.encode(encoding))
    return load_topology(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_is_read_however_it_was_saved(tmp_path, encoding, line_end):
    topology = load(tmp_path, TEXT.replace("\n", line_end), encoding)
    assert topology.hosts == {"a": HostSpec(), "b": HostSpec(cores=(0, 1))}
    assert topology.actors_on("b") == ["scheduler", "big"]
    assert topology.peer("scheduler", "worker") == "big"
    assert topology.supervision == Supervision(hang_timeout_s=3)


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(SetupError, match="Save it as UTF-8"):
        load(tmp_path, TEXT, "cp1252")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (TEXT, "", "there are no hosts"),
        ("version = 1", "version = 2", "upgrade"),
        ("version = 1", 'version = "1"', "without quotes"),
        ("version = 1", "version\xa0= 1", r"version\xa0= 1"),
        ("= 3\n", "= [3", "not valid TOML"),
        ("[actors]", "[actor]", "Did you mean 'actors'?"),
        ("cores =", "core =", "Did you mean 'cores'?"),
        ("[0, 1]", "[]", "cores"),
        ("[0, 1]", '"0-1"', "cores"),
        ("cores = [0, 1]", 'device = "gpu0"', "'gpu0' is not auto, cpu, cuda or cuda:N"),
        ("cores = [0, 1]", "device = 0", "device"),
        ("[hosts.a]", '[hosts.a]\ndevice = "cuda"', "'a' has a GPU but no worker"),
        ("hang_timeout_s", "hang_timeout", "Did you mean 'hang_timeout_s'?"),
        ("= 3", "= 0.001", "hang_timeout_s"),
        ("= 3", "= nan", "hang_timeout_s"),
        ('"worker"', '"wroker"', "Did you mean 'worker'?"),
        ('"worker"', '"router"', "2 actors of kind 'router'"),
        ('router = { host = "a" }', "", "0 actors of kind 'router'"),
        ('router = { host = "a" }', "router = {}", "`host`"),
        ('router = { host = "a" }', 'router = "a"', "[actors.NAME]"),
        ('router = { host = "a" }', 'router = { host = "c" }', "undeclared host 'c'"),
        ("[hosts.a]", "[hosts.a]\n[hosts.spare]", "'spare' runs no actor"),
        ("[hosts.a]", '[hosts."a/b"]', "'a/b' cannot be a name"),
        ("[hosts.a]", "[hosts.supervisor]", "'supervisor' cannot be a name"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, old, new, expected):
    with pytest.raises(SetupError, match=re.escape(expected)) as caught:
        load(tmp_path, TEXT.replace(old, new))
    assert "mine.toml" in str(caught.value)
    assert len(str(caught.value).splitlines()) == 2


@pytest.mark.parametrize(
    ("text", "device"), [("cuda", "cuda:0"), ("cuda:03", "cuda:3"), ("cpu", "cpu"), ("auto", None)]
)
def test_a_worker_has_its_hosts_device(tmp_path, text, device):
    topology = load(tmp_path, TEXT.replace("cores = [0, 1]", f'device = "{text}"'))
    assert topology.host_of("big").device == device


def test_only_the_scheduler_and_worker_restart_together():
    split = load_topology(SHIPPED["split"])
    assert split.restart_group("worker") == split.restart_group("scheduler") == {"scheduler", "worker"}
    assert split.restart_group("router") == {"router"}


def test_the_manual_has_a_valid_example_and_the_real_defaults(tmp_path):
    example = load(tmp_path, re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1])
    assert example.actors[example.peer("scheduler", "worker")].host == "engine"
    for key in Supervision.__struct_fields__:
        assert f"| `{key}` | {getattr(Supervision(), key):g} |" in MANUAL


def test_engines_that_share_a_host_restart_together(tmp_path):
    hosts = {"tokenizer": "a", "router": "a", "scheduler": "b", "worker": "c"}
    actors = [
        f'm_{kind} = {{ kind = "{kind}", host = "{host}", model = "m" }}' for kind, host in hosts.items()
    ]
    text = TEXT.replace(
        "[supervision]", "\n".join([*actors, "[hosts.c]", "[models.m]", "[models.n]", "[supervision]"])
    )
    topology = load(tmp_path, text).placing("m", True).placing("n", False)
    groups = {host: "".join(sorted(topology.restart_group(host))) for host in topology.hosts}
    assert groups == {"a": "a", "b": "bc", "c": "bc", "n.engine": "n.engine"}
    assert (topology.peer("m_router", "worker"), topology.peers("n.router", "drafter")) == ("m_worker", [])
    for old, new, expected in [
        (actors[3], "", "0 actors of kind 'worker' for the model 'm'"),
        ('"c", model = "m"', '"c", model = "mm"', "Did you mean 'm'?"),
        ('gateway = { host = "a"', 'gateway = { host = "a", model = "m"', "serves every model"),
    ]:
        with pytest.raises(SetupError, match=re.escape(expected)):
            load(tmp_path, text.replace(old, new))
