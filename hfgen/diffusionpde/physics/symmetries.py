"""Maps from solutions to solutions. Each takes fields [N, C, H, W] and a number in (0, 1) for each sample."""

from collections.abc import Callable

import torch
from torch import Tensor

Symmetry = Callable[[Tensor, Tensor], Tensor]


def _half_the_time(change: Callable[[Tensor], Tensor]) -> Symmetry:
    return lambda x, draw: torch.where(draw[:, None, None, None] < 0.5, change(x), x)


def _rolled(x: Tensor, draw: Tensor, dim: int, direction: int = 1) -> Tensor:
    size = x.shape[dim]
    index = (torch.arange(size, device=x.device) + direction * (draw[:, None] * size).long()) % size
    return x.gather(dim, (index[:, None, :, None] if dim == 2 else index[:, None, None, :]).expand_as(x))


SYMMETRIES: dict[str, Symmetry] = {
    "flip_rows": _half_the_time(lambda x: x.flip(2)),
    "flip_columns": _half_the_time(lambda x: x.flip(3)),
    "transpose": _half_the_time(lambda x: x.transpose(2, 3)),
    "negate": _half_the_time(lambda x: -x),
    "reflect": _half_the_time(lambda x: -x.flip(3)),
    "roll_rows": lambda x, draw: _rolled(x, draw, 2),
    "roll_columns": lambda x, draw: _rolled(x, draw, 3),
    "roll_diagonal": lambda x, draw: _rolled(_rolled(x, draw, 2), draw, 3, -1),
}

NEED_A_SQUARE = ("transpose", "roll_diagonal")
