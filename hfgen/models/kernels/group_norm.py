"""The fused group norm as a PyTorch operator, which autograd and the compiler treat like any other."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

MAX_GROUP = 128
"""The most channels of one group."""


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
    with _launching(x, groups, silu) as (kernels, grid, options):
        vectors = _dense(weight, bias, offset, scale, shift, seeds)
        kernels.norm_forward[grid](
            _channels_last(x), *vectors, *outputs, x[0, 0].numel(), x.shape[1], eps, dropout, **options
        )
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
    with _launching(x, groups, silu) as (kernels, grid, options):
        inputs = _channels_last(dy), _channels_last(x), *_dense(weight, bias, scale, shift, seeds, statistics)
        kernels.norm_backward[grid](*inputs, *outputs, x[0, 0].numel(), x.shape[1], dropout, **options)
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


@contextmanager
def _launching(x: Tensor, groups: int, silu: bool) -> Iterator[tuple[Any, tuple[int, int], dict[str, Any]]]:
    """Give each program 64 channels if it can, or fewer where that would leave the GPU short of programs."""
    from hfgen.models.kernels import group_norm_triton

    count, channels = x.shape[:2]
    group, widest = channels // groups, max(16, min(64, count * channels // 512))
    span = max(group * n for n in range(1, groups + 1) if groups % n == 0 and (n == 1 or group * n <= widest))
    lanes = 1 << (span - 1).bit_length()
    options = {"SILU": silu, "GROUP": group, "SPAN": span, "LANES": lanes, "ROWS": 2048 // lanes, "num_warps": 8}
    with torch.cuda.device(x.device if x.is_cuda else -1):
        yield group_norm_triton, (count, channels // span), options


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _dense(*vectors: Tensor | None) -> list[Tensor | None]:
    return [None if vector is None else vector.contiguous() for vector in vectors]
