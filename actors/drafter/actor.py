"""The drafter actor."""

from greenroom.actors.drafter.suffix import SuffixDrafter
from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, PeerDown, Runtime
from greenroom.transport.messages import Drafts, Propose


class DrafterActor(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._scheduler = deployment.topology.peer(runtime.name, "scheduler")
        self._drafter = SuffixDrafter()

    def handle(self, message: object) -> None:
        match message:
            case Propose():
                self.send(self._scheduler, Drafts(message.round, self._drafter.propose(message)))
            case PeerDown(self._scheduler):
                self._drafter.forget_streams()
