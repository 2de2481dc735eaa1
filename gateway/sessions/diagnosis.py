"""Whether a prompt got all that an earlier one left in the cache and, if it did not, why.

`type`, `reason` and the two counts are OpenAI's. The other fields are Greenroom's own.
"""

import msgspec

from greenroom.gateway.errors import Json
from greenroom.gateway.sessions.changes import Change, Names, changes, shared_digests
from greenroom.gateway.sessions.history import Remembered
from greenroom.transport.messages import Fingerprint

_decode = msgspec.msgpack.Decoder(Fingerprint).decode


def unavailable(cause: str) -> Json:
    return {"type": "unavailable", "cause": cause}


def diagnose(earlier: Remembered, current: Remembered, cached_tokens: int, names: Names) -> Json:
    old, new = _decode(earlier.fingerprint), _decode(current.fingerprint)
    size = new.block_size
    # Only whole blocks are cached, and a prompt's last token is always computed.
    reusable = old.num_tokens - old.num_tokens % old.block_size
    hoped = min(reusable, new.num_tokens - 1) // size * size
    if cached_tokens >= hoped:
        return {"type": "cache_hit"}
    # Nothing more is compared across salts, which must not learn of one another's prompts.
    if earlier.salt != current.salt:
        shared, found = 0, [Change("input_changed", "cache_salt")]
    elif earlier.model != current.model:
        shared, found = 0, [Change("model_changed", "model")]
    else:
        shared = shared_digests(old.blocks, new.blocks) * size
        found = changes(old, new, names) if shared < hoped else []
        if _only_goes_on(old, new, shared, found):
            hoped = min(hoped, shared)
    if cached_tokens >= hoped:
        return {"type": "cache_hit"}
    miss = {
        "cache_missed_tokens": hoped - cached_tokens,
        "comparison_reusable_tokens": reusable,
        "comparison_id": earlier.request_id,
        "comparison_age_s": round(max(0.0, current.at - earlier.at), 3),
        "evicted_tokens": max(0, min(shared, hoped) - cached_tokens),
    }
    if shared >= hoped:  # each of OpenAI's reasons says that something changed, and nothing did
        return unavailable("evicted") | miss
    first, *others = found or [Change("input_changed", _unchanged_culprit(new))]
    return {
        "type": "cache_miss",
        "reason": first.reason,
        "cause": "diverged",
        **miss,
        "diverged_at_token": shared,
        "param": first.param,
        **first.details,
        "also_changed": list(dict.fromkeys(each.param for each in others if each.param != first.param)),
    }


def _only_goes_on(old: Fingerprint, new: Fingerprint, shared: int, found: list[Change]) -> bool:
    """Adding to a prompt may rewrite its last few tokens, which is no fault of the client's."""
    is_unchanged = not found or new.instructions is None  # a raw prompt has no parts to tell by
    reaches_the_end = shared + old.block_size > old.num_tokens - old.open_tokens
    return is_unchanged and reaches_the_end and new.num_tokens > old.num_tokens


def _unchanged_culprit(new: Fingerprint) -> str:
    """With every part the same, the window has moved, or the template writes earlier turns anew."""
    return "chat_template" if new.switches["truncate_prompt_tokens"] is None else "truncate_prompt_tokens"
