"""What a machine needs for the topology's MCP servers. No server is contacted."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

from greenroom.spec.errors import SetupError, suggest
from greenroom.spec.keys import load_key_file
from greenroom.spec.mcp_servers import McpServer, read_secrets
from greenroom.spec.options import AccessOptions
from greenroom.spec.topology import Topology


def check_mcp(topology: Topology, node: str, access: AccessOptions) -> None:
    if (toolbox := topology.service("toolbox")) is None:
        return
    if topology.gateways_on(node):
        _check_tenants(topology.mcp, access.key_file)
    if topology.node_of(toolbox) != node:
        return
    if find_spec("mcp") is None:
        raise SetupError("The topology's [mcp] tables need the MCP SDK.", "Install Greenroom's `mcp` extra.")
    for name, server in topology.mcp.items():
        read_secrets(name, server)
        _check_command(name, server)


def _check_tenants(servers: dict[str, McpServer], key_file: str | None) -> None:
    known = {tenant.name for tenant in load_key_file(Path(key_file)).values()} if key_file else set()
    for name, server in servers.items():
        if unknown := set(server.tenants or ()) - known:
            cure = suggest(min(unknown), known) if known else "Declare tenants with --api-key-file."
            raise SetupError(f"`tenants` in [mcp.{name}] has the unknown tenant {min(unknown)!r}.", cure)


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
