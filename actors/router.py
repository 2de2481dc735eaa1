"""The router places sequences on the engine and keeps the log of each one's tokens."""

import itertools
import secrets
from dataclasses import dataclass, field

from msgspec.structs import replace

from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, PeerDown, PeerUp, Runtime
from greenroom.transport.messages import Availability, CacheInfo, ControlSequence, Outputs, Submit


@dataclass(slots=True)
class Route:
    sequence_id: int
    attempt_id: int  # the engine's name for it, so that an earlier attempt's output is never taken
    generated: list[int] = field(default_factory=list)


class Router(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._tokenizer = deployment.topology.peer(runtime.name, "tokenizer")
        self._scheduler = deployment.topology.peer(runtime.name, "scheduler")
        self._cache: CacheInfo | None = None
        self._attempt_ids = itertools.count(secrets.randbits(62))
        self._by_sequence: dict[int, Route] = {}
        self._by_attempt: dict[int, Route] = {}

    def handle(self, message: object) -> None:
        match message:
            case Outputs():
                self._relay(message)
            case Submit() if self._cache:  # otherwise the tokenizer is about to fail it
                route = Route(message.sequence_id, next(self._attempt_ids))
                self._by_sequence[route.sequence_id] = self._by_attempt[route.attempt_id] = route
                self.send(self._scheduler, replace(message, sequence_id=route.attempt_id))
            case ControlSequence() if message.sequence_id in self._by_sequence:
                self._control(self._by_sequence[message.sequence_id], message)
            case Availability():
                self._announce(message.cache)
            case PeerDown(self._scheduler):
                self._by_sequence.clear()
                self._by_attempt.clear()
                self._announce(None)
            case PeerUp(self._tokenizer):
                self._announce(self._cache)
            case PeerDown(self._tokenizer):
                for route in list(self._by_sequence.values()):
                    self._control(route, ControlSequence(route.sequence_id, "abort"))

    def _announce(self, cache: CacheInfo | None) -> None:
        self._cache = cache
        self.send(self._tokenizer, Availability(cache))

    def _control(self, route: Route, message: ControlSequence) -> None:
        self.send(self._scheduler, ControlSequence(route.attempt_id, message.action))
        if message.action == "abort":
            self._forget(route)

    def _relay(self, message: Outputs) -> None:
        outputs = []
        for output in message.outputs:
            if route := self._by_attempt.get(output.sequence_id):
                assert output.first_index == len(route.generated), "a token was lost or repeated"
                route.generated += output.token_ids
                outputs.append(replace(output, sequence_id=route.sequence_id))
                if output.finish_reason or output.error:
                    self._forget(route)
        self.send(self._tokenizer, Outputs(outputs, message.stats))

    def _forget(self, route: Route) -> None:
        del self._by_sequence[route.sequence_id], self._by_attempt[route.attempt_id]
