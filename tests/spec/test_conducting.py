"""The conductor's tables in a topology."""

from pathlib import Path

import msgspec
import pytest

from greenroom.spec.conducting import check_models, upstream_key
from greenroom.spec.errors import SetupError
from greenroom.spec.topology import Topology
from greenroom.spec.topology_file import load_topology

AUTO = '[auto]\ndefault = "m"\n'
SIGNAL = AUTO + '[auto.decisions.d]\nwhen = "s"\nmodel = "m"\n[auto.signals.s]\n'
UPSTREAM = '[upstreams.u]\nmodel = "m"\n'
TEAM = "[collaborations.c]\n"


def load(folder, text):
    (folder / "t.toml").write_text(text)
    return load_topology(folder / "t.toml")


def test_the_example_gets_a_conductor_beside_its_gateway_and_reaches_the_hosts_whole():
    topology = load_topology(Path(__file__).parents[2] / "examples/auto.toml")
    assert topology.actors[topology.service("conductor")].host == topology.actors[topology.gateway].host
    assert msgspec.json.decode(msgspec.json.encode(topology), type=Topology) == topology


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("auto = 1", "must be a table"),
        ("conducting = {}", "unknown key 'conducting'"),
        ("[auto]", "`default`"),
        (AUTO + 'encoder = "e"', "`encoder` in [auto] does nothing"),
        (AUTO + "token_prices = { n = 2 }", "'n', which nothing picks"),
        (AUTO + '[auto.signals.s]\ntype = "tools"', "no decision uses [auto.signals.s]"),
        (AUTO + '[auto.decisions.d]\nwhen = "(a or"\nmodel = "m"', "`when` in [auto.decisions.d]"),
        (AUTO + '[auto.decisions.d]\nwhen = "a"\nmodel = "m"', "undeclared signal 'a'"),
        (SIGNAL + 'type = "keyword"', "Did you mean 'keywords'"),
        (SIGNAL + 'type = "length"', "`min_characters`"),
        (SIGNAL + 'type = "language"\nlanguages = ["english"]', "'english'"),
        (SIGNAL + 'type = "similarity"\nexamples = ["a"]', "no `encoder`"),
        (SIGNAL + 'type = "similarity"\nexamples = ["a"]\nthreshold = nan', "threshold"),
        (UPSTREAM + 'url = "https://me:hunter2@127.0.0.1/v1"', "`url` in [upstreams.u]"),
        (UPSTREAM + 'url = "127.0.0.1:80"', "`url` in [upstreams.u]"),
        (UPSTREAM + 'url = "http://127.0.0.1"\napi_key_env = "sk-hunter2"', "`api_key_env`"),
        (TEAM + 'mode = "cascade"\nmodels = ["a", "b"]\nwidth = 2', "unknown key 'width'"),
        (TEAM + 'mode = "remom"\nmodels = ["a"]\nmax_calls = 5', "at least 6"),
        (TEAM + 'mode = "workflow"', "`roles` or a `planner`"),
        (
            TEAM + 'mode = "workflow"\nroles = [{ name = "a", model = "m", task = "t", needs = ["a"] }]',
            "no earlier role",
        ),
        ('[semantic_cache]\nencoder = "e"', "does nothing"),
        (AUTO + '[semantic_cache]\nencoder = "e"\nmodels = ["m"]', "not a virtual model"),
        ('[hosts.h]\n[actors]\ngateway.host = "h"\nconductor.host = "h"', "no virtual model"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, words):
    with pytest.raises(SetupError) as caught:
        load(tmp_path, text)
    assert words in str(caught.value) and "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("tasks", "words"),
    [
        ({"mm": None}, "Did you mean 'mm'"),
        ({"m": "embed"}, "cannot serve there"),
        ({"auto": None}, "both named"),
    ],
)
def test_names_must_be_those_of_fitting_models(tmp_path, tasks, words):
    with pytest.raises(SetupError, match=words):
        check_models(load(tmp_path, AUTO).conducting, tasks)


def test_an_upstreams_key_must_be_set(tmp_path):
    topology = load(tmp_path, UPSTREAM + 'url = "http://127.0.0.1"\napi_key_env = "NOT_SET_ANYWHERE"')
    with pytest.raises(SetupError, match="is not set"):
        upstream_key("u", topology.conducting.upstreams["u"])
