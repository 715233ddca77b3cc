"""What was measured, in physical units."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hfgen.errors import UserError, did_you_mean, listing

Fields = Mapping[str, Tensor]
"""Each field by name, as [N, H, W]."""


class Boxes:
    """The means of one field over rectangles. A point sensor is a rectangle of one node."""

    def __init__(self, field: str, rows: Any, cols: Any, heights: Any = 1, widths: Any = 1) -> None:
        boxes = np.stack(np.broadcast_arrays(rows, cols, heights, widths), axis=-1).reshape(-1, 4)
        if boxes.dtype.kind not in "iuf" or (boxes % 1 != 0).any() or (boxes[:, 2:] < 1).any():
            raise UserError(f"The sensors of {field} need whole numbers for rows and columns, and sizes of 1 or more.")
        self.field, self.boxes = field, boxes.astype(np.int64)
        self._indices: dict[tuple[torch.Size, torch.device], list[Tensor]] = {}

    def __call__(self, fields: Fields) -> Tensor:
        if self.field not in fields:
            hint = did_you_mean(self.field, fields)
            raise UserError(f"The model has no field {self.field}.{hint} It has {listing(fields)}.")
        field = fields[self.field]
        key = (field.shape[1:], field.device)
        if key not in self._indices:
            self._indices[key] = [part.to(field.device) for part in self._nodes(field)]
        nodes, owners, areas = self._indices[key]
        return field.new_zeros(len(field), len(areas)).index_add(1, owners, field.flatten(1)[:, nodes]) / areas

    def _nodes(self, field: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The flat indices of all boxes' nodes, the box of each of them, and each box's area."""
        _, height, width = field.shape
        starts, ends = self.boxes[:, :2], self.boxes[:, :2] + self.boxes[:, 2:]
        outside = ((starts < 0) | (ends > (height, width))).any(1)
        if outside.any():
            row, col = starts[outside][0]
            raise UserError(
                f"The sensor of {self.field} at row {row}, col {col} is not within the model's {height}×{width} grid. "
                "Rows and columns count from 0."
            )
        numbers = np.arange(height * width).reshape(height, width)
        nodes = np.concatenate([numbers[row : row + h, col : col + w].ravel() for row, col, h, w in self.boxes])
        areas = torch.from_numpy(self.boxes[:, 2:].prod(1))
        return torch.from_numpy(nodes), torch.repeat_interleave(areas), areas


@dataclass(frozen=True, eq=False)
class Observation:
    """values = operator(fields) + Gaussian noise.

    Args:
        operator: Any differentiable function from the fields by name, each [N, H, W], to [N, ...]. It must treat the
            N samples independently.
        values: What was measured, in the order of the operator's output for one sample.
        noise: The standard deviation of the measurement's error: one number, or one for each value.
    """

    operator: Callable[[Fields], Tensor]
    values: Any
    noise: Any

    def __post_init__(self) -> None:
        values, noise = (
            torch.as_tensor(np.array(_on_host(part), float)).flatten() for part in (self.values, self.noise)
        )
        if not len(values) or not values.isfinite().all():
            raise UserError("An observation needs at least one value, and all must be finite. Leave out the missing.")
        if len(noise) not in (1, len(values)) or not (noise.isfinite() & (noise >= 0)).all():
            raise UserError(f"The noise is a standard deviation of 0 or more: one, or one for each of {len(values)}.")
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "noise", noise.expand_as(values))

    @property
    def field(self) -> str | None:
        return self.operator.field if isinstance(self.operator, Boxes) else None

    @classmethod
    def points(cls, field: str, rows: Any, cols: Any, values: Any, noise: Any) -> Self:
        """Sensors at nodes, counted from 0."""
        if np.shape(rows) != np.shape(cols):
            raise UserError(f"The sensors of {field} need as many rows as cols.")
        return cls(Boxes(field, _on_host(rows), _on_host(cols)), values, noise)

    @classmethod
    def columns(cls, field: str, cols: Any, values: Any, noise: Any) -> Self:
        """Whole columns, such as wells, or fixed places at all times. `values` is [H, len(cols)]."""
        cols = np.atleast_1d(_on_host(cols))
        if np.shape(values)[1:] != cols.shape and (np.ndim(values), len(cols)) != (1, 1):
            raise UserError(f"The values of {len(cols)} columns are [rows, {len(cols)}], not {list(np.shape(values))}.")
        return cls(Boxes(field, np.arange(len(values))[:, None], cols), values, noise)

    @classmethod
    def block_means(cls, field: str, size: int | tuple[int, int], values: Any, noise: Any) -> Self:
        """A coarse image: `values[i, j]` is the mean over the block of `size` nodes that starts at (i, j)·size."""
        if np.ndim(values) != 2:
            raise UserError(f"Block means are a coarse image [rows, columns], not {list(np.shape(values))}.")
        (height, width), (rows, cols) = np.broadcast_to(size, 2), np.indices(np.shape(values))
        return cls(Boxes(field, rows * height, cols * width, height, width), values, noise)


def _on_host(values: Any) -> Any:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else values
