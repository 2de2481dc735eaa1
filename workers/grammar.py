"""Grammars, through llguidance: where a sequence stands in one, and which tokens would break it."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from greenroom.kernels.weights import Array
from greenroom.spec.sizes import ceil_div

_LONGEST_ERROR = 600


class GrammarError(Exception):
    def __init__(self, matcher_error: str) -> None:
        super().__init__(matcher_error.replace("<non-verbose/>", "").strip()[:_LONGEST_ERROR])


class Grammar:
    """Compiled, and at its start."""

    def __init__(self, tokenizer: LLTokenizer, vocab_size: int, source: str) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.matcher = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self.matcher.compute_bitmask()  # some faults show only here, and the first mask is the dearest
        if self.matcher.is_error():
            raise GrammarError(self.matcher.get_error())


class GrammarState:
    """One sequence's place in its grammar. Each step calls `masks`, and then `accept`."""

    def __init__(self, grammar: Grammar, generated: Sequence[int]) -> None:
        self._grammar = grammar
        self._eos_ids = frozenset(grammar.tokenizer.eos_tokens)
        self._generated = list(generated)
        self._ahead = 0  # guessed tokens that the matcher has consumed
        self._rewind()

    def masks(self, draft: Sequence[int]) -> Array:
        """A row for the next token, and one for the token after each guess."""
        matcher = self._matcher
        masks = np.full((1 + len(draft), ceil_div(self._grammar.tokenizer.vocab_size, 32)), -1, np.int32)
        address, row_bytes = masks.ctypes.data, masks.strides[0]
        matcher.unsafe_compute_mask_ptr(address, row_bytes)
        for row, guess in enumerate(draft):
            # A guess that the mask bars cannot be sampled, so the rows after it are never used.
            if matcher.is_error() or guess in self._eos_ids or not masks[row, guess >> 5] >> (guess & 31) & 1:
                break
            matcher.consume_token(guess)
            self._ahead += 1
            matcher.unsafe_compute_mask_ptr(address + (row + 1) * row_bytes, row_bytes)
        return np.ascontiguousarray(masks[:, : ceil_div(self._grammar.vocab_size, 32)])

    def accept(self, tokens: Sequence[int]) -> None:
        """Takes the guesses that were right, and the token after them. Raises if the grammar has failed."""
        wrong, self._ahead = self._ahead - (len(tokens) - 1), 0
        self._generated += tokens[:-1]
        if wrong > 0 and not self._matcher.rollback(wrong):
            self._rewind()  # it failed beyond a wrong guess, which is no fault of the answer's
        if self._eos_ids.isdisjoint(tokens):
            self._generated.append(tokens[-1])
            self._matcher.consume_token(tokens[-1])
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error())

    def forced(self) -> list[int]:
        tokens = self._matcher.compute_ff_tokens()
        return tokens if max(tokens, default=0) < self._grammar.vocab_size else []

    def _rewind(self) -> None:
        self._matcher = self._grammar.matcher.deep_copy()
        self._matcher.consume_tokens(self._generated)
