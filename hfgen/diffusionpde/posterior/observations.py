"""What was measured, in physical units."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hfgen.diffusionpde.geometry import corners
from hfgen.errors import UserError, did_you_mean, listing

Fields = Mapping[str, Tensor]
"""Each field by name, as [N, H, W]."""


class Boxes:
    """The means of one field over rectangles, without their masked nodes.

    A point sensor is a rectangle of one node. It may lie between nodes, and then interpolates the four around it.
    """

    mask: np.ndarray | None = None
    wraps: tuple[bool, bool] = (False, False)
    of_logs: bool = False
    """Whether it is to be given the field's logarithm."""

    def __init__(self, field: str, rows: Any, cols: Any, heights: Any = 1, widths: Any = 1) -> None:
        boxes = np.stack(np.broadcast_arrays(rows, cols, heights, widths), axis=-1).reshape(-1, 4)
        if boxes.dtype.kind not in "iuf" or not np.isfinite(boxes).all():
            raise UserError(f"The sensors of {field} need finite numbers for their rows and columns.")
        self.field, self.boxes = field, boxes.astype(float)
        self._terms: dict[tuple[torch.Size, torch.device], list[Tensor]] = {}

    def on(self, mask: np.ndarray | None, wraps: tuple[bool, bool], of_logs: bool = False) -> "Boxes":
        """The same boxes on a model's grid."""
        boxes = Boxes(self.field, *self.boxes.T)
        boxes.mask, boxes.wraps, boxes.of_logs = mask, wraps, of_logs
        return boxes

    @property
    def are_points(self) -> bool:
        return bool((self.boxes[:, 2:] == 1).all())

    def __call__(self, fields: Fields) -> Tensor:
        if self.field not in fields:
            hint = did_you_mean(self.field, fields)
            raise UserError(f"The model has no field {self.field}.{hint} It has {listing(fields)}.")
        field = fields[self.field]
        key = (field.shape[1:], field.device)
        if key not in self._terms:
            self._terms[key] = [part.to(field.device) for part in self._weights(field.shape[1:])]
        nodes, owners, weights = self._terms[key]
        values = field.flatten(1)[:, nodes]
        totals = field.new_zeros(len(self.boxes)).index_add(0, owners, weights.to(field.dtype))
        return field.new_zeros(len(field), len(self.boxes)).index_add(1, owners, values * weights) / totals

    @staticmethod
    def fault(box: np.ndarray, grid: Sequence[int], mask: np.ndarray | None, wraps: tuple[bool, bool]) -> str | None:
        """Why a box cannot be observed, if it cannot."""
        start, size, is_point = box[:2], box[2:], (box[2:] == 1).all()
        if not is_point and ((box % 1).any() or (size < 1).any()):
            return "is a block, which needs whole numbers, and sizes of 1 or more"
        if ((start < 0) | ((start + size > grid) & ~(np.array(wraps) & is_point & (start < grid)))).any():
            block = "" if is_point else f"has {size[0]:g}×{size[1]:g} nodes, and "
            extent = f"whose rows run from 0 to {grid[0] - 1} and whose columns from 0 to {grid[1] - 1}"
            return f"{block}is off the model's grid, {extent}"
        (row, col), (height, width) = np.floor(start + 0.5).astype(int) % grid, size.astype(int)
        if mask is not None and mask[row : row + height, col : col + width].all():
            return "is on a masked node, where the training data has no values"
        return None

    def _weights(self, grid: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """For each term of the sums: its node's flat index, its box, and its weight."""
        numbers, terms = np.arange(grid[0] * grid[1]).reshape(grid), []
        around, shares = corners(self.boxes[:, 0], self.boxes[:, 1], tuple(grid))
        for index, box in enumerate(self.boxes):
            if fault := self.fault(box, grid, self.mask, self.wraps):
                raise UserError(f"The sensor of {self.field} at row {box[0]:g}, col {box[1]:g} {fault}.")
            row, col, height, width = box.astype(int)
            nodes = around[:, index] if height == width == 1 else numbers[row : row + height, col : col + width].ravel()
            terms.append(np.broadcast_arrays(nodes, index, shares[:, index] if height == width == 1 else 1.0))
        nodes, owners, weights = map(np.concatenate, zip(*terms, strict=True))
        kept = (weights > 0) if self.mask is None else (weights > 0) & ~self.mask.ravel()[nodes]
        return torch.from_numpy(nodes[kept]), torch.from_numpy(owners[kept]), torch.from_numpy(weights[kept]).float()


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
        """Sensors at nodes, counted from 0, or between them. `pipe.locate` finds coordinates there."""
        if np.shape(rows) != np.shape(cols):
            raise UserError(f"The sensors of {field} need as many rows as cols.")
        return cls(Boxes(field, _on_host(rows), _on_host(cols)), values, noise)

    @classmethod
    def nodes(cls, field: str, values: Any, noise: Any) -> Self:
        """A field [H, W] at all nodes where it is not NaN: a whole frame, or one with gaps."""
        values = np.array(_on_host(values), float)
        if values.ndim != 2:
            raise UserError(f"The values of {field} are [rows, columns], not {list(values.shape)}.")
        known = ~np.isnan(values)
        return cls(
            Boxes(field, *np.nonzero(known)), values[known], np.broadcast_to(_on_host(noise), known.shape)[known]
        )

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
