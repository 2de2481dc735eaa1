"""Which actors run on which hosts, as a TOML file says. docs/topology.md is the reference."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from greenroom.spec.errors import SetupError, suggest
from greenroom.spec.machine import parse_device
from greenroom.spec.toml_files import check_keys, check_version, convert_table, named_tables, read_toml

TOPOLOGY_VERSION = 1
MODEL_KINDS = ("tokenizer", "router", "scheduler", "worker", "drafter", "offloader")  # each model has its own
ACTOR_KINDS = ("gateway", *MODEL_KINDS)
ENGINE_KINDS = ("scheduler", "worker", "drafter")  # and each of its engines has its own of these
_RESTART_TOGETHER = ("scheduler", "worker")
OPTIONAL_KINDS = ("drafter", "offloader")
SUPERVISOR = "supervisor"  # the launcher's own name on the links
MAIN_MODEL = ""  # the one on the command line

Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e6)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Role = Literal["prefill", "decode", "both"]


class NodeSpec(msgspec.Struct, frozen=True):
    address: str  # HOST:PORT, where it listens for the other nodes


class HostSpec(msgspec.Struct, frozen=True):
    cores: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)] | None = None
    device: str | None = None  # of the workers on it
    node: str = ""
    kv_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None  # where its worker serves KV blocks


class EngineSpec(msgspec.Struct, frozen=True):
    role: Role = "both"
    model: str = MAIN_MODEL
    host: str | None = None  # for its actors, if the file declares none
    link_cost_ms: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 0.0


class ActorSpec(msgspec.Struct, frozen=True):
    kind: str
    host: str
    model: str = MAIN_MODEL
    engine: str = ""  # a model with one engine need not name it


class Supervision(msgspec.Struct, frozen=True):
    hang_timeout_s: Annotated[float, msgspec.Meta(ge=0.1, le=1e6)] = 10.0  # it also paces the heartbeats
    start_timeout_s: Seconds = 600.0
    drain_timeout_s: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 30.0
    max_restarts: Count = 10
    restart_window_s: Seconds = 60.0
    failover_timeout_s: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 120.0
    lease_s: Seconds = 10.0

    @property
    def heartbeat_s(self) -> float:
        return min(1.0, self.hang_timeout_s / 5)


class Topology(msgspec.Struct, frozen=True):
    hosts: dict[str, HostSpec]
    actors: dict[str, ActorSpec]
    supervision: Supervision = Supervision()
    models: dict[str, dict[str, Any]] = {}  # each one's path and flags, which the launcher reads
    nodes: dict[str, NodeSpec] = {}
    engines: dict[str, EngineSpec] = {}
    mixed_numerics: bool = False

    @property
    def gateway(self) -> str:
        return self.serving(MAIN_MODEL, "gateway")[0]

    def serving(self, model: str, *kinds: str) -> list[str]:
        """A model's actors of these kinds."""
        return [name for name, actor in self.actors.items() if actor.model == model and actor.kind in kinds]

    def peers(self, actor: str, *kinds: str) -> list[str]:
        """Those of its model, but no part of another engine than its own."""
        own = self.actors[actor]
        return [
            name
            for name in self.serving(own.model, *kinds)
            if own.kind not in ENGINE_KINDS
            or self.actors[name].kind not in ENGINE_KINDS
            or self.actors[name].engine == own.engine
        ]

    def peer(self, actor: str, kind: str) -> str:
        return self.peers(actor, kind)[0]

    def engine_of(self, actor: str) -> tuple[str, EngineSpec]:
        spec = self.actors[actor]
        if spec.engine:
            return spec.engine, self.engines[spec.engine]
        return f"{spec.model}.engine" if spec.model else "engine", EngineSpec(model=spec.model)

    def has_other_engines(self, model: str) -> bool:
        """Whether one of its engines may meet another. With nodes, one can join at any time."""
        return bool(self.nodes) or len(self.serving(model, "scheduler")) > 1

    def offloader_of(self, scheduler: str) -> str | None:
        """Its engine's own, or else one that the model's engines share: on its node, if there is one."""
        engine, node = self.actors[scheduler].engine, self.node_of(scheduler)
        usable = [
            name for name in self.peers(scheduler, "offloader") if self.actors[name].engine in (engine, "")
        ]
        return min(
            usable, key=lambda name: (not self.actors[name].engine, self.node_of(name) != node), default=None
        )

    def node_of(self, actor: str) -> str:
        return self.hosts[self.actors[actor].host].node

    def actors_on(self, host: str) -> list[str]:
        return [name for name, actor in self.actors.items() if actor.host == host]

    def device_of(self, model: str) -> str | None:
        """That of its worker's host, if the file names one."""
        hosts = (self.hosts[self.actors[worker].host] for worker in self.serving(model, "worker"))
        return next((host.device for host in hosts), None)

    def restart_group(self, host: str) -> set[str]:
        """A scheduler's block pool describes its worker's memory, so neither outlives the other."""
        group = {host}
        while True:
            engines = [
                a for h in group for a in self.actors_on(h) if self.actors[a].kind in _RESTART_TOGETHER
            ]
            wider = group | {self.actors[p].host for a in engines for p in self.peers(a, *_RESTART_TOGETHER)}
            if wider == group:
                return group
            group = wider

    def placing(self, model: str, generates: bool) -> "Topology":
        """Gives a model that has no actors its own engine host, with the rest beside the gateway."""
        if self.serving(model, *MODEL_KINDS):
            return self
        # No name in a file has a dot, so these are free.
        prefix, front = f"{model or '_'}.", self.actors[self.gateway].host
        engine = f"{prefix}engine"
        actors = {
            prefix + kind: ActorSpec(kind, front if kind in ("tokenizer", "router") else engine, model)
            for kind in MODEL_KINDS
            if kind not in OPTIONAL_KINDS or (generates and kind == "drafter")
        }
        return replace(self, hosts=self.hosts | {engine: HostSpec()}, actors=self.actors | actors)

    def with_offloader(self, model: str) -> "Topology":
        """Unless it has one, a model gets it on a host of its own, which outlives the engine's."""
        if self.serving(model, "offloader"):
            return self
        name = f"{model or '_'}.offloader"
        actor = ActorSpec("offloader", name, model)
        return replace(self, hosts=self.hosts | {name: HostSpec()}, actors=self.actors | {name: actor})


def load_topology(path: Path) -> Topology:
    raw = read_toml(path, "topology")
    try:
        return _parse(raw)
    except SetupError as error:
        raise SetupError(f"In the topology {path}: {error}") from None


def _parse(raw: dict[str, Any]) -> Topology:
    check_keys(raw, ("version", *Topology.__struct_fields__), "the top level")
    check_version(raw, TOPOLOGY_VERSION)
    models = dict(_optional(raw, "models"))
    if models and "hosts" not in raw and "actors" not in raw:
        raw = raw | {"hosts": {"front": {}}, "actors": {"gateway": {"host": "front"}}}
    hosts = {name: _host(name, table) for name, table in _named(raw, "hosts")}
    actors = {
        name: convert_table({"kind": name} | table, ActorSpec, f"[actors.{name}]")
        for name, table in _named(raw, "actors")
    }
    supervision = convert_table(raw.get("supervision", {}), Supervision, "[supervision]")
    nodes = {
        name: convert_table(table, NodeSpec, f"[nodes.{name}]") for name, table in _optional(raw, "nodes")
    }
    engines = {
        name: convert_table(table, EngineSpec, f"[engines.{name}]")
        for name, table in _optional(raw, "engines")
    }
    for name, engine in engines.items():
        if not any(actor.engine == name and actor.kind in ENGINE_KINDS for actor in actors.values()):
            hosts.setdefault(host := engine.host or name, HostSpec())
            kinds = _RESTART_TOGETHER if engine.role == "prefill" else ENGINE_KINDS
            actors |= {f"{name}.{kind}": ActorSpec(kind, host, engine.model, name) for kind in kinds}
    topology = Topology(hosts, actors, supervision, models, nodes, engines, raw.get("mixed_numerics", False))
    _check_actors(topology)
    _check_counts(topology)
    return topology


def _host(name: str, table: dict[str, Any]) -> HostSpec:
    host = convert_table(table, HostSpec, f"[hosts.{name}]")
    try:
        return host if host.device is None else replace(host, device=parse_device(host.device))
    except ValueError as error:
        raise SetupError(f"`device` in [hosts.{name}]: {error}.", "Correct that key.") from None


def _named(raw: dict[str, Any], section: str) -> list[tuple[str, dict[str, Any]]]:
    tables = named_tables(raw, section)
    if SUPERVISOR in tables:
        raise SetupError(f"{SUPERVISOR!r} cannot be a name under [{section}].", "Choose another.")
    return list(tables.items())


def _optional(raw: dict[str, Any], section: str) -> list[tuple[str, dict[str, Any]]]:
    return _named(raw, section) if section in raw else []


def _check_actors(topology: Topology) -> None:
    for name, actor in topology.actors.items():
        if actor.kind not in ACTOR_KINDS:
            raise SetupError(
                f"actor {name!r} has the unknown kind {actor.kind!r}.", suggest(actor.kind, ACTOR_KINDS)
            )
        if actor.host not in topology.hosts:
            raise SetupError(
                f"actor {name!r} is on the undeclared host {actor.host!r}.",
                suggest(actor.host, topology.hosts),
            )
        if actor.model != MAIN_MODEL and actor.kind == "gateway":
            raise SetupError(f"the gateway {name!r} serves every model.", "Remove its `model` key.")
        if actor.model != MAIN_MODEL and actor.model not in topology.models:
            raise SetupError(
                f"actor {name!r} serves the undeclared model {actor.model!r}.",
                suggest(actor.model, topology.models) if topology.models else "Write a [models.NAME] table.",
            )


def _check_counts(topology: Topology) -> None:
    expected = [(MAIN_MODEL, "gateway")]
    for model in (MAIN_MODEL, *topology.models):
        if topology.serving(model, *MODEL_KINDS):
            expected += [(model, kind) for kind in MODEL_KINDS]
    for model, kind in expected:
        count = len(topology.serving(model, kind))
        if (count > 1 and not topology.engines) or (count == 0 and kind not in OPTIONAL_KINDS):
            cure = f"Declare {'at most' if kind in OPTIONAL_KINDS else 'exactly'} one."
            whose = "" if model == MAIN_MODEL else f" for the model {model!r}"
            raise SetupError(f"there are {count} actors of kind {kind!r}{whose}.", cure)
    for host in topology.hosts:
        if not topology.actors_on(host):
            raise SetupError(f"host {host!r} runs no actor.", "Put an actor on it, or remove it.")
        kinds = {topology.actors[actor].kind for actor in topology.actors_on(host)}
        if topology.hosts[host].device not in (None, "cpu") and "worker" not in kinds:
            raise SetupError(f"host {host!r} has a GPU but no worker to use it.", "Remove its `device` key.")
