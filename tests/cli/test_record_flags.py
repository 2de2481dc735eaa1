import argparse

import pytest

from greenroom.actors.topologies import SHIPPED
from greenroom.cli import serve
from greenroom.cli.deployment import DeploymentPlan
from greenroom.spec.errors import SetupError


def plan(tiny, *words):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return DeploymentPlan(parser.parse_args([str(tiny), *map(str, words)]))


def test_any_flag_adds_a_recorder_on_a_host_of_its_own(tiny):
    assert plan(tiny).topology.service("recorder") is None
    deployment = plan(tiny, "--record-count", 5).build()
    recorder = deployment.topology.service("recorder")
    assert deployment.records.count == 5 and deployment.topology.actors_on(recorder) == [recorder]


def test_a_topology_may_place_the_recorder_but_not_turn_it_on(tiny, tmp_path):
    (path := tmp_path / "mine.toml").write_text(
        SHIPPED["default"].read_text() + 'recorder = { host = "front" }'
    )
    assert list(plan(tiny, "--topology", path, "--record").topology.hosts) == ["front", "engine"]
    with pytest.raises(SetupError, match="Add --record"):
        plan(tiny, "--topology", path)


def test_mistakes_are_named(tiny, capsys):
    for words, message in (
        (["--record-dir-size", "1GB"], "needs --record-dir"),
        (["--record-dir", ""], "is empty"),
        (["--record-dir", tiny / "config.json"], "Cannot write records"),
    ):
        with pytest.raises(SetupError, match=message):
            plan(tiny, *words)
    with pytest.raises(SystemExit):
        plan(tiny, "--record-size", "64")
    assert "is less than 100 kB" in capsys.readouterr().err
