"""An affine warp without aliasing: double the resolution, resample, and halve it again."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SYM6 = (
    *(0.0154041093, 0.0034907121, -0.1179901111, -0.0483117426, 0.4910559419, 0.7876411410),
    *(0.3379294217, -0.0726375228, -0.0210602925, 0.0447249018, 0.0017677119, -0.0078007083),
)
"""The Symlet-6 low-pass filter. Being orthogonal, it undoes its own doubling."""


def rotation(angle: Tensor) -> Tensor:
    """[N, 2, 2]"""
    angle = angle.flatten()
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1).reshape(-1, 2, 2)


def warp(images: Tensor, matrix: Tensor, offset: Tensor) -> Tensor:
    """Make the output at u read `images` [N, C, H, W] at `matrix`·u + `offset` ([N, 2, 2] and [N, 2]).

    Points are (column, row), in pixels from the centre. Beyond its edges the image is reflected once. That margin is
    the same for every batch, so shapes are static and no sample depends on its neighbours.
    The result can be differentiated with respect to `images` any number of times.
    """
    function = partial(_warp, matrix=matrix, offset=offset)
    return _Linear.apply(images, function, False) if images.requires_grad else function(images)


class _Linear(torch.autograd.Function):
    """A linear function between tensors of one shape, or its transpose. Each is the other's backward pass.

    `grid_sample` has no second derivative in some releases. This needs none, nor the enlarged images kept in memory.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor], transposed: bool) -> Tensor:
        ctx.function, ctx.transposed = function, transposed
        with torch.autocast(x.device.type, enabled=False):
            return torch.autograd.functional.vjp(function, x, x)[1] if transposed else function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Linear.apply(grad, ctx.function, not ctx.transposed), None, None


def _warp(images: Tensor, matrix: Tensor, offset: Tensor) -> Tensor:
    height, width = images.shape[2:]
    rows_up, rows_down, y = _axis(height, images.device)
    columns_up, columns_down, x = _axis(width, images.device)
    matrix, offset = matrix[:, None, None], offset[:, None, None]
    source = matrix[..., 0] * x[:, None] + matrix[..., 1] * y[:, None, None] + offset
    # The padded image's centre has index 3·side − 3 of 6·side − 4, which lies half an index below the middle.
    grid = torch.stack([(4 * source[..., 0] - 1) / len(columns_up), (4 * source[..., 1] - 1) / len(rows_up)], dim=-1)
    enlarged = rows_up @ images @ columns_up.T
    if images.requires_grad and (images.is_mps or torch.are_deterministic_algorithms_enabled()):
        return rows_down @ gather_bilinearly(enlarged, grid) @ columns_down.T
    return rows_down @ F.grid_sample(enlarged, grid, align_corners=False) @ columns_down.T


def gather_bilinearly(images: Tensor, grid: Tensor) -> Tensor:
    """`grid_sample`, with a backward pass that is deterministic on a GPU, and that an Apple GPU has in PyTorch 2.11."""
    height, width = images.shape[2:]
    x, y = (((grid[..., axis].flatten(1) + 1) * side - 1) / 2 for axis, side in enumerate((width, height)))
    total = torch.zeros((), device=images.device)
    for column, row in ((x.floor() + dx, y.floor() + dy) for dx in (0, 1) for dy in (0, 1)):
        inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        index = ((row.long() * width + column.long()) * inside)[:, None].expand(-1, images.shape[1], -1)
        share = (1 - (x - column).abs()) * (1 - (y - row).abs()) * inside
        total = total + images.flatten(2).gather(2, index) * share[:, None]
    return total.unflatten(2, grid.shape[1:3])


@lru_cache
def _axis(side: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For one axis: the matrix that pads and doubles, the matrix that halves, and the doubled output's coordinates."""
    taps = torch.tensor([*SYM6, 0.0])

    def tap(index: Tensor) -> Tensor:
        return taps[torch.where((index >= 0) & (index < len(SYM6)), index, -1)]

    pixels, padded, fine = torch.arange(side), torch.arange(3 * side - 2), torch.arange(2 * side + 12)
    reflect = F.one_hot(side - 1 - ((padded - (side - 1)).abs() - (side - 1)).abs(), side).float()
    up = tap(torch.arange(2 * len(padded))[:, None] - 2 * padded + 5) @ reflect
    down = tap(fine - 2 * pixels[:, None] - 1)
    coordinates = (fine - 6) / 2 - (side - 1) / 2
    return up.to(device), down.to(device), coordinates.to(device)
