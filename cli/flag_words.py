"""Turns the server's parsed flags back into words, for a process on another machine."""

import argparse
from collections.abc import Collection

from greenroom.cli.flags import add_model_argument, flag_name
from greenroom.cli.gateway_flags import add_gateway_arguments
from greenroom.cli.served_models import add_served_model_arguments

KEY_FLAGS = ("api_key", "api_key_file", "admin_key")


def flag_words(arguments: argparse.Namespace, but: Collection[str] = ()) -> list[str]:
    """MODEL, and each flag of a model or the gateway that differs from its default. Never a key."""
    parser = argparse.ArgumentParser()
    add_model_argument(parser, optional=True)
    add_served_model_arguments(parser)
    add_gateway_arguments(parser)
    words = []
    for key, default in vars(parser.parse_args([])).items():
        value, flag = getattr(arguments, key), flag_name(key)
        if value == default or key in but or key in KEY_FLAGS:
            continue
        if key == "model":
            words.append(value)
        elif isinstance(value, bool):
            words.append(flag if value else flag_name(f"no_{key}"))
        elif isinstance(value, list) and len(value) > 1:
            words += [flag, *value]
        else:  # with the sign, a value may start with a dash
            words.append(f"{flag}={value[0] if isinstance(value, list) else value}")
    return words
