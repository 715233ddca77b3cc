"""The two fast forms of the group norm: Triton's kernels as a PyTorch operator, and one for AMD's CPUs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

MAX_GROUP = 128
"""The most channels of one group."""
_ENOUGH_PROGRAMS, _FEW_POSITIONS, _TILE = 512, 1024, 2048

SUITS_THIS_CPU = hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("sse4a"))
"""Only AMD's designs have SSE4a. The choice is not timed, so that a run rounds alike each time it is launched."""

_LARGE = 2**17
"""With fewer elements, the many small operations cost more than they save."""


def fits_kernel(x: Tensor, groups: int) -> bool:
    is_small = x.shape[1] <= MAX_GROUP * groups and x.numel() // len(x) < 2**31
    return is_small and x.shape[2] * x.shape[3] > 1 and x.dtype != torch.float64


@torch.library.custom_op("hfgen::group_norm", mutates_args=())
def group_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    seeds: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """The result, and each channel's centre and inverse deviation. `seeds` has an integer for each sample's dropout."""
    outputs = _forward_outputs(x)
    tensors = _channels_last(x), *_dense(weight, bias, offset, scale, shift, seeds), *outputs
    _launch("norm_forward", x, groups, tensors, sum_count=2, eps=eps, dropout=dropout, SILU=silu)
    return outputs


@torch.library.custom_op("hfgen::group_norm_backward", mutates_args=())
def _gradients(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    seeds: Tensor | None,
    statistics: Tensor,
    groups: int,
    silu: bool,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    outputs = _backward_outputs(dy)
    tensors = _channels_last(dy), _channels_last(x), *_dense(weight, bias, scale, shift, seeds, statistics), *outputs
    _launch("norm_backward", x, groups, tensors, sum_count=3, dropout=dropout, SILU=silu)
    return outputs


@group_norm.register_fake
def _fake_forward(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _forward_outputs(x)


@_gradients.register_fake
def _fake_backward(dy: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _backward_outputs(dy)


def _forward_outputs(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x, memory_format=torch.channels_last), x.new_empty(*x.shape[:2], 2, dtype=torch.float32)


def _backward_outputs(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x, memory_format=torch.channels_last), x.new_empty(5, *x.shape[:2], dtype=torch.float32)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, _, scale, shift, seeds, groups, _, silu, dropout = inputs
    ctx.save_for_backward(x, weight, bias, scale, shift, seeds, output[1])
    ctx.constants = groups, silu, dropout


def _backward(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    dx, small = _gradients(dy, *ctx.saved_tensors, *ctx.constants)
    found = dx, *small[:2].sum(1), *small[2:], *[None] * 5
    return tuple(gradient if wanted else None for gradient, wanted in zip(found, ctx.needs_input_grad, strict=True))


group_norm.register_autograd(_backward, setup_context=_setup_context)


class Plan(NamedTuple):
    grid: tuple[int, int, int]
    """The programs: for samples, for spans of channels, and for stretches of positions."""
    options: dict[str, int]


def plan(shape: Sequence[int], groups: int) -> Plan:
    """A program takes up to 64 channels. To fill the GPU, it takes fewer or, in a large image, only some positions."""
    count, channels, positions = shape[0], shape[1], shape[2] * shape[3]
    group = channels // groups

    def span_within(limit: int) -> int:
        return max(group * n for n in range(1, groups + 1) if groups % n == 0 and (n == 1 or group * n <= limit))

    span = span_within(max(16, min(64, count * channels // _ENOUGH_PROGRAMS)))
    splits = positions > _FEW_POSITIONS and count * channels // span < _ENOUGH_PROGRAMS
    span = span_within(64) if splits else span
    lanes = 1 << (span - 1).bit_length()
    rows, stretch = _TILE // lanes, positions
    if splits:
        stretches = math.ceil(2 * _ENOUGH_PROGRAMS / (count * channels // span))
        stretch = rows * max(4, math.ceil(positions / stretches / rows))
    sizes = {"positions": positions, "channels": channels, "stretch": stretch}
    constants = {"GROUP": group, "SPAN": span, "LANES": lanes, "ROWS": rows, "num_warps": 8}
    return Plan((count, channels // span, math.ceil(positions / stretch)), sizes | constants)


def _launch(name: str, x: Tensor, groups: int, tensors: Sequence[Any], sum_count: int, **constants: Any) -> None:
    """Where positions are split, one launch takes `sum_count` sums of each stretch, and another uses their totals."""
    from hfgen.diffusion.networks import group_norm_triton

    grid, options = plan(x.shape, groups)
    kernel = getattr(group_norm_triton, name)[grid]
    with torch.cuda.device(x.device if x.is_cuda else -1):
        if grid[2] == 1:
            kernel(*tensors, None, **options, **constants, SUMS=True, WRITES=True)
        else:
            sums = x.new_empty(grid[2], sum_count, *x.shape[:2], dtype=torch.float32)
            kernel(*tensors, sums, **options, **constants, SUMS=True, WRITES=False)
            kernel(*tensors, sums.sum(0), **options, **constants, SUMS=False, WRITES=True)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _dense(*vectors: Tensor | None) -> list[Tensor | None]:
    return [None if vector is None else vector.contiguous() for vector in vectors]


def is_faster_by_channel(x: Tensor) -> bool:
    return SUITS_THIS_CPU and x.is_cpu and x.numel() >= _LARGE


class GroupNormByChannel(torch.autograd.Function):
    """norm(x + offset)·gain + level, for x of [N, C, H, W]. Those three broadcast to [N, C].

    Each channel is reduced over its positions, and only those small results are pooled into groups. On channels-last
    memory, the backward pass of `F.group_norm` takes about three times as long on an EPYC, probably because it writes
    narrow groups with masked stores. On a Xeon, `F.group_norm` is the faster one.
    """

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
