"""One request to a virtual model, with the means to call other models for it."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from greenroom.actors.conductor.conversation import Conversation
from greenroom.actors.conductor.reply import Reply
from greenroom.actors.conductor.subcalls import Listener, Subcalls
from greenroom.actors.conductor.upstream import Upstream
from greenroom.transport.messages import Conduct, Generate, Progress, Subcall


@dataclass
class Job:
    order: Conduct
    conversation: Conversation
    reply: Reply
    subcalls: Subcalls
    upstreams: Mapping[str, Upstream]
    is_irregular: bool = False  # a call failed, or a model changed under it, so it is not to be cached

    @property
    def request(self) -> Generate:
        return self.order.request

    async def call(self, model: str, request: Generate, role: str, listener: Listener) -> None:
        """To a served model or an upstream. Returns at its end, and cancelling this aborts it."""

        async def check(progress: Progress) -> None:
            self.is_irregular |= progress.is_last and progress.version != self.order.versions.get(model)
            await listener(progress)

        if upstream := self.upstreams.get(model):
            await upstream.run(request, listener)
        else:
            subcall = Subcall(self.request.request_id, model, request, role)
            await self.subcalls.run(self.order.gateway, subcall, check)

    async def relay(self, model: str) -> None:
        """Has one model answer the request as it is."""

        async def pass_on(progress: Progress) -> None:
            self.reply.adopt_remarks(progress.remarks)
            self.reply.usage = progress.usage
            await self.reply.write(progress.deltas, next(iter(progress.prompts or ()), None))

        request = replace(self.request, request_id=f"{self.request.request_id}.1")
        await self.call(model, request, "answer", pass_on)
