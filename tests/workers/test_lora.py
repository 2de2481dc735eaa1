"""Adapters give what PEFT gives, and keep the promise."""

import random
from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

from greenroom.cli.hub import find_checkpoint
from greenroom.kernels.cpu.backend import CpuBackend, instruction_sets
from greenroom.spec.adapter import read_adapter
from greenroom.spec.errors import SetupError
from greenroom.spec.options import BatchOptions
from greenroom.spec.parallel import Layout
from greenroom.transport.messages import Scope
from support.adapters import save_adapter, write_adapter
from support.checkpoints import write_checkpoint
from support.engine import Engine, oracle_logits
from support.experts import ExpertEngine
from support.family_checks import ALONE, TOKENS, requests
from support.gguf_files import convert
from support.lora import install, logits_with, peft_adapter
from support.ranks import RankedEngine
from support.tiny_families import EVERY_FAMILY, TINY
from support.tiny_heads import write_eagle3

FAMILIES = {
    "llama": write_checkpoint,
    "qwen2": partial(write_checkpoint, family="qwen2", intermediate_size=77),
    **TINY,
}
SAMPLE = (
    "qwen2",
    "gemma3_text",
    "granitemoe",
    "deepseek_v3",
    "qwen3_next",
    "granite_hybrid_dense",
    "minimax_m3",
)
SHORT = TOKENS[:50]


def assert_matches(folder, adapter, expected, backend="cpu", **options):
    engine = Engine(folder, backend=backend, kv_cache_dtype="float32", enable_lora=True, **options)
    assert np.abs(logits_with(engine, install(engine, adapter), SHORT, 19) - expected).max() < 1e-3
    assert np.abs(engine.logits(SHORT) - expected).max() > 0.05, "the adapter must matter"


@pytest.mark.parametrize("family", FAMILIES if EVERY_FAMILY else SAMPLE)
def test_every_linear_layer_of_a_family_matches_peft(family, tmp_path):
    model = peft_adapter(tmp_path / "adapter", FAMILIES[family](tmp_path), r=5, lora_alpha=7)
    for backend in ("cpu", "reference"):
        assert_matches(tmp_path, tmp_path / "adapter", oracle_logits(model, SHORT), backend)


PATTERNS = {
    "rank_pattern": {"k_proj": 1, r"layers\.1\..*up_proj": 19},
    "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 30, "v_proj": 3},
}
SETTINGS = {
    "patterns": PATTERNS,
    "rslora-bf16": {"use_rslora": True, "dtype": "bfloat16", **PATTERNS},
    "subset-f16": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "dtype": "float16"},
    "gate-alone": {"target_modules": r".*\.gate_proj", "lora_dropout": 0.1, "init_lora_weights": "gaussian"},
}


@pytest.mark.parametrize("case", SETTINGS)
def test_settings_match_peft(case, tmp_path):
    model = peft_adapter(tmp_path / "adapter", write_checkpoint(tmp_path), **SETTINGS[case])
    assert_matches(tmp_path, tmp_path / "adapter", oracle_logits(model, SHORT), max_lora_rank=19)


def test_a_gguf_file_takes_the_adapter_of_its_original(tmp_path):
    model = peft_adapter(tmp_path / "adapter", write_checkpoint(tmp_path))
    convert(tmp_path, tmp_path / "model.gguf")
    assert_matches(tmp_path / "model.gguf", tmp_path / "adapter", oracle_logits(model, SHORT))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", Layout(tensor=2, pipeline=2)),
        ("llama", Layout(tensor=6, context=2)),  # three ranks to a KV head
        ("deepseek_v3", Layout(tensor=2)),
        ("deepseek_v3", Layout(tensor=2, context=2)),
        ("qwen3_next", Layout(tensor=2)),
        ("granite_hybrid_dense", Layout(tensor=2)),
    ],
    ids=str,
)
def test_ranks_match_peft(family, layout, tmp_path):
    model = peft_adapter(tmp_path / "adapter", FAMILIES[family](tmp_path))
    engine = RankedEngine(tmp_path, layout, kv_cache_dtype="float32", enable_lora=True)
    logits = logits_with(engine, install(engine, tmp_path / "adapter"), SHORT, 19)
    assert np.abs(logits - oracle_logits(model, SHORT)).max() < 1e-3


def test_quantised_weights_take_an_adapter_unquantised(tmp_path):
    """The adapter's effect is far greater than the quantisation's."""
    model = peft_adapter(tmp_path / "adapter", write_checkpoint(tmp_path))
    engine, expected = Engine(tmp_path, quantization="q8_0", enable_lora=True), oracle_logits(model, SHORT)
    error = np.abs(logits_with(engine, install(engine, tmp_path / "adapter"), SHORT) - expected).mean()
    assert error < 0.1 * np.abs(engine.logits(SHORT) - expected).mean()


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return [
        write_adapter(root / "all", tiny, 0, rank=16),
        write_adapter(root / "attention", tiny, 1, rank=3, targets=("q_proj", "v_proj")),
        write_adapter(root / "mlp", tiny, 2, rank=9, targets=("up_proj", "down_proj")),
    ]


def mixed(submits, ids):
    return [
        replace(each, scope=Scope(adapter=["", *ids][each.sequence_id % (1 + len(ids))])) for each in submits
    ]


def each_alone(path, folders, submits, **options):
    """On an engine that has only its own adapter, or has LoRA off."""
    results = Engine(path, ALONE, threads=1, **options).generate([s for s in submits if not s.scope.adapter])
    for folder in folders:
        engine = Engine(path, ALONE, threads=1, enable_lora=True, max_loras=1, **options)
        id = install(engine, folder)
        results |= engine.generate([each for each in submits if each.scope.adapter == id])
    return results


@pytest.mark.parametrize(("seed", "quantization"), [(0, None), (1, "q4_0")])
def test_a_row_depends_on_its_own_adapter_alone(seed, quantization, tiny, folders):
    rng, plain = random.Random(seed), requests(seed, count=12, longest=100, new_tokens=16)
    submits = mixed(plain, [read_adapter(folder).content_id() for folder in folders])
    expected = each_alone(tiny, folders, submits, quantization=quantization)
    without = Engine(tiny, quantization=quantization)
    base = without.generate(plain)
    assert [expected[id] == base[id] for id in base] == [not each.scope.adapter for each in submits]

    def guess(id, generated):
        return expected[id][0][generated:][: rng.randint(0, 6)] + [5] * rng.randint(0, 2)

    backends = [CpuBackend(rng.randint(2, 3), isa) for isa in instruction_sets()]
    for backend in (each for each in backends if each.numerics == backends[0].numerics):
        batch = BatchOptions(max_num_batched_tokens=rng.choice([13, 33, 200]))
        engine = Engine(tiny, batch, backend, quantization=quantization, enable_lora=True, max_lora_rank=21)
        assert engine.cache.model_key == without.cache.model_key
        for folder in rng.sample(folders, 3):
            install(engine, folder)
        assert engine.generate(submits) == expected, backend.description
        assert engine.generate(submits[::-1], guess) == expected, backend.description


def test_the_portable_kernels_agree(tiny, folders):
    engines = [Engine(tiny, None, CpuBackend(1, isa), enable_lora=True) for isa in (None, "portable")]
    best, portable = (logits_with(each, install(each, folders[0]), SHORT) for each in engines)
    assert np.abs(best - portable).max() < 0.02


def test_a_pipeline_keeps_every_bit(tiny, folders):
    engine = RankedEngine(tiny, Layout(pipeline=2), BatchOptions(max_num_batched_tokens=33), enable_lora=True)
    submits = mixed(requests(2, 8, 60, new_tokens=8), [install(engine, folder) for folder in folders])
    assert engine.generate(submits) == each_alone(tiny, folders, submits)


def test_expert_workers_and_their_micro_batches_keep_every_bit(tmp_path):
    TINY["qwen3_next"](tmp_path)
    engine = ExpertEngine(find_checkpoint(str(tmp_path)), 2, enable_lora=True)
    folders = [write_adapter(tmp_path / "adapter", tmp_path)]
    submits = mixed(requests(2, 4, 60, new_tokens=8), [install(engine, folders[0])])
    assert engine.generate(submits) == each_alone(tmp_path, folders, submits)


def test_a_drafting_head_changes_no_bit(tmp_path):
    model = write_checkpoint(tmp_path, num_hidden_layers=3)
    write_eagle3(tmp_path / "head", model, taps=(0, 1, 3))
    folder = write_adapter(tmp_path / "adapter", tmp_path)
    engines = [Engine(tmp_path, draft=draft, enable_lora=True) for draft in (None, tmp_path / "head")]
    assert np.array_equal(*(logits_with(each, install(each, folder), SHORT) for each in engines))


def test_an_adapter_that_overflows_harms_no_other_request(tiny, tmp_path):
    """Its NaNs share steps with them, and stay behind in blocks that they take over."""
    submits = requests(3, count=8, longest=60, new_tokens=8)
    engine = Engine(tiny, kv_cache_bytes=100_000, kv_cache_dtype="float32", enable_lora=True)
    id = install(engine, write_adapter(tmp_path, tiny, spread=1e25))
    assert not np.isfinite(logits_with(engine, id, SHORT)).any()
    wild = [replace(each, sequence_id=100 + each.sequence_id, scope=Scope(adapter=id)) for each in submits]
    results = engine.generate([*wild[:5], *submits, *wild[5:]])
    expected = Engine(tiny, kv_cache_dtype="float32").generate(submits)
    assert {id: results[id] for id in expected} == expected


def test_a_slot_keeps_nothing_of_its_last_adapter(tiny, folders):
    engine, fresh = (Engine(tiny, enable_lora=True, max_loras=1) for _ in range(2))
    adapters, first = engine.runner.adapters, install(engine, folders[0])
    assert install(engine, folders[0]) == first and adapters.ids == (first,) and not adapters.has_room
    with pytest.raises(SetupError, match="--max-loras"):
        install(engine, folders[1])
    adapters.drop(first)
    reused, new = (logits_with(each, install(each, folders[1]), SHORT) for each in (engine, fresh))
    assert first not in adapters and np.array_equal(reused, new)


def test_adapters_count_in_the_memory_plan(tiny):
    with pytest.raises(SetupError, match="Too little memory"):
        Engine(tiny, enable_lora=True, max_loras=10**6, max_lora_rank=1024)


def test_the_transformers_back_end_refuses(tiny):
    with pytest.raises(SetupError, match="cannot honour --enable-lora"):
        Engine(tiny, backend="transformers", enable_lora=True)


def pair(module, outputs=96, inputs=96, rank=4, value=0.1):
    shapes = {"A": (rank, inputs), "B": (outputs, rank)}
    return {
        f"base_model.model.{module}.lora_{part}.weight": np.full(shape, value, np.float32)
        for part, shape in shapes.items()
    }


Q = "model.layers.0.self_attn.q_proj"
MISFITS = {
    "lm_head, but the embedding and the LM head": pair("lm_head", 403),
    "routed experts": pair("model.layers.0.mlp.experts.0.up_proj", 160),
    "absorbed": pair("model.layers.0.self_attn.kv_b_proj"),
    r"layers\.2\.self_attn\.q_proj, but .* no such linear layer": pair(Q.replace("0", "2")),
    "vision_tower": pair(Q.replace("model", "model.vision_tower.encoder")),
    "maps 96 values to 64, and this model's 96 to 96": pair(Q, outputs=64),
    "maps 64 values to 96": pair(Q, inputs=64),
    "under two names": pair(Q) | pair(f"language_model.{Q}"),
    "--max-lora-rank 17": pair(Q, rank=17),
    "q_proj that are not finite": pair(Q, value=np.nan),
    "too large": pair(Q, value=3e38),
}


@pytest.mark.parametrize("cause", MISFITS)
def test_what_does_not_fit_the_model_is_refused_by_name(cause, tiny, tmp_path):
    rank = len(next(iter(MISFITS[cause].values())))
    with pytest.raises(SetupError, match=cause):
        install(Engine(tiny, enable_lora=True), save_adapter(tmp_path, MISFITS[cause], r=rank))


def test_another_base_of_the_same_shape_is_warned_of(tiny, tmp_path, caplog):
    engine = Engine(tiny, enable_lora=True)
    for base in (None, f"someone/{tiny.name.upper()}", "someone/other"):
        install(engine, write_adapter(tmp_path, tiny, base_model_name_or_path=base))
        assert ("was trained on" in caplog.text) == (base == "someone/other")
