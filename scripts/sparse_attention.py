#!/usr/bin/env python3
"""Measures each method of --sparse-attention against dense attention, on one long context.

The context is the file's beginning, with a few secret numbers planted in it. Its true continuation is
decoded token by token, for the speed and the KL divergence. Each number is then asked for: first at the
prompt's end, and then, as a second question, after the answer to another.

Quest and RocketKV leave the same KV of a prompt at any budget, so each computes the context once.
"""

import argparse
import logging
import random
import sys
import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from tokenizers import Tokenizer

from greenroom.cli.evaluate import language_model
from greenroom.cli.flags import add_loading_arguments, add_model_argument, integer, number, worker_options
from greenroom.kernels.backend import BlockMover
from greenroom.kernels.weights import Array
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.options import SPARSE_METHODS, BatchOptions, WorkerOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.sizes import ceil_div
from greenroom.spec.sparsity import VOTERS
from greenroom.spec.text_files import read_text
from greenroom.spec.vocabulary import load_vocabulary
from greenroom.workers.lone_sequence import LoneSequence
from greenroom.workers.startup import start_runner

OWNERS = ("falcon", "violin", "glacier", "lantern", "orchard", "compass", "harbor", "meadow")
ANSWER_TOKENS = 7
QUESTION_ROOM = 96  # tokens, for two questions and their answers
COLUMNS = (
    *("Method", "Prefill, tokens/s", "Decode, tokens/s", "Values read", "KL divergence"),
    *("Same top token", "Needles", "As a second question"),
)


@dataclass(frozen=True)
class Needle:
    number: str
    question: list[int]


class Haystack:
    def __init__(self, checkpoint: Checkpoint, text: str, tokens: int, scored: int, needles: int) -> None:
        self.tokenizer = Tokenizer.from_str(load_vocabulary(Path(checkpoint.path)).to_json())
        rng = random.Random(0)
        own = self.tokenizer.encode(text[: 20 * (tokens + scored)]).ids
        self.needles = []
        for index, owner in enumerate(OWNERS[:needles]):
            number, lead = str(rng.randrange(10_000, 100_000)), f"The secret number of the {owner} is"
            place = tokens * (2 * index + 1) // (2 * needles + 1)
            own[place:place] = self._encode(f"\n{lead} {number}.\n")
            question = f"\n\nQuestion: What is the secret number of the {owner}?\nAnswer: {lead}"
            self.needles.append(Needle(number, self._encode(question)))
        if len(own) < tokens + scored:
            raise SetupError(f"The text has fewer than {tokens + scored} tokens.", "Lower --tokens.")
        self.context, self.continuation = own[:tokens], own[tokens : tokens + scored]

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)


class Reader:
    """A model under one method, with one sequence that always begins with the context."""

    def __init__(self, checkpoint: Checkpoint, options: WorkerOptions, context: list[int]) -> None:
        self._runner, self._cache = start_runner(checkpoint, options, BatchOptions(max_num_seqs=1))
        self._executor, self._context, length = self._runner.executor, context, self._cache.max_model_len
        if not isinstance(self._executor, BlockMover) or self._cache.tails.lengths:
            raise SetupError("This needs the cpu or triton back end, and a model that keeps all its KV.")
        self._mover: BlockMover = self._executor
        self._blocks = list(range(ceil_div(len(context), self._cache.block_size)))
        self._sequence = LoneSequence(self._runner, self._cache, context + [0] * (length - len(context)))
        self._end = 0

    def prefill(self) -> float:
        """Tokens a second."""
        began = time.perf_counter()
        self._feed(self._context)
        return len(self._context) / (time.perf_counter() - began)

    def export_context(self) -> list[Array]:
        contents = list(np.empty((len(self._blocks), self._mover.block_layout.size), np.uint8))
        if finish := self._mover.export_blocks(self._blocks, contents):
            finish()
        return contents

    def import_context(self, contents: list[Array]) -> None:
        self._mover.import_blocks(self._blocks, contents)

    def decode(self, continuation: list[int]) -> tuple[Array, float, float | None]:
        """Each step's log-probabilities, tokens a second, and the share of values that sparse layers read."""
        self._prompt([])
        reads = getattr(self._executor, "sparse_reads", lambda: (0, 0))
        before, rows, seconds = reads(), [], []
        for token in continuation:
            began = time.perf_counter()
            self._feed([token])
            seconds.append(time.perf_counter() - began)
            rows.append(self._executor.logits(1)[0].astype(np.float64))
        visible, read = np.subtract(reads(), before)
        logits = np.stack(rows) - np.max(rows, axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return logits, 1 / float(np.median(seconds)), read / visible if visible else None

    def answers(self, first: Needle, second: Needle) -> Iterator[list[int]]:
        yield self._answer(self._prompt(first.question))
        yield self._answer(self._feed(second.question))

    def _prompt(self, ending: list[int]) -> int:
        """RocketKV's voters are computed again, as they are after a prefix hit."""
        self._end, length = len(self._context) - VOTERS, len(self._context) + len(ending)
        self._sequence.state.sampler = self._runner.backend.sampler(SamplingParams(temperature=0), length)
        return self._feed(self._context[self._end :] + ending)

    def _answer(self, token: int) -> list[int]:
        answer = []
        for _ in range(ANSWER_TOKENS):
            answer.append(token)
            token = self._feed([token])
        return answer

    def _feed(self, tokens: list[int]) -> int:
        """Returns the token that follows them."""
        start, self._end = self._end, self._end + len(tokens)
        self._sequence.state.tokens[start : self._end] = array("i", tokens)
        *earlier, last = self._sequence.spans(start, self._end, self._cache.default_step_tokens, False)
        for span in earlier:
            self._executor.run([span])
        return self._executor.run([(*last[:3], 1)])[0][0]


def variants(arguments: argparse.Namespace, base: WorkerOptions) -> Iterator[tuple[str, WorkerOptions]]:
    yield "dense", replace(base, hisparse_bytes=None)
    for method in arguments.methods:
        own = replace(base, sparse_attention=method)
        if method == "skip-softmax":
            for threshold in arguments.thresholds:
                yield f"{method} {threshold:g}", replace(own, sparse_threshold=threshold, hisparse_bytes=None)
        else:
            yield from ((f"{method} {each}", replace(own, sparse_budget=each)) for each in arguments.budgets)
            yield f"{method}, full budget", replace(own, sparse_budget=base.max_model_len)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--file", type=Path, required=True, help="the text")
    add("--tokens", type=integer(256), default=8000, help="in the context (default: 8000)")
    add("--scored", type=integer(1), default=96, help="tokens to decode (default: 96)")
    add("--needles", type=integer(2, len(OWNERS)), default=6, help="numbers to plant (default: 6)")
    add("--methods", nargs="+", choices=SPARSE_METHODS, default=SPARSE_METHODS, help="default: all")
    add("--budgets", nargs="+", type=integer(64, step=16), default=[1024, 256], help="default: 1024 256")
    factor = number(lambda value: value >= 0, "from 0 up")
    add("--thresholds", nargs="+", type=factor, default=[1, 10], help="each takes a prefill (default: 1 10)")
    add_model_argument(parser)
    add_loading_arguments(parser)
    return parser.parse_args()


def main(arguments: argparse.Namespace) -> None:
    if arguments.sparse_attention:
        raise SetupError("This compares several methods.", "Use --methods, --budgets and --thresholds.")
    logging.disable(logging.WARNING)  # that the methods are lossy
    checkpoint = language_model(arguments.model, arguments.revision)
    hay = Haystack(
        checkpoint, read_text(arguments.file), arguments.tokens, arguments.scored, arguments.needles
    )
    length = arguments.tokens + max(arguments.scored, QUESTION_ROOM)
    base = replace(worker_options(arguments), max_model_len=length)
    print(f"A context of {arguments.tokens:,} tokens; {arguments.scored} tokens decoded\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")

    dense, computed_by, prefill = None, None, 0.0
    contents: list[Array] = []
    for name, options in variants(arguments, base):
        reader = Reader(checkpoint, options, hay.context)
        if options.sparse_budget and options.sparse_attention == computed_by:
            reader.import_context(contents)
        else:
            prefill, computed_by, contents = (
                reader.prefill(),
                options.sparse_attention,
                reader.export_context(),
            )
        rows, speed, share = reader.decode(hay.continuation)
        dense = rows if dense is None else dense
        divergence = np.einsum("ij,ij->i", np.exp(dense), dense - rows)
        found = [0, 0]
        for pair in zip(hay.needles, hay.needles[1:] + hay.needles[:1], strict=True):
            for turn, answer in enumerate(reader.answers(*pair)):
                found[turn] += pair[turn].number in hay.tokenizer.decode(answer)
        error = divergence.std() / np.sqrt(len(divergence))
        cells = [
            *(name, f"{prefill:,.0f}", f"{speed:.1f}", "" if share is None else f"{share:.1%}"),
            "0, the same bits" if np.array_equal(rows, dense) else f"{divergence.mean():.4f} +/- {error:.4f}",
            f"{np.mean(rows.argmax(1) == dense.argmax(1)):.1%}",
            *(f"{count} of {len(hay.needles)}" for count in found),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        del reader  # before the next is loaded


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except SetupError as error:
        sys.exit(str(error))
