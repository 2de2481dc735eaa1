"""Whole models under the real scheduler: against transformers, the reference back end, and themselves."""

import json
import random

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from greenroom.kv.sizing import kv_bytes_per_token
from greenroom.spec.checkpoint import read_checkpoint
from greenroom.spec.options import BatchOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Submit
from support.checkpoints import EOS, VOCAB_SIZE, write_checkpoint
from support.devices import CARD, triton_backend
from support.engine import Engine, oracle_logits

SMALL = BatchOptions(max_num_seqs=5, max_num_batched_tokens=40)
ALONE = BatchOptions(max_num_seqs=1, max_num_batched_tokens=64, enable_prefix_caching=False)
ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 1}


def engine(folder, batch=SMALL, exact=False, graphs=True, **options):
    return Engine(folder, batch, triton_backend(exact, graphs), **{"kv_cache_bytes": 1 << 20} | options)


def requests(seed, count=5, new_tokens=8):
    rng = random.Random(seed)
    stem = rng.choices(range(3, VOCAB_SIZE), k=45)
    return [
        Submit(
            id,
            stem[: rng.randint(10, 45)] + rng.choices(range(3, VOCAB_SIZE), k=rng.randint(0, 3)),
            SamplingParams(
                seed=rng.getrandbits(64),
                temperature=[0, 0.7, 1.3][id % 3],
                top_k=rng.choice([0, 20]),
                top_p=rng.choice([1.0, 0.9]),
                repetition_penalty=rng.choice([1.0, 1.2]),
                frequency_penalty=rng.choice([0.0, 0.5]),
                logprobs=1 if id % 2 else None,
                prompt_logprobs=0 if id == 3 else None,
                stop_token_ids=tuple(range(100)) if id == 1 else (),
            ),
            max_tokens=rng.randint(new_tokens // 2, new_tokens),
            priority=rng.randint(0, 1),
        )
        for id in range(count)
    ]


def guesser(expected):
    """Some right guesses, and then perhaps a wrong one."""
    rng = random.Random(0)
    return lambda id, generated: expected[id][0][generated:][: rng.randint(0, 4)] + [5] * rng.randint(0, 1)


def tokens_of(results):
    return {id: own[0] for id, own in results.items()}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("small"), **ONE_LAYER)
    return folder


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"hidden_size": 60, "intermediate_size": 77, "num_key_value_heads": 6}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("qwen3", {}),
        ("granitemoe", {}),
        ("qwen3_moe", {"mlp_only_layers": [0]}),
    ],
    ids=["llama", "odd-sizes", "qwen2-window", "qwen3", "granitemoe", "qwen3_moe"],
)
def test_logits_match_transformers(family, overrides, tmp_path):
    tokens = random.Random(0).choices(range(VOCAB_SIZE), k=23)
    expected = oracle_logits(write_checkpoint(tmp_path, family, **overrides), tokens)
    assert np.abs(engine(tmp_path).logits(tokens, 11) - expected).max() < 1e-3


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "float16"}, 0.005),
        ({"dtype": "bfloat16"}, 0.05),
        ({"quantization": "q8_0"}, 0.05),
        ({"quantization": "q4_0", "dtype": "float16"}, 0.005),
        ({"kv_cache_dtype": "fp8"}, 0.002),
    ],
    ids=str,
)
def test_narrow_formats_agree_with_the_reference(small, options, tolerance):
    tokens = list(range(3, 23))
    ours, expected = engine(small, **options), Engine(small, backend="reference", **options).logits(tokens)
    assert np.abs(ours.logits(tokens) - expected).mean() < tolerance * expected.std()
    assert ours.cache.model_key != engine(small).cache.model_key


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "eager"])
def test_overlapped_steps_give_the_reference_answers(small, graphs):
    submits, ours = requests(0), engine(small, graphs=graphs)
    results, expected = ours.generate(submits), Engine(small, backend="reference").generate(submits)
    assert tokens_of(results) == tokens_of(expected)
    for own, other in zip(results.values(), expected.values(), strict=True):
        logprobs = [[score.logprob for score in each[1] + each[2]] for each in (own, other)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
    assert ours.overlapped_steps >= len(ours.steps) - 2 and ours.scheduler.pool.num_used == 0
    assert (ours.runner.executor.num_graphs > 0) == graphs


def test_decoding_and_verification_are_one_graph_and_prefill_is_pieces(small):
    backend, replays = triton_backend(), []
    capture = backend.device.capture

    def counting(works):
        graph, rows = capture(works), works[0].args[0]
        return lambda: (replays[-1].append(rows), graph())

    backend.device.capture = counting
    ours = Engine(small, SMALL, backend, kv_cache_bytes=1 << 20)
    for id in range(3):
        ours.submit(Submit(id, [id + 3] * 7, SamplingParams(), 9))
    for drafts in ({}, {}, {0: [1, 1, 1, 1], 2: [1, 1]}):
        replays.append([])
        ours.scheduler.confirm(ours.runner.run(ours.scheduler.schedule(drafts)))
    # 21 rows of prompts up to attention and after it, then their 3 outputs; 3 rows; and 9 ragged ones.
    assert replays == [[24, 24, 4], [4], [16]]


@pytest.mark.skipif(bool(CARD), reason="on a card every test warms up")
def test_warming_up_touches_no_cache_and_changes_no_answer(small):
    backend, batch = triton_backend(), BatchOptions(max_num_seqs=1, max_num_batched_tokens=2)
    backend.device.warm_up = lambda works: [backend.device.submit(work) for work in works]
    compile = backend.compile

    def compile_and_wait(*arguments):  # so that it runs while the cache's address is still null
        executor = compile(*arguments)
        backend.device.event().synchronize()
        return executor

    backend.compile = compile_and_wait
    submits = [Submit(0, [5, 6, 7], SamplingParams(frequency_penalty=1.0), 3)]
    ours = Engine(small, batch, backend, kv_cache_bytes=1 << 20)
    assert ours.generate(submits) == Engine(small, backend="reference").generate(submits)
    backend.device.check_guards()


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_exact_keeps_the_promise(family, tmp_path):
    write_checkpoint(tmp_path, family, "bfloat16", **ONE_LAYER, intermediate_size=32)
    submits = requests(1, count=4, new_tokens=6)
    expected = engine(tmp_path, ALONE, exact=True, graphs=False).generate(submits)
    size = 5 * 16 * kv_bytes_per_token(read_checkpoint(tmp_path).config, "bfloat16")
    ours = engine(tmp_path, BatchOptions(max_num_batched_tokens=19), exact=True, kv_cache_bytes=size)
    ours.submit(Submit(99, submits[0].token_ids, SamplingParams(), 30, priority=5))
    for _ in range(3):
        ours.step()
    ours.scheduler.control(99, "abort")
    assert ours.generate(submits, guesser(expected)) == expected
    stats = ours.scheduler.take_stats()
    assert stats.prefix_hits and 0 < stats.accepted_tokens < stats.draft_tokens


def test_grammars_hold_with_two_steps_in_flight(small):
    schema = {"type": "object", "properties": {"answer": {"type": "boolean"}}, "required": ["answer"]}
    schema |= {"additionalProperties": False, "x-guidance": {"whitespace_flexible": False}}
    grammars = [f"start: %json {json.dumps(schema)}", "start: /[a-z]{2,4}/", None]
    submits = [
        Submit(
            id,
            [5, 6, 7 + id],
            SamplingParams(seed=id, stop_token_ids=(EOS,)),
            20 if grammar else 6,
            grammar=grammar,
        )
        for id, grammar in enumerate(grammars)
    ]
    ours = engine(small)
    results = ours.generate(submits)
    assert results == Engine(small, backend="reference").generate(submits)
    assert results[0][0][-1] == results[1][0][-1] == EOS
    assert ours.overlapped_steps and ours.scheduler.take_stats().accepted_tokens


def test_blocks_that_are_exported_and_imported_between_steps_in_flight_give_the_same_answer(small):
    submit = Submit(0, list(range(3, 40)), SamplingParams(logprobs=0), 3)
    first, second = engine(small, exact=True), engine(small, exact=True)
    first.submit(submit)
    first.step()
    staged = list(np.empty((2, first.runner.executor.block_layout.size), np.uint8))
    keys = first.scheduler._sequences[0].keys(0, 2, 16)
    first.runner.executor.export_blocks(first.scheduler.pool.find(keys), staged)()

    pool = second.scheduler.pool
    blocks = [pool.allocate() for _ in range(3)][:0:-1]
    second.runner.executor.import_blocks(blocks, staged)
    for block, key, bytes in zip(blocks, keys, staged, strict=True):
        pool.publish(block, key)
        bytes[:] = 0  # they are the caller's again
    assert second.generate([submit]) == engine(small, exact=True).generate([submit])
    assert second.scheduler.take_stats().prefix_hits == 32


class TorchCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(str(function).removeprefix("aten."))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "eager"])
def test_a_step_neither_allocates_nor_reads_from_the_device(small, graphs):
    ours = engine(small, graphs=graphs)
    if CARD:
        torch.cuda.set_sync_debug_mode("error")
    try:
        with TorchCalls() as calls:
            ours.generate(requests(2, count=2, new_tokens=3))
    finally:
        if CARD:
            torch.cuda.set_sync_debug_mode("default")
    views = {"slice.Tensor", "permute.default", "view.default", "detach.default", "alias.default"}
    interpreter = {
        "new_empty.default",
        "set_.source_Storage_storage_offset",
        "set_.source_Storage",
        "empty.memory_format",
    }
    assert calls.names - views - (set() if CARD else interpreter) <= {"copy_.default", "mm.out"}
