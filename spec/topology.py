"""Which actors run on which hosts and nodes. docs/topology.md is the reference."""

from collections import defaultdict
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from greenroom.spec.conducting import Conducting
from greenroom.spec.mcp_servers import McpServer
from greenroom.spec.parallel import MOST_RANKS, Layout

ENGINE_KINDS = ("scheduler", "worker", "drafter", "rank")  # each engine has its own
# And each model:
MODEL_KINDS = ("tokenizer", "router", *ENGINE_KINDS, "offloader", "experts", "balancer", "planner")
# They follow from other keys or from flags, so no file declares one:
IMPLIED_KINDS = ("rank", "balancer", "planner", "steward", "receiver")
SERVICE_KINDS = ("conductor", "toolbox", "recorder")  # a server has at most one of each, for all its gateways
ACTOR_KINDS = tuple(kind for kind in ("gateway", *SERVICE_KINDS, *MODEL_KINDS) if kind not in IMPLIED_KINDS)
RESTART_TOGETHER = ("scheduler", "worker", "rank")
OPTIONAL_KINDS = ("drafter", "offloader", *SERVICE_KINDS)
SUPERVISOR = "supervisor"  # the launcher's own name on the links
MAIN_MODEL = ""  # the one on the command line

Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e6)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Ranks = Annotated[int, msgspec.Meta(ge=1, le=MOST_RANKS)]
Replicas = Annotated[int, msgspec.Meta(ge=1, le=4096)]
Role = Literal["prefill", "decode", "both"]


class NodeSpec(msgspec.Struct, frozen=True):
    address: str  # HOST:PORT, where it listens for the other nodes


class HostSpec(msgspec.Struct, frozen=True):
    cores: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)] | None = None
    device: str | None = None  # of the workers and draft models on it
    node: str = ""
    kv_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None  # where its worker serves KV blocks
    standby: bool = False  # its restart group starts only when an actor says so


class EngineSpec(msgspec.Struct, frozen=True):
    role: Role = "both"
    model: str = MAIN_MODEL
    host: str | None = None  # for its actors, if the file declares none
    link_cost_ms: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 0.0
    # With none of these three, it has its model's layout.
    tensor_parallel_size: Ranks | None = None
    pipeline_parallel_size: Ranks | None = None
    decode_context_parallel_size: Ranks | None = None
    rank_hosts: tuple[str, ...] | None = None  # of the ranks after the first, which is its worker
    replicas: Replicas | None = None  # at the start
    min_replicas: Replicas | None = None
    max_replicas: Replicas | None = None
    pool: str = ""  # the file's name for it, once it has been replicated. No file has this key

    @property
    def layout(self) -> Layout | None:
        sizes = (self.tensor_parallel_size, self.pipeline_parallel_size, self.decode_context_parallel_size)
        return Layout.of(*sizes) if any(sizes) else None


class ActorSpec(msgspec.Struct, frozen=True):
    kind: str
    host: str
    model: str = MAIN_MODEL
    engine: str = ""  # a model with one engine need not name it
    gateway: str = ""  # a tokenizer's, unless that is the first


class PlannerSpec(msgspec.Struct, frozen=True):
    interval_s: Annotated[float, msgspec.Meta(ge=0.05, le=1e6)] = 10.0
    scale_down_after_s: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 120.0
    max_utilization: Annotated[float, msgspec.Meta(ge=0.3, le=0.95)] = 0.85
    host: str | None = None  # or its router's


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
    planner: PlannerSpec | None = None
    mcp: dict[str, McpServer] = {}
    conducting: Conducting = Conducting()  # its fields are tables at the top of the file

    @property
    def gateway(self) -> str:
        """The first. It keeps what the gateways share."""
        return next(name for name, actor in self.actors.items() if actor.kind == "gateway")

    def service(self, kind: str) -> str | None:
        return next(iter(self.serving(MAIN_MODEL, kind)), None)

    def gateways_on(self, node: str) -> list[str]:
        """They accept connections from one socket."""
        return self.on_node(node, MAIN_MODEL, "gateway")

    def gateway_of(self, tokenizer: str) -> str:
        return self.actors[tokenizer].gateway or self.gateway

    def tokenizers_of(self, gateway: str, model: str) -> list[str]:
        return [name for name in self.serving(model, "tokenizer") if self.gateway_of(name) == gateway]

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
        """A scheduler's block pool describes its ranks' memory, so none outlives another.

        This is the part on the host's node. A rank ends itself when it loses one on another.
        """
        group, node = {host}, self.hosts[host].node
        while True:
            engines = [a for h in group for a in self.actors_on(h) if self.actors[a].kind in RESTART_TOGETHER]
            parts = (peer for actor in engines for peer in self.peers(actor, *RESTART_TOGETHER))
            wider = group | {self.actors[part].host for part in parts if self.node_of(part) == node}
            if wider == group:
                return group
            group = wider

    def is_standby(self, host: str) -> bool:
        return any(self.hosts[member].standby for member in self.restart_group(host))

    def elastic_engines(self) -> dict[str, list[str]]:
        """Those that a planner may start and stop, each with the hosts that run nothing else."""
        users: dict[str, set[str]] = defaultdict(set)  # engines, by host
        parts: dict[str, list[ActorSpec]] = defaultdict(list)  # by engine
        for actor in self.actors.values():
            users[actor.host].add(actor.engine)
            parts[actor.engine].append(actor)
        elastic = {}
        for name, engine in self.engines.items():
            needed = {actor.host for actor in parts[name] if actor.kind in RESTART_TOGETHER}
            is_spare = engine.pool and int(name.rpartition("-")[2]) > (engine.min_replicas or 0)
            own = {actor.host for actor in parts[name] if users[actor.host] == {name}}
            if needed and needed <= own and (is_spare or any(self.hosts[host].standby for host in needed)):
                elastic[name] = sorted(own)
        return elastic

    def placing(self, model: str, generates: bool) -> "Topology":
        """Gives a model that has no actors its own engine host, with the rest beside the gateway."""
        if self.serving(model, *MODEL_KINDS):
            return self
        front, engine = self.actors[self.gateway].host, automatic_name(model, "engine")
        actors = {
            automatic_name(model, kind): ActorSpec(kind, engine if kind in ENGINE_KINDS else front, model)
            for kind in ("tokenizer", "router", "scheduler", "worker", "drafter")
            if generates or kind != "drafter"
        }
        host = HostSpec(node=self.node_of(self.gateway))
        return replace(self, hosts=self.hosts | {engine: host}, actors=self.actors | actors).with_tokenizers()

    def ranks_of(self, actor: str) -> list[str]:
        """Those of its engine, by number."""
        return [self.peer(actor, "worker"), *self.peers(actor, "rank")]

    def with_ranks(self, worker: str, count: int) -> "Topology":
        """Adds ranks to the worker's engine: on its `rank_hosts`, or else on new hosts beside the worker."""
        (name, engine), own = self.engine_of(worker), self.actors[worker]
        hosts, actors, beside = dict(self.hosts), dict(self.actors), self.host_of(worker)
        for number in range(len(self.ranks_of(worker)), count):
            rank = f"{name}.rank{number}"
            host = engine.rank_hosts[number - 1] if engine.rank_hosts else rank
            device, taken = (
                beside.device,
                {each.device for each in hosts.values() if each.node == beside.node},
            )
            while device not in (None, "cpu") and device in taken:
                device = device_after(device, 1)
            hosts.setdefault(host, replace(beside, device=device, kv_port=None))
            actors[rank] = replace(own, kind="rank", host=host)
        return replace(self, hosts=hosts, actors=actors)

    def with_balancer(self, model: str) -> "Topology":
        """Puts the actor that places a model's experts beside its router."""
        actors = {
            automatic_name(model, "balancer"): ActorSpec("balancer", self.actors[router].host, model)
            for router in self.serving(model, "router")
        }
        return replace(self, actors=self.actors | actors)

    def with_planner(self, model: str) -> "Topology":
        host = self.planner and self.planner.host
        actors = {
            automatic_name(model, "planner"): ActorSpec("planner", host or self.actors[router].host, model)
            for router in self.serving(model, "router")
        }
        return replace(self, actors=self.actors | actors)

    def with_steward(self, model: str, receives: bool) -> "Topology":
        """Beside its router. A receiver of broadcast weights has a host that runs only for a trainer."""
        [router], receiver = self.serving(model, "router"), automatic_name(model, "receiver")
        hosts, actors = dict(self.hosts), dict(self.actors)
        actors[automatic_name(model, "steward")] = ActorSpec("steward", self.actors[router].host, model)
        if receives:
            hosts[receiver], actors[receiver] = HostSpec(standby=True), ActorSpec("receiver", receiver, model)
        return replace(self, hosts=hosts, actors=actors)

    def with_service(self, kind: str, apart: bool) -> "Topology":
        """Unless the file places it: on the first gateway's host, or `apart` on a new one beside that."""
        if self.service(kind):
            return self
        name = automatic_name(MAIN_MODEL, kind)
        host = name if apart else self.actors[self.gateway].host
        hosts = self.hosts | ({name: HostSpec(node=self.node_of(self.gateway))} if apart else {})
        return replace(self, hosts=hosts, actors=self.actors | {name: ActorSpec(kind, host)})

    def with_gateways(self, node: str, count: int) -> "Topology":
        """Brings a node's gateways to this number, each on a new host."""
        hosts, actors, present = dict(self.hosts), dict(self.actors), self.gateways_on(node)
        for number in range(len(present) + 1, count + 1):
            name = f"{present[0]}.{number}"
            hosts[name] = HostSpec(cores=self.host_of(present[0]).cores, node=node)
            actors[name] = ActorSpec("gateway", name)
        return replace(self, hosts=hosts, actors=actors).with_tokenizers()

    def with_tokenizers(self) -> "Topology":
        """Each gateway after the first gets its own for every model, unless the file places one."""
        actors = dict(self.actors)
        for gateway in self.serving(MAIN_MODEL, "gateway")[1:]:
            for model in (actor.model for actor in self.actors.values() if actor.kind == "router"):
                if not self.tokenizers_of(gateway, model):
                    name = automatic_name(model, f"tokenizer.{gateway}")
                    actors[name] = ActorSpec("tokenizer", self.actors[gateway].host, model, gateway=gateway)
        return replace(self, actors=actors)

    def with_offloader(self, model: str, node: str = "") -> "Topology":
        """Gives the model's engines on this node an offloader, on a host that outlives theirs."""
        if not self.on_node(node, model, "scheduler"):
            return self
        name = automatic_name(model, f"offloader.{node}" if node else "offloader")
        host, actor = HostSpec(node=node), ActorSpec("offloader", name, model)
        return replace(self, hosts=self.hosts | {name: host}, actors=self.actors | {name: actor})


def device_after(device: str | None, steps: int) -> str | None:
    return device if device in (None, "cpu") else f"cuda:{int(str(device).partition(':')[2] or 0) + steps}"


def automatic_name(model: str, part: str) -> str:
    """No name in a file has a dot, so this one is free."""
    return f"{model or '_'}.{part}"
