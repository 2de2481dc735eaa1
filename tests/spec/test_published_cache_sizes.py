"""The allocator's accounting for real shapes, in bfloat16.

DeepSeek's figures are from the appendix of vLLM's post "DeepSeek V4 in vLLM" of 2026-04-24.
"""

import json
from pathlib import Path

from greenroom.spec.cache_shape import shape_cache
from greenroom.spec.families import parse_model_config

GIB, MILLION_TOKENS = 1 << 30, 1 << 20


def cache_of(name):
    raw = json.loads((Path(__file__).with_name("shapes") / f"{name}.json").read_text())
    return shape_cache(parse_model_config(raw, name).cache_stores, 16, "bfloat16")


def test_llama_2_70b_takes_10_74_gb_at_32k():
    shape = cache_of("llama-2-70b")
    assert round(shape.blocks_for(32768) * shape.block_bytes / 1e9, 2) == 10.74


def test_deepseek_v32_takes_83_9_gib_at_a_million_tokens():
    shape = cache_of("deepseek-v3.2")
    assert shape.blocks_for(MILLION_TOKENS) * shape.block_bytes / GIB == 83.875


def test_deepseek_v4_takes_9_62_gib_and_a_tail_that_does_not_grow():
    shape = cache_of("deepseek-v4-pro")
    blocks = MILLION_TOKENS // shape.block_size
    windows = [store for group in shape.groups for store in group if store.name == "window"]
    window_bytes = sum(store.block_bytes(store.reach + 1, "bfloat16") for store in windows)
    assert round((blocks * shape.block_bytes + window_bytes) / GIB, 2) == 9.62

    # The published figure leaves out the unfinished groups, and that a tail takes whole blocks.
    tail = shape.blocks_for(MILLION_TOKENS) - blocks
    assert tail == shape.blocks_for(1024) - 1024 // shape.block_size
    assert shape.blocks_for(MILLION_TOKENS) * shape.block_bytes / GIB < 9.62 * 1.03
