"""The LoRA kernels against the reference back end, and under the real scheduler."""

from array import array

import numpy as np
import pytest
from msgspec.structs import replace

from greenroom.kernels.backend import NO_ADAPTER, Capacity, SequenceState
from greenroom.kernels.choice import open_backend
from greenroom.kernels.lora_ops import Adapted, DeltaShape
from greenroom.spec.options import BatchOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Scope, Submit
from support.adapters import write_adapter
from support.checkpoints import write_checkpoint
from support.devices import assert_close, random_table, triton_backend
from support.engine import Engine
from support.lora import install

INPUTS, OUTPUTS = 1100, 150  # more than one split, and more than one tile
RANKS = {0: 19, 2: 3}  # slot 1 leaves the matrix alone


def products(backend, dtype, spans):
    """`spans` are each a slot and some tokens."""
    table = backend.matrix(random_table(0, 50, INPUTS, dtype))
    plain, matrix = (backend.matrix(random_table(seed, OUTPUTS, INPUTS, dtype, 0.03)) for seed in (1, 2))
    deltas = backend.deltas(DeltaShape(OUTPUTS, INPUTS, 3, 20, dtype))
    for slot, rank in RANKS.items():
        shapes = ((rank, INPUTS), (OUTPUTS, rank))
        deltas.write(slot, *(random_table(slot, *shape, dtype, 0.2).to_float32() for shape in shapes))

    def forward(ops):
        return ops.lora.linears(ops.embed(table), [Adapted(plain, None), Adapted(matrix, deltas)])[1]

    executor = backend.compile(forward, Capacity(48, 1, 1, 16, activation_dtype=dtype))
    sampler = backend.sampler(SamplingParams(), 1)
    states = [SequenceState(array("i", tokens), [], sampler, adapter=slot) for slot, tokens in spans]
    executor.run([(state, 0, len(state.tokens), 0) for state in states])
    return executor.logits(sum(len(state.tokens) for state in states)).copy()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_rows_gain_their_own_adapter_alone(dtype):
    spans = [(2, range(5)), (NO_ADAPTER, range(3)), (0, range(30)), (1, range(3)), (2, [4])]
    backend = triton_backend(exact=True, graphs=False)
    together = products(backend, dtype, spans)
    assert_close(together, products(open_backend("reference", 1), dtype, spans), dtype)
    assert np.array_equal(together[4], together[-1]) and np.array_equal(together[5:8], together[38:41])
    assert np.array_equal(together[37:38], products(backend, dtype, [(0, [29])]))
    backend.device.check_guards()


def test_graphs_serve_adapters_that_come_after_them(tmp_path):
    write_checkpoint(tmp_path, num_hidden_layers=1, num_attention_heads=3, num_key_value_heads=1)
    folders = [write_adapter(tmp_path / str(seed), tmp_path, seed) for seed in range(2)]
    batch, params = BatchOptions(max_num_seqs=3, max_num_batched_tokens=16), SamplingParams(logprobs=0)

    def scores(backend, **options):
        engine = Engine(tmp_path, batch, backend, kv_cache_bytes=1 << 20, **options)
        ids = ["", *(install(engine, folder) for folder in folders if options)]
        submit = Submit(0, list(range(3, 10)), params, max_tokens=3)
        results = engine.generate(
            [replace(submit, sequence_id=n, scope=Scope(adapter=id)) for n, id in enumerate(ids)]
        )
        return np.array([[each.logprob for each in own[1]] for own in results.values()])

    options = {"enable_lora": True, "max_loras": 2}
    actual = scores(backend := triton_backend(exact=True), **options)
    backend.device.check_guards()
    assert np.abs(actual - scores(None, **options)).max() < 1e-3 < np.abs(actual[1] - actual[2]).max()
    assert np.array_equal(actual[:1], scores(triton_backend(exact=True)))
