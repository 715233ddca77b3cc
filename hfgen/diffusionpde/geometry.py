"""Where a grid's nodes lie, what its fields are measured in, and the values between nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hfgen.data.labels import plain

NORTH, EAST = "degrees_north", "degrees_east"
_NAMES = {NORTH: ("lat", "latitude"), EAST: ("lon", "long", "lng", "longitude")}
_CF_UNITS = {NORTH: ("north", "n"), EAST: ("east", "e")}


@dataclass(frozen=True)
class Axis:
    name: str
    values: tuple[float, ...]
    """They rise or fall throughout."""
    units: str = ""
    period: float | None = None

    @classmethod
    def of(cls, name: str, values: Any, units: str = "") -> Self | None:
        """Latitude and longitude are told by their CF units or their names. None if the values are no coordinates."""
        values = np.ravel(values)
        if values.dtype.kind not in "iuf":
            return None
        for degrees, ends in _CF_UNITS.items():
            is_angle = plain(units) in ("", "deg", "degree", "degrees") and plain(name) in _NAMES[degrees]
            if is_angle or plain(units) in [start + end for start in ("degree", "degrees") for end in ends]:
                units = degrees
        period = 360.0 if units == EAST else None
        values = np.unwrap(values.astype(float), period=period) if period else values.astype(float)
        steps = np.diff(values)
        return cls(name, tuple(values.tolist()), units, period) if (steps > 0).all() or (steps < 0).all() else None

    @property
    def names(self) -> tuple[str, ...]:
        """What a user may call it, in `plain` form."""
        return (plain(self.name), *_NAMES.get(self.units, ()))

    @property
    def step(self) -> float:
        return (self.values[-1] - self.values[0]) / max(1, len(self.values) - 1)

    @property
    def wraps(self) -> bool:
        """Whether the first node follows the last."""
        return bool(self.period and abs(len(self.values) * abs(self.step) - self.period) < abs(self.step) / 2)

    def describe(self) -> str:
        return f"{self.name} {self.values[0]:g} to {self.values[-1]:g} {self.units}".strip()

    def locate(self, coordinates: Any) -> np.ndarray:
        """Positions in nodes, counted from 0. An end node stands for half a cell beyond it; further out is NaN."""
        sign = np.sign(self.step) or 1
        nodes, coordinates = sign * self._closed(), sign * np.asarray(coordinates, float)
        before, after = (0, 0) if self.wraps or len(nodes) < 2 else np.diff(nodes)[[0, -1]] / 2
        if self.period:
            coordinates = (coordinates - nodes[0] + before) % self.period + nodes[0] - before
        positions = np.interp(coordinates, nodes, np.arange(len(nodes)))
        positions = np.where(abs(positions - positions.round()) < 1e-3, positions.round(), positions)  # float32's error
        is_inside = (nodes[0] - before <= coordinates) & (coordinates <= nodes[-1] + after)
        return np.where(is_inside, positions % len(self.values), np.nan)

    def at(self, positions: Any) -> np.ndarray:
        """The inverse of `locate`."""
        nodes = self._closed()
        turns, positions = np.divmod(positions, len(self.values))
        return np.interp(positions, np.arange(len(nodes)), nodes) + turns * (nodes[-1] - nodes[0])

    def _closed(self) -> np.ndarray:
        again = [self.values[0] + np.sign(self.step) * self.period] if self.period and self.wraps else []
        return np.array([*self.values, *again])


@dataclass(frozen=True)
class Geometry:
    """What a model keeps of its data's description."""

    rows: Axis
    cols: Axis
    """Without coordinates, these two are called `row` and `col`, and count the nodes."""
    units: tuple[str, ...]
    """Of each field; empty where unknown."""
    frames: int | None = None
    """`data.frames`. A sample has all fields of its first frame, then those of the second, and so on."""
    step: float | None = None
    """The time from one frame to the next: in seconds if the data is `dated`, and else in its own unit."""
    dated: bool = False
    stored: tuple[int, int] | None = None
    crop: tuple[str, ...] = ()
    """The grid in the files, and the part of it that was read."""

    @classmethod
    def of(cls, grid: Sequence[int], axes: Sequence[Axis | None] = (None, None), units: Sequence[str] = ("",)) -> Self:
        """With coordinates only if both axes have them."""
        rows, cols = axes
        if rows is None or cols is None:
            rows, cols = Axis("row", tuple(range(grid[0]))), Axis("col", tuple(range(grid[1])))
        return cls(rows, cols, tuple(map(str, units)))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        def frozen(values: dict[str, Any]) -> Any:
            return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}

        return cls(**frozen(config | {key: Axis(**frozen(config[key])) for key in ("rows", "cols")}))

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return self.rows, self.cols

    @property
    def has_coordinates(self) -> bool:
        return self.rows.name != "row"

    @property
    def wraps(self) -> tuple[bool, bool]:
        return self.rows.wraps, self.cols.wraps

    def describe(self) -> str:
        return f"{self.rows.describe()}, {self.cols.describe()}"

    def unit(self, channel: int) -> str:
        return self.units[channel % len(self.units)]


def frame_names(fields: list[str], frames: int | None) -> list[str]:
    """The channels of a window. `u_2` is frame 2 of u."""
    return [f"{name}_{frame}" for frame in range(frames) for name in fields] if frames and frames > 1 else fields


def corners(rows: np.ndarray, cols: np.ndarray, grid: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The flat indices of the four nodes around each position, and their bilinear weights, each [4, ...].

    The nearest node comes first. Past the last node comes the first.
    """
    sides = []
    for positions, size in zip(np.broadcast_arrays(rows, cols), grid, strict=True):
        near = np.floor(positions + 0.5)
        away = positions - near
        sides.append([(near % size, 1 - abs(away)), ((near + np.sign(away)) % size, abs(away))])
    pairs = [(row * grid[1] + col, down * across) for row, down in sides[0] for col, across in sides[1]]
    return np.array([nodes for nodes, _ in pairs], np.int64), np.array([weights for _, weights in pairs])
