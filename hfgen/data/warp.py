"""An affine warp without aliasing: double the resolution, resample, and halve it again."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

SYM6 = (
    *(0.0154041093, 0.0034907121, -0.1179901111, -0.0483117426, 0.4910559419, 0.7876411410),
    *(0.3379294217, -0.0726375228, -0.0210602925, 0.0447249018, 0.0017677119, -0.0078007083),
)
"""The Symlet-6 low-pass filter. Being orthogonal, it undoes its own doubling."""


def warp(images: Tensor, matrix: Tensor, offset: Tensor) -> Tensor:
    """Make the output at u read `images` [N, C, H, W] at `matrix`·u + `offset` ([N, 2, 2] and [N, 2]).

    Points are (column, row), in pixels from the centre. Beyond its edges the image is reflected once. That margin is
    the same for every batch, so shapes are static and no sample depends on its neighbours.
    """
    height, width = images.shape[2:]
    rows_up, rows_down, y = _axis(height, images.device)
    columns_up, columns_down, x = _axis(width, images.device)
    matrix, offset = matrix[:, None, None], offset[:, None, None]
    source = matrix[..., 0] * x[:, None] + matrix[..., 1] * y[:, None, None] + offset
    # The padded image's centre has index 3·side − 3 of 6·side − 4, which lies half an index below the middle.
    grid = torch.stack([(4 * source[..., 0] - 1) / len(columns_up), (4 * source[..., 1] - 1) / len(rows_up)], dim=-1)
    fine = F.grid_sample(rows_up @ images @ columns_up.T, grid, align_corners=False)
    return rows_down @ fine @ columns_down.T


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
