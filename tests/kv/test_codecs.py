"""The cold tiers' codecs, and their reading of both back ends' blocks."""

from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from greenroom.kernels.backend import Capacity, SequenceState
from greenroom.kernels.choice import open_backend
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.weights import Dense
from greenroom.kv.codecs import CODECS, open_codec
from greenroom.kv.codecs.block_values import layer_runs
from greenroom.kv.codecs.gear import Gear
from greenroom.spec.block_layout import FLOAT_BYTES, BlockLayout, LayerLayout
from greenroom.spec.checkpoint import read_checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.options import KV_CODECS, WorkerOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.sizes import round_up
from greenroom.spec.vocabulary import load_vocabulary
from greenroom.workers.scoring import Scorer
from support.devices import triton_backend
from support.engine import Engine

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
each_codec = pytest.mark.parametrize("name", KV_CODECS)
each_dtype = pytest.mark.parametrize("dtype", FLOAT_BYTES)
each_order = pytest.mark.parametrize("order", ["pages", "rows"])

MIXED = [(2, 64), (2, 64), (1, 10), (3, 80), (1, 7), (2, 64)]
LARGEST = {"float32": float(np.finfo(np.float32).max), "float16": 65504.0, "bfloat16": 255 * 2.0**120}


def make_layout(shapes, dtype="float16", order="pages", block_size=16):
    per_channel = 2 * block_size * FLOAT_BYTES[dtype]
    layers = (LayerLayout(heads, dim, heads * round_up(dim, 16) * per_channel) for heads, dim in shapes)
    return BlockLayout(order, dtype, block_size, tuple(layers))


def gaussian(layout):
    """For each layer, [keys, values][head][token][channel]."""
    rng = np.random.default_rng(0)
    return [rng.normal(size=(2, each.kv_heads, layout.block_size, each.head_dim)) for each in layout.layers]


def to_block(layout, layers, padding=np.nan):
    """Follows the layout's description, and shares no code with the codecs."""
    parts = []
    for layer in layers:
        layer = np.pad(layer, [(0, 0)] * 3 + [(0, -layer.shape[-1] % 16)], constant_values=padding)
        if layout.order == "rows":
            parts.append(layer)
            continue
        for page in np.split(layer, layout.block_size // 16, axis=2):
            for keys, values in zip(*page, strict=True):
                parts += [keys.T, values]
    numbers = np.concatenate([part.ravel() for part in parts]).astype(np.float32)
    return Dense("float32", numbers).convert(layout.dtype).values.tobytes()


def to_layers(layout, block):
    runs = [run.read(block).astype(np.float64) for run in layer_runs(layout)]
    return [layer for run in runs for layer in run.swapaxes(0, 1)]


def round_trip(codec, block):
    data, target = codec.encode(block), bytearray(b"\xff" * len(block))
    assert len(data) == codec.size
    codec.decode(memoryview(b"." + data)[1:], memoryview(target))  # a tier promises no alignment
    return bytes(target)


def through(name, layout, layers):
    return to_layers(layout, round_trip(open_codec(name, layout), to_block(layout, layers)))


def relative_error(actual, expected):
    return np.square(np.subtract(actual, expected)).sum() / np.square(expected).sum()


def exported(executor, blocks):
    targets = [np.empty(executor.block_layout.size, np.uint8) for _ in blocks]
    if finish := executor.export_blocks(blocks, targets):
        finish()
    return executor.block_layout, [target.tobytes() for target in targets]


@pytest.fixture(scope="module")
def prose(smol):
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split()[:200])
    return load_vocabulary(smol).encode(text, add_special_tokens=False)[:64]


@pytest.fixture(scope="module")
def real(smol, prose):
    engine = Engine(smol, backend="cpu", threads=1, max_model_len=128)
    engine.logits(prose[:47])
    return exported(engine.runner.executor, [2, 1])  # the sequence's first two


def real_errors(codec, layout, blocks):
    """Of keys, and of values."""
    before = np.array([to_layers(layout, block) for block in blocks])
    after = np.array([to_layers(layout, round_trip(codec, block)) for block in blocks])
    return np.array([relative_error(after[:, :, side], before[:, :, side]) for side in range(2)])


@each_dtype
@each_order
def test_bytes_become_numbers_and_the_same_bytes_again(dtype, order):
    layout = make_layout(MIXED, dtype, order, 48)
    layers = [np.rint(layer * 30) for layer in gaussian(layout)]
    block, target = to_block(layout, layers), bytearray(b"\xff" * layout.size)
    assert all(map(np.array_equal, to_layers(layout, block), layers))
    for run in layer_runs(layout):
        run.write(run.read(block), memoryview(target))
    assert target == to_block(layout, layers, padding=0)


@each_dtype
@pytest.mark.parametrize("device", ["cpu", "triton"])
def test_both_back_ends_export_the_keys_and_values_that_were_written(device, dtype):
    backend = open_backend("cpu", 1) if device == "cpu" else triton_backend(graphs=False)
    shapes = [(2, 10), (2, 10), (1, 80)]
    # Small whole numbers, which every type holds, as [keys, values][head][token][channel].
    written = [np.rint(layer * 20) for layer in gaussian(make_layout(shapes, block_size=32))]
    tables = [
        [backend.matrix(Dense("float32", np.hstack(side).astype(np.float32))) for side in layer]
        for layer in written
    ]

    def forward(ops):
        for index, ((heads, dim), (keys, values)) in enumerate(zip(shapes, tables, strict=True)):
            unturned = ops.rotation(np.zeros(dim // 2, np.float32), 1.0)
            layer = AttentionLayer(index, heads, heads, dim, 1.0)
            output = ops.attention(*map(ops.embed, (keys, keys, values)), unturned, layer)
        return output

    executor = backend.compile(forward, Capacity(32, 1, num_blocks=2, block_size=32, kv_dtype=dtype))
    state = SequenceState(array("i", range(32)), [array("i", [1])], backend.sampler(SamplingParams(), 32))
    executor.run([(state, 0, 32, 0)])
    layout, [block] = exported(executor, [1])
    assert layout == make_layout(shapes, dtype, "pages" if device == "cpu" else "rows", 32)
    assert all(map(np.array_equal, to_layers(layout, block), written))


@pytest.mark.parametrize("channels", [64, 80, 96, 128])
@pytest.mark.parametrize("uneven", [False, True])
def test_turboquant_is_near_the_gaussian_optimum(channels, uneven):
    layout = make_layout([(8, channels)] * 4)
    layers = np.array(gaussian(layout))
    if uneven:
        layers[..., [3, 4, 20, 41]] *= 10  # as in real keys; only the rotation makes these Gaussian
    keys = np.array(through("turboquant", layout, layers))[:, 0]
    assert 0.75 * 0.0095 < relative_error(keys, layers[:, 0]) < 1.05 * 0.0095


def test_turboquant_spends_nothing_on_a_shared_offset_and_spares_a_token_without_it():
    layout = make_layout([(8, 64)], "float32")
    [noise] = gaussian(layout)
    layer = noise + 5
    layer[:, :, 0] = noise[:, :, 0] / 10
    [decoded] = through("turboquant", layout, [layer])
    assert relative_error(decoded[:, :, 1:], layer[:, :, 1:]) < 0.001
    assert relative_error(decoded[:, :, 0], layer[:, :, 0]) < 0.011


def test_each_part_of_gear_lowers_the_error_on_real_blocks(real):
    layout, blocks = real
    parts = [{"rank": 0, "outlier_share": 0}, {"rank": 0}, {"outlier_share": 0}, {}, {"rank": 2}]
    backbone, with_outliers, with_rank, whole, rank_two = (
        real_errors(Gear(layout, **arguments), layout, blocks) for arguments in parts
    )
    for worse, better in [
        (backbone, with_outliers),
        (backbone, with_rank),
        (with_outliers, whole),
        (with_rank, whole),
        (whole, rank_two),
    ]:
        assert (better < 0.95 * worse).all()
    assert (whole < [0.0015, 0.008]).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_gear_keeps_outliers_exactly(dtype):
    layout = make_layout([(1, 64)], dtype)
    [layer] = gaussian(layout)
    layer[:, 0, 3, 9], layer[:, 0, 15, 63] = 1000, -344
    [decoded] = through("gear", layout, [layer])
    extreme = np.abs(layer) > 100
    assert (decoded[extreme] == layer[extreme]).all()
    assert relative_error(decoded[~extreme], layer[~extreme]) < 0.008


@pytest.mark.parametrize(("name", "head_bytes"), [("turboquant", 2 * 581), ("gear", 725 + 629)])
def test_the_size_is_as_stated(name, head_bytes):
    assert set(CODECS) == set(KV_CODECS)
    for order, dtype, pages in [("pages", "float16", 1), ("rows", "float32", 3)]:
        layout = make_layout([(5, 64)] * 2, dtype, order, 16 * pages)
        codec = open_codec(name, layout)
        assert len(codec.encode(bytes(layout.size))) == codec.size == 10 * pages * head_bytes


@each_codec
@each_dtype
@each_order
def test_layers_of_any_shape(name, dtype, order):
    layout = make_layout(MIXED, dtype, order, 32)
    layers = gaussian(layout)
    assert max(map(relative_error, through(name, layout, layers), layers)) < 0.012


@each_codec
def test_the_encoding_depends_on_the_numbers_alone(name):
    pages, rows = make_layout(MIXED), make_layout(MIXED, order="rows")
    layers, codec = gaussian(pages), open_codec(name, pages)
    blocks = [to_block(pages, layers), to_block(pages, [-layer for layer in layers])] * 4
    assert codec.encode(blocks[0]) == open_codec(name, rows).encode(to_block(rows, layers, padding=7))
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda block: round_trip(codec, block), blocks))
    assert together == [round_trip(codec, block) for block in blocks]


@each_codec
@each_dtype
def test_extreme_numbers(name, dtype):
    layout = make_layout([(2, 80)], dtype)
    [noise], largest = gaussian(layout), LARGEST[dtype]
    assert not np.any(through(name, layout, [noise * 0]))
    cases = {
        "constant": np.full_like(noise, -3),
        "constant rows": noise[..., :1] + noise * 0,
        "constant channels": noise[..., :1, :] + noise * 0,
        "one number": 1.0 * (noise == noise.max()),
        "all largest": np.full_like(noise, largest),
        "largest of both signs": np.sign(noise) * largest,
        "one largest": np.where(noise == noise.max(), largest, noise),
        "subnormal": noise * (1e-5 if dtype == "float16" else 1e-38),
    }
    for case, layer in cases.items():
        assert relative_error(through(name, layout, [layer]), [layer]) < 0.02, case


@each_codec
@each_dtype
def test_what_is_not_finite_counts_as_zero(name, dtype):
    layout = make_layout([(2, 64)], dtype)
    [layer], codec = gaussian(layout), open_codec(name, layout)
    layer[:, 0, 2, :3] = np.nan, np.inf, -np.inf
    cleaned = np.nan_to_num(layer, posinf=0, neginf=0)
    assert codec.encode(to_block(layout, [layer])) == codec.encode(to_block(layout, [cleaned]))
    for block in (b"\xff" * layout.size, np.random.default_rng(0).bytes(layout.size)):
        assert np.isfinite(to_layers(layout, round_trip(codec, block))).all()


@each_codec
def test_a_cache_that_is_not_of_floats_is_refused(name):
    with pytest.raises(SetupError, match=r"holds fp8\.\n.*--kv-cache-dtype"):
        open_codec(name, BlockLayout("rows", "fp8", 16, (LayerLayout(1, 16, 512),)))


def test_a_model_predicts_nearly_the_same_from_decoded_blocks(smol, prose):
    options = WorkerOptions(backend="cpu", threads=1, max_model_len=64, kv_cache_bytes=8 << 20)
    model = Scorer(read_checkpoint(smol), options, 64)
    [expected] = model.log_probabilities(prose, 48)
    for name in KV_CODECS:
        model.codec = open_codec(name, model.mover.block_layout)
        [actual] = model.log_probabilities(prose, 48)
        assert 0 < (np.exp(expected) * (expected - actual)).sum(axis=1).mean() < 0.05
