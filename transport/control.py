"""What a `ControlRequest` does to a request that is served by a task."""

import asyncio

from greenroom.transport.messages import Action


def obey(action: Action, task: "asyncio.Task[None]", may_go_on: asyncio.Event) -> None:
    if action == "abort":
        task.cancel()
    elif action == "hold":
        may_go_on.clear()
    else:
        may_go_on.set()
