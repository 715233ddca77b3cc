"""From the stored grid to the model's: `data.crop` and `data.resolution`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hfgen.data.labels import plain
from hfgen.diffusionpde.geometry import Axis, Geometry, corners
from hfgen.diffusionpde.physics import Grid
from hfgen.errors import UserError

TIME = "time"


@dataclass(frozen=True)
class Regrid:
    """The positions of the model's nodes among the stored ones. Those past the last go on from the first."""

    stored: Grid
    rows: tuple[float, ...]
    cols: tuple[float, ...]

    @classmethod
    def choose(cls, stored: Geometry, crop: Sequence[str], resolution: Grid | None) -> Self:
        ranges = _ranges(stored, crop)
        nodes = [_cropped(axis, *ranges.get(index, ("", "", False))) for index, axis in enumerate(stored.axes)]
        sides = zip(stored.axes, nodes, resolution or map(len, nodes), strict=True)
        rows, cols = (tuple(_resampled(axis, kept, size).tolist()) for axis, kept, size in sides)
        return cls((len(stored.rows.values), len(stored.cols.values)), rows, cols)

    @staticmethod
    def share_coordinates(stored: Geometry, model: Geometry) -> bool:
        """Whether both have coordinates that should agree. Those of the unit square may be named either way round."""
        has_units = any(axis.units for axis in stored.axes) and any(axis.units for axis in model.axes)
        return has_units or (
            stored.has_coordinates and [own.name for own in stored.axes] == [own.name for own in model.axes]
        )

    @classmethod
    def onto(cls, stored: Geometry, model: Geometry) -> Self:
        """At a model's own coordinates, whichever way the stored ones run."""
        pairs = list(zip(stored.axes, model.axes, strict=True))
        rows, cols = (own.locate(wanted.values) for own, wanted in pairs)
        is_alike = all(set(own.names) & set(wanted.names) for own, wanted in pairs)
        if not is_alike or np.isnan([*rows, *cols]).any():
            raise UserError(f"The model's grid is {model.describe()}, but the data's is {stored.describe()}.")
        return cls((len(stored.rows.values), len(stored.cols.values)), tuple(rows.tolist()), tuple(cols.tolist()))

    @property
    def grid(self) -> Grid:
        return len(self.rows), len(self.cols)

    @property
    def strides(self) -> tuple[float, float]:
        rows, cols = ((nodes[-1] - nodes[0]) / max(1, len(nodes) - 1) for nodes in (self.rows, self.cols))
        return rows, cols

    @property
    def interpolates(self) -> bool:
        return any(position % 1 for position in self.rows + self.cols)

    def applied_to(self, stored: Geometry) -> Geometry:
        if not stored.has_coordinates:
            counted = Geometry.of(self.grid)
            return replace(stored, rows=counted.rows, cols=counted.cols)
        axes = []
        for axis, positions in zip(stored.axes, (self.rows, self.cols), strict=True):
            values = axis.at(positions)
            values -= axis.period if axis.period and values.max() > axis.period else 0
            axes.append(replace(axis, values=tuple(values.tolist())))
        return replace(stored, rows=axes[0], cols=axes[1])

    def __call__(self, fields: np.ndarray) -> np.ndarray:
        """[..., H, W]. A node is missing where the nearest stored one is, and a field of two values keeps them."""
        rows, cols = np.array(self.rows)[:, None], np.array(self.cols)
        if not self.interpolates:
            if self.grid == self.stored and (self.rows[0], self.cols[0]) == (0, 0) and cols[-1] == len(cols) - 1:
                return fields
            return fields[..., rows.astype(int) % self.stored[0], cols.astype(int) % self.stored[1]]
        nodes, weights = corners(rows, cols, self.stored)
        result = []
        for field in fields.reshape(-1, *self.stored):
            around = field.ravel()[nodes]
            mixed = np.nansum(around * weights, axis=0) / (weights * ~np.isnan(around)).sum(0).clip(1e-9)
            result.append(around[0] if two_values(field) else np.where(np.isnan(around[0]), np.nan, mixed))
        return np.reshape(result, (*fields.shape[:-2], *self.grid))


def two_values(field: np.ndarray) -> tuple[float, float] | None:
    """The values of a field that takes only two, such as the permeability of two materials."""
    field = field[~np.isnan(field)]
    low, high = (field.min(), field.max()) if field.size else (0, 0)
    return (float(low), float(high)) if low < high and ((field == low) | (field == high)).all() else None


def time_range(crop: Sequence[str] | None) -> tuple[str, str] | None:
    return next(((low, high) for name, low, high in map(_parsed, crop or ()) if name == TIME), None)


def in_space(crop: Sequence[str] | None) -> tuple[str, ...]:
    return tuple(entry for entry in crop or () if _parsed(entry)[0] != TIME)


def _parsed(entry: str) -> tuple[str, str, str]:
    if not (parts := re.fullmatch(r"(?:([^=]+)=)?([^:=]*):([^:=]*)", entry.replace(" ", ""))):
        raise UserError(
            f"data.crop: {entry} is no range. Give rows and columns, as in 0:64,16:80, or coordinates, as in "
            "lat=20:50,lon=-120:-70,time=1990:2020."
        )
    return plain(parts[1] or ""), parts[2], parts[3]


def _ranges(stored: Geometry, crop: Sequence[str]) -> dict[int, tuple[str, str, bool]]:
    """For the rows (0) and the columns (1): the two ends, and whether they are coordinates."""
    ranges = {}
    for place, (name, low, high) in enumerate(map(_parsed, in_space(crop))):
        counted = {"": place, "row": 0, "col": 1}
        named = {own: index for index, axis in enumerate(stored.axes) for own in axis.names} | counted
        if named.get(name, 2) > 1 or named[name] in ranges:
            raise UserError(f"data.crop takes one range for each of the grid's two axes: {stored.describe()}.")
        ranges[named[name]] = low, high, name not in counted
    return ranges


def _cropped(axis: Axis, low: str, high: str, by_coordinates: bool) -> np.ndarray:
    """Coordinates include both ends, as in xarray. Rows and columns are Python's slices."""
    values, nodes = np.array(axis.values), np.arange(len(axis.values))
    try:
        if by_coordinates:
            slack, start, stop = 1e-3 * abs(axis.step), float(low or values.min()), float(high or values.max())
            if axis.period:  # eastwards, across the seam if need be
                span = stop - start if stop >= start else (stop - start) % axis.period
                nodes = nodes[(values - start + slack) % axis.period <= span + 2 * slack]
            else:
                nodes = nodes[(min(start, stop) - slack <= values) & (values <= max(start, stop) + slack)]
        else:
            nodes = nodes[int(low or 0) : int(high or len(nodes))] if int(high or 0) <= len(nodes) else nodes[:0]
    except ValueError:
        raise UserError(f"data.crop: {low}:{high} needs two {'' if by_coordinates else 'whole '}numbers.") from None
    if axis.wraps and (gaps := np.flatnonzero(np.diff(nodes) > 1) + 1).size:
        nodes = np.concatenate([nodes[gaps[0] :], nodes[: gaps[0]] + len(values)])
    if len(nodes) < 2 or (np.diff(nodes) != 1).any():
        raise UserError(f"data.crop: {low}:{high} is no stretch of the {len(values)} nodes of {axis.describe()}.")
    return nodes


def _resampled(axis: Axis, nodes: np.ndarray, size: int) -> np.ndarray:
    """Every k-th node where the size divides; otherwise evenly from end to end, or around an axis that wraps."""
    if len(nodes) % size == 0 or (axis.wraps and len(nodes) == len(axis.values)):
        return nodes[0] + np.arange(size) * len(nodes) / size
    return nodes[0] + np.arange(size) * (len(nodes) - 1) / (size - 1)
