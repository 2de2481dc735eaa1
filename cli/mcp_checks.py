"""What a machine needs for the topology's MCP servers. No server is contacted."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

from greenroom.cli.tenant_checks import check_tenants
from greenroom.spec.errors import SetupError
from greenroom.spec.mcp_servers import McpServer, read_secrets
from greenroom.spec.options import AccessOptions
from greenroom.spec.topology import Topology


def check_mcp(topology: Topology, node: str, access: AccessOptions) -> None:
    if (toolbox := topology.service("toolbox")) is None:
        return
    if topology.gateways_on(node):
        check_tenants({f"[mcp.{name}]": each.tenants for name, each in topology.mcp.items()}, access.key_file)
    if topology.node_of(toolbox) != node:
        return
    if find_spec("mcp") is None:
        raise SetupError("The topology's [mcp] tables need the MCP SDK.", "Install Greenroom's `mcp` extra.")
    for name, server in topology.mcp.items():
        read_secrets(name, server)
        _check_command(name, server)


def _check_command(name: str, server: McpServer) -> None:
    if server.command is None:
        return
    if server.cwd is not None and not os.path.isdir(server.cwd):  # noqa: PTH112  (Path("") is a folder)
        raise SetupError(f"`cwd` in [mcp.{name}] is {server.cwd!r}, which is not a folder.", "Correct it.")
    program = server.command[0]
    sought = str(Path(server.cwd or "", program).absolute()) if os.sep in program else program
    if shutil.which(sought, path=server.env.get("PATH")) is None:
        raise SetupError(
            f"[mcp.{name}] runs {program!r}, which is not a program on this machine.",
            "Install it, or give its full path. Each argument is a string of its own in `command`.",
        )
