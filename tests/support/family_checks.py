"""What must hold for every family: it matches transformers, and no way of serving it changes a bit."""

import random

import numpy as np

from greenroom.kernels.cpu.backend import CpuBackend, instruction_sets
from greenroom.spec.cache_shape import shape_cache
from greenroom.spec.options import BatchOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Submit
from support.checkpoints import VOCAB_SIZE
from support.engine import Engine, oracle_logits

TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=300)  # more than one attention segment
ALONE = BatchOptions(max_num_seqs=1, max_num_batched_tokens=1024, enable_prefix_caching=False)


def requests(seed, count=10, longest=640, vocab_size=VOCAB_SIZE, new_tokens=40):
    rng = random.Random(seed)
    stem = rng.choices(range(vocab_size), k=longest)
    return [
        Submit(
            id,
            stem[: rng.randint(1, longest)] + rng.choices(range(vocab_size), k=rng.randint(0, 20)),
            SamplingParams(
                seed=rng.getrandbits(64),
                temperature=rng.choice([0, 0.7, 1.3]),
                top_k=rng.choice([0, 20]),
                top_p=rng.choice([1.0, 0.9]),
                repetition_penalty=rng.choice([1.0, 1.2]),
                frequency_penalty=rng.choice([0.0, 0.5]),
                logprobs=3,
                prompt_logprobs=rng.choice([None, None, None, 1]),
            ),
            max_tokens=rng.randint(new_tokens // 2, new_tokens),
            priority=rng.randint(0, 1),
        )
        for id in range(count)
    ]


def check_logits(folder, model, tokens=TOKENS, tolerance=1e-3):
    """At every position: in whole prefill, in odd chunks and in decode."""
    expected = oracle_logits(model, tokens)
    whole = BatchOptions(max_num_batched_tokens=len(tokens), max_num_seqs=len(tokens))
    for backend, chunk in (("cpu", len(tokens)), ("cpu", 37), ("cpu", 1), ("reference", 37)):
        logits = Engine(folder, whole, backend=backend, kv_cache_dtype="float32").logits(tokens, chunk)
        assert np.abs(logits - expected).max() < tolerance, (backend, chunk)


def check_promise(folder, longest=400, **options):
    """Batching, chunks, threads, prefix hits, speculation, preemption and the instruction set."""
    rng, submits = random.Random(0), requests(0, count=8, longest=longest)
    plain = Engine(folder, ALONE, threads=1, **options)
    expected = plain.generate(submits)

    engine = Engine(folder, BatchOptions(max_num_batched_tokens=33), threads=2, **options)
    assert engine.generate(submits) == expected
    assert engine.generate(submits[::-1]) == expected
    assert engine.scheduler.take_stats().prefix_hits > 0

    def guess(id, generated):
        return expected[id][0][generated:][: rng.randint(0, 12)] + [5] * rng.randint(0, 3)

    engine = Engine(folder, threads=1, **options)
    assert engine.generate(submits, guess) == expected
    stats = engine.scheduler.take_stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens

    backends = [CpuBackend(1, isa) for isa in instruction_sets()]
    for other in (each for each in backends[1:] if each.numerics == backends[0].numerics):
        assert Engine(folder, None, other, **options).generate(submits) == expected, other.description

    shape = shape_cache(plain.checkpoint.config.cache_stores, ALONE.block_size, plain.cache.dtype)
    growing = requests(7, count=4, longest=10, new_tokens=4 * shape.block_size + 40)
    room = shape.blocks_for(max(len(each.token_ids) + each.max_tokens for each in growing)) + 1
    room += shape.blocks_for(1)
    engine = Engine(folder, threads=1, kv_cache_bytes=room * shape.block_bytes, **options)
    assert engine.generate(growing) == plain.generate(growing)
    assert engine.scheduler.take_stats().preemptions > 0
