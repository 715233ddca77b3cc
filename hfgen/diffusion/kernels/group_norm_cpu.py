"""The group norm of `group_norm_triton` in PyTorch's own operators, for training on AMD's CPUs.

Each channel is reduced over its positions, and only those small results are pooled into groups. On channels-last
memory, the backward pass of `F.group_norm` takes about three times as long on an EPYC, probably because it writes
narrow groups with masked stores. On a Xeon, `F.group_norm` is the faster one.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

SUITS_THIS_CPU = hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("sse4a"))
"""Only AMD's designs have SSE4a. The choice is not timed, so that a run rounds alike each time it is launched."""

_LARGE = 2**17
"""With fewer elements, the many small operations cost more than they save."""


def pays(x: Tensor) -> bool:
    return SUITS_THIS_CPU and x.is_cpu and x.numel() >= _LARGE


class GroupNormByChannel(torch.autograd.Function):
    """norm(x + offset)·gain + level, for x of [N, C, H, W]. Those three broadcast to [N, C]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, offset: Tensor, gain: Tensor, level: Tensor, groups: int, eps: float) -> Tensor:
        means = x.mean((2, 3))
        centred = x - _spread(means)
        deviations = means + offset - _pooled(means + offset, groups)
        inverse = (_pooled(centred.square().mean((2, 3)) + deviations.square(), groups) + eps).rsqrt()
        ctx.save_for_backward(centred, deviations, inverse, gain)
        ctx.groups = groups
        return torch.addcmul(_spread(level + deviations * inverse * gain), centred, _spread(inverse * gain))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (centred, deviations, inverse, gain), positions = ctx.saved_tensors, dy.shape[2] * dy.shape[3]
        d_level = dy.sum((2, 3))
        d_gain = inverse * ((dy * centred).sum((2, 3)) + deviations * d_level)
        # dx = inverse·gain·dy + slope·centred + constant
        slope = -inverse.square() * _pooled(gain * d_gain, ctx.groups) / positions
        constant = slope * deviations - inverse * _pooled(gain * d_level, ctx.groups) / positions
        dx = torch.addcmul(_spread(constant), centred, _spread(slope)).addcmul_(dy, _spread(inverse * gain))
        return dx, inverse * gain * d_level + positions * constant, d_gain, d_level, None, None


def _pooled(of_channels: Tensor, groups: int) -> Tensor:
    """For each channel, the mean over its group."""
    grouped = of_channels.unflatten(1, (groups, -1))
    return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1)


def _spread(of_channels: Tensor) -> Tensor:
    return of_channels[:, :, None, None]
