from itertools import islice

import msgspec
import pytest

from greenroom.cli.hub import find_checkpoint
from greenroom.cli.simulate.costs import Cache
from greenroom.cli.simulate.probe import Probe, Subject
from greenroom.spec.options import BatchOptions, WorkerOptions
from support.tiny_families import TINY


@pytest.mark.parametrize("family", ["deepseek_v4", "qwen3_5"])
def test_made_up_steps_fit_a_small_cache_with_windows_or_states(family, tmp_path):
    TINY[family](tmp_path)
    worker = WorkerOptions(threads=1, device="cpu", kv_cache_bytes=2 << 20, max_model_len=200)
    probe = Probe(
        Subject(find_checkpoint(str(tmp_path)), worker, BatchOptions(max_num_batched_tokens=64), None)
    )
    assert msgspec.convert(msgspec.to_builtins(probe.cache), Cache).tail_blocks
    timings = [probe.time(spans) for spans in islice(probe.shapes(), 100)]
    rows = [each.shape.rows for each in timings]
    assert (min(rows), max(rows)) == (1, 64) and all(each.seconds > 0 for each in timings)
