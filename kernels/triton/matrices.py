"""Weights on the device: a row for each output, so that matrices can be stacked into one."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch

from greenroom.kernels import weights
from greenroom.kernels.triton.device import Device, upload
from greenroom.kernels.weights import GROUP, Array, Dense, Quantized, Weight, gpu_code_bits

_PARTS = ("values", "scales", "minimums", "multipliers", "bias")
_QUANTIZED_AT_ONCE = 1 << 24


@dataclass(eq=False)
class Matrix:
    format: str
    inputs: int
    values: torch.Tensor  # floats, or codes: two to a byte if they have 4 bits, the earlier one low
    scales: torch.Tensor | None = None
    minimums: torch.Tensor | None = None
    multipliers: torch.Tensor | None = None  # for each output, since a stack's matrices each have their own
    bias: torch.Tensor | None = None
    whole: "Matrix | None" = None  # the stack that it is a view of
    first_output: int = 0  # its place there

    @property
    def outputs(self) -> int:
        return len(self.values)


def bytes_per_weight(format: str) -> float:
    return weights.bytes_per_weight(format, on_gpu=True)


def to_device(device: Device, values: Array, format: str | None = None) -> torch.Tensor:
    with warnings.catch_warnings(action="ignore"):  # that a mapped file cannot be written
        tensor = torch.from_numpy(values)
    return upload(device, tensor.view(torch.bfloat16) if format == "bfloat16" else tensor)


def upload_matrix(device: Device, weight: Weight, bias: Array | None) -> Matrix:
    outputs, inputs = weight.shape
    offsets = None if bias is None else to_device(device, bias)
    if isinstance(weight, Dense):
        return Matrix(weight.format, inputs, to_device(device, weight.values, weight.format), bias=offsets)
    codes = to_device(device, weight.codes)
    if gpu_code_bits(weight.format) == 4:
        packed = device.empty((outputs, inputs // 2), torch.uint8)
        codes = torch.add(codes[:, ::2], codes[:, 1::2], alpha=16, out=packed)
    scales = to_device(device, weight.scales)
    minimums = None if weight.minimums is None else to_device(device, weight.minimums)
    multipliers = device.empty((outputs,), torch.float32).fill_(weight.multiplier)
    return Matrix(weight.format, inputs, codes, scales, minimums, multipliers, offsets)


def can_stack(matrices: Sequence[Matrix]) -> bool:
    return len({(matrix.format, matrix.bias is None) for matrix in matrices}) == 1


def stackable_runs(matrices: Sequence[Matrix]) -> list[list[Matrix]]:
    """Cuts them so that none has to leave a stack, which launches already recorded would go on holding."""
    runs, alike = [[matrices[0]]], can_stack(matrices)
    for last, matrix in pairwise(matrices):
        if not (alike and (last.whole is matrix.whole is None or _are_neighbours(last, matrix))):
            runs.append([])
        runs[-1].append(matrix)
    return runs


def _are_neighbours(first: Matrix, second: Matrix) -> bool:
    return first.whole is second.whole and first.first_output + first.outputs == second.first_output


def stack(device: Device, matrices: Sequence[Matrix]) -> Matrix:
    """One matrix with all their outputs. Each becomes a view of it, so nothing is held twice."""
    leader, sizes = matrices[0], [matrix.outputs for matrix in matrices]
    if len(matrices) == 1:
        return leader
    if leader.whole and all(_are_neighbours(*pair) for pair in pairwise(matrices)):
        own = slice(leader.first_output, leader.first_output + sum(sizes))
        views = {name: each[own] for name in _PARTS if (each := getattr(leader.whole, name)) is not None}
        return Matrix(leader.format, leader.inputs, **views)
    stacked: dict[str, Any] = {}
    for name in _PARTS:
        if (first := getattr(leader, name)) is not None:
            whole = stacked[name] = device.empty((sum(sizes), *first.shape[1:]), first.dtype)
            for matrix, part in zip(matrices, torch.split(whole, sizes), strict=True):
                setattr(matrix, name, part.copy_(getattr(matrix, name)))
    del first
    device.trim()
    result = Matrix(leader.format, leader.inputs, **stacked)
    for matrix, end in zip(matrices, accumulate(sizes), strict=True):
        matrix.whole, matrix.first_output = result, end - matrix.outputs
    return result


def quantize(device: Device, weight: Dense, format: str) -> Quantized:
    """By GGUF's rules, a few rows at a time."""
    codes, scales = [], []
    step = max(1, _QUANTIZED_AT_ONCE // weight.shape[-1])
    for start in range(0, len(weight.values), step):
        groups = to_device(device, weight.values[start : start + step], weight.format).float()
        groups = torch.unflatten(groups, -1, (-1, GROUP))
        extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
        # A GPU divides by a plain number by multiplying, which can round the other way.
        scale = extreme.abs() / torch.full_like(extreme, 127) if format == "q8_0" else extreme / -8
        scaled = groups * torch.where(scale == 0, 0, scale.reciprocal())
        if format == "q8_0":
            rounded = 128 + (scaled.double() + 0.5 * scaled.sign()).trunc()
        else:
            rounded = (scaled + 8.5).trunc().clamp(max=15)
        codes.append(rounded.flatten(-2).to(torch.uint8).cpu())
        scales.append(scale[..., 0].half().cpu())
    return Quantized(format, torch.cat(codes).numpy(), torch.cat(scales).numpy())
