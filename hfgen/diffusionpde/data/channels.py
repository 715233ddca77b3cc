"""From a sample's named arrays to its channels: which axes are the grid, and which slices are wanted."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from hfgen.data.records import Broken, Source
from hfgen.diffusionpde.data.settings import MAX_FIELDS, FieldDataSettings
from hfgen.diffusionpde.geometry import Geometry
from hfgen.diffusionpde.physics import Grid
from hfgen.errors import HfgenError, UserError, did_you_mean, first_line, listing

Shapes = Mapping[str, tuple[int, ...]]
"""The shape of each array of one sample."""

MAX_CHANNEL_AXIS = 4
"""An axis up to this long is taken for channels."""
_MAX_BY_DEFAULT = 8
_MAX_SLICES, _MAX_VALUES = 2**16, 2**28
_NO_VOLUMES = "hfgen models 2-D grids, and no 3-D volumes."

_LAYOUTS = [
    ({"thresh_a_data", "thresh_p_data"}, {"a": "thresh_a_data", "u": "thresh_p_data"}),  # DiffusionPDE
    ({"f_data", "phi_data"}, {"f": "f_data", "u": "phi_data"}),
    ({"f_data", "psi_data"}, {"f": "f_data", "u": "psi_data"}),
    ({"a", "u_9", "t"}, {"w0": "a", "w1": "u_9"}),
    ({"nu", "tensor"}, {"a": "nu", "u": "tensor"}),  # PDEBench
    ({"metadata.json", "data_0", "data_1"}, {"a": "data_0", "u": "data_1"}),  # PosteriorBench and FunDPS
    ({"metadata.json", "a_0", "a_1", "u_0"}, {"sigma_t1": "a_0", "sigma_t2": "a_1", "u": "u_0"}),
]
"""Published layouts: the names that mark one, and its fields."""


class UnknownField(UserError):
    pass


class Slicing(NamedTuple):
    """What a reader knows of an array's axes."""

    grid: tuple[int, int]
    labels: Sequence[Sequence[str]] = ()
    """For each of the other axes, the names of its slices; by default their numbers."""


class Channel(NamedTuple):
    variable: str
    axes: tuple[int, int]
    """The axes of the rows and of the columns."""
    position: tuple[int, ...]
    """The index along the other axes."""


@dataclass(frozen=True)
class Channels:
    chosen: dict[str, Channel]
    shapes: Shapes
    grid: Grid
    default: list[Channel]
    """What would have been chosen without `data.fields`."""
    notes: list[str]

    @classmethod
    def choose(
        cls,
        shapes: Shapes,
        settings: FieldDataSettings,
        where: str,
        extra_names: Sequence[str] = (),
        slicings: Mapping[str, Slicing] = {},
    ) -> Self:
        """`extra_names` are further names that may identify a published layout."""
        grids = {name: shape for name, shape in shapes.items() if sum(side > 1 for side in shape) >= 2}
        held = listing((f"{name} {list(shape)}" for name, shape in shapes.items()), 12) or "no arrays"
        if not grids:
            raise UserError(f"{where} has no field on a grid. A sample there has {held}. data.axes names the axes.")
        slices = {name: _slices(name, grids, settings.axes, slicings.get(name)) for name in grids}
        known = {name: channel for group in slices.values() for name, channel in group.items()}
        layout = next((fields for needed, fields in _LAYOUTS if needed <= {*shapes, *known, *extra_names}), {})
        layout = {name: stored for name, stored in layout.items() if stored in known}

        chosen: dict[str, Channel] = {}
        for name in settings.fields or layout or grids:
            variable = name if name in grids else name.rstrip("_0123456789")
            stored = layout.get(name, name)
            if stored in known:
                group = {name: known[stored]}
            elif variable in grids and not slices[variable]:
                raise UserError(
                    f"Cannot tell which axes of the field {variable} in {where} are its grid: a sample is "
                    f"{list(grids[variable])}. Set data.axes, such as nchw or nthw. {_NO_VOLUMES}"
                )
            elif slices.get(name):
                group = slices[name]
            else:
                hint = did_you_mean(name, [*layout, *known])
                raise UnknownField(f"{where} has no field {name}.{hint} A sample there has {held}. Set data.fields.")
            if set(group.values()) & set(chosen.values()):
                raise UserError(f"data.fields names the field {name} twice. Keep one.")
            chosen |= group
        if len(chosen) > (MAX_FIELDS if settings.fields else _MAX_BY_DEFAULT):
            raise UserError(
                f"{where} has {len(chosen)} channels: {listing(chosen)}. Choose some with data.fields or, if they are "
                f"frames, set data.frames. {_NO_VOLUMES}"
            )

        sizes = {name: (grids[key][rows], grids[key][columns]) for name, (key, (rows, columns), _) in chosen.items()}
        if len(set(sizes.values())) > 1:
            each = listing(f"{name} is {height}×{width}" for name, (height, width) in sizes.items())
            raise UserError(f"The fields in {where} lie on different grids: {each}. Choose some with data.fields.")
        used, grid = {key: grids[key] for key, _, _ in chosen.values()}, next(iter(sizes.values()))
        notes = [
            f"Taking {grid[0]}×{grid[1]} for the grid of {name}, of which a sample is {list(shape)}."
            for name, shape in used.items()
            if math.prod(shape) > MAX_CHANNEL_AXIS * math.prod(grid) and not (settings.axes or name in slicings)
        ]
        return cls(chosen, used, grid, [known[name] for name in layout.values() or known], notes)

    def check(self, shapes: Shapes) -> None:
        for variable, expected in self.shapes.items():
            shape = shapes.get(variable)
            if shape != expected:
                found = "is missing" if shape is None else f"is {list(shape)}"
                raise ValueError(f"the field {variable} {found}, where earlier samples have {list(expected)}")

    def stack(self, name: str, read: Callable[[str], Any]) -> np.ndarray | Broken:
        """The sample called `name` as [C, H, W], given a way to read each of its variables."""
        try:
            arrays = {variable: np.asarray(read(variable)) for variable in self.shapes}
            self.check({variable: array.shape for variable, array in arrays.items()})
            for variable, array in arrays.items():
                if array.dtype.kind not in "buif":
                    raise ValueError(f"the field {variable} holds {array.dtype}, not real numbers")
            return np.stack([np.moveaxis(arrays[key], axes, (-2, -1))[at] for key, axes, at in self.chosen.values()])
        except (HfgenError, MemoryError):
            raise
        except Exception as error:
            return Broken(name, first_line(error))


class Found(NamedTuple):
    """What a reader makes of some files."""

    source: Source
    channels: Channels
    geometry: Geometry
    settings: FieldDataSettings
    """With what it chose."""


def refuse_volume(name: str, where: str, sides: str, example: str | None = None) -> NoReturn:
    remedy = f"Choose slices of it, as in data.fields={example}." if example else "Save slices of it."
    raise UserError(f"The field {name} in {where} is a 3-D volume, of {sides}. {_NO_VOLUMES} {remedy}")


def is_published(names: Iterable[str]) -> bool:
    """Whether arrays of these names are in a known layout, which has its samples first."""
    names = {*names, "u_9"}
    return any(needed <= names for needed, _ in _LAYOUTS) or {"input", "output"} <= names


def _slices(name: str, grids: Shapes, stated: str | None, slicing: Slicing | None) -> dict[str, Channel]:
    """A variable's channels by name; none if its axes are ambiguous."""
    shape = grids[name]
    axes = slicing.grid if slicing else grid_axes(shape, grids, (stated or "").replace("n", ""))
    if axes is None:
        return {}
    others = [side for axis, side in enumerate(shape) if axis not in axes]
    if math.prod(others) > _MAX_SLICES or math.prod(shape) > _MAX_VALUES:
        raise UserError(f"One sample of the field {name} is {list(shape)}, which is too large. Check data.axes.")
    labels = (slicing and slicing.labels) or [list(map(str, range(side))) for side in others]
    return {
        name + "".join(f"_{own[i]}" for i, own in zip(index, labels, strict=True) if len(own) > 1): Channel(
            name, axes, index
        )
        for index in np.ndindex(*others)
    }


def grid_axes(shape: tuple[int, ...], grids: Shapes, stated: str) -> tuple[int, int] | None:
    """The grid's axes: as stated, or those that match another field's grid, or two adjacent and clearly longest."""
    if len(stated) == len(shape):
        return stated.index("h"), stated.index("w")
    long = [axis for axis, side in enumerate(shape) if side > 1]
    if len(long) == 2:
        return long[0], long[1]
    plain = {tuple(side for side in other if side > 1) for other in grids.values()}
    pairs = [(axis, axis + 1) for axis in range(len(shape) - 1)]
    matching = [pair for pair in pairs if (shape[pair[0]], shape[pair[1]]) in plain]
    if len(matching) == 1:
        return matching[0]
    for rows, columns in pairs:
        rest, shorter = max(shape[:rows] + shape[columns + 1 :]), min(shape[rows], shape[columns])
        if rest < shorter and (rest <= max(MAX_CHANNEL_AXIS, shorter / 2) or shape[rows] == shape[columns]):
            return rows, columns
    if stated and max(stated.index("h"), stated.index("w")) < len(shape):  # a scalar beside vectors, or the reverse
        return stated.index("h"), stated.index("w")
    return None
