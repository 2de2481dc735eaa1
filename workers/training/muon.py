"""Muon: momentum whose update is made nearly orthogonal, so that a matrix learns in all directions.

torch's own always works in bfloat16, which is very slow on a processor without it.
"""

import torch
from torch import Tensor, nn

MOMENTUM, DECAY = 0.9, 0.05


class Muon(nn.Module):
    """A module, so that its state is saved and moved as the head's is."""

    def __init__(self, matrices: list[nn.Parameter], dtype: torch.dtype) -> None:
        super().__init__()
        self._matrices, self._dtype = matrices, dtype
        for index, matrix in enumerate(matrices):
            self.register_buffer(f"momentum_{index}", torch.zeros_like(matrix))

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for matrix, momentum in zip(self._matrices, self.buffers(), strict=True):
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - MOMENTUM)
            update = _orthogonal(matrix.grad.lerp_(momentum, MOMENTUM).to(self._dtype))
            gain = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
            matrix.mul_(1 - rate * DECAY).add_(update, alpha=-rate * gain)
            matrix.grad = None


def _orthogonal(x: Tensor) -> Tensor:
    """Newton-Schulz steps, which take every singular value to about 1."""
    if x.shape[0] > x.shape[1]:
        return _orthogonal(x.T.contiguous()).T
    x = x / (x.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
