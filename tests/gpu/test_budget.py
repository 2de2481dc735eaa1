"""--gpu-memory-utilization. These measure the device, so nothing else may use it meanwhile."""

import logging
import re

import pytest

from greenroom.kernels.triton.backend import TritonBackend
from greenroom.spec.errors import SetupError
from greenroom.spec.options import BatchOptions
from greenroom.spec.sizes import parse_size
from support.devices import plain_device
from support.engine import Engine


def test_the_budget_is_hard_and_the_log_adds_it_up(tiny, caplog):
    device = plain_device()
    before = device.memory()
    budget = before.held + (1 << 30)
    batch = BatchOptions(max_num_seqs=1024, max_num_batched_tokens=1024)
    with caplog.at_level(logging.INFO):
        ours = Engine(
            tiny,
            batch,
            TritonBackend(device),
            kv_cache_bytes=None,
            gpu_memory_utilization=budget / before.total,
        )
    assert device.memory().held - before.held > 100 << 20 and device.memory().held <= budget
    line = re.search(r"GPU memory: (.*) = (.*), within a budget of", caplog.text)
    parts = [
        parse_size(size.replace(",", "").replace(" bytes", ""))
        for size in re.findall(r"[\d.,]+ (?:.B|bytes)", line[1])
    ]
    assert len(parts) == 5 and sum(parts) == pytest.approx(parse_size(line[2]), rel=0.05)
    assert sum(parts) == pytest.approx(budget, rel=0.05)
    assert ours.cache.num_blocks > 1000


@pytest.mark.parametrize(
    ("spare", "options", "message"),
    [
        (0, {}, "no room for .* of weights"),
        (700 << 20, {"kv_cache_bytes": 1 << 30}, "no room for a KV cache"),
    ],
)
def test_what_does_not_fit_the_budget_is_refused(tiny, spare, options, message):
    device = plain_device()
    share = (device.memory().held + spare + 1) / device.memory().total
    with pytest.raises(SetupError, match=f"(?s){message}.*--gpu-memory-utilization"):
        Engine(tiny, BatchOptions(), TritonBackend(device), gpu_memory_utilization=share, **options)
