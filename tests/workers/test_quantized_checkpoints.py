"""Checkpoints that other tools quantised, against transformers holding the dequantised weights.

The compressed-tensors library writes and dequantises its own formats. The AWQ, GPTQ and FP8 ones come
from the plain writers here, since their makers' libraries are built around a GPU.
"""

import json
import random
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from greenroom.spec.checkpoint import read_checkpoint, read_model_config
from greenroom.spec.errors import SetupError
from greenroom.workers.loading.sources import open_source
from support.checkpoints import VOCAB_SIZE, write_checkpoint
from support.engine import Engine, oracle_logits

TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=40)
# 192 cuts a block or a group of 128 short.
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
LAYER = "model.layers.0.mlp.down_proj"


def dense_model(folder):
    model = write_checkpoint(folder, "qwen2", "bfloat16", **SIZES)
    with torch.no_grad():
        # Uneven sizes, so that a scale taken from the wrong place shows.
        for layer in projections(model).values():
            outputs, inputs = layer.weight.shape
            layer.weight *= (0.1 + torch.rand(outputs, 1)) * (
                0.1 + torch.rand(inputs // 16)
            ).repeat_interleave(16)
    return model


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def set_config(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def change_tensors(folder, changes):
    """None removes a tensor."""
    tensors = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    } | changes
    save_file({k: v.contiguous() for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


def tile_extremes(weight, rows, columns):
    tiles = [band.split(columns, 1) for band in weight.split(rows)]
    return (
        torch.tensor([[pick(tile) for tile in band] for band in tiles]) for pick in (torch.min, torch.max)
    )


def spread(for_each_tile, rows, columns, shape):
    return for_each_tile.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]


def write_with_library(folder, preset, **changes):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = dense_model(folder)
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    args = scheme.weights = ct.QuantizationArgs(**scheme.weights.model_dump() | changes)
    ct.apply_quantization_config(
        model, ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    dequantized = {}
    for name, layer in projections(model).items():
        weight = layer.weight.data
        rows = len(weight) if args.strategy == "tensor" else 1
        low, high = tile_extremes(weight, *args.block_structure or (rows, args.group_size or weight.shape[1]))
        overall = None
        if args.strategy == "tensor_group":
            overall = layer.weight_global_scale.data = generate_gparam(low.min(), high.max())
        scale, zero = (
            p.reshape(layer.weight_scale.shape) for p in calculate_qparams(low, high, args, overall)
        )
        layer.weight_scale.data, layer.weight_zero_point.data = scale.bfloat16().float(), zero
        dequantized[f"{name}.weight"] = ct.fake_quantize(weight, layer.weight_scale.data, zero, args, overall)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file({k: v.contiguous() for k, v in model.state_dict().items()}, folder / "model.safetensors")
    compressor.update_config(folder)
    plain = dense_model(folder / "plain")
    plain.load_state_dict(dequantized, strict=False)
    return plain


def write_by_layer(folder, config, quantize):
    """`quantize` gives a layer's tensors, and the weights that they stand for."""
    model, changes = dense_model(folder), {}
    for name, layer in projections(model).items():
        parts, layer.weight.data = quantize(layer.weight.data)
        changes |= {f"{name}.{part}": tensor for part, tensor in ({"weight": None} | parts).items()}
    change_tensors(folder, changes)
    set_config(folder, config)
    return model


def round_to_integers(weight, bits, group, symmetric):
    """Codes, scales and zero points with a row for each input or group, and the rounded weights."""
    top = 2**bits - 1
    low, high = tile_extremes(weight, 1, group)
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).half()
    zeros = torch.full_like(low, (top + 1) / 2) if symmetric else (-low / scales).round().clamp(0, top)
    if not symmetric:
        zeros[:2, 0] = torch.tensor([0, top])  # the first wraps around in GPTQ's first version
    scale, zero = (spread(part.float(), 1, group, weight.shape) for part in (scales, zeros))
    codes = ((weight / scale).round() + zero).clamp(0, top)
    return codes.T.long(), scales.T, zeros.T.long(), (codes - zero) * scale


def pack_rows(fields, bits, order=None):
    order = order or range(32 // bits)
    return sum(
        fields[:, at :: len(order)] % 2**bits << (bits * place) for place, at in enumerate(order)
    ).int()


def write_awq(folder):
    def quantize(weight):
        codes, scales, zeros, rounded = round_to_integers(weight, 4, 64, symmetric=False)
        pack = partial(pack_rows, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
        return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales}, rounded

    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
    return write_by_layer(folder, config, quantize)


def write_gptq(folder, bits=4, group_size=32, sym=True, **config):
    def quantize(weight):
        group = weight.shape[1] if group_size == -1 else group_size
        codes, scales, zeros, rounded = round_to_integers(weight, bits, group, sym)
        return {
            "qweight": pack_rows(codes.T, bits).T,
            "qzeros": pack_rows(zeros if config.get("checkpoint_format") == "gptq_v2" else zeros - 1, bits),
            "scales": scales,
            "g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // group,
        }, rounded

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}
    return write_by_layer(folder, settings | config, quantize)


def write_fp8(folder, block=None):
    def quantize(weight):
        low, high = tile_extremes(weight, *block or weight.shape)
        scales = torch.maximum(-low, high) / 448
        scale = spread(scales, *block or weight.shape, weight.shape)
        values = (weight / scale).to(torch.float8_e4m3fn)
        parts = {"weight_scale_inv": scales} if block else {"weight_scale": scales.squeeze()}
        return parts | {"weight": values}, values.float() * scale

    return write_by_layer(folder, {"quant_method": "fp8", "weight_block_size": block}, quantize)


def library(preset, **changes):
    return partial(write_with_library, preset=preset, **changes)


ASYMMETRIC = {"symmetric": False, "zp_dtype": torch.int8}
# The writer, and the format that its layers should run in.
CASES = {
    "awq": (write_awq, "q4_1"),
    "gptq-4": (write_gptq, "q4_0"),
    "gptq-4-asymmetric-short-group": (partial(write_gptq, sym=False, group_size=128), "q4_1"),
    "gptq-4-v2": (partial(write_gptq, sym=False, checkpoint_format="gptq_v2"), "q4_1"),
    "gptq-8-act-order-by-row": (partial(write_gptq, bits=8, group_size=-1, desc_act=True), "q8_0"),
    "gptq-8-asymmetric": (partial(write_gptq, bits=8, sym=False), "q8_1"),
    "fp8-tensor": (write_fp8, "fp8"),
    "fp8-block": (partial(write_fp8, block=[128, 128]), "fp8"),
    "packed-int4": (library("W4A16", group_size=64), "q4_0"),
    "packed-int4-asymmetric": (library("W4A16_ASYM", group_size=32), "q4_1"),
    "packed-int8": (library("W8A16", strategy="channel", group_size=None), "q8_0"),
    "packed-int8-asymmetric": (library("W8A16", strategy="group", group_size=64, **ASYMMETRIC), "q8_1"),
    "int8": (library("W8A8"), "q8_0"),
    "int8-asymmetric": (library("W8A8", **ASYMMETRIC), "q8_1"),
    "float8-tensor": (library("FP8"), "fp8"),
    "float8-channel": (library("FP8_DYNAMIC"), "fp8"),
    "float8-block": (library("FP8_BLOCK"), "fp8"),
    "nvfp4": (library("NVFP4A16"), "nvfp4"),
    "mxfp4": (library("MXFP4A16"), "mxfp4"),
}


@pytest.mark.parametrize("case", CASES)
def test_weights_and_logits_match_the_dequantised_model(case, tmp_path):
    write, format = CASES[case]
    model = write(tmp_path)
    source, layers = open_source(read_checkpoint(tmp_path)), projections(model)
    census = source.census()
    assert census[format] == sum(layer.weight.numel() for layer in layers.values())
    assert (
        census.total()
        == sum(p.numel() for name, p in model.named_parameters() if "_proj." not in name) + census[format]
    )

    # Minimums and float32 scales are rounded to float16. All else is exact.
    exact = not format.endswith("_1") and case != "fp8-block"
    for name, layer in layers.items():
        expected = layer.weight.detach().numpy()
        error = np.abs(source.read(f"{name}.weight").to_float32() - expected).max()
        assert error <= (1e-6 if exact else 1e-3) * np.abs(expected).max(), name

    expected = oracle_logits(model, TOKENS)
    rounding = 1e-5 if exact else 3e-3
    # With every format but fp8, the native kernels round activations to 8 bits.
    for backend, tolerance in (("reference", rounding), ("cpu", rounding if format == "fp8" else 0.04)):
        logits = Engine(tmp_path, backend=backend, kv_cache_dtype="float32").logits(TOKENS)
        assert np.abs(logits - expected).mean() < tolerance * expected.std(), backend


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_scales_beyond_float16_keep_their_digits(factor, tmp_path):
    expected = projections(write_fp8(tmp_path, [128, 128]))[LAYER].weight.detach().numpy()
    name = f"{LAYER}.weight_scale_inv"
    change_tensors(tmp_path, {name: load_file(tmp_path / "model.safetensors")[name] * factor})
    weight = open_source(read_checkpoint(tmp_path)).read(f"{LAYER}.weight")
    np.testing.assert_allclose(weight.to_float32(), expected * factor, rtol=2**-10)


def compressed(format="pack-quantized", bits=4, **more):
    groups = {"all": {"weights": {"num_bits": bits}}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, **more}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "bits": "four"}, "bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp.*": {"bits": 8}}}, "dynamic"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed(bits=3), "int3"),
        (compressed(sparsity_config={"format": "sparse-bitmask"}), "sparse-bitmask"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        ("awq", "quantization_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_settings_are_named_from_the_config_alone(config, named, tiny, tmp_path):
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text())
    set_config(tmp_path, config)
    with pytest.raises(SetupError, match=named):
        read_model_config(tmp_path)


@pytest.mark.parametrize(
    ("part", "change", "named"),
    [
        ("g_idx", lambda tensor: tensor.flip(0), "act-order"),
        ("qzeros", lambda tensor: None, "lacks its tensor qzeros"),
        ("qzeros", lambda tensor: tensor[1:], "zero points"),
        ("qweight", lambda tensor: tensor.short(), "type I16"),
        ("qweight", lambda tensor: tensor[None], "not one matrix"),
        ("qweight", lambda tensor: tensor[:0], "empty qweight"),
        ("qweight", lambda tensor: tensor[1:], "184 inputs"),
        ("qweight", lambda tensor: tensor[4:], "group size"),
        ("scales", lambda tensor: tensor / 0, "not finite"),
    ],
)
def test_unusable_tensors_are_named(part, change, named, tmp_path):
    write_gptq(tmp_path)
    name = f"{LAYER}.{part}"
    change_tensors(tmp_path, {name: change(load_file(tmp_path / "model.safetensors")[name])})
    with pytest.raises(SetupError, match=f"{LAYER}.*{named}"):
        Engine(tmp_path)


def test_narrow_groups_and_a_missing_config_are_named(tmp_path):
    write_gptq(tmp_path, group_size=16)
    with pytest.raises(SetupError, match="group size 16"):
        Engine(tmp_path)
    set_config(tmp_path, None)
    with pytest.raises(SetupError, match="no quantization_config"):
        read_checkpoint(tmp_path)
