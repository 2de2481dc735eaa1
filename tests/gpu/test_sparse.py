"""Sparse attention and HiSparse on the Triton back end."""

import numpy as np
import pytest

from greenroom.kernels.choice import open_backend
from greenroom.spec.errors import SetupError
from greenroom.spec.options import BatchOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Submit
from support.checkpoints import write_checkpoint
from support.devices import assert_close, triton_backend
from support.engine import Engine
from support.sparse_layers import run_layer

ON_HOST = frozenset({(0, "kv")})
# A guess proves wrong at the end of a run. With a prompt of 226, RocketKV evicts a shelf of its three.
CASES = {
    "indexed": ((16, 2, 1), [(40, (43, 6, -3, 2)), (1, (1, 1, 0, 1))], {"kv_heads": 1}),
    "quest": (64, [(93, (95, 2, -2, 2, 1)), (3, (3, 1, 0, 1, 0))], {"sinks": True}),
    "rocketkv": (64, [(226, (210, 17, 2, -2, 2))], {"kv_heads": 1, "heads": 3, "dim": 10}),
    "skip-softmax": (30.0, [(150, (150, 1, 3)), (1, (1, 20, 1))], {"sinks": True}),
}


@pytest.mark.parametrize("method", CASES)
def test_it_matches_the_reference(method):
    setting, sequences, shape = CASES[method]
    backend = triton_backend(graphs=False)
    actual, _ = run_layer(backend, method, setting, sequences, **shape)
    backend.device.check_guards()
    assert_close(actual, run_layer(open_backend("reference", 1), method, setting, sequences, **shape)[0])
    assert (
        np.abs(actual - run_layer(open_backend(None, 1), "dense", None, sequences, **shape)[0]).max() > 0.01
    )


def test_buffers_change_no_bit_and_nor_do_chunks():
    def run(counts, **capacity):
        backend = triton_backend(exact=True, graphs=False)
        result = run_layer(backend, "quest", 64, [(130, counts)], 2, 1, kv_dtype="int8", **capacity)
        backend.device.check_guards()
        return result

    expected, _ = run([143])
    actual, executor = run([131, *[1] * 9, 3], host_stores=ON_HOST)
    assert np.array_equal(actual, expected)
    chosen, missed = executor.buffer_counts()
    assert chosen == 13 * 3 and 3 < missed < chosen / 2


def test_hisparse_serves_a_context_larger_than_the_devices_pool(tmp_path):
    shape = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    write_checkpoint(tmp_path, intermediate_size=32, **shape)
    submit = Submit(0, list(range(100)), SamplingParams(temperature=0, logprobs=1), max_tokens=3)

    def start(**options):
        batch, backend = BatchOptions(max_num_seqs=1, max_num_batched_tokens=128), triton_backend(True, False)
        return Engine(
            tmp_path,
            batch,
            backend,
            sparse_attention="rocketkv",
            sparse_budget=64,
            max_model_len=128,
            **options,
        )

    with pytest.raises(SetupError, match="too small"):
        start(kv_cache_bytes=4096)
    with pytest.raises(SetupError, match=r"--hisparse .* too small"):
        start(kv_cache_bytes=4096, hisparse_bytes=4096)
    split, whole = start(kv_cache_bytes=4096, hisparse_bytes=1 << 20), start(kv_cache_bytes=20480)
    assert split.runner.executor.cache.memory.numel() == 4096
    assert split.generate([submit]) == whole.generate([submit])
    stats = split.scheduler.take_stats()
    assert 0 < stats.hisparse_misses < stats.hisparse_lookups == 2 * 15

    # A block is the same outside either, and comes back whole.
    assert split.cache.model_key == whole.cache.model_key
    [block] = split.scheduler.pool.find(split.scheduler.pool.keys)
    own, other, back = np.empty((3, 10240), np.uint8)
    split.runner.executor.export_blocks([block], [own])()
    whole.runner.executor.export_blocks([block], [other])()
    split.runner.executor.import_blocks([1 - block], [other])
    split.runner.executor.export_blocks([1 - block], [back])()
    assert np.array_equal(own, other) and np.array_equal(back, other)
