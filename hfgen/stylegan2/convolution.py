"""Convolutions and resampling that are as quick under a gradient penalty as in an ordinary backward pass.

PyTorch takes the second derivative of a convolution by convolving with a whole feature map as the kernel, and does so
even for a constant filter. Inside `input_gradient`, the first derivative is written as a plain convolution instead.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_state = threading.local()


def input_gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """∂Σfunction(x)/∂x, which can be differentiated again. Compiled code cannot be, so `function` runs eagerly."""
    x = x if x.requires_grad else x.detach().requires_grad_()
    _state.in_input_gradient = True
    try:
        with torch.compiler.set_stance("force_eager"):
            total = function(x).sum()
    finally:
        _state.in_input_gradient = False
    return torch.autograd.grad(total, x, create_graph=True)[0]


def convolve(
    x: Tensor, weight: Tensor, stride: int = 1, padding: int = 0, transposed: bool = False, groups: int = 1
) -> Tensor:
    geometry = ([stride] * 2, [padding] * 2, [1, 1], transposed, [0, 0], groups)
    if not torch.compiler.is_compiling() and getattr(_state, "in_input_gradient", False):
        return _Convolve.apply(x, weight.to(x.dtype), geometry)
    return torch.convolution(x, weight.to(x.dtype), None, *geometry)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, geometry: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return torch.convolution(x, weight, None, *geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        stride, padding, dilation, transposed, extra, groups = ctx.geometry
        if not torch.is_grad_enabled():
            wanted = [*ctx.needs_input_grad[:2], False]
            grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(grad, x, weight, None, *ctx.geometry, wanted)
            return grad_x, grad_weight, None
        if not transposed:  # the rows and columns that the stride left over
            extra = [(side + 2 * padding[0] - weight.shape[2]) % stride[0] for side in x.shape[2:]]
        # Only `input_gradient` gets here, and it needs no gradient of the weight.
        grad_x = torch.convolution(grad, weight, None, stride, padding, dilation, not transposed, extra, groups)
        return grad_x, None, None


class Filter(nn.Module):
    """A separable low-pass filter, and the changes of resolution that go through it."""

    kernel: Tensor

    def __init__(self, taps: Sequence[float]) -> None:
        super().__init__()
        line = torch.tensor(taps, dtype=torch.float32) / sum(taps)
        self.size = len(taps)
        self.register_buffer("kernel", torch.outer(line, line).flip(0, 1), persistent=False)

    def forward(self, x: Tensor, before: int, after: int, stride: int = 1, gain: float = 1.0) -> Tensor:
        """Pad with zeros, convolve, and keep every `stride`-th sample."""
        if before != after or before < 0:
            x, before = F.pad(x, (before, after) * 2), 0
        return convolve(x, (gain * self.kernel).repeat(x.shape[1], 1, 1, 1), stride, before, groups=x.shape[1])

    def up(self, x: Tensor) -> Tensor:
        kernel = (4 * self.kernel).flip(0, 1).repeat(x.shape[1], 1, 1, 1)
        doubled = convolve(x, kernel, 2, (self.size - 2) // 2, transposed=True, groups=x.shape[1])
        return doubled[:, :, : 2 * x.shape[2], : 2 * x.shape[3]]

    def down(self, x: Tensor) -> Tensor:
        return self(x, (self.size - 1) // 2, (self.size - 2) // 2, stride=2)

    def convolve_up(self, x: Tensor, weight: Tensor) -> Tensor:
        if weight.shape[2] == 1:
            return self.up(convolve(x, weight))
        x = convolve(x, weight.transpose(0, 1), stride=2, transposed=True)
        return self(x, (self.size - 1) // 2, (self.size - 2) // 2, gain=4)

    def convolve_down(self, x: Tensor, weight: Tensor) -> Tensor:
        if weight.shape[2] == 1:
            return convolve(self.down(x), weight)
        return convolve(self(x, (self.size + 1) // 2, self.size // 2), weight, stride=2)
