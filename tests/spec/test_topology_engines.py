"""Topologies with engines and nodes."""

import re

import pytest

from greenroom.actors.topologies import SHIPPED
from greenroom.spec.errors import SetupError
from greenroom.spec.topology_file import load_topology
from support.topologies import JOINING, TWO_NODES

DEFAULT, PD, PCD = (SHIPPED[name].read_text() for name in ("default", "pd", "pcd"))
# Engine `a` is placed actor by actor.
SPLIT = """
[hosts]
front = {}
plan = {}
gpu = {}
[actors]
gateway = { host = "front" }
tokenizer = { host = "front" }
router = { host = "front" }
scheduler = { host = "plan", engine = "a" }
worker = { host = "gpu", engine = "a" }
[engines]
a = {}
b = {}
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (path := tmp_path / "mine.toml").write_text(text)
        return load_topology(path)

    return load


def test_an_engine_gets_its_actors_and_restarts_alone(load):
    topology = load(PD)
    assert topology.actors_on("prefill") == ["prefill.scheduler", "prefill.worker"]
    assert topology.peers("decode.scheduler", "worker", "drafter") == ["decode.worker", "decode.drafter"]
    assert topology.restart_group("decode") == {"decode"}
    assert load(SPLIT).restart_group("gpu") == {"plan", "gpu"}


def test_engines_alone_are_a_whole_topology(load):
    topology = load('[models.m]\n[engines]\na = {}\nb = {}\nc = { model = "m" }')
    assert topology.actors_on("front") == ["gateway", "_.tokenizer", "_.router", "m.tokenizer", "m.router"]
    assert topology.peers("m.router", "scheduler") == ["c.scheduler"]
    assert (topology.has_other_engines(""), topology.has_other_engines("m")) == (True, False)


def test_an_actor_serves_its_engines_model(load):
    text = SPLIT.replace("a = {}\nb", 'a = { model = "m" }\nb') + "[models.m]"
    assert load(text).serving("m", "scheduler", "worker", "router") == ["scheduler", "worker", "m.router"]


def test_an_engine_prefers_its_own_offloader_and_then_its_nodes(load):
    def offloaders(*tables):
        lines = [f'o{i} = {{ kind = "offloader", {table} }}' for i, table in enumerate(tables)]
        topology = load(TWO_NODES.replace("[engines]", "\n".join([*lines, "[engines]"])))
        return [topology.offloader_of(f"{engine}.scheduler") for engine in "ab"]

    assert offloaders('host = "front"') == ["o0", "o0"]
    assert offloaders('host = "front"', 'host = "b"') == ["o0", "o1"]
    assert offloaders('host = "front"', 'host = "b", engine = "a"') == ["o1", "o0"]
    assert offloaders('host = "b", engine = "b"') == [None, "o0"]


def test_a_front_may_wait_for_engines_to_join(load):
    assert load(JOINING).peer("c.scheduler", "router") == "router"
    alone = re.sub(r"late = .*\n|c = .*\n|\[engines.c\]", "", JOINING)
    assert load(alone).serving("", "scheduler") == []


MISTAKES = [
    (PD, '"prefill" }', '"prefil" }', "[engines.prefill]: Invalid enum value 'prefil' - at `role`"),
    (PD, 'role = "prefill"', 'rol = "prefill"', "Did you mean 'role'?"),
    (PD, '"decode" }', '"prefill" }', "every engine has the `role` 'prefill'"),
    (PD, 'decode = { role = "decode" }', "", "`role` in [engines.prefill] does nothing"),
    (PD, 'role = "decode"', 'host = "fron"', "engine 'decode' is on the undeclared host 'fron'"),
    (PD, 'role = "decode"', 'model = "m"', "undeclared model 'm'"),
    (PD, 'role = "decode"', "link_cost_ms = -1", "link_cost_ms"),
    (PD, "decode = {", "supervisor = {", "'supervisor' cannot be a name"),
    (PD, "[engines]", 'worker = { host = "front" }\n[engines]', "'worker' is part of none of the [engines]"),
    (PD, "router = { ", 'router = { engine = "decode", ', "the router 'router' serves every engine"),
    (PD, "[engines]", 'r = { kind = "router", host = "front" }\n[engines]', "2 actors of kind 'router'"),
    (PD, 'router = { host = "front" }', "", "0 actors of kind 'router'"),
    (PD, "version = 1", 'mixed_numerics = "yes"', "`mixed_numerics` must be true or false"),
    (PD, "[hosts.front]", '[hosts.front]\nnode = "one"', "undeclared node 'one'"),
    (PD, "[actors]", "[hosts.decode]\nkv_port = 7000\n[actors]", "does nothing without [nodes]"),
    (PD, "[actors]", "[hosts.decod]\ncores = [1]\n[actors]", "'decod' runs no actor"),
    (PD, "[actors]", '[hosts.decode]\ndevice = "cpu"\n[hosts.prefill]\ndevice = "cuda"\n[actors]', "mixed_n"),
    (PCD, "[engines]", 'o = { kind = "offloader", host = "cache" }\n[engines]', "2 actors of kind 'offl"),
    (DEFAULT, "version = 1", "mixed_numerics = true", "`mixed_numerics` does nothing with one engine"),
    (DEFAULT, "[actors]", "[supervision]\nlease_s = 1\n[actors]", "`lease_s` in [supervision] does nothing"),
    (DEFAULT, "worker = { ", 'worker = { engine = "a", ', "undeclared engine 'a'"),
    (DEFAULT, "[actors]", "[engines]\n[actors]", "there are no engines"),
    ("[engines.a]", "]", "]\nlink_cost_ms = 3", "`link_cost_ms` in [engines.a] does nothing"),
    (SPLIT, "\na = {}", '\na = { host = "gpu" }', "`host` in [engines.a] does nothing"),
    (SPLIT, "worker = {", "drafter = {", "0 actors of kind 'worker' in the engine 'a'"),
    (SPLIT, '"gpu", engine = "a"', '"gpu", engine = "a", model = "m"', "another model than its engine"),
    (TWO_NODES, "127.0.0.1:7002", "127.0.0.1", "`address` in [nodes.two] is '127.0.0.1', which is not"),
    (TWO_NODES, "127.0.0.1:7002", "tcp://box:7002", "not a host and a port"),
    (TWO_NODES, "127.0.0.1:7002", "::1:7002", "[fd00::2]:7000"),
    (TWO_NODES, "127.0.0.1:7002", "box:70000", "not a host and a port"),
    (TWO_NODES, "127.0.0.1:7002", "box:0", "not a host and a port"),
    (TWO_NODES, "127.0.0.1:7002", "10.0.0.256:7002", "not an IP address"),
    (TWO_NODES, "127.0.0.1:7002", "0.0.0.0:7002", "no other node can connect"),
    (TWO_NODES, ":7002", ":7001", "[nodes.one] and `address` in [nodes.two] both take port 7001"),
    (TWO_NODES, "7003", "7002", "`kv_port` in [hosts.b] both take port 7002"),
    (TWO_NODES, "7003", "0", "kv_port"),
    (TWO_NODES, "[hosts.front]", "[hosts.front]\nkv_port = 7009", "that host has 0"),
    (TWO_NODES, 'node = "two"', 'node = "too"', "Did you mean 'two'?"),
    (TWO_NODES, 'node = "two"', 'node = "one"', "node 'two' runs no host"),
    (TWO_NODES, '[hosts.a]\nnode = "one"', "", "Give [hosts.a] a `node` key"),
    (TWO_NODES, '{ address = "127.0.0.1:7002" }', "{}", "`address`"),
    (JOINING, 'router = { host = "front" }', "", "as the running server's file does"),
    (JOINING, "[engines.c]", 'scheduler = { host = "front" }\nworker = { host = "c" }', "different nodes"),
]


@pytest.mark.parametrize(("text", "old", "new", "expected"), MISTAKES, ids=[each[3] for each in MISTAKES])
def test_a_wrong_or_useless_key_is_named(load, text, old, new, expected):
    assert old in text
    with pytest.raises(SetupError, match=re.escape(expected)) as caught:
        load(text.replace(old, new))
    assert "mine.toml" in str(caught.value)
    assert len(str(caught.value).splitlines()) == 2


def test_an_offloader_that_no_engine_would_use_is_refused(load):
    own = [
        f'{name} = {{ kind = "offloader", host = "cache", engine = "{name}" }}'
        for name in ("prefill", "decode")
    ]
    with pytest.raises(SetupError, match="every engine has another offloader than 'offloader'"):
        load(PCD.replace("[engines]", "\n".join([*own, "[engines]"])))
