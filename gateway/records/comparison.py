"""Whether a replay gave its record's answers, and if not, where they first differ and why."""

from collections.abc import Iterator, Sequence

from greenroom.spec.conducting import AUTO
from greenroom.spec.records import Answer, Difference, RequestRecord

_LISTS = ("prompt_logprobs", "token_ids", "logprobs")
_WHOLES = ("vector", "finish_reason", "text", "parts")
_OF_ENGINES = {"weights": "weights' digest", "weight_version": "weight version", "numerics": "numerics id"}
_EXEMPT_BACK_ENDS = ("reference", "transformers")


def first_difference(old: list[Answer], new: list[Answer]) -> Difference | None:
    """An answer that never ended is compared as far as it went."""
    if len(old) != len(new):
        return Difference(0, "answers", None, len(old), len(new))
    for index, (was, now) in enumerate(zip(old, new, strict=True)):
        found = [each for field in _LISTS if (each := _list_difference(index, field, was, now))]
        if found:  # the prompt comes first, and a token before its own log-probability
            return min(found, key=lambda each: (each.field != "prompt_logprobs", each.position))
        if not was.token_ids:  # an upstream gives none
            if not now.text.startswith(was.text):
                return Difference(index, "text", None, was.text, now.text)
            if not _spelled(now.parts).startswith(_spelled(was.parts)):
                return Difference(index, "parts", None, was.parts, now.parts)
        for field in _WHOLES if was.finish_reason else ():
            if getattr(was, field) != getattr(now, field):
                return Difference(index, field, None, getattr(was, field), getattr(now, field))
    return None


def _spelled(parts: list[tuple[str, str]]) -> str:
    return "".join(f"\0{kind}\0{text}" for kind, text in parts)


def _list_difference(index: int, field: str, was: Answer, now: Answer) -> Difference | None:
    old: Sequence[object] = getattr(was, field)
    new: Sequence[object] = getattr(now, field)
    if not was.finish_reason or (field == "logprobs" and not old):  # a virtual model gives none unasked
        new = new[: len(old)]
    if old == new:
        return None
    shorter = min(len(old), len(new))
    at = next((position for position in range(shorter) if old[position] != new[position]), shorter)
    return Difference(index, field, at, *(each[at] if at < len(each) else None for each in (old, new)))


def likely_causes(old: RequestRecord, new: RequestRecord) -> list[str]:
    return list(_causes(old, new)) or [
        "The weights, numerics and prompt are the same, so the record may have been edited, or the request "
        "was served with a lossy or inexact option, such as --kv-codec or a GPU without --exact."
    ]


def _causes(old: RequestRecord, new: RequestRecord) -> Iterator[str]:
    if isinstance(cache := old.remarks.get("semantic_cache"), dict) and cache.get("hit"):
        yield "The semantic cache gave the recorded answer, which was computed for an earlier request."
    elif not _of_attempts(old, "engine"):
        yield "An upstream or a collaboration gave the answer. The records of its calls may say more."
    if old.answered_by != new.answered_by:
        yield f"The model was {old.answered_by!r}, and is now {new.answered_by!r}."
    elif old.adapter != new.adapter and old.model != AUTO:
        yield f"Another adapter has been loaded under the name {new.model!r}."
    for field, subject in _OF_ENGINES.items():
        was, now = _of_attempts(old, field), _of_attempts(new, field)
        if was and now and was != now:
            before, after = (" and ".join(map(repr, each)) for each in (was, now))
            yield f"The {subject} was {before}, and is now {after}."
    if old.prompt_digest and new.prompt_digest and old.prompt_digest != new.prompt_digest:
        yield "The prompt became other tokens: the tokenizer or template has changed, or writes the date."
    for numerics in _of_attempts(new, "numerics"):
        if numerics.startswith(_EXEMPT_BACK_ENDS):
            yield f"The back end of {numerics!r} does not promise the same answer twice."


def _of_attempts(record: RequestRecord, field: str) -> list[str]:
    return sorted({getattr(attempt, field) for answer in record.answers for attempt in answer.attempts})
