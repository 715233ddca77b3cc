"""The fused group norm as a PyTorch operator, which autograd and the compiler treat like any other."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_GROUP = 128
"""The most channels of one group."""
_ENOUGH_PROGRAMS, _FEW_POSITIONS, _TILE = 512, 1024, 2048


def fits(x: Tensor, groups: int) -> bool:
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


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, _, scale, shift, seeds, groups, _, silu, dropout = inputs
    ctx.save_for_backward(x, weight, bias, scale, shift, seeds, output[1])
    ctx.constants = groups, silu, dropout


def _differentiate(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    dx, small = _gradients(dy, *ctx.saved_tensors, *ctx.constants)
    found = dx, *small[:2].sum(1), *small[2:], *[None] * 5
    return tuple(gradient if wanted else None for gradient, wanted in zip(found, ctx.needs_input_grad, strict=True))


group_norm.register_autograd(_differentiate, setup_context=_remember)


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
    from hfgen.diffusion.kernels import group_norm_triton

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
