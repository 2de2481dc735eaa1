"""Reads a topology's TOML file, and fills in the hosts and actors that it may leave out."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from greenroom.spec.conducting import CONDUCTOR_TABLES, parse_conducting
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import parse_device
from greenroom.spec.mcp_servers import McpServer, check_server
from greenroom.spec.toml_files import Table, check_keys, check_version, convert_table, named_tables, read_toml
from greenroom.spec.topology import (
    ENGINE_KINDS,
    MAIN_MODEL,
    SUPERVISOR,
    ActorSpec,
    EngineSpec,
    HostSpec,
    NodeSpec,
    PlannerSpec,
    Supervision,
    Topology,
    automatic_name,
)
from greenroom.spec.topology_checks import check_engine_layout, check_names, check_structure
from greenroom.spec.topology_node_checks import check_nodes
from greenroom.spec.topology_pools import check_standby, with_planners, with_replicas

TOPOLOGY_VERSION = 1
# A file of only these needs no hosts or actors:
_TABLES_WITHOUT_PLACES = ("models", "mcp", *CONDUCTOR_TABLES)


def load_topology(path: Path) -> Topology:
    raw = read_toml(path, "topology")
    try:
        declared = _parse(raw)
        check_names(declared)
        topology = _with_fronts(_with_ranks(_with_engines(with_replicas(declared))))
        topology = with_planners(_with_balancers(topology)).with_tokenizers()
        topology = _with_conductor(_with_toolbox(topology))
        check_nodes(topology)
        check_structure(topology)
        check_standby(topology)
    except SetupError as error:
        raise SetupError(f"In the topology {path}: {error}") from None
    return topology


def _parse(raw: dict[str, Any]) -> Topology:
    keys = {"version", *Topology.__struct_fields__, *CONDUCTOR_TABLES} - {"conducting"}
    check_keys(raw, keys, "the top level")
    check_version(raw, TOPOLOGY_VERSION)
    models, nodes = _optional(raw, "models"), _specs(raw, "nodes", NodeSpec)
    for name, table in _optional(raw, "engines").items():
        check_keys(table, [key for key in EngineSpec.__struct_fields__ if key != "pool"], f"[engines.{name}]")
    engines = _specs(raw, "engines", EngineSpec)
    is_placed_for_it = "hosts" not in raw and any(table in raw for table in _TABLES_WITHOUT_PLACES)
    if "actors" not in raw and not nodes and (engines or is_placed_for_it):
        front = {"hosts": {"front": {}} | _optional(raw, "hosts"), "actors": {"gateway": {"host": "front"}}}
        raw = raw | front
    hosts = {name: _host(name, table) for name, table in _named(raw, "hosts").items()}
    actors = {name: _actor(name, table, engines) for name, table in _named(raw, "actors").items()}
    supervision = convert_table(raw.get("supervision", {}), Supervision, "[supervision]")
    if not isinstance(mixed := raw.get("mixed_numerics", False), bool):
        raise SetupError("`mixed_numerics` must be true or false, without quotes.", "Correct that key.")
    planner = convert_table(raw["planner"], PlannerSpec, "[planner]") if "planner" in raw else None
    mcp = _specs(raw, "mcp", McpServer)
    return Topology(
        hosts, actors, supervision, models, nodes, engines, mixed, planner, mcp, parse_conducting(raw)
    )


def _named(raw: dict[str, Any], section: str) -> dict[str, dict[str, Any]]:
    tables = named_tables(raw, section)
    if SUPERVISOR in tables:
        raise SetupError(f"{SUPERVISOR!r} cannot be a name under [{section}].", "Choose another.")
    return tables


def _optional(raw: dict[str, Any], section: str) -> dict[str, dict[str, Any]]:
    return _named(raw, section) if section in raw else {}


def _specs(raw: dict[str, Any], section: str, kind: type[Table]) -> dict[str, Table]:
    tables = _optional(raw, section)
    return {name: convert_table(table, kind, f"[{section}.{name}]") for name, table in tables.items()}


def _host(name: str, table: dict[str, Any]) -> HostSpec:
    host = convert_table(table, HostSpec, f"[hosts.{name}]")
    try:
        return host if host.device is None else replace(host, device=parse_device(host.device))
    except ValueError as error:
        raise SetupError(f"`device` in [hosts.{name}]: {error}.", "Correct that key.") from None


def _actor(name: str, table: dict[str, Any], engines: dict[str, EngineSpec]) -> ActorSpec:
    actor = convert_table({"kind": name} | table, ActorSpec, f"[actors.{name}]")
    if "model" not in table and actor.engine in engines:
        return replace(actor, model=engines[actor.engine].model)
    return actor


def _with_engines(topology: Topology) -> Topology:
    """An engine whose actors are not declared gets them, on the host that it names or on its namesake."""
    hosts, actors = dict(topology.hosts), dict(topology.actors)
    placed = {actor.engine for actor in actors.values() if actor.kind in ENGINE_KINDS}
    for name, engine in topology.engines.items():
        if name not in placed:
            hosts.setdefault(host := engine.host or name, HostSpec())
            kinds = ["scheduler", "worker", *(["drafter"] if engine.role != "prefill" else [])]
            actors |= {f"{name}.{kind}": ActorSpec(kind, host, engine.model, name) for kind in kinds}
        elif engine.host is not None:
            raise SetupError(
                f"`host` in [engines.{name}] does nothing, since [actors] places that engine's actors.",
                "Remove that key, or those actors.",
            )
    return replace(topology, hosts=hosts, actors=actors)


def _with_ranks(topology: Topology) -> Topology:
    for name, engine in topology.engines.items():
        check_engine_layout(name, engine)
        for worker in topology.serving(engine.model, "worker") if engine.layout else ():
            if engine.layout and topology.actors[worker].engine == name:
                topology = topology.with_ranks(worker, engine.layout.num_ranks)
    return topology


def _with_balancers(topology: Topology) -> Topology:
    for model in dict.fromkeys(actor.model for actor in topology.actors.values() if actor.kind == "experts"):
        topology = topology.with_balancer(model)
    return topology


def _with_toolbox(topology: Topology) -> Topology:
    """Apart, so that the SDK's import and the servers' processes never touch a gateway."""
    for name, server in topology.mcp.items():
        check_server(name, server)
    if not topology.mcp and (toolbox := topology.service("toolbox")):
        raise SetupError(f"the toolbox {toolbox!r} has no server.", "Add an [mcp.NAME] table, or remove it.")
    is_needed = topology.mcp and topology.serving(MAIN_MODEL, "gateway")
    return topology.with_service("toolbox", apart=True) if is_needed else topology


def _with_conductor(topology: Topology) -> Topology:
    if not topology.conducting.names and (conductor := topology.service("conductor")):
        raise SetupError(
            f"the conductor {conductor!r} has no virtual model to serve.",
            "Add [auto], a collaboration or an upstream, or remove it.",
        )
    is_needed = topology.conducting.names and topology.serving(MAIN_MODEL, "gateway")
    return topology.with_service("conductor", apart=False) if is_needed else topology


def _with_fronts(topology: Topology) -> Topology:
    """Engines get a tokenizer and router beside the gateway, unless nodes must agree on their names."""
    gateways, actors = topology.serving(MAIN_MODEL, "gateway"), dict(topology.actors)
    for model in dict.fromkeys(engine.model for engine in topology.engines.values()):
        declared = [
            name for name in topology.serving(model, "tokenizer", "router") if not actors[name].gateway
        ]
        if gateways and not topology.nodes and not declared:
            for kind in ("tokenizer", "router"):
                actors[automatic_name(model, kind)] = ActorSpec(kind, actors[gateways[0]].host, model)
    return replace(topology, actors=actors)
