"""One layer of each kind of sparse attention over random tables, and a way to run sequences through it."""

import random
from array import array

import numpy as np

from greenroom.kernels.backend import Capacity, SequenceState
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.sparse_ops import Indexer, Selecting
from greenroom.kernels.weights import Dense
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.sparsity import QUEST_RUN, ROCKET_RUN, bounds_store, index_store

VOCABULARY = 30


def run_layer(backend, method, setting, sequences, heads=4, kv_heads=2, dim=16, sinks=False, **capacity):
    """A sequence is (prompt length, counts): one count for each step, of which a negative one goes back.

    Returns each sequence's outputs by position, and the executor.
    """
    rng, layer = np.random.default_rng(0), AttentionLayer(0, heads, kv_heads, dim, dim**-0.5)
    widths = (heads * dim, kv_heads * dim, kv_heads * dim, kv_heads * dim, dim)
    tables = [
        backend.matrix(Dense("float32", rng.normal(0, 1.5, (VOCABULARY, n)).astype("f"))) for n in widths
    ]
    frequencies = (1000 ** -(np.arange(dim // 2) / dim)).astype(np.float32)
    sink = backend.vector(np.linspace(-3, 8, heads, dtype=np.float32)) if sinks else None
    run = {"quest": QUEST_RUN, "rocketkv": ROCKET_RUN}.get(method, 2)

    def forward(ops):
        q, k, v, index_q, index_k = map(ops.embed, tables)
        common = (q, k, v, ops.rotation(frequencies, 1.0), layer)
        if method == "dense":
            return ops.attention(*common, sink)
        if method == "indexed":
            return ops.sparse.indexed_attention(
                *common, index_q, index_k, Indexer(index_store(0, dim), *setting)
            )
        if method == "skip-softmax":
            return ops.sparse.skipping_attention(*common, sink, setting)
        bounds = bounds_store(layer.store, run, capacity.get("kv_dtype", "float32"))
        return ops.sparse.selecting_attention(*common, sink, Selecting(bounds, setting, method == "rocketkv"))

    steps = list(zip(*(counts for _, counts in sequences), strict=True))
    longest = max(max(np.cumsum(counts)) for _, counts in sequences).item()
    each = -(-longest // (16 * run))
    limits = {"max_length": longest, "max_sequences": len(sequences), "block_size": 16 * run} | capacity
    rows = max(sum(map(abs, step)) for step in steps)
    executor = backend.compile(forward, Capacity(rows + 3, 1, each * len(sequences), **limits))
    blocks = random.Random(0).sample(range(each * len(sequences)), each * len(sequences))
    states = [
        SequenceState(
            array("i", random.Random(slot).choices(range(VOCABULARY), k=longest)),
            [array("i", blocks[slot * each :][:each])],
            backend.sampler(SamplingParams(), prompt_length),
            slot=slot,
        )
        for slot, (prompt_length, _) in enumerate(sequences)
    ]
    outputs = [[] for _ in states]
    for step in steps:
        own = [
            (state, done, count) for state, done, count in zip(states, outputs, step, strict=True) if count
        ]
        for state, done, count in own:
            if count < 0:  # those were wrong guesses
                del done[count:]
                for position in range(len(done), len(done) - count):
                    state.tokens[position] = (state.tokens[position] + 1) % VOCABULARY
        if own := [each for each in own if each[2] > 0]:
            executor.run([(state, len(done), count, 0) for state, done, count in own])
            rows = iter(executor.logits(sum(count for *_, count in own)).copy())
            for _, done, count in own:
                done += [next(rows) for _ in range(count)]
    return np.concatenate(outputs), executor
