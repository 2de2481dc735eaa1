"""The latent ops on the native back ends, against the reference, and whole models on Triton."""

from array import array

import numpy as np
import pytest

from greenroom.kernels.backend import Capacity, SequenceState
from greenroom.kernels.choice import open_backend
from greenroom.kernels.cpu.backend import CpuBackend
from greenroom.kernels.latent_ops import Compression, LatentLayer, PartNorm, Turning
from greenroom.spec.cache_shape import Store
from greenroom.spec.options import BatchOptions
from greenroom.spec.sampling import SamplingParams
from support.devices import assert_close, random_table, triton_backend
from support.engine import Engine, oracle_logits
from support.family_checks import TOKENS
from support.tiny_deepseek import TINY

LENGTH, BLOCK = 1104, 48  # several segments, and several shares of an indexer's entries
HEADS, DIM, REST = 18, 24, 8
PROMPT = np.random.default_rng(0).integers(0, HEADS * DIM, LENGTH).tolist()
FREQUENCIES = np.array([1.0, 0.1, 0.01, 0.001], np.float32) / 64


class Run:
    """One sequence through the model `build(ops, table, vector)`. A table looks up random rows by token."""

    def __init__(self, backend, build, kv_dtype="float32"):
        def table(ops, seed, width):
            return ops.embed(backend.matrix(random_table(seed, HEADS * DIM, width)))

        def vector(seed, size):
            return backend.vector(random_table(seed, 1, size).values[0])

        self.backend, self.blocks = backend, list(range(LENGTH // BLOCK))[::-1]
        rows = 8 if hasattr(backend, "device") else LENGTH
        capacity = Capacity(rows, 1, len(self.blocks), BLOCK, kv_dtype)
        self.executor = backend.compile(lambda ops: build(ops, table, vector), capacity)

    def rows(self, *runs):
        """A step of these (start, count)."""
        state = SequenceState(
            array("i", PROMPT), [array("i", self.blocks)], self.backend.sampler(SamplingParams(), 1)
        )
        self.executor.run([(state, start, count, 0) for start, count in runs])
        return self.executor.logits(sum(count for _, count in runs)).copy()

    def with_cache_of(self, other):
        """The CPU fills the cache, which takes the interpreter too long. Entries have one layout in both."""
        data = list(np.empty((len(self.blocks), other.executor.block_layout.size), np.uint8))
        other.executor.export_blocks(self.blocks, data)
        for block, source in zip(self.blocks, data, strict=True):
            self.executor.import_blocks([block], [source])
        return self


def latent(top_k=None, tied=False):
    def build(ops, table, vector):
        store, keys, selection = Store(0, "latent", 1, DIM + REST), Store(0, "index", 1, 10), None
        turning = Turning(ops.rotation(FREQUENCIES, 1.0), DIM, interleaved=False)
        ops.latent.write(store, table(ops, 0, DIM + REST), turning, PartNorm(vector(1, DIM), 1e-6))
        if top_k:
            heads = 1 if tied else 7  # with one head, half of the scores are 0
            ops.latent.write(keys, table(ops, 2, 10))
            selection = ops.latent.select(table(ops, 3, heads * 10), table(ops, 4, heads), keys, top_k)
        queries, rest = table(ops, 5, HEADS * DIM), table(ops, 6, HEADS * REST)
        return ops.latent.attend(queries, LatentLayer(HEADS, 0.2, store), rest, selection)

    return build


def compressed(every, overlaps):
    def build(ops, table, vector):
        width = DIM * (1 + overlaps)
        values, gates = (Store(0, name, 1, width, 1, every * overlaps, "float32") for name in "vg")
        lasting, recent = Store(0, "groups", 1, DIM, every), Store(0, "window", 1, DIM, reach=49)
        ops.latent.write(values, table(ops, 0, width))
        ops.latent.write(gates, table(ops, 1, width))
        pooled = ops.latent.compress(Compression(values, gates, every, overlaps), vector(2, every * width))
        ops.latent.write(
            lasting, pooled, Turning(ops.latent.group_rotation(FREQUENCIES, 1.0, every), 16, True)
        )
        ops.latent.write(recent, table(ops, 3, DIM))
        layer = LatentLayer(HEADS, 0.2, lasting, recent)
        return ops.latent.attend(table(ops, 4, HEADS * DIM), layer, sinks=vector(5, HEADS))

    return build


@pytest.mark.parametrize(
    ("build", "kv_dtype"),
    [
        (latent(), "float32"),
        (latent(40), "int8"),
        (latent(700, tied=True), "float16"),
        (compressed(3, overlaps=True), "bfloat16"),
        (compressed(48, overlaps=False), "fp8"),
    ],
    ids=["dense", "selected", "ties", "overlapping groups", "long groups"],
)
def test_attention_matches_the_reference(build, kv_dtype):
    expected = Run(open_backend("reference", 1), build, kv_dtype).rows((0, LENGTH))
    # A number on the edge between two codes may be stored as either.
    tolerance = "float32" if kv_dtype == "float32" else "float16"
    cpu = Run(CpuBackend(1), build, kv_dtype)
    whole = cpu.rows((0, LENGTH))
    assert_close(whole, expected, tolerance)

    runs, rows = [(2, 1), (LENGTH - 1, 1)], [2, LENGTH - 1]
    assert np.array_equal(Run(CpuBackend(3), build, kv_dtype).with_cache_of(cpu).rows(*runs), whole[rows])
    triton = Run(triton_backend(exact=True, graphs=False), build, kv_dtype).with_cache_of(cpu)
    assert_close(triton.rows(*runs), expected[rows], kv_dtype if kv_dtype == "bfloat16" else tolerance)
    triton.backend.device.check_guards()


def test_exact_attention_does_not_depend_on_the_other_rows_or_on_graphs():
    cpu = Run(CpuBackend(1), latent(300))
    cpu.rows((0, 502))
    triton = Run(triton_backend(exact=True, processors=2), latent(300)).with_cache_of(cpu)
    assert np.array_equal(triton.rows((5, 1), (501, 1))[1:], triton.rows((501, 1)))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("glm_moe_dsa", {"num_key_value_heads": 2, "index_topk": 3, "indexer_types": ["full", "shared"]}),
        (
            "deepseek_v4",
            {
                "sliding_window": 3,
                "index_topk": 1,
                "compress_rate_csa": 2,
                "hc_sinkhorn_iters": 3,
                "hc_mult": 3,
            },
        ),
    ],
)
def test_a_model_matches_transformers(tmp_path, name, changes):
    few = {"num_hidden_layers": 2, "num_attention_heads": 2, "n_routed_experts": 3, "num_experts_per_tok": 2}
    model, backend = TINY[name](tmp_path, **few | changes, hidden_size=32), triton_backend(graphs=False)
    batch, tokens = BatchOptions(max_num_batched_tokens=8, max_num_seqs=8), TOKENS[:6]
    engine = Engine(
        tmp_path, batch, backend, kv_cache_bytes=1 << 20, kv_cache_dtype="float32", max_model_len=64
    )
    assert np.abs(engine.logits(tokens) - oracle_logits(model, tokens)).max() < 1e-3
    backend.device.check_guards()
