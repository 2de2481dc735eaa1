"""Which hosts stop when a model sleeps or takes new weights, and whether the topology allows that."""

from greenroom.spec.options import Deployment
from greenroom.spec.topology import ENGINE_KINDS, RESTART_TOGETHER

_WITH_WEIGHTS = (*RESTART_TOGETHER, "experts")
_MAY_STOP = (*ENGINE_KINDS, "experts", "offloader")


def relaunched_hosts(deployment: Deployment, model: str) -> set[str]:
    """Those of its engines and experts, and of its draft models where they can stop."""
    topology = deployment.topology
    hosts = {topology.actors[name].host for name in topology.serving(model, *_WITH_WEIGHTS)}
    for drafter in topology.serving(model, "drafter") if deployment.models[model].draft.model else ():
        if not _bystander(deployment, model, {host := topology.actors[drafter].host}):
            hosts.add(host)
    return hosts


def obstacle_to_relaunch(deployment: Deployment, model: str) -> str | None:
    topology = deployment.topology
    if topology.nodes:
        return "its topology has nodes, which share no folder for the weights and no supervisor"
    if name := _bystander(deployment, model, relaunched_hosts(deployment, model)):
        host = topology.actors[name].host
        return f"its engines must restart, and {name!r} shares their host {host!r}. Place it on another"
    return None


def _bystander(deployment: Deployment, model: str, hosts: set[str]) -> str | None:
    for name, actor in deployment.topology.actors.items():
        if actor.host in hosts and (actor.model != model or actor.kind not in _MAY_STOP):
            return name
    return None
