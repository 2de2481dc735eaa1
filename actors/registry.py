"""The class of each kind of actor, by name, so that a host imports only what it runs."""

from importlib import import_module

from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, Runtime

ACTOR_CLASSES = {
    "gateway": "greenroom.gateway.actor:Gateway",
    "tokenizer": "greenroom.actors.tokenizer.actor:TokenizerActor",
    "router": "greenroom.actors.router:Router",
    "scheduler": "greenroom.actors.scheduler.actor:SchedulerActor",
    "drafter": "greenroom.actors.drafter.actor:DrafterActor",
    "worker": "greenroom.workers.actor:Worker",
}


def create_actor(kind: str, runtime: Runtime, deployment: Deployment) -> Actor:
    module, _, name = ACTOR_CLASSES[kind].partition(":")
    actor: Actor = getattr(import_module(module), name)(runtime, deployment)
    return actor
