"""The answer to one request, on its way to the gateway."""

import asyncio
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from greenroom.actors.conductor.conversation import Json
from greenroom.transport.messages import Admitted, Delta, EncodedPrompt, Generate, Progress, Usage


class Reply:
    def __init__(self, request: Generate, send: Callable[[object], None]) -> None:
        self.remarks: Json = {}  # as they stand at the first write and at the last
        self.usage = Usage()  # as it stands at each write, which may have waited while calls went on
        self.on_write: Callable[[Progress], None] | None = None
        self.may_write = asyncio.Event()  # clear while the client reads slowly
        self.may_write.set()
        self._id = request.request_id
        self._send = send
        self._num_open = request.n
        self._begun: set[int] = set()
        self._is_accepted = False

    def adopt_remarks(self, remarks: bytes | None) -> None:
        """Those of the call that gives the answer, such as its weights' version."""
        if remarks:
            self.remarks |= {k: v for k, v in msgspec.json.decode(remarks).items() if k != "routing"}

    async def write(self, deltas: list[Delta], prompt: EncodedPrompt | None = None) -> None:
        """The first accepts the request, with its `prompt`. The one that ends the last choice ends it."""
        await self.may_write.wait()
        self._num_open -= sum(delta.finish_reason is not None for delta in deltas)
        is_first, is_last, self._is_accepted = not self._is_accepted, not self._num_open, True
        prompt = replace(prompt or EncodedPrompt(0, None, None), num_tokens=self.usage.prompt_tokens)
        progress = Progress(
            self._id,
            list(map(self._own, deltas)),
            self.usage,
            [prompt] if is_first else None,
            msgspec.json.encode(self.remarks) if is_first or is_last else None,
            is_last,
        )
        if self.on_write:
            self.on_write(progress)
        self._send(progress)

    def _own(self, delta: Delta) -> Delta:
        """The gateway counts on an admission with each choice's first delta, and with no other."""
        admitted = None if delta.index in self._begun else delta.admitted or Admitted(0, 0.0)
        self._begun.add(delta.index)
        return replace(delta, request_id=self._id, admitted=admitted)
