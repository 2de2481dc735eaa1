#!/usr/bin/env python3
"""Measures what each KV codec saves, and what it costs in quality.

The first half of each chunk is computed, exported, encoded, decoded and imported. The second half is
then scored, against a run whose blocks never left the cache. The times are one thread's, so set
OPENBLAS_NUM_THREADS=1, as the server does.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from greenroom.cli.evaluate import language_model, split_chunks, summarize
from greenroom.cli.flags import add_loading_arguments, add_model_argument, integer, worker_options
from greenroom.kv.codecs import CODECS, Codec, open_codec
from greenroom.spec.block_layout import PAGE_TOKENS, BlockLayout
from greenroom.spec.errors import SetupError
from greenroom.spec.text_files import read_text
from greenroom.workers.scoring import Scorer, score_chunk


class Verbatim:
    """The control: moving a block out and back must change nothing."""

    version = 0

    def __init__(self, layout: BlockLayout) -> None:
        self.size = layout.size

    def encode(self, block: bytes) -> bytes:
        return block

    def decode(self, data: bytes | memoryview, target: memoryview) -> None:
        target[:] = data


class Metered:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.version, self.size = codec.version, codec.size
        self.sizes: list[int] = []
        self.encode_s: list[float] = []
        self.decode_s: list[float] = []

    def encode(self, block: bytes) -> bytes:
        began = time.thread_time()
        data = self._codec.encode(block)
        self.encode_s.append(time.thread_time() - began)
        self.sizes.append(len(data))
        return data

    def decode(self, data: bytes | memoryview, target: memoryview) -> None:
        began = time.thread_time()
        self._codec.decode(data, target)
        self.decode_s.append(time.thread_time() - began)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--file", type=Path, required=True, help="the text to predict")
    add("--context", type=integer(2 * PAGE_TOKENS), default=512, help="tokens in a chunk (default: 512)")
    add("--chunks", type=integer(1), default=8, help="the most chunks to score (default: 8)")
    add_model_argument(parser)
    add_loading_arguments(parser)
    return parser.parse_args()


def main(arguments: argparse.Namespace) -> None:
    text, context = read_text(arguments.file).removesuffix("\n"), arguments.context
    checkpoint = language_model(arguments.model, arguments.revision)
    chunks = split_chunks(checkpoint, text, context)[: arguments.chunks]
    options = replace(worker_options(arguments), max_model_len=context, memory_share=0.5)
    model, base = (Scorer(checkpoint, options, context) for _ in range(2))
    layout = model.mover.block_layout
    codecs = {"none": Verbatim(layout), **{name: open_codec(name, layout) for name in CODECS}}

    print(f"{len(chunks)} chunks of {context} tokens; a {layout.dtype} cache; median CPU times for a block\n")
    print("| Codec | Bytes a token | Ratio | Perplexity | KL divergence | Same top token | Encode | Decode |")
    print("|---" * 8 + "|")
    for name, codec in codecs.items():
        model.codec = meter = Metered(codec)
        result = summarize([score_chunk(chunk, model, base) for chunk in chunks])
        size = statistics.mean(meter.sizes)
        cells = [
            name,
            f"{size / layout.block_size:,.0f}",
            f"{layout.size / size:.2f}",
            "{value:.3f}".format(**result["perplexity"]),
            "{value:.5f} +/- {error:.5f}".format(**result["kl_divergence"]),
            "{value:.1%}".format(**result["top_token_agreement"]),
            *(f"{statistics.median(times) * 1000:.1f} ms" for times in (meter.encode_s, meter.decode_s)),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except SetupError as error:
        sys.exit(str(error))
