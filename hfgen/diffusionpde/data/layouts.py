"""Arrays whose axes have no names: which of them count samples and time, and where the grid's coordinates are."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hfgen.data.storage.files import suffix_of
from hfgen.diffusionpde.data.channels import MAX_CHANNEL_AXIS, Channels, Slicing, grid_axes, is_published, refuse_volume
from hfgen.diffusionpde.data.containers import Variable
from hfgen.diffusionpde.data.settings import FieldDataSettings
from hfgen.diffusionpde.geometry import EAST, NORTH, Axis, Geometry
from hfgen.errors import UserError, listing

Opened = dict[str, Variable]

_WELL = re.compile(r"t([012])_fields/")
"""The Well keeps scalars, vectors and tensors in three groups, as [trajectory, time, x, y, components...]."""
_COORDINATE = re.compile(r"(?i)(?:.*/)?(x|y|z|t|lat|lon|latitude|longitude)(?:-coordinate)?")
_SMOOTH = 0.5
"""Along an axis of independent samples, `_roughness` is 1."""


@dataclass(frozen=True)
class Layout:
    """How the arrays of one file set hold its samples or, under `data.frames`, its frames."""

    names: dict[str, str]
    """From each array's name as a field to its stored one."""
    letters: dict[str, str]
    """Of its axes: n counts samples, t frames, and the others belong to each."""
    stored: dict[str, tuple[int, ...]]
    slicings: dict[str, Slicing]
    groups: list[str]
    """The HDF5 groups that are the samples, if there are such."""

    @classmethod
    def of(cls, opened: Opened, settings: FieldDataSettings, where: str, is_one_sample: bool) -> Self:
        groups = groups_of(opened)
        prefix = f"{groups[0]}/" if groups else ""
        stored = {name.removeprefix(prefix): own.shape for name, own in opened.items() if name.startswith(prefix)}
        if any(map(_WELL.match, stored)):
            letters = _well_letters(stored, where)
            names = {_WELL.sub("", name) if settings.frames else name: name for name in letters}
            letters = {name: own if settings.frames else own.replace("t", "c") for name, own in letters.items()}
            framed = {name: re.sub("[nt]", "", letters[own]) for name, own in names.items()}
            slicings = {name: Slicing((own.index("h"), own.index("w"))) for name, own in framed.items()}
            return cls(names, letters, stored, slicings, [])
        letters = {}
        for name, shape in stored.items():
            axis = None if groups or is_one_sample else _sample_axis(shape, settings.axes)
            letters[name] = "".join("n" if index == axis else "c" for index in range(len(shape)))
        layout = cls({name: name for name in stored if stored[name]}, letters, stored, {}, groups)
        if not settings.fields and "z" in {own[1].lower() for own in map(_COORDINATE.fullmatch, stored) if own}:
            name = max(layout.shapes, key=lambda name: len(stored[name]))
            if sum(side > MAX_CHANNEL_AXIS for side in layout.shapes[name]) > 2:
                refuse_volume(name, where, str(list(layout.shapes[name])))
        return layout._with_time(settings, where) if settings.frames else layout

    def _with_time(self, settings: FieldDataSettings, where: str) -> Self:
        """Time is the first axis of a sample that is not the grid. Without one, the samples are the frames."""
        stated, shapes = (settings.axes or "").replace("n", ""), self.shapes
        grids = {name: shape for name, shape in shapes.items() if sum(side > 1 for side in shape) >= 2}
        letters, slicings = dict(self.letters), {}
        for name in _wanted(grids, settings):
            shape = grids[name]
            if (grid := grid_axes(shape, grids, stated)) is None:
                raise UserError(f"Cannot tell which axis of the field {name} in {where} is time. Set data.axes=nthw.")
            others = [axis for axis, side in enumerate(shape) if axis not in grid and side > 1]
            time = (stated.index("t") if stated.find("t") in others else None) if stated else next(iter(others), None)
            if time is not None and not stated and shape[time] <= MAX_CHANNEL_AXIS:
                raise UserError(
                    f"Cannot tell whether the axis of {shape[time]} in the field {name} in {where} is time. Set "
                    "data.axes, such as nthw if it is, or nchw if the samples are the frames."
                )
            if time is not None:
                place = [index for index, letter in enumerate(letters[name]) if letter == "c"][time]
                letters[name] = f"{letters[name][:place]}t{letters[name][place + 1 :]}"
                grid = grid[0] - (grid[0] > time), grid[1] - (grid[1] > time)
            slicings[name] = Slicing(grid)
        return type(self)(self.names, letters, self.stored, slicings, self.groups)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of one sample, or one frame."""
        sides = {name: zip(self.stored[own], self.letters[own], strict=True) for name, own in self.names.items()}
        return {name: tuple(side for side, letter in own if letter not in "nt") for name, own in sides.items()}

    @property
    def length(self) -> int | None:
        """The frames of each trajectory, if time has an axis of its own."""
        return max(self._counts("t", self.names).values(), default=None)

    def _counts(self, letter: str, fields: Iterable[str]) -> dict[str, int]:
        own = {field: self.names[field] for field in fields if letter in self.letters[self.names[field]]}
        return {field: self.stored[name][self.letters[name].index(letter)] for field, name in own.items()}

    def rows(self, channels: Channels, where: str) -> int:
        samples, frames = self._counts("n", channels.shapes), self._counts("t", self.names)
        for noun, counts in (("samples", samples), ("frames", frames)):
            if len(set(counts.values())) > 1:
                each = listing(f"{name} has {count:,}" for name, count in counts.items())
                raise UserError(f"The fields in {where} differ in their number of {noun}: {each}. Check data.axes.")
        return max(samples.values(), default=len(self.groups) or 1) * (self.length or 1)

    def find(self, field: str, row: int) -> tuple[str, tuple[Any, ...]]:
        """The stored array that holds a field in some row, and the index into it."""
        name, place = self.names[field], dict(zip("nt", divmod(row, self.length or 1), strict=True))
        index = tuple(place.get(letter, slice(None)) for letter in self.letters[name])
        return f"{self.groups[place['n']]}/{name}" if self.groups else name, index

    def describe(self, row: int) -> str:
        return "row {}, frame {}".format(*divmod(row, self.length)) if self.length else f"row {row}"

    def geometry(self, opened: Opened, channels: Channels) -> Geometry:
        """With coordinates if the file has two such lines that fit the grid, in an order that is beyond doubt."""
        lines = {}
        for name, (shape, load, attributes) in opened.items():
            word = _COORDINATE.fullmatch(name)
            is_line = word and [side for side in shape if side > 1] in ([side] for side in channels.grid)
            if word and is_line and word[1] not in lines:
                lines[word[1]] = Axis.of(word[1], load()[()], str(attributes.get("units", "")))
        axes = {{NORTH: "lat", EAST: "lon"}.get(axis.units, name.lower()): axis for name, axis in lines.items() if axis}
        pair = next((pair for pair in (("lat", "lon"), ("x", "y"), ("t", "x")) if set(pair) <= axes.keys()), ())
        fitting = [
            [axes[name] for name in order]
            for order in (pair, pair[::-1])
            if tuple(len(axes[name].values) for name in order) == channels.grid
        ]
        # On a square, PDEBench and The Well have x first, but NumPy's meshgrid has y.
        is_known = "lat" in pair or any(re.search("-coordinate|(grid|dimensions)/", name) for name in opened)
        units = [opened[self.find(name, 0)[0]].attributes.get("units", "") for name, _, _ in channels.chosen.values()]
        return Geometry.of(
            channels.grid, fitting[0] if len(fitting) == 1 or (fitting and is_known) else (None, None), units
        )


def groups_of(opened: Opened) -> list[str]:
    """PDEBench keeps a sample in each of the groups 0000, 0001, ..."""
    tops = {name.partition("/")[0] for name in opened if "/" in name}
    return sorted(filter(str.isdecimal, tops), key=int)


def settled(
    opened: Opened, settings: FieldDataSettings, where: str, is_one_sample: bool, notes: list[str]
) -> FieldDataSettings:
    """With the `data.frames` of The Well's layout, and the `data.axes` of arrays that have their samples last."""
    if any(map(_WELL.match, opened)):
        if not settings.frames and any(map(_WELL.match, settings.fields or ())):
            return settings
        fields = settings.fields and [_WELL.sub("", name) for name in settings.fields]
        return settings.model_copy(update={"frames": settings.frames or 1, "fields": fields})
    if settings.axes or settings.is_recorded or is_one_sample or groups_of(opened) or is_published(opened):
        return settings
    name = max(_wanted(opened, settings), key=lambda name: np.prod(opened[name].shape, dtype=float), default=None)
    if name is None or not _has_samples_last(opened[name], name, where):
        return settings
    notes.append(f"Taking the last axis of {name}, which is {list(opened[name].shape)}, for the samples.")
    return settings.model_copy(update={"axes": "hw" + "c" * (len(opened[name].shape) - 3) + "n"})


def _wanted(names: Iterable[str], settings: FieldDataSettings) -> list[str]:
    """The arrays that `data.fields` takes all or slices of."""
    return [name for name in names if any(f"{field}_".startswith(f"{name}_") for field in settings.fields or [name])]


def _has_samples_last(variable: Variable, name: str, where: str) -> bool:
    """Told by where the values are smooth, as on a grid. If that fails and the shape looks like it, it is refused."""
    sides = [side for side in variable.shape if side > 1]
    if len(sides) < 3 or (sides[0] != sides[1] == sides[2]):
        return False
    middle = tuple(slice(max(0, side // 2 - 16), side // 2 + 16) for side in variable.shape)
    try:
        values = np.asarray(variable.load()[middle], float).squeeze() if variable.load().dtype.kind in "buif" else None
    except ValueError:  # reading it will say why
        values = None
    first, second, last = (values is not None and _roughness(values, axis) < _SMOOTH for axis in (0, 1, -1))
    if first and second and not last and (len(sides) == 3 or sides[-1] > MAX_CHANNEL_AXIS >= sides[2]):
        return True
    is_matlab, is_square = suffix_of(where) == "mat", sides[0] == sides[1] != sides[2]
    if len(sides) > 3:
        in_doubt = is_matlab and is_square and first
    elif last and not first:
        in_doubt = False
    elif is_matlab:
        in_doubt = first or is_square or sides[2] > sides[0]
    else:
        in_doubt = (is_square and (first or sides[2] > 1.5 * sides[0])) or (sides[2] > 2 * max(sides[:2]) and not last)
    if in_doubt:
        raise UserError(
            f"Cannot tell which axis of the field {name} in {where} counts the samples: it is {list(variable.shape)}. "
            f"Set data.axes to {'nhw or hwn' if len(variable.shape) == 3 else 'such as nchw or hwcn'}."
        )
    return False


def _roughness(values: np.ndarray, axis: int) -> float:
    """Over the lines along an axis, the median ratio of their mean squared step to twice their variance."""
    with np.errstate(all="ignore"):
        ratios = np.square(np.diff(values, axis=axis)).mean(axis) / (2 * values.var(axis, ddof=1))
    ratios = ratios[np.isfinite(ratios)]
    return float(np.median(ratios)) if len(ratios) and values.shape[axis] > MAX_CHANNEL_AXIS else 1.0


def _sample_axis(shape: tuple[int, ...], axes: str | None) -> int:
    if axes and len(axes) == len(shape):
        return axes.index("n")
    return len(shape) - 1 if axes and axes.endswith("n") else 0


def _well_letters(stored: dict[str, tuple[int, ...]], where: str) -> dict[str, str]:
    """A field that does not vary in time lacks that axis, and one that is always the same lacks the first two."""
    orders = {name: int(match[1]) for name in stored if (match := _WELL.match(name))}
    ranks = {name: len(stored[name]) - order for name, order in orders.items()}
    fullest = max(ranks, key=lambda name: ranks[name])
    if ranks[fullest] > 4 or "dimensions/z" in stored:
        refuse_volume(fullest, where, str(list(stored[fullest][2:5])))
    leading = {4: "nt", 3: "n", 2: ""}
    return {name: f"{leading[rank]}hw{'c' * orders[name]}" for name, rank in ranks.items() if rank in leading}
