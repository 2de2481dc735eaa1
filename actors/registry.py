"""The class of each kind of actor, by name, so that a host imports only what it runs."""

from pkgutil import resolve_name

from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, Runtime

ACTOR_CLASSES = {
    "gateway": "greenroom.gateway.actor:Gateway",
    "recorder": "greenroom.actors.recorder.actor:Recorder",
    "conductor": "greenroom.actors.conductor.actor:Conductor",
    "tokenizer": "greenroom.actors.tokenizer.actor:TokenizerActor",
    "router": "greenroom.actors.router.actor:Router",
    "scheduler": "greenroom.actors.scheduler.actor:SchedulerActor",
    "drafter": "greenroom.actors.drafter.actor:DrafterActor",
    "offloader": "greenroom.actors.offloader.actor:Offloader",
    "worker": "greenroom.workers.actor:Worker",
    "rank": "greenroom.workers.parallel.rank:Rank",
    "experts": "greenroom.workers.experts.actor:ExpertWorker",
    "planner": "greenroom.actors.planner.actor:Planner",
    "balancer": "greenroom.actors.balancer.actor:Balancer",
    "steward": "greenroom.actors.steward.actor:Steward",
    "receiver": "greenroom.workers.broadcast.receiver:Receiver",
    "toolbox": "greenroom.actors.toolbox.actor:ToolboxActor",
}
# These take the place of their kinds where the model is an encoder.
ENCODER_CLASSES = {
    "scheduler": "greenroom.actors.scheduler.encoder_actor:EncoderSchedulerActor",
    "worker": "greenroom.workers.encoder_actor:EncoderWorker",
}


def create_actor(runtime: Runtime, deployment: Deployment) -> Actor:
    kind = deployment.topology.actors[runtime.name].kind
    encodes = kind in ENCODER_CLASSES and deployment.model_of(runtime.name).checkpoint.task != "generate"
    actor: Actor = resolve_name((ENCODER_CLASSES if encodes else ACTOR_CLASSES)[kind])(runtime, deployment)
    return actor
