"""`greenroom plan`, against real engines and the published sizes of real models."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest

from greenroom.cli.main import main
from greenroom.cli.plan.figures import read_model
from greenroom.kernels.cpu.backend import CpuBackend
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Submit
from greenroom.workers import startup
from support.engine import Engine
from support.gguf_files import Type, convert
from support.tiny_sliding import TINY

LLAMA_2_70B = {
    "model_type": "llama",
    "torch_dtype": "float16",
    "vocab_size": 32000,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 4096,
}
LLAMA_2_LAYER = 2 * 8192 * (8192 + 1024) + 3 * 8192 * 28672
SHAPES = Path(__file__).parents[1] / "gpu" / "shapes"
GPT_OSS_120B = json.loads((SHAPES / "gpt_oss.json").read_text()) | {
    "vocab_size": 201088,
    "num_hidden_layers": 36,
    "num_local_experts": 128,
    "quantization_config": {"quant_method": "mxfp4"},
}


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path / "config.json"

    return save


@pytest.fixture
def printed(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["greenroom", "plan", *map(str, arguments)])
        capsys.readouterr()
        main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def plan(printed):
    return lambda *arguments: json.loads(printed(*arguments, "--json"))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    TINY["gemma3_text"](folder := tmp_path_factory.mktemp("gemma"))
    return folder


class WeighingBackend(CpuBackend):
    packed_bytes = 0

    def pack(self, weight):
        packed = super().pack(weight)
        self.packed_bytes += packed.data.nbytes
        return packed


def check_against_an_engine(plan, monkeypatch, path, **options):
    monkeypatch.setattr(startup, "free_memory", lambda: 120_000_000)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags = [flag.removesuffix("=True") for flag in flags]
    planned, backend = plan(path, "--memory", "120MB", *flags), WeighingBackend(1)
    engine = Engine(path, None, backend, kv_cache_bytes=None, **options)
    kv, fit, cache = planned["kv"], planned["fit"], engine.cache
    assert (kv["dtype"], kv["block_size"]) == (cache.dtype, cache.block_size)
    assert (fit["num_blocks"], fit["max_model_len"]) == (cache.num_blocks, cache.max_model_len)
    assert kv["block_bytes"] == engine.runner.executor.block_layout.size
    assert planned["weight_bytes"] == pytest.approx(backend.packed_bytes, rel=0.03)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bfloat16"},
        {"quantization": "q4_0", "kv_cache_dtype": "int8"},
        {"sparse_attention": "rocketkv"},
        {"enable_lora": True, "max_loras": 10, "max_lora_rank": 30},
    ],
    ids=str,
)
def test_it_plans_what_an_engine_allocates(plan, monkeypatch, gemma, options):
    check_against_an_engine(plan, monkeypatch, gemma, max_model_len=2000, **options)


def test_it_reads_a_gguf_file(plan, monkeypatch, tiny, tmp_path):
    check_against_an_engine(plan, monkeypatch, convert(tiny, tmp_path / "tiny.gguf", Type.Q8_0))


def test_the_sequences_that_fit_run_side_by_side(plan, gemma):
    count = plan(gemma, "--memory", "1GB", "--kv-cache-size", "1MB", "--length", 200)["fit"]["sequences"]

    def preemptions(count):
        engine = Engine(gemma, kv_cache_bytes=10**6, threads=1)
        engine.generate([Submit(id, [3 + id], SamplingParams(), max_tokens=199) for id in range(count)])
        return engine.scheduler.take_stats().preemptions

    assert count > 1 and preemptions(count) == 0 and preemptions(count + 2) > 0


def test_llama_2_70b(printed, saved):
    text = printed(saved(LLAMA_2_70B), "--length", 32768, "--device", "h200", "--quantization", "q4_0")
    assert "68,976,648,192 parameters" in text and "32,768 tokens: 10.74 GB" in text
    assert "Sequences that fit on h200: 8\n" in text and "refuse sequences of more than 4,096" in text


def test_room_for_adapters_is_counted_and_taken_from_the_pool(plan, printed, saved):
    flags = [saved(LLAMA_2_70B), "--device", "b200"]
    plain, adapted = plan(*flags), plan(*flags, "--enable-lora", "--max-loras", 8, "--max-lora-rank", 64)
    widths = 2 * (8192 + 8192) + 2 * (8192 + 1024) + 3 * (8192 + 28672)
    assert (plain["adapter_bytes"], adapted["adapter_bytes"]) == (0, 2 * 8 * 64 * 80 * widths)
    lost = plain["fit"]["num_blocks"] - adapted["fit"]["num_blocks"]
    assert lost == pytest.approx(adapted["adapter_bytes"] / plain["kv"]["block_bytes"], abs=1)
    assert "Room for LoRA adapters: 1.66 GB" in printed(*flags, "--enable-lora")


def test_hisparse_counts_the_hosts_memory_and_a_buffer_for_each_slot(plan, saved):
    flags = ["--device", "h200", "--quantization", "q4_0", "--sparse-attention", "quest"]

    def fit(*more):
        return plan(saved(LLAMA_2_70B), *flags, *more)["fit"]

    assert fit("--hisparse", "500GB", "--max-num-seqs", 16)["num_blocks"] == 16 * 4096 // 256
    assert fit("--hisparse", "10GB")["num_blocks"] == 10**10 // (78 * 256 * 4096)
    assert "take 10.5 GB of a step's" in fit("--hisparse", "10GB", "--max-num-seqs", 16)["explanation"][-1]
    assert "--max-num-seqs" in fit("--hisparse", "10GB", "--max-num-seqs", 256)["explanation"][-1]
    assert fit("--hisparse", "10GB", "--max-num-seqs", 256)["sequences"] == 0


def test_gpt_oss_120b(plan, saved):
    planned = plan(saved(GPT_OSS_120B).parent, "--device", "cuda", "--memory", "200GB")
    assert (planned["parameters"], planned["weight_format"]) == (116_829_156_672, "mxfp4")
    held = {kind["window"]: kind["bytes_per_sequence"] // (18 * 2048) for kind in planned["kv"]["kinds"]}
    assert held == {None: 131072, 128: 160} and planned["kv"]["dtype"] == "bfloat16"


def test_deepseek_v32_at_a_million_tokens(printed, saved):
    config = json.loads((SHAPES / "deepseek_v32.json").read_text()) | {"num_hidden_layers": 61}
    assert "(83.88 GiB)" in printed(saved(config), "--length", 2**20, "--device", "b200")


@pytest.mark.parametrize("path", sorted(SHAPES.glob("*.json")), ids=lambda path: path.stem)
def test_every_family_has_a_plan(printed, path):
    assert "Sequences that fit on b200" in printed(path, "--device", "b200", "--enable-lora")


def compressed(**weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "format", "layers"),
    [
        ({"quant_method": "awq", "modules_to_not_convert": ["gate", "layers.1"]}, "q4_1", 79),
        ({"quant_method": "gptq", "bits": 8, "dynamic": {r"-:.*\.7\d\.": {}}}, "q8_0", 70),
        ({"quant_method": "fp8", "ignored_layers": ["model.language_model.layers.*0"]}, "fp8", 72),
        (compressed(num_bits=4, symmetric=False) | {"ignore": [r"re:model\.layers\.\d\."]}, "q4_1", 70),
        (compressed(num_bits=4, type="float", group_size=16), "nvfp4", 80),
    ],
)
def test_quantised_checkpoints_are_counted_in_their_format(saved, settings, format, layers):
    census, codes = (
        read_model(saved(LLAMA_2_70B | {"quantization_config": settings}))[1],
        layers * LLAMA_2_LAYER,
    )
    assert census == Counter({format: codes, "float16": 68_976_648_192 - codes})


def test_a_model_that_is_too_large_gets_its_sizes_and_the_reason(plan, saved):
    for device in ("cpu", "cuda"):
        planned = plan(saved(LLAMA_2_70B), "--device", device, "--memory", "80GB")
        assert planned["weight_bytes"] == 2 * planned["parameters"] and planned["fit"]["sequences"] == 0
        assert planned["fit"]["explanation"][0].startswith("Too little memory")


def test_this_machines_card_is_asked_for_its_memory(plan, saved, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="nvidia-smi did not tell"):
        plan(saved(LLAMA_2_70B), "--device", "cuda:1")
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\n[ "$3" = --id=1 ] && echo 81559\n')
    (tmp_path / "nvidia-smi").chmod(0o700)
    assert plan(saved(LLAMA_2_70B), "--device", "cuda:1")["fit"]["memory_bytes"] == 81559 << 20


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"model_type": "bert"}, [], "not a built-in decoder"),
        ({"model_type": "phi"}, [], "not a built-in decoder"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}, [], "unquantised layers"),
        ({}, ["--max-model-len", 5000], "more than the model's limit"),
        ({}, ["--gpu-memory-utilization", 0.5], "is for a GPU"),
        ({}, ["--sparse-attention", "quest", "--hisparse", "1GB"], "runs on the CPU"),
        ({}, ["--max-loras", 2], "needs --enable-lora"),
        ({}, ["--sparse-budget", 64], "--sparse-budget is for"),
    ],
)
def test_what_cannot_be_planned_is_explained(printed, saved, change, flags, message):
    with pytest.raises(SystemExit, match=message):
        printed(saved(LLAMA_2_70B | change), *flags)


def test_ranks_divide_the_weights_and_the_cache(plan, saved):
    def fit(*sizes):
        return plan(saved(LLAMA_2_70B), "--device", "h100", "--kv-cache-size", "4GB", *sizes)["fit"][
            "num_blocks"
        ]

    layer = 2 * 8 * 128 * 2 * 16  # a block's keys and values in one layer
    assert fit() == 0
    assert fit("--pipeline-parallel-size", 4) == 4 * 10**9 // (20 * layer)
    assert fit("--tensor-parallel-size", 8) == fit("--tensor-parallel-size", 16) == 4 * 10**9 // (10 * layer)
    assert fit("--tensor-parallel-size", 16, "--decode-context-parallel-size", 2) == 4 * 10**9 // (
        10 * layer
    )  # of 32 tokens
