"""Pools of engines, standby hosts and several gateways in a topology's file."""

import argparse

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from greenroom.cli.gateway_flags import with_api_servers
from greenroom.spec.errors import SetupError
from greenroom.spec.topology_drawing import draw
from greenroom.spec.topology_file import load_topology

FRONT = "[actors]\ngateway.host = 'front'\ntokenizer.host = 'front'\nrouter.host = 'front'\n"
API = "hosts = { front = {}, api = {} }\nengines.e = {}\n" + FRONT


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(text):
        (path := tmp_path_factory.getbasetemp() / "pools.toml").write_text(text)
        return load_topology(path)

    return load


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 12), min_size=3, max_size=3).map(sorted), st.integers(1, 3))
def test_each_replica_has_its_own_ranks_and_devices_and_the_planner_moves_the_spare_ones(load, sizes, ranks):
    least, first, most = sizes
    keys = (
        f"min_replicas = {least}\nreplicas = {first}\nmax_replicas = {most}\npipeline_parallel_size = {ranks}"
    )
    topology = load(f"hosts.e.device = 'cuda:1'\n[engines.e]\n{keys}")
    hosts = [host for name, host in topology.hosts.items() if name != "front"]
    assert {host.device for host in hosts} == {f"cuda:{1 + number}" for number in range(most * ranks)}
    assert sum(not host.standby for host in hosts) == first * ranks
    elastic = topology.elastic_engines()
    assert list(elastic) == [f"e-{number + 1}" for number in range(least, most)]
    assert all(set(own) == topology.restart_group(name) for name, own in elastic.items())
    assert len(topology.serving("", "planner")) == (least < most)
    assert draw(topology).count("by the planner") == most - least


def test_a_standby_engine_takes_its_drafters_host_with_it(load):
    parts = "".join(
        f"{k} = {{ host = '{h}', engine = 'b' }}\n"
        for k, h in [("scheduler", "b"), ("worker", "b"), ("drafter", "d")]
    )
    topology = load(
        "planner = {}\nengines = { a = {}, b = {} }\nhosts = { front = {}, b.standby = true, d = {} }\n"
        + FRONT
        + parts
    )
    assert topology.elastic_engines() == {"b": ["b", "d"]} and topology.is_standby("d")


def test_every_gateway_has_its_own_tokenizer_for_every_model(load):
    topology = load("models.m.path = 'x'\n" + API + "api = { kind = 'gateway', host = 'api' }")
    topology = with_api_servers(topology, argparse.Namespace(api_server_count=3), "").placing("m", True)
    assert topology.gateways_on("") == ["gateway", "api", "gateway.3"]
    for gateway in topology.gateways_on(""):
        for model in ("", "m"):
            [tokenizer] = topology.tokenizers_of(gateway, model)
            assert topology.actors[tokenizer].host == topology.actors[gateway].host
    with pytest.raises(SetupError, match="has 3 gateways"):
        with_api_servers(topology, argparse.Namespace(api_server_count=2), "")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("engines.e = { replicas = 3, max_replicas = 2 }", "replicas 3 and max_replicas 2"),
        ("engines.e.replicas = 0", "replicas"),
        ("engines.e.pool = 'x'", "unknown key 'pool'"),
        ("engines = { e.replicas = 2, e-2 = {} }", "'e-2' is the name of a replica"),
        ("engines.e = { replicas = 2, host = 'front' }", "has other actors"),
        ("engines.e.replicas = 2\nhosts.e.standby = true", "Remove `standby`"),
        (
            "hosts.r = {}\nengines.e = { replicas = 2, pipeline_parallel_size = 2, rank_hosts = ['r'] }",
            "cannot all",
        ),
        ("planner = {}\nengines.e.replicas = 2", "no engine to start or stop"),
        ("planner.host = 'x'\nengines.e.max_replicas = 2", "undeclared host 'x'"),
        ("planner.interval = 1\nengines.e.max_replicas = 2", "interval_s"),
        ("engines = { a = {}, b = {} }\nhosts.b.standby = true", "nothing could ever start it"),
        ("engines.e.max_replicas = 2\nhosts.front.standby = true", "nothing could ever start it"),
        ("planner = {}\nengines = { a = {}, b.role = 'prefill' }\nhosts.b.standby = true", "measure none"),
        (API + "api = { kind = 'tokenizer', host = 'api', gateway = 'x' }", "undeclared gateway 'x'"),
        (API + "api = { kind = 'tokenizer', host = 'api' }", "2 actors of kind 'tokenizer'"),
        (API + "api = { kind = 'gateway', host = 'front' }", "several gateways"),
    ],
)
def test_a_mistake_is_named(load, text, problem):
    with pytest.raises(SetupError, match=problem):
        load(text)
