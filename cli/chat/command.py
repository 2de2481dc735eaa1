"""Chat with an OpenAI-compatible server in the terminal."""

import argparse
import os
import sys

from greenroom.cli.chat.screen import Screen, neutralised
from greenroom.cli.client_flags import base_url, json_object, key_headers
from greenroom.spec.errors import SetupError

USAGE = "[options]"

_KEY_VARIABLES = ("GREENROOM_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY")
_LISTING_TIMEOUT_S = 30
_BROKEN_PIPE = 141  # the status that a shell gives for SIGPIPE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", type=base_url, default="http://127.0.0.1:8000/v1", help="default: %(default)s")
    add("--model", "--model-name", metavar="NAME", help="default: the first that can generate")
    add("--api-key", metavar="KEY", help=f"default: the first that is set of {', '.join(_KEY_VARIABLES)}")
    add("--system-prompt", metavar="TEXT", help="a system message to put before the conversation")
    add("--extra-body", type=json_object, default={}, metavar="JSON", help="more fields for each request")
    add("-q", "--quick", metavar="MESSAGE", help="send one message, print the answer and exit")


def run(arguments: argparse.Namespace) -> None:
    try:
        _chat(arguments)
    except SetupError as error:  # it may quote the server
        raise SetupError(neutralised(str(error))) from None
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        sys.exit(_BROKEN_PIPE)


def _chat(arguments: argparse.Namespace) -> None:
    # Imported here, since every command loads this module for its flags.
    import asyncio

    from greenroom.cli.bench.client import first_model
    from greenroom.cli.chat.conversation import Conversation
    from greenroom.cli.chat.prompt import converse

    for name in sorted(arguments.extra_body.keys() & {"messages", "stream", "n"}):
        raise SetupError(
            f"--extra-body cannot set `{name}`.", "A chat streams one answer to its own messages."
        )
    message = _only_message(arguments.quick)
    headers = key_headers(arguments.api_key or next(filter(None, map(os.environ.get, _KEY_VARIABLES)), None))
    conversation = Conversation(
        base_url=arguments.url,
        headers=headers,
        model=arguments.model or asyncio.run(first_model(arguments.url, headers, _LISTING_TIMEOUT_S)),
        system_prompt=arguments.system_prompt,
        extra_body=arguments.extra_body,
        screen=Screen(),
    )
    if message is None:
        converse(conversation)
    else:
        conversation.ask(message)


def _only_message(quick: str | None) -> str | None:
    """None if there is a terminal to read messages from."""
    if quick is None and sys.stdin.isatty():
        return None
    message = sys.stdin.buffer.read().decode(errors="replace").removesuffix("\n") if quick is None else quick
    if not message.strip():
        raise SetupError(
            "The message is empty.", "Give one with --quick or a pipe, or run this in a terminal."
        )
    return message
