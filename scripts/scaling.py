#!/usr/bin/env python3
"""Measures decode against the memory's bandwidth, and how time and memory grow with the context.

.venv/bin/python scripts/scaling.py MODEL [the model flags of serve]
"""

import argparse
import statistics
import time
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil

from greenroom.cli.flags import add_loading_arguments, add_model_argument, worker_options
from greenroom.cli.hub import find_checkpoint
from greenroom.kernels.backend import SequenceState
from greenroom.kernels.cpu.memory import reserve
from greenroom.kv.sizing import kv_bytes_per_token
from greenroom.spec.machine import usable_cores
from greenroom.spec.options import BatchOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.workers.loading.sources import open_source
from greenroom.workers.startup import start_runner

PAIRS = 100
CONTEXTS = (800, 8000)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_argument(parser)
    add_loading_arguments(parser)
    arguments = parser.parse_args()
    checkpoint, options, batch = find_checkpoint(arguments.model), worker_options(arguments), BatchOptions()
    runner, cache = start_runner(checkpoint, options, batch)
    config, backend, run = checkpoint.config, runner.backend, runner.executor.run
    length = min(max(CONTEXTS), cache.max_model_len)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=length).tolist()
    blocks = array("i", range(-(-length // batch.block_size)))
    state = SequenceState(array("i", tokens), [blocks], backend.sampler(SamplingParams(top_k=40), 1))

    census = open_source(checkpoint).census()
    size = int(
        sum(
            n * backend.bytes_per_weight(options.quantization or options.dtype or f)
            for f, n in census.items()
        )
    )
    threads = options.threads or usable_cores()
    memory = reserve(size)
    memory[:] = 1
    with ThreadPoolExecutor(threads) as pool:
        shares = np.array_split(memory, threads)
        pairs = [
            (seconds(lambda: run([(state, 0, 1, 1)])), seconds(lambda: list(pool.map(np.max, shares))))
            for _ in range(PAIRS)
        ]
    decode, read = (size / statistics.median(times) / 1e9 for times in zip(*pairs, strict=True))
    low, share, high = statistics.quantiles(plain / step for step, plain in pairs)
    print(f"decode reads {decode:.1f} GB/s, and a plain loop {read:.1f} GB/s")
    print(f"share of the bandwidth: {share:.0%} (quartiles {low:.0%} and {high:.0%} over {PAIRS} pairs)")

    process, chunk = psutil.Process(), batch.max_num_batched_tokens
    resident = process.memory_info().rss
    token_bytes = kv_bytes_per_token(config, cache.dtype)
    body = sum(census.values()) - config.vocab_size * config.hidden_size * (2 - config.tie_word_embeddings)
    per_key = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    for context in (min(wanted, length) for wanted in CONTEXTS):
        spans = [(state, start, min(chunk, context - start), 0) for start in range(0, context, chunk)]
        prefill_s = sum(seconds(partial(run, [span])) for span in spans)
        step_s = statistics.median(seconds(partial(run, [(state, context - 1, 1, 1)])) for _ in range(30))
        products = context * (body + per_key * context / 2)
        print(
            f"{context} tokens: prefill {prefill_s:.2f} s for {products / 1e9:,.0f} G multiply-adds; "
            f"decode {1000 * step_s:.1f} ms for {(size + context * token_bytes) / 1e6:.0f} MB read; "
            f"{(process.memory_info().rss - resident) / 1e6:.0f} MB more resident "
            f"for {context * token_bytes / 1e6:.0f} MB of KV"
        )


if __name__ == "__main__":
    main()
