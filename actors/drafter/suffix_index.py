"""Finds the earlier places where a text's latest tokens occurred."""

from collections.abc import Iterable

MAX_MATCH = 32
MAX_OCCURRENCES = 8  # the most recent ones, which bounds a look-up whatever the text
_BITS = 21  # of a token id in a key
_MASKS = [(1 << _BITS * length) - 1 for length in (4, 2, 1)]


class SuffixIndex:
    """Each run of 4, 2 and 1 tokens is chained to its previous occurrence.

    That costs three entries a token, where a counted suffix tree of depth 32 costs 32 updates.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.key = 0  # the last four tokens
        self._latest: list[dict[int, int]] = [{} for _ in _MASKS]
        self._previous: list[list[int]] = [[] for _ in _MASKS]

    def extend(self, token_ids: Iterable[int]) -> None:
        """A run is entered when the token after it arrives, so every occurrence has a continuation."""
        tokens, key = self.tokens, self.key
        (four, two, one), (before_four, before_two, before_one) = self._latest, self._previous
        mask_four, mask_two, mask_one = _MASKS
        for position, token in enumerate(token_ids, len(tokens)):
            before_four.append(four.get(key, 0))
            before_two.append(two.get(key & mask_two, 0))
            before_one.append(one.get(key & mask_one, 0))
            four[key] = two[key & mask_two] = one[key & mask_one] = position
            tokens.append(token)
            key = (key << _BITS | token + 1) & mask_four
        self.key = key

    def longest_matches(self, text: "SuffixIndex") -> tuple[int, list[int]]:
        """The length of the longest suffix of `text` found here, and the positions that follow it."""
        for mask, latest, previous in zip(_MASKS, self._latest, self._previous, strict=True):
            if position := latest.get(text.key & mask):
                positions = [position]
                while len(positions) < MAX_OCCURRENCES and (position := previous[position]):
                    positions.append(position)
                return self._keep_longest(positions, text.tokens)
        return 0, []

    def _keep_longest(self, positions: list[int], text: list[int]) -> tuple[int, list[int]]:
        tokens, length = self.tokens, 1
        while length < MAX_MATCH and length < len(text):
            wanted = text[-1 - length]
            longer = [p for p in positions if p > length and tokens[p - 1 - length] == wanted]
            if not longer:
                break
            positions, length = longer, length + 1
        return length, positions
