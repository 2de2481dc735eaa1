"""The flags of the commands that talk to a server."""

import argparse
import json
from typing import Any
from urllib.parse import urlsplit

from greenroom.spec.errors import SetupError


def base_url(text: str) -> str:
    try:
        parts = urlsplit(text)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.query or parts.fragment or "@" in parts.netloc:
        raise argparse.ArgumentTypeError("give it as http://HOST:PORT/v1, with no query or password")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object, such as '{{\"top_k\": 40}}'")
    return value


def key_headers(api_key: str | None) -> dict[str, str]:
    if api_key and not api_key.isprintable():
        raise SetupError("--api-key holds a line break or another control character.", "Copy it again.")
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}
