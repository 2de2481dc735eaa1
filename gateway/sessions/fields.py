"""The `prompt_cache_*` fields. Clients send them to any provider, so an unreadable value counts as absent."""

import re
from typing import Annotated, Any

from blake3 import blake3
from msgspec import Meta

from greenroom.transport.messages import Session

MAX_TTL_S = 24 * 3600.0
LONGEST_KEY = 64  # a digest is longer, so no key that is kept as it is can pass for one
_DURATION = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)([smhd])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}

CacheKey = Annotated[
    Any, Meta(description="A string that names a session, whose cached prompt is kept between its requests.")
]
CacheRetention = Annotated[
    Any,
    Meta(description="A session's time to live, such as `24h`, unless `prompt_cache_options` has a `ttl`."),
]
LooseCacheOptions = Annotated[
    Any,
    Meta(
        description="An object with `ttl` (such as `90s`, `30m` or `12h`), `prewarm` and, "
        "except on /v1/messages, `diagnose`. Anything else is ignored."
    ),
]


def session_of(key: object, retention: object, options: object) -> Session | None:
    if not (isinstance(key, str) and key):
        return None
    if len(key) > LONGEST_KEY:
        key = f"blake3:{blake3(key.encode()).hexdigest()}"
    ttl_s = _seconds(options.get("ttl")) if isinstance(options, dict) else None
    return Session(key, _seconds(retention) if ttl_s is None else ttl_s)


def asks_to(action: str, options: object) -> bool:
    return isinstance(options, dict) and options.get(action) is True


def _seconds(duration: object) -> float | None:
    if isinstance(duration, str) and (found := _DURATION.fullmatch(duration)):
        return min(float(found[1]) * _SECONDS[found[2]], MAX_TTL_S)
    return None
