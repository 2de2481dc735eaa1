"""Every layout against a single worker, and against transformers."""

import functools
import re

import numpy as np
import pytest
from msgspec.structs import replace

from greenroom.cli.hub import find_checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.options import BatchOptions, Neighbours
from greenroom.spec.parallel import Layout, Share
from support.checkpoints import write_checkpoint
from support.engine import Engine, oracle_logits
from support.family_checks import ALONE, TOKENS, requests
from support.ranks import RankedEngine
from support.tiny_families import TINY

WRITERS = TINY | {
    "llama": functools.partial(write_checkpoint, num_hidden_layers=3, attention_bias=True, mlp_bias=True),
    "tied": functools.partial(write_checkpoint, tie_word_embeddings=True, head_dim=32, num_key_value_heads=6),
    "mistral": functools.partial(write_checkpoint, family="mistral", sliding_window=40),
}
NO_DENSE_LAYER = ("deepseek_v32", "glm_moe_dsa", "deepseek_v4", "mistral")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, WRITERS[family](folder)

    return write


def guessing(expected):
    return lambda id, generated: expected[id][0][generated:][: (id + generated) % 4] + [5] * (id % 2)


@pytest.mark.parametrize("family", WRITERS)
def test_a_pipeline_keeps_every_bit(family, written):
    folder, submits = written(family)[0], requests(0, count=5, longest=150, new_tokens=12)
    expected = Engine(folder, ALONE, threads=1).generate(submits)
    engine = RankedEngine(folder, Layout(pipeline=2), BatchOptions(max_num_batched_tokens=33))
    assert engine.generate(submits, guessing(expected)) == expected
    assert engine.most_in_flight == 2


@pytest.mark.parametrize("family", WRITERS)
def test_divided_heads_and_positions_match_transformers(family, written):
    (folder, model), tokens = written(family), TOKENS[:100]
    layout = Layout(tensor=2, context=1 if family in NO_DENSE_LAYER else 2)
    logits = RankedEngine(folder, layout, kv_cache_dtype="float32").logits(tokens, 37)
    assert np.abs(logits - oracle_logits(model, tokens)).max() < 1e-3


@pytest.mark.parametrize(
    ("family", "layout", "backend", "chunk"),
    [
        ("llama", Layout(2), "cpu", 1),
        ("llama", Layout(6), "cpu", 37),  # three ranks to a KV head, and more ranks than groups in an MLP
        ("llama", Layout(6, 1, 3), "cpu", 100),
        ("llama", Layout(6, 1, 2), "cpu", 100),  # a context group that straddles two KV heads
        ("llama", Layout(2, 3, 2), "cpu", 1),
        ("tied", Layout(3, 2), "cpu", 37),
        ("gpt_oss", Layout(2, 2, 2), "reference", 37),
        ("deepseek_v3", Layout(2, 2, 2), "reference", 37),
        ("deepseek_v3", Layout(2, 1, 2), "cpu", 1),
    ],
)
def test_layouts_compose(family, layout, backend, chunk, written):
    (folder, model), tokens = written(family), (TOKENS * 3)[: 12 if chunk == 1 else 8 * chunk]
    logits = RankedEngine(folder, layout, backend=backend, kv_cache_dtype="float32").logits(tokens, chunk)
    assert np.abs(logits - oracle_logits(model, tokens)).max() < 1e-3


@pytest.mark.parametrize("layout", [Layout(3), Layout(3, 2, 3)])
def test_within_a_layout_no_way_of_serving_changes_a_bit(layout, written):
    folder, submits = written("tied")[0], requests(1, count=6, longest=300, new_tokens=12)
    expected = RankedEngine(folder, layout, ALONE, quantization="q8_0").generate(submits)
    batch = BatchOptions(max_num_batched_tokens=33)
    engine = RankedEngine(folder, layout, batch, quantization="q8_0", threads=2)
    assert engine.generate(submits, guessing(expected)) == expected
    assert engine.scheduler.take_stats().prefix_hits > 0


def test_a_pipeline_survives_preemption(written):
    folder, submits = written("llama")[0], requests(7, count=5, longest=10, new_tokens=100)
    engine = RankedEngine(folder, Layout(pipeline=3), kv_cache_bytes=10 * 4096)
    assert engine.generate(submits) == Engine(folder, ALONE, threads=1).generate(submits)
    assert engine.scheduler.take_stats().preemptions > 0 and engine.most_in_flight == 3


@pytest.mark.parametrize("kv_dtype", ["float16", "int8"])
@pytest.mark.parametrize("layout", [Layout(1, 3), Layout(2), Layout(6), Layout(6, 1, 2), Layout(2, 2, 2)])
def test_a_single_workers_blocks_serve_any_layout(layout, kv_dtype, written):
    folder, tokens = written("llama")[0], TOKENS[:70]
    engine = RankedEngine(folder, layout, kv_cache_dtype=kv_dtype)
    single = Engine(folder, replace(ALONE, block_size=engine.cache.block_size), kv_cache_dtype=kv_dtype)
    expected, blocks = (
        single.logits(tokens, len(tokens), reverse=False),
        list(range(64 // engine.cache.block_size)),
    )
    theirs = np.zeros((len(blocks), single.runner.executor.block_layout.size), np.uint8)
    single.runner.executor.export_blocks(blocks, list(theirs))

    assert engine.move(blocks, theirs)[0] == single.runner.executor.block_layout
    assert np.abs(engine.logits(tokens, first=64) - expected[64:]).max() < 0.05
    assert np.array_equal(engine.move(blocks)[1], theirs)


@pytest.mark.parametrize(
    ("family", "layout"), [("deepseek_v3", Layout(2, 2)), ("deepseek_v32", Layout(1, 2))]
)
def test_a_latent_leaves_an_engine_once_and_as_a_single_worker_has_it(family, layout, written):
    folder = written(family)[0]
    engine, single = RankedEngine(folder, layout), Engine(folder, ALONE)
    expected = single.logits(TOKENS[:20], reverse=False)
    theirs = np.zeros((1, single.runner.executor.block_layout.size), np.uint8)
    single.runner.executor.export_blocks([0], list(theirs))
    assert engine.move([0], theirs)[0] == single.runner.executor.block_layout
    assert np.abs(engine.logits(TOKENS[:20], first=16) - expected[16:]).max() < 1e-3


def test_blocks_of_several_groups_come_back_whole(written):
    engine = RankedEngine(written("gpt_oss")[0], Layout(2, 2, 2))
    size = engine.move([0])[0].size
    data = np.random.default_rng(0).integers(0, 256, (2, size), np.uint8)
    engine.move([3, 1], data)
    assert np.array_equal(engine.move([1, 3])[1], data[::-1])
    assert engine.cache.numerics.endswith("/tp2/dcp2/pp2")


@pytest.mark.parametrize(("family", "kv_dtype"), [("qwen3_5", "fp8"), ("granite_hybrid", "int8")])
def test_blocks_that_states_lengthen_still_hold_whole_pages_of_each_stripe(family, kv_dtype, written):
    engine = RankedEngine(written(family)[0], Layout(2, 1, 2), kv_cache_dtype=kv_dtype)
    assert engine.cache.block_size % 32 == 0 and np.isfinite(engine.logits(TOKENS[:40])).all()


def test_heads_that_would_split_a_group_of_weights_are_refused(written):
    with pytest.raises(SetupError, match="would split the groups of 32"):
        RankedEngine(written("llama")[0], Layout(2), quantization="q4_0")


def test_a_rank_counts_the_weights_of_those_beside_it(written):
    folder, layout = written("mixtral")[0], Layout(2)
    whole = sum(tensor.end - tensor.start for tensor in find_checkpoint(str(folder)).tensors.values())
    beside = Neighbours(free_bytes=1000, ranks=(Share(layout, 1, has_experts=False),), experts=1.0)
    with pytest.raises(SetupError, match="Too little memory") as refusal:
        Engine(folder, share=Share(layout, 0, has_experts=False), neighbours=beside)
    counted = re.search(r"less ([\d,]+) kB of weights", str(refusal.value))[1]
    assert int(counted.replace(",", "")) * 1000 == pytest.approx(whole, rel=0.01)


def test_a_collective_gives_up(written):
    engine = RankedEngine(written("llama")[0], Layout(2), timeout_s=2)
    rows = np.zeros((1, 8), np.float32)
    with pytest.raises(SetupError, match="Rank 0 lost touch"):
        engine.groups[0].sum(rows, rows.copy())
