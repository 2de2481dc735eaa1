"""What is measured of a request. A value is kept apart from its test, so a record can meet new thresholds."""

import functools
import re
from collections.abc import Mapping

from greenroom.actors.conductor.conversation import Conversation
from greenroom.spec.auto import AnySignal, AutoSpec, Keywords, Language, Length, Similarity, Tenants, Tools
from greenroom.spec.languages import guess_language

Value = int | float | str | None  # None if the encoder failed
_SEARCHED_CHARACTERS = 2000  # at each end of a question, since streams wait while it is searched
_UNSPACED = "\u0e00-\u0eff\u3040-\u9fff\uac00-\ud7af"  # scripts in which a word may touch the next
_LETTER = rf"[^\W{_UNSPACED}]"


def measure_all(auto: AutoSpec, conversation: Conversation, tenant: str) -> dict[str, Value]:
    """Every signal but the similarities, which need the encoder."""
    plain = {name: signal for name, signal in auto.signals.items() if not isinstance(signal, Similarity)}
    return {name: _measure(signal, conversation, tenant) for name, signal in plain.items()}


def _measure(signal: AnySignal, conversation: Conversation, tenant: str) -> Value:
    match signal:
        case Keywords():
            return _count_keywords(signal, conversation.question)
        case Length():
            return sum(len(message["content"]) for message in conversation.turn)
        case Language():
            return guess_language(conversation.question)
        case Tools():
            return sum(signal.names is None or name in signal.names for name in conversation.tools)
        case Tenants():
            return tenant
    raise AssertionError(signal)


def _count_keywords(signal: Keywords, text: str) -> int:
    if len(text) > 2 * _SEARCHED_CHARACTERS:
        text = f"{text[:_SEARCHED_CHARACTERS]} … {text[-_SEARCHED_CHARACTERS:]}"
    fold = str if signal.case_sensitive else str.casefold
    text = fold(" ".join(text.split()))
    words = {fold(" ".join(word.split())) for word in signal.keywords}
    return sum(word in text and bool(_as_whole_word(word).search(text)) for word in words)


@functools.cache  # the keywords are the operator's, so they are few
def _as_whole_word(word: str) -> re.Pattern[str]:
    """Only an end that is a letter needs a boundary, so "c++" and "```" are found."""
    before = f"(?<!{_LETTER})" if re.match(_LETTER, word[0]) else ""
    after = f"(?!{_LETTER})" if re.match(_LETTER, word[-1]) else ""
    return re.compile(before + re.escape(word) + after)


def holds(auto: AutoSpec, values: Mapping[str, Value], name: str) -> bool | None:
    """None if it has not been measured. One that could not be measured does not hold."""
    if name not in values:
        return None
    match auto.signals[name], values[name]:
        case Keywords() as signal, int(count):
            return count >= signal.min_matches
        case Length() as signal, int(length):
            return (signal.min_characters or 0) <= length <= (signal.max_characters or length)
        case Language() as signal, str(code):
            return code in signal.languages
        case Tools(), int(count):
            return count > 0
        case Tenants() as signal, str(tenant):
            return tenant in signal.tenants
        case Similarity() as signal, float(value):
            rivals = [values.get(rival) for rival in signal.beats]
            if value < signal.threshold or any(isinstance(each, float) and each >= value for each in rivals):
                return False
            return True if values.keys() >= set(signal.beats) else None
    return False
