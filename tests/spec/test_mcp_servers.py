"""[mcp.NAME] tables: what they may say, what a machine needs for them, and where their secrets go."""

import subprocess
import sys

import pytest
import yaml

from greenroom.cli.mcp_checks import check_mcp
from greenroom.cli.parts import FRONT, divided
from greenroom.spec.errors import SetupError
from greenroom.spec.options import AccessOptions
from greenroom.spec.topology_file import load_topology

STDIO = '[mcp.a]\ntools = ["t"]\ncommand = ["sh"]\n'
HTTP = '[mcp.a]\ntools = ["t"]\nurl = "https://mcp.example/mcp"\n'


@pytest.fixture
def load(tmp_path):
    def write_and_load(text):
        (tmp_path / "topology.toml").write_text(text)
        return load_topology(tmp_path / "topology.toml")

    return write_and_load


def test_the_toolbox_gets_its_own_host_which_launchers_keep_with_the_gateway(load):
    topology = load(STDIO).placing("", generates=True)
    toolbox = topology.service("toolbox")
    assert topology.actors_on(topology.actors[toolbox].host) == [toolbox]
    assert divided(topology).node_of(toolbox) == FRONT


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('[mcp.a]\ncommand = ["sh"]', "tools"),
        ('[mcp.a]\ntools = ["t"]', "either `command` or `url`"),
        (STDIO.replace('"t"', '"*"'), "no wildcards"),
        (STDIO + 'token_from = "T"', "does nothing without `url`"),
        (STDIO + 'env_from = { A = "GREENROOM_API_KEY" }', "a key to this server"),
        (HTTP + 'token_from = "sk-hunter2"', "not their values"),
        (HTTP.replace("//", "//me:hunter2@"), "holds credentials"),
        (HTTP.replace("https", "file"), "not an HTTP URL"),
        ('[hosts.h]\n[actors]\ngateway = { host = "h" }\ntoolbox = { host = "h" }', "has no server"),
        (HTTP + 'token_from = "NO_SUCH_VARIABLE"', "empty or not set"),
        (STDIO.replace('"sh"', '"sh -c true"'), "not a program"),
        (STDIO + 'tenants = ["nobody"]', "unknown tenant"),
    ],
)
def test_mistakes(load, text, problem):
    with pytest.raises(SetupError, match=problem) as caught:
        check_mcp(load(text), "", AccessOptions())
    assert "hunter2" not in str(caught.value)


def test_only_the_toolboxs_pod_gets_the_secret(load, tmp_path, monkeypatch):
    load(HTTP + 'token_from = "DOCS_TOKEN"')
    monkeypatch.setenv("DOCS_TOKEN", "hunter2")
    words = [
        "topology",
        "export",
        tmp_path / "topology.toml",
        "org/model",
        "--kubernetes",
        "--image",
        "greenroom:1",
        "--extra-gateways",
        "1",
    ]
    command = [sys.executable, "-P", "-m", "greenroom.cli", *words]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    holders = [
        (manifest["metadata"]["name"], variable["valueFrom"]["secretKeyRef"]["key"])
        for manifest in yaml.safe_load_all(text)
        if manifest["kind"] == "Deployment"
        for variable in manifest["spec"]["template"]["spec"]["containers"][0]["env"]
        if variable["name"] == "DOCS_TOKEN"
    ]
    assert holders == [("greenroom-front", "DOCS_TOKEN")]
    assert "--from-literal=DOCS_TOKEN=" in text
    assert "hunter2" not in text
