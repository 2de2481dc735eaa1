"""The way to each model's steward."""

import asyncio
import time
from functools import partial

from greenroom.gateway.models import Model, find_model
from greenroom.gateway.operations import Operations
from greenroom.gateway.peers import Peers
from greenroom.gateway.questions import Questions
from greenroom.spec.errors import RequestError
from greenroom.spec.topology import automatic_name
from greenroom.transport.messages import AskSteward, Order, StewardAnswer

_NEWS_S, _POLL_S = 5.0, 0.005


class Stewards:
    def __init__(
        self, models: dict[str, Model], questions: Questions, peers: Peers, operations: Operations
    ) -> None:
        self.by_key = models  # their names in the topology
        self.models = list(models.values())
        self._names = {model: automatic_name(name, "steward") for name, model in models.items()}
        self._questions = questions
        self._peers = peers
        self._operations = operations
        peers.offer(self._catch_up)

    def named(self, name: str | None) -> list[Model]:
        """With no name, all that generate."""
        first = find_model(self.models, name, ("generate",))
        if first.parent:
            raise RequestError(f"{name!r} is an adapter. Name its model, {first.parent.names[0]!r}.", "model")
        return [first] if name else [model for model in self.models if model.task == "generate"]

    def sole(self, name: str | None) -> Model:
        model, *others = self.named(name)
        if others:
            raise RequestError("Several models generate. Name one with `?model=NAME`.", "model")
        return model

    async def ask(self, model: Model, order: Order | None = None) -> StewardAnswer:
        """Returns once every gateway knows of the change, so the caller's next request may go to any."""
        if model.status is None:
            model.check_up()
        question = partial(AskSteward, self._questions.gateway, order=order)
        answer: StewardAnswer | None = await self._questions.ask(self._names[model], question)
        if answer is None:
            raise RequestError(
                f"The steward of {model.names[0]!r} is not running, so this may not be done. Try again.",
                status=503,
            )
        if answer.error:
            raise RequestError(*answer.error)
        if order:
            running = (
                host.actors.items() for host in self._operations.hosts.values() if host.state == "running"
            )
            gateways = [name for actors in running for name, actor in actors if actor.kind == "gateway"]
            news = model.names[0], answer.edition.revision, answer.edition.activity
            await asyncio.gather(
                *(self._peers.call(name, self._catch_up, *news) for name in gateways), return_exceptions=True
            )
        return answer

    async def _catch_up(self, name: str, revision: int, activity: str) -> None:
        model, deadline = find_model(self.models, name, ()), time.monotonic() + _NEWS_S
        while time.monotonic() < deadline:
            known = model.edition
            if known.revision > revision or (known.revision, known.activity) == (revision, activity):
                return
            await asyncio.sleep(_POLL_S)
