"""What a topology must satisfy beyond its keys' types. A key that would do nothing is an error too."""

from collections import defaultdict
from collections.abc import Collection

from greenroom.spec.errors import SetupError, suggest
from greenroom.spec.parallel import MOST_RANKS
from greenroom.spec.topology import (
    ACTOR_KINDS,
    ENGINE_KINDS,
    MAIN_MODEL,
    MODEL_KINDS,
    OPTIONAL_KINDS,
    SERVICE_KINDS,
    ActorSpec,
    EngineSpec,
    Supervision,
    Topology,
)

_ONE_AN_ENGINE = ("scheduler", "worker", "drafter")


def check_names(topology: Topology) -> None:
    """Each name that the file uses must be declared in it."""
    for name, host in topology.hosts.items():
        if host.node:
            _check_declared(f"host {name!r} is on", "node", host.node, topology.nodes)
    for name, engine in topology.engines.items():
        for used in [*([] if engine.host is None else [engine.host]), *(engine.rank_hosts or ())]:
            _check_declared(f"engine {name!r} is on", "host", used, topology.hosts)
        if engine.model != MAIN_MODEL:
            _check_declared(f"engine {name!r} serves", "model", engine.model, topology.models)
    for name, actor in topology.actors.items():
        _check_actor(topology, name, actor)
    if topology.planner and topology.planner.host is not None:
        _check_declared("the planner is on", "host", topology.planner.host, topology.hosts)


def check_engine_layout(name: str, engine: EngineSpec) -> None:
    count = engine.layout.num_ranks if engine.layout else 1
    if count > MOST_RANKS:
        raise SetupError(f"[engines.{name}] has {count} ranks.", f"Give it at most {MOST_RANKS}.")
    if engine.rank_hosts is not None and (count == 1 or len(engine.rank_hosts) != count - 1):
        raise SetupError(
            f"`rank_hosts` in [engines.{name}] has {len(engine.rank_hosts)} hosts, "
            f"and the sizes in that table give it {count - 1} ranks besides its worker.",
            "List a host for each of those, or remove that key.",
        )


def _check_declared(user: str, what: str, name: str, declared: Collection[str]) -> None:
    if name not in declared:
        cure = suggest(name, declared) if declared else f"Write a [{what}s.NAME] table."
        raise SetupError(f"{user} the undeclared {what} {name!r}.", cure)


def _check_actor(topology: Topology, name: str, actor: ActorSpec) -> None:
    if actor.kind not in ACTOR_KINDS:
        raise SetupError(
            f"actor {name!r} has the unknown kind {actor.kind!r}.", suggest(actor.kind, ACTOR_KINDS)
        )
    _check_declared(f"actor {name!r} is on", "host", actor.host, topology.hosts)
    if actor.gateway:
        gateways = topology.serving(MAIN_MODEL, "gateway")
        if actor.kind != "tokenizer":
            raise SetupError(
                f"the {actor.kind} {name!r} has no gateway of its own.", "Remove its `gateway` key."
            )
        if actor.gateway not in gateways:
            raise SetupError(
                f"the tokenizer {name!r} is for the undeclared gateway {actor.gateway!r}.",
                suggest(actor.gateway, gateways) if gateways else "Declare it under [actors].",
            )
    if actor.engine:
        if actor.kind not in (*ENGINE_KINDS, "offloader"):
            raise SetupError(f"the {actor.kind} {name!r} serves every engine.", "Remove its `engine` key.")
        _check_declared(f"actor {name!r} is part of", "engine", actor.engine, topology.engines)
        if actor.model != topology.engines[actor.engine].model:
            raise SetupError(
                f"actor {name!r} serves another model than its engine {actor.engine!r}.",
                "Remove the actor's `model` key.",
            )
    elif actor.kind in ENGINE_KINDS and any(each.model == actor.model for each in topology.engines.values()):
        raise SetupError(
            f"the {actor.kind} {name!r} is part of none of the [engines].",
            "Give it an `engine` key, or remove it.",
        )
    if actor.model != MAIN_MODEL:
        if actor.kind in ("gateway", *SERVICE_KINDS):
            raise SetupError(f"the {actor.kind} {name!r} serves every model.", "Remove its `model` key.")
        _check_declared(f"actor {name!r} serves", "model", actor.model, topology.models)


def check_structure(topology: Topology) -> None:
    """Once the actors that the file leaves out have been added."""
    if not topology.serving(MAIN_MODEL, "gateway"):
        _check_count(topology, "gateway", [], "")
    for kind in SERVICE_KINDS:
        _check_count(topology, kind, topology.serving(MAIN_MODEL, kind), "")
    models = [model for model in (MAIN_MODEL, *topology.models) if topology.serving(model, *MODEL_KINDS)]
    for model in models:
        _check_counts(topology, model)
        _check_engines(topology, model)
    for name, host in topology.hosts.items():
        if not (kinds := {topology.actors[actor].kind for actor in topology.actors_on(name)}):
            raise SetupError(f"host {name!r} runs no actor.", "Put an actor on it, or remove it.")
        if host.device not in (None, "cpu") and not kinds & {"worker", "drafter", "rank", "experts"}:
            raise SetupError(
                f"host {name!r} has a GPU but no worker or drafter to use it.", "Remove its `device` key."
            )
        workers = [a for a in topology.actors_on(name) if topology.actors[a].kind in ("worker", "rank")]
        if "rank" in kinds and len(workers) > 1:
            raise SetupError(f"host {name!r} runs a rank and another worker.", "Give each its own host.")
        if sum(topology.actors[actor].kind == "gateway" for actor in topology.actors_on(name)) > 1:
            raise SetupError(f"host {name!r} runs several gateways.", "Give each its own host.")
    if not topology.nodes and not any(map(topology.has_other_engines, models)):
        if topology.mixed_numerics:
            raise _needs_engines("`mixed_numerics`")
        if topology.supervision.lease_s != Supervision().lease_s:
            raise _needs_engines("`lease_s` in [supervision]")


def _needs_engines(key: str) -> SetupError:
    return SetupError(f"{key} does nothing with one engine.", "Remove that key, or add an engine.")


def _check_counts(topology: Topology, model: str) -> None:
    whose = "" if model == MAIN_MODEL else f" for the model {model!r}"
    first, *others = topology.serving(MAIN_MODEL, "gateway")
    _check_count(topology, "tokenizer", topology.tokenizers_of(first, model), whose)
    _check_count(topology, "router", topology.serving(model, "router"), whose)
    for gateway in others:
        tokenizers = topology.tokenizers_of(gateway, model)
        _check_count(topology, "tokenizer", tokenizers, f"{whose} with the gateway {gateway!r}")
    engines = [name for name, engine in topology.engines.items() if engine.model == model]
    if not engines and (topology.serving(model, *ENGINE_KINDS) or not topology.nodes):  # or all are to join
        for kind in _ONE_AN_ENGINE:
            _check_count(topology, kind, topology.serving(model, kind), whose)
    parts = defaultdict(list)
    for name, actor in topology.actors.items():
        parts[actor.engine, actor.kind].append(name)
    for engine in engines:
        for kind in (*_ONE_AN_ENGINE, "offloader"):
            _check_count(topology, kind, parts[engine, kind], f" in the engine {engine!r}")
    for node in topology.nodes or [""]:
        shared = [a for a in topology.on_node(node, model, "offloader") if not topology.actors[a].engine]
        _check_count(topology, "offloader", shared, whose + (f" on the node {node!r}" if node else ""))


def _check_count(topology: Topology, kind: str, actors: list[str], whose: str) -> None:
    if len(actors) > 1 or (not actors and kind not in OPTIONAL_KINDS):
        cure = f"Declare {'at most' if kind in OPTIONAL_KINDS else 'exactly'} one."
        if not actors and topology.nodes and kind not in ENGINE_KINDS:
            cure += " The file of a node that joins declares it as the running server's file does."
        elif actors and kind in (*ENGINE_KINDS, "offloader") and not topology.actors[actors[0]].engine:
            cure += " With several [engines], give each actor an `engine` key."
        raise SetupError(f"there are {len(actors)} actors of kind {kind!r}{whose}.", cure)


def _check_engines(topology: Topology, model: str) -> None:
    schedulers = topology.serving(model, "scheduler")
    engines = dict(map(topology.engine_of, schedulers))
    for scheduler in schedulers:
        if topology.node_of(scheduler) != topology.node_of(worker := topology.peer(scheduler, "worker")):
            raise SetupError(
                f"the scheduler {scheduler!r} and its worker {worker!r} are on different nodes.",
                "They restart together, so put them on one.",
            )
    devices = {topology.host_of(worker).device for worker in topology.serving(model, "worker")} - {None}
    if "cpu" in devices and len(devices) > 1 and not topology.mixed_numerics:
        raise SetupError(
            "a model has engines on a CPU and on a GPU, whose answers differ in their last bits.",
            "To accept that, write mixed_numerics = true at the top of the file.",
        )
    if not topology.nodes:  # or engines that the file does not name may give these a use
        _check_roles(engines)
        if idle := set(topology.serving(model, "offloader")) - set(map(topology.offloader_of, schedulers)):
            raise SetupError(f"every engine has another offloader than {min(idle)!r}.", "Remove that actor.")


def _check_roles(engines: dict[str, EngineSpec]) -> None:
    (name, first), *others = engines.items()
    if not others and (first.role != "both" or first.link_cost_ms):
        raise _needs_engines(f"`{'link_cost_ms' if first.link_cost_ms else 'role'}` in [engines.{name}]")
    if first.role != "both" and all(engine.role == first.role for _, engine in others):
        raise SetupError(
            f"every engine has the `role` {first.role!r}, so each would do both.",
            "Give one another role, or remove those keys.",
        )
