import argparse
import json

import pytest

from greenroom.cli import serve
from greenroom.cli.deployment import DeploymentPlan
from greenroom.spec.errors import SetupError
from support.adapters import write_adapter


def build(*words):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return DeploymentPlan(parser.parse_args(list(map(str, words)))).build()


@pytest.mark.parametrize(
    ("flags", "added"),
    [([], set()), (["--enable-lora"], {"steward"}), (["--admin-key", "k" * 20], {"steward", "receiver"})],
)
def test_a_server_has_only_the_actors_that_its_flags_need(tiny, flags, added):
    topology = build(tiny, *flags).topology
    assert {actor.kind for actor in topology.actors.values()} & {"steward", "receiver"} == added
    assert [name for name, host in topology.hosts.items() if not host.standby] == ["front", "engine"]


def test_modules_are_given_in_either_form_or_in_a_table(tiny, tmp_path):
    folder = write_adapter(tmp_path / "one", tiny)
    as_json = json.dumps({"name": "b", "path": str(folder), "base_model_name": str(tiny)})
    table = f'[models.other]\npath = "{tiny}"\nenable_lora = true\nlora_modules = ["c=one"]\n'
    (topology := tmp_path / "models.toml").write_text(table)
    models = build(
        tiny, "--topology", topology, "--enable-lora", "--lora-modules", f"a={folder}", as_json
    ).models
    assert models[""].adapters["a"] == models[""].adapters["b"] == models["other"].adapters["c"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--max-loras 2", "--max-loras needs --enable-lora"),
        ("--enable-lora --lora-modules ONE", "names no folder"),
        ("--enable-lora --lora-modules {ONE", "JSON"),
        ("--enable-lora --lora-modules a?=ONE", "has the name"),
        ("--enable-lora --lora-modules a=ONE a=TWO", "both named 'a'"),
        ("--enable-lora --lora-modules tiny=ONE", "both named 'tiny'"),
        ("--enable-lora --lora-modules a=ONE/missing", "missing"),
        ("--enable-lora --max-loras 1 --lora-modules a=ONE b=TWO", "--max-loras is 1"),
    ],
)
def test_a_mistake_is_named(tiny, tmp_path, flags, words):
    for seed, name in enumerate(("ONE", "TWO")):
        flags = flags.replace(name, str(write_adapter(tmp_path / str(seed), tiny, seed)))
    with pytest.raises(SetupError, match=words):
        build(tiny, "--served-model-name", "tiny", *flags.split())
