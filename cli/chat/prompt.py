"""The interactive loop: a line is a message or a command."""

import contextlib
import re

from greenroom.cli.chat.conversation import Conversation
from greenroom.spec.errors import SetupError

_HELP = "/clear forgets the conversation. /exit or Ctrl-D leaves. Ctrl-C stops an answer."


def converse(conversation: Conversation) -> None:
    with contextlib.suppress(ImportError):  # some builds of Python lack it
        import readline  # noqa: F401 (the import gives `input` line editing and recall)
    screen = conversation.screen
    screen.note(f"Chatting with {conversation.model}. {_HELP}")
    while True:
        try:
            line = input("> ")
            match line.strip():
                case "":
                    pass
                case "/exit":
                    return
                case "/clear":
                    conversation.history.clear()
                    screen.note("The conversation is forgotten.")
                case word if re.fullmatch(r"/\w+", word):
                    screen.note(f"{word} is not a command. {_HELP}")
                case _:
                    conversation.ask(line)
        except SetupError as error:
            screen.note(f"error: {error}")
        except KeyboardInterrupt:
            screen.note("")
        except EOFError:
            screen.note("")
            return
