"""What a node tells another about itself, and whether the two can be in one cluster."""

from collections.abc import Iterable
from pathlib import Path

import blake3
import msgspec

from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.options import Deployment
from greenroom.spec.topology import ENGINE_KINDS, ActorSpec, Topology

_SAMPLED_TENSORS, _SAMPLED_BYTES = 64, 4096


class Introduction(msgspec.Struct, frozen=True):
    models: dict[str, bytes]  # each one's fingerprint, by its name in the topology
    actors: dict[str, ActorSpec]  # those that it runs
    relies_on: dict[str, dict[str, ActorSpec]]  # by node: what its topology has there, apart from engines


def introduce(deployment: Deployment) -> Introduction:
    models = {name: _fingerprint(model.checkpoint) for name, model in deployment.models.items()}
    declared = {node: declared_actors(deployment.topology, node) for node in deployment.topology.nodes}
    relies_on = {
        node: {name: actor for name, actor in actors.items() if actor.kind not in ENGINE_KINDS}
        for node, actors in declared.items()
    }
    return Introduction(models, declared[deployment.node], relies_on)


def declared_actors(topology: Topology, node: str) -> dict[str, ActorSpec]:
    return {name: actor for name, actor in topology.actors.items() if topology.node_of(name) == node}


def _fingerprint(checkpoint: Checkpoint) -> bytes:
    """Of the configuration and a sample of the weights. The router later compares all of them."""
    tensors = sorted(checkpoint.tensors.items())
    shapes = [(name, tensor.dtype, tensor.shape) for name, tensor in tensors]
    hasher = blake3.blake3(msgspec.msgpack.encode((checkpoint.config, shapes), order="deterministic"))
    for _, tensor in tensors[:: 1 + len(tensors) // _SAMPLED_TENSORS]:
        with Path(tensor.path).open("rb") as file:
            file.seek(tensor.start)
            hasher.update(file.read(min(_SAMPLED_BYTES, tensor.end - tensor.start)))
    return hasher.digest()


def model_mismatch(node: str, ours: Introduction, other: str, theirs: Introduction) -> str | None:
    for model, fingerprint in theirs.models.items():
        if ours.models.get(model, fingerprint) != fingerprint:
            which = f"[models.{model}]" if model else "MODEL"
            return f"nodes {other} and {node} have different models as {which}. Give both the same checkpoint"
    if any(actor.kind == "gateway" for actor in ours.actors.values()):
        for actor in theirs.actors.values():
            if actor.kind != "gateway" and actor.model not in ours.models:
                which = f"[models.{actor.model}]" if actor.model else "a MODEL"
                return f"node {other} runs {which}, which the gateway on node {node} does not serve"
    return None


def missing_actor(node: str, ours: Introduction, other: str, theirs: Introduction) -> str | None:
    """An engine would wait for ever for a router that its file names otherwise."""
    for name, actor in theirs.relies_on.get(node, {}).items():
        if ours.actors.get(name) != actor:
            return (
                f"the topology of node {other} has the {actor.kind} {name!r} on host {actor.host!r} of node "
                f"{node}, whose own does not. Declare it alike in both"
            )
    return None


def name_clash(
    node: str, actors: dict[str, ActorSpec], others: Iterable[tuple[str, dict[str, ActorSpec]]]
) -> str | None:
    claims = _claims(actors)
    for other, their_actors in others:
        if other != node and (both := claims & _claims(their_actors)):
            return f"nodes {node} and {other} both have {min(both)}. Rename or remove it on one"
    return None


def _claims(actors: dict[str, ActorSpec]) -> set[str]:
    """What a cluster can have only one of."""
    claims = set()
    for name, actor in actors.items():
        claims |= {f"the host {actor.host!r}", f"the actor {name!r}"}
        of_model = f" for the model {actor.model!r}" if actor.model else ""
        if actor.kind == "scheduler":
            claims.add(f"an engine named {actor.engine or 'engine'!r}{of_model}")
        elif actor.kind == "router" or (actor.kind == "tokenizer" and not actor.gateway):
            claims.add(f"a {actor.kind}{of_model}")
    return claims
