"""Which actors run on which hosts, as a TOML file says. docs/topology.md is the reference."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from greenroom.spec.errors import SetupError, suggest
from greenroom.spec.text_files import read_text

TOPOLOGY_VERSION = 1
ACTOR_KINDS = ("gateway", "tokenizer", "router", "scheduler", "worker", "drafter")
OPTIONAL_KINDS = ("drafter",)
SUPERVISOR = "supervisor"  # the launcher's own name on the links

Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e6)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Table = TypeVar("Table", bound=msgspec.Struct)


class HostSpec(msgspec.Struct, frozen=True):
    cores: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)] | None = None


class ActorSpec(msgspec.Struct, frozen=True):
    kind: str
    host: str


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

    def actors_of_kind(self, kind: str) -> list[str]:
        return [name for name, actor in self.actors.items() if actor.kind == kind]

    def actor_of_kind(self, kind: str) -> str:
        return self.actors_of_kind(kind)[0]

    def host_of_kind(self, kind: str) -> str:
        return self.actors[self.actor_of_kind(kind)].host

    def actors_on(self, host: str) -> list[str]:
        return [name for name, actor in self.actors.items() if actor.host == host]

    def restart_group(self, host: str) -> set[str]:
        """A scheduler's block pool describes its worker's memory, so neither outlives the other."""
        engine = {self.host_of_kind("scheduler"), self.host_of_kind("worker")}
        return engine if host in engine else {host}


def load_topology(path: Path) -> Topology:
    text = read_text(path)
    try:
        return _parse(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        cure = "Correct it."
        if place := re.search(r"at line (\d+)", str(error)):
            line = text.split("\n")[int(place[1]) - 1]
            cure = f"Correct that line: {line[:100]!r}"  # the quoting shows invisible characters
        raise SetupError(f"The topology {path} is not valid TOML: {error}.", cure) from None
    except SetupError as error:
        raise SetupError(f"In the topology {path}: {error}") from None


def _parse(raw: dict[str, Any]) -> Topology:
    _check_keys(raw, ("version", "hosts", "actors", "supervision"), "the top level")
    version = raw.get("version", TOPOLOGY_VERSION)
    if type(version) is not int:
        raise SetupError(
            f"version {version!r} is not a whole number.",
            f"Write version = {TOPOLOGY_VERSION}, without quotes.",
        )
    if version != TOPOLOGY_VERSION:
        raise SetupError(
            f"version {version} is not one that this release reads.",
            f"Write version = {TOPOLOGY_VERSION}, or upgrade Greenroom.",
        )
    hosts = {name: _convert(table, HostSpec, f"[hosts.{name}]") for name, table in _named(raw, "hosts")}
    actors = {
        name: _convert({"kind": name} | table, ActorSpec, f"[actors.{name}]")
        for name, table in _named(raw, "actors")
    }
    topology = Topology(hosts, actors, _convert(raw.get("supervision", {}), Supervision, "[supervision]"))
    _check_placement(topology)
    return topology


def _named(raw: dict[str, Any], section: str) -> list[tuple[str, dict[str, Any]]]:
    tables = raw.get(section)
    if not tables:
        raise SetupError(f"there are no {section}.", f"Write a [{section}.NAME] table for each.")
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise SetupError(f"{section} must be named tables.", f"Write a [{section}.NAME] table for each.")
    for name in tables:
        # Names become socket paths and appear in logs.
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,31}", name) or name == SUPERVISOR:
            raise SetupError(
                f"{name!r} cannot be a name under [{section}].",
                f"Use up to 32 letters, digits, '-' and '_', other than {SUPERVISOR!r}.",
            )
    return list(tables.items())


def _check_keys(table: dict[str, Any], known: Iterable[str], where: str) -> None:
    for key in table:
        if key not in known:
            raise SetupError(f"unknown key {key!r} in {where}.", suggest(key, known))


def _convert(table: Any, kind: type[Table], where: str) -> Table:
    if isinstance(table, dict):
        _check_keys(table, kind.__struct_fields__, where)
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise SetupError(f"{where}: {str(error).replace('$.', '')}.", "Correct that key.") from None


def _check_placement(topology: Topology) -> None:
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
    for kind in ACTOR_KINDS:
        count = len(topology.actors_of_kind(kind))
        if count > 1 or (count == 0 and kind not in OPTIONAL_KINDS):
            cure = f"Declare {'at most' if kind in OPTIONAL_KINDS else 'exactly'} one."
            raise SetupError(f"there are {count} actors of kind {kind!r}.", cure)
    for host in topology.hosts:
        if not topology.actors_on(host):
            raise SetupError(f"host {host!r} runs no actor.", "Put an actor on it, or remove it.")
