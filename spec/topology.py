"""Which actors run on which hosts, as a TOML file says. docs/topology.md is the reference."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from greenroom.spec.errors import SetupError, suggest
from greenroom.spec.machine import parse_device
from greenroom.spec.toml_files import check_keys, check_version, convert_table, named_tables, read_toml

TOPOLOGY_VERSION = 1
MODEL_KINDS = ("tokenizer", "router", "scheduler", "worker", "drafter", "offloader")  # each model has its own
ACTOR_KINDS = ("gateway", *MODEL_KINDS)
_ENGINE_KINDS = ("scheduler", "worker")
OPTIONAL_KINDS = ("drafter", "offloader")
SUPERVISOR = "supervisor"  # the launcher's own name on the links
MAIN_MODEL = ""  # the one on the command line

Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e6)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class HostSpec(msgspec.Struct, frozen=True):
    cores: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)] | None = None
    device: str | None = None  # of the workers on it


class ActorSpec(msgspec.Struct, frozen=True):
    kind: str
    host: str
    model: str = MAIN_MODEL


class Supervision(msgspec.Struct, frozen=True):
    hang_timeout_s: Annotated[float, msgspec.Meta(ge=0.1, le=1e6)] = 10.0  # it also paces the heartbeats
    start_timeout_s: Seconds = 600.0
    drain_timeout_s: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 30.0
    max_restarts: Count = 10
    restart_window_s: Seconds = 60.0

    @property
    def heartbeat_s(self) -> float:
        return min(1.0, self.hang_timeout_s / 5)


class Topology(msgspec.Struct, frozen=True):
    hosts: dict[str, HostSpec]
    actors: dict[str, ActorSpec]
    supervision: Supervision = Supervision()
    models: dict[str, dict[str, Any]] = {}  # each one's path and flags, which the launcher reads

    @property
    def gateway(self) -> str:
        return self.serving(MAIN_MODEL, "gateway")[0]

    def serving(self, model: str, *kinds: str) -> list[str]:
        """A model's actors of these kinds."""
        return [name for name, actor in self.actors.items() if actor.model == model and actor.kind in kinds]

    def peers(self, actor: str, *kinds: str) -> list[str]:
        return self.serving(self.actors[actor].model, *kinds)

    def peer(self, actor: str, kind: str) -> str:
        return self.peers(actor, kind)[0]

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
            engines = [a for h in group for a in self.actors_on(h) if self.actors[a].kind in _ENGINE_KINDS]
            wider = group | {self.actors[p].host for a in engines for p in self.peers(a, *_ENGINE_KINDS)}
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
    check_keys(raw, ("version", "hosts", "actors", "models", "supervision"), "the top level")
    check_version(raw, TOPOLOGY_VERSION)
    models = dict(_named(raw, "models")) if "models" in raw else {}
    if models and "hosts" not in raw and "actors" not in raw:
        raw = raw | {"hosts": {"front": {}}, "actors": {"gateway": {"host": "front"}}}
    hosts = {name: _host(name, table) for name, table in _named(raw, "hosts")}
    actors = {
        name: convert_table({"kind": name} | table, ActorSpec, f"[actors.{name}]")
        for name, table in _named(raw, "actors")
    }
    supervision = convert_table(raw.get("supervision", {}), Supervision, "[supervision]")
    topology = Topology(hosts, actors, supervision, models)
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
        if count > 1 or (count == 0 and kind not in OPTIONAL_KINDS):
            cure = f"Declare {'at most' if kind in OPTIONAL_KINDS else 'exactly'} one."
            whose = "" if model == MAIN_MODEL else f" for the model {model!r}"
            raise SetupError(f"there are {count} actors of kind {kind!r}{whose}.", cure)
    for host in topology.hosts:
        if not topology.actors_on(host):
            raise SetupError(f"host {host!r} runs no actor.", "Put an actor on it, or remove it.")
        kinds = {topology.actors[actor].kind for actor in topology.actors_on(host)}
        if topology.hosts[host].device not in (None, "cpu") and "worker" not in kinds:
            raise SetupError(f"host {host!r} has a GPU but no worker to use it.", "Remove its `device` key.")
