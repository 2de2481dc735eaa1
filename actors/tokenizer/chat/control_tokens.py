"""Keeps a caller's text from becoming the tokens that structure a chat.

Before a template is rendered, each control token's text in the caller's strings is broken by a seam.
Those still whole afterwards are the template's own. They are renamed to secret aliases, the seams are
taken out, and a tokenizer that knows control tokens only by their aliases encodes the result.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Collection, Set
from functools import cached_property
from typing import Any

from greenroom.actors.tokenizer.chat.formats import MARKER
from greenroom.spec.vocabulary import Vocabulary

_SEAM = str(10**19 + secrets.randbelow(10**19))  # digits, which no filter of a template changes
_ALIAS = f"x{secrets.token_hex(12)}x"

_CUT_AT = re.compile(r"""(?:replace|split)\(\s*["'](.)""")  # the start of text that a template takes out


def without_seams(text: str) -> str:
    return text.replace(_SEAM, "")


class ControlTokens:
    def __init__(self, vocabulary: Vocabulary, template: str, markers: Set[str]) -> None:
        self._vocabulary = vocabulary

        def is_control(text: str, token: int) -> bool:
            # Not all are marked special. Others, such as runs of spaces and HTML tags, are ordinary text.
            is_used = text in template or text in markers or "|" in text or "\uff5c" in text
            return token in vocabulary.special_ids or (is_used and bool(MARKER.fullmatch(text)))

        added = vocabulary.added_ids.items()
        self._ids = {text: token for text, token in added if len(text) > 1 and is_control(text, token)}
        self._texts = {token: text for text, token in self._ids.items()}
        self._whole = re.compile(_any_of(self._ids) or "(?!)")
        self._first_character = re.compile(f"(?=({self._whole.pattern})).", re.DOTALL)
        self._starts = {
            text[:end] for text in self._ids if not text[0].isalnum() for end in range(1, len(text))
        }
        cuts = "".join(_CUT_AT.findall(template)).replace("\\", "\\\n\r\t")  # it may be an escape
        self._before_cut = re.compile(f"(?={_any_of(self._starts)}{_any_of(set(cuts))}).", re.DOTALL)
        self._may_be_cut = bool(cuts and self._starts)
        self._longest = max(map(len, self._ids), default=0)

    def shield(self, value: Any, spared: Set[str] = frozenset()) -> Any:
        """The JSON value, with seams in its strings and keys."""
        if isinstance(value, list):
            return [self.shield(each) for each in value]
        if isinstance(value, dict):
            return {self.shield(key): self.shield(each) for key, each in value.items()}
        if not isinstance(value, str):
            return value
        if self._whole.search(value):
            value = self._first_character.sub(lambda m: m[0] if m[1] in spared else m[0] + _SEAM, value)
        if self._may_be_cut:  # taking `/think` out of `<|im_/thinkend|>` would make a token
            kept = tuple(spared)
            value = self._before_cut.sub(
                lambda m: m[0] if m.string.startswith(kept, m.start()) else m[0] + _SEAM, value
            )
        # The template may trim this string and join it to another, which would complete a token.
        trimmed = value.rstrip()
        if any(
            trimmed[-length:] in self._starts for length in range(1, min(self._longest, len(trimmed) + 1))
        ):
            return trimmed + _SEAM + value[len(trimmed) :]
        return value

    def encode(self, rendered: str, add_special_tokens: bool) -> list[int]:
        frame = [entry.token_id for entry in self._vocabulary.frame(1, add_special_tokens)]
        body = self._encode(rendered)
        return [token for entry in frame for token in (body if entry is None else [entry])]

    def _encode(self, rendered: str) -> list[int]:
        if _SEAM not in rendered:
            token_ids = self._vocabulary.encode(rendered, False)
            # A normaliser can make a control token of text that did not look like one.
            if sum(map(self._texts.__contains__, token_ids)) <= len(self._whole.findall(rendered)):
                return token_ids
        aliased = without_seams(self._whole.sub(lambda found: self._aliases[self._ids[found[0]]], rendered))
        return self._encode_aliased(aliased)

    @cached_property
    def _aliases(self) -> dict[int, str]:
        return {token: f"{_ALIAS}{token}x" for token in self._texts}

    @cached_property
    def _encode_aliased(self) -> Callable[[str], list[int]]:
        return self._vocabulary.encoder_with_aliases(self._aliases)


def _any_of(words: Collection[str]) -> str:
    """A pattern for the longest of the words. It branches as a trie does, so their number costs no time."""
    groups = itertools.groupby(sorted(filter(None, words)), key=lambda word: word[0])
    branches = [re.escape(first) + _any_of([word[1:] for word in group]) for first, group in groups]
    if len(branches) > 1 or (branches and "" in words):
        return f"(?:{'|'.join(branches)}){'?' if '' in words else ''}"
    return "".join(branches)
