"""Which actors run on which hosts and nodes. docs/topology.md is the reference."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

MODEL_KINDS = ("tokenizer", "router", "scheduler", "worker", "drafter", "offloader")  # each model has its own
ACTOR_KINDS = ("gateway", *MODEL_KINDS)
ENGINE_KINDS = ("scheduler", "worker", "drafter")  # and each of its engines has its own of these
RESTART_TOGETHER = ("scheduler", "worker")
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
    device: str | None = None  # of the workers and draft models on it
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
        return self.host_of(actor).node

    def host_of(self, actor: str) -> HostSpec:
        return self.hosts[self.actors[actor].host]

    def on_node(self, node: str, model: str, *kinds: str) -> list[str]:
        return [name for name in self.serving(model, *kinds) if self.node_of(name) == node]

    def actors_on(self, host: str) -> list[str]:
        return [name for name, actor in self.actors.items() if actor.host == host]

    def restart_group(self, host: str) -> set[str]:
        """A scheduler's block pool describes its worker's memory, so neither outlives the other."""
        group = {host}
        while True:
            engines = [a for h in group for a in self.actors_on(h) if self.actors[a].kind in RESTART_TOGETHER]
            wider = group | {self.actors[p].host for a in engines for p in self.peers(a, *RESTART_TOGETHER)}
            if wider == group:
                return group
            group = wider

    def placing(self, model: str, generates: bool) -> "Topology":
        """Gives a model that has no actors its own engine host, with the rest beside the gateway."""
        if self.serving(model, *MODEL_KINDS):
            return self
        front, engine = self.actors[self.gateway].host, automatic_name(model, "engine")
        actors = {
            automatic_name(model, kind): ActorSpec(kind, engine if kind in ENGINE_KINDS else front, model)
            for kind in MODEL_KINDS
            if kind not in OPTIONAL_KINDS or (generates and kind == "drafter")
        }
        host = HostSpec(node=self.node_of(self.gateway))
        return replace(self, hosts=self.hosts | {engine: host}, actors=self.actors | actors)

    def with_offloader(self, model: str, node: str = "") -> "Topology":
        """Gives the model's engines on this node an offloader, on a host that outlives theirs."""
        if not self.on_node(node, model, "scheduler"):
            return self
        name = automatic_name(model, f"offloader.{node}" if node else "offloader")
        host, actor = HostSpec(node=node), ActorSpec("offloader", name, model)
        return replace(self, hosts=self.hosts | {name: host}, actors=self.actors | {name: actor})


def automatic_name(model: str, part: str) -> str:
    """No name in a file has a dot, so this one is free."""
    return f"{model or '_'}.{part}"
