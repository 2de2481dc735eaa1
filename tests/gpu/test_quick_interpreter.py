"""Operations that the interpreter repeats follow their new inputs, and fail as they would the first time."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from support.devices import CARD, PoisonedDevice

pytestmark = pytest.mark.skipif(bool(CARD), reason="a card needs no interpreter")


@triton.jit
def combine(left, right, out, count, size: tl.constexpr):
    at = tl.arange(0, size)
    x, y = tl.load(left + at, at < count, 3), tl.load(right + at)
    tl.store(out + at, tl.where(x < y, x * x, x * y) - count)


def test_values_masks_and_types_are_those_of_each_launch():
    generator = torch.Generator().manual_seed(0)
    for count, dtype in enumerate([torch.int32, torch.float32, torch.int64] * 3):
        x, y, out = (9 * torch.randn(3, 8, generator=generator)).to(dtype)
        combine[(1,)](x, y, out, count, 8)
        x[count:] = 3
        assert torch.equal(out, torch.where(x < y, x * x, x * y) - count)


def test_a_repeated_store_out_of_bounds_reaches_the_guards():
    device, x = PoisonedDevice(), torch.ones(8)
    combine[(1,)](x, x, device.empty((8,), torch.float32), 8, 8)
    device.check_guards()
    combine[(1,)](x, x, device.empty((7,), torch.float32), 8, 8)
    with pytest.raises(AssertionError, match="out of bounds"):
        device.check_guards()


@pytest.mark.parametrize(("has_pointer", "size", "error"), [(True, 6, "power of 2"), (False, 8, "ptr type")])
def test_a_mistake_is_refused_every_time(has_pointer, size, error):
    x = torch.ones(8)
    for _ in range(2):
        combine[(1,)](x, x, x, 8, 8)
        with pytest.raises(InterpreterError, match=error):
            combine[(1,)](x, x if has_pointer else 5, x, 8, size)


@triton.jit
def load_or(source, is_there, otherwise):
    tl.store(source, tl.load(source, is_there != 0, otherwise))


def test_an_operation_that_looks_at_a_value_is_not_repeated():
    for is_there, otherwise, expected in [(0, 0, 0), (0, 5, 5), (2, 5, 7)]:
        load_or[(1,)](x := torch.tensor([7]), is_there, otherwise)
        assert x == expected
