"""A chat's history, and one turn with the server."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from greenroom.cli.bench.client import FAILURES, ReplyError, open_session, read_chunks
from greenroom.cli.chat.screen import Screen
from greenroom.spec.errors import SetupError

Message = dict[str, str]


@dataclass(kw_only=True)
class Conversation:
    base_url: str
    headers: dict[str, str]
    model: str
    system_prompt: str | None
    extra_body: dict[str, Any]
    screen: Screen
    history: list[Message] = field(default_factory=list)

    def ask(self, text: str) -> None:
        """The history keeps what was shown of the answer, even after Ctrl-C. With none, it drops the turn."""
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        question = {"role": "user", "content": text}
        pieces: list[str] = []
        try:
            # Ctrl-C cancels the task, which closes the connection, which stops the server's work.
            asyncio.run(self._stream([*system, *self.history, question], pieces))
        except BrokenPipeError:
            raise  # from standard output, not from the server
        except ReplyError as error:
            raise SetupError(str(error)) from None
        except FAILURES as error:
            cause = f"The connection to {self.base_url} failed: {error}"
            raise SetupError(cause, "Check --url, and that the server is up.") from None
        finally:
            self.screen.end_line()
            if answer := "".join(pieces):
                self.history += [question, {"role": "assistant", "content": answer}]

    async def _stream(self, messages: list[Message], pieces: list[str]) -> None:
        fields = {"model": self.model} | self.extra_body | {"messages": messages, "stream": True}
        url = f"{self.base_url}/chat/completions"
        async with (
            open_session(self.headers, timeout=None) as session,
            session.post(url, json=fields, allow_redirects=False) as response,
        ):
            async for chunk in read_chunks(response):
                for choice in chunk.choices or ():
                    delta = choice.delta or {}
                    # A server may send the same reasoning under both names.
                    self.screen.reasoning(str(delta.get("reasoning") or delta.get("reasoning_content") or ""))
                    pieces.append(str(delta.get("content") or ""))
                    self.screen.answer(pieces[-1])
                    if choice.finish_reason == "length":
                        self.screen.note("(The answer reached the limit on tokens.)")
                # Buffered chunks are read without a pause, and a task is cancelled only at one.
                await asyncio.sleep(0)
