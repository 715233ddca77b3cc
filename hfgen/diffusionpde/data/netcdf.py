"""Fields in NetCDF files and Zarr stores, whose dimensions have names. A few frames are read at a time."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hfgen.data.records import Block, LazyRecords, Record, Source
from hfgen.data.storage.files import File
from hfgen.diffusionpde.data import cf
from hfgen.diffusionpde.data.channels import MAX_CHANNEL_AXIS, Channels, Found, Slicing, refuse_volume
from hfgen.diffusionpde.data.containers import reading
from hfgen.diffusionpde.data.regrid import time_range
from hfgen.diffusionpde.data.settings import FieldDataSettings
from hfgen.diffusionpde.data.windows import Span, describe_windows, window_blocks
from hfgen.diffusionpde.geometry import Axis, Geometry
from hfgen.errors import UserError, listing

_BLOCK_BYTES, _MOST_BLOCK_BYTES = 2**21, 2**26
"""A block is of whole chunks along time, unless those are larger than the second."""
_HELD_BYTES = 2**27
"""More than this is streamed."""
_UNEVEN = 0.25
"""Frames follow each other if their distance is within this share of the usual one, as months are."""


class Cut(NamedTuple):
    """Where one channel is stored."""

    file: File
    variable: str
    position: dict[str, int]


@dataclass
class FrameBlock:
    cuts: list[Cut]
    grid: dict[str, int]
    along: str | None
    start: int
    labels: Sequence[str]
    """Of each frame, for messages."""

    @property
    def name(self) -> str:
        return " + ".join(dict.fromkeys(cut.file.name for cut in self.cuts))

    @property
    def rows(self) -> int:
        return len(self.labels)

    @property
    def size(self) -> int:
        return 4 * self.rows * len(self.cuts) * math.prod(self.grid.values())

    def read(self) -> Sequence[Record]:
        frames = np.empty((self.rows, len(self.cuts), *self.grid.values()), np.float32)
        rows = {self.along: slice(self.start, self.start + self.rows)} if self.along else {}
        for file in dict.fromkeys(cut.file for cut in self.cuts):
            with cf.opened(file) as dataset:
                for channel, (own, name, index) in enumerate(self.cuts):
                    if own == file:
                        part = dataset.variables[name].isel(index | rows, missing_dims="ignore").load()
                        frames[:, channel] = cf.unpacked(part.transpose(..., *self.grid).values, part.attrs)
        return LazyRecords(self.rows, lambda row: Record(f"{self.name}, {self.labels[row]}", frames[row]))


class Stack(NamedTuple):
    """The variables of the files that hold the same moments, each with its file. No values are loaded."""

    name: str
    variables: dict[str, Any]
    files: dict[str, File]
    times: cf.Times | None


class Dimensions(NamedTuple):
    grid: tuple[str, ...]
    along: str | None
    """Time, or else the first that counts samples."""
    members: tuple[str, ...]
    """The others that count samples."""
    levels: tuple[str, ...]
    """Those whose slices are channels."""


def read_netcdf(files: list[File], settings: FieldDataSettings) -> Found:
    notes: list[str] = []
    stacks = _stacks(files, notes)
    channels, dimensions = _choose(stacks[0], settings, notes)
    lead = max(channels.shapes, key=lambda name: len(dimensions[name].members) + bool(dimensions[name].along))
    layout = dimensions[lead]
    stacks = [own if own.times and own.times.dim == layout.along else own._replace(times=None) for own in stacks]
    first = stacks[0]
    for stack in stacks[1:]:
        _check_alike(stack, first, channels, dimensions)

    step, frames, wanted = _usual_step(stacks), settings.frames or 1, time_range(settings.crop)
    labels = [label for stack in stacks if stack.times for label in stack.times.labels]
    period = f"runs from {labels[0]} to {labels[-1]}" if labels else "has no time coordinate"
    runs = _runs(stacks, channels, dimensions, lead, wanted, step if frames > 1 else None)
    if not runs or (wanted and not labels):
        raise UserError(f"{'data.crop leaves' if wanted else 'There are'} no frames in {first.name}, which {period}.")
    notes += [f"The data {period}{', before data.crop' if wanted else ''}."] if labels else []

    variable = first.variables[lead]
    blocks: list[Block] = [span.block for spans in runs for span in spans]
    is_streamed = sum(block.size for block in blocks) > _HELD_BYTES
    if settings.frames or labels or (layout.along and cf.role(variable, layout.along) == "time"):
        trajectories = [chained for spans in runs for chained in _chained(spans, step)]
        blocks = window_blocks(trajectories, frames)
        notes += [describe_windows(trajectories, frames)] if settings.frames else []
    if curved := [name for name, values in variable.coords.items() if set(values.dims) == set(layout.grid)]:
        notes.append(f"The coordinates {listing(curved)} vary along both axes, and are not kept.")
    units = [first.variables[name].attrs.get("units", "") for name, _, _ in channels.chosen.values()]
    geometry = Geometry.of(channels.grid, [_axis(variable, name) for name in layout.grid], units)
    source = Source(blocks, decoded=True, streamed=is_streamed, notes=notes)
    geometry = replace(geometry, step=step, dated=first.times.are_dates) if first.times else geometry
    return Found(source, channels, geometry, settings)


def _runs(
    stacks: list[Stack],
    channels: Channels,
    dimensions: dict[str, Dimensions],
    lead: str,
    wanted: tuple[str, str] | None,
    step: float | None,
) -> list[list[Span]]:
    """For each ensemble member, its blocks. Given a `step`, none has a gap in time."""
    runs: dict[tuple[int, ...], list[Span]] = defaultdict(list)
    layout, counted = dimensions[lead], 0
    for stack in stacks:
        sizes = stack.variables[lead].sizes
        length, grid = sizes.get(layout.along, 1), {dim: sizes[dim] for dim in layout.grid}
        kept = stack.times.within(*wanted) if stack.times and wanted else np.arange(length)
        rows = _block_rows(stack.variables[lead], layout, 4 * len(channels.chosen) * math.prod(channels.grid))
        for member in np.ndindex(*(sizes[name] for name in layout.members)):
            times = stack.times.values if stack.times else counted + np.arange(length)
            counted += length + (length > 1)  # without dates, only single frames follow each other from file to file
            index = dict(zip(layout.members, member, strict=True))
            whose = "".join(f", {name} {number}" for name, number in index.items())
            cuts = [
                Cut(stack.files[name], name, index | dict(zip(dimensions[name].levels, position, strict=True)))
                for name, _, position in channels.chosen.values()
            ]
            breaks = (np.diff(kept) > 1) | (np.diff(kept // rows) > 0)
            breaks |= abs(np.diff(times[kept]) - step) > _UNEVEN * step if step else False
            for part in filter(len, np.split(kept, np.flatnonzero(breaks) + 1)):
                labels = [(stack.times.labels[row] if stack.times else f"row {row}") + whose for row in part]
                block = FrameBlock(cuts, grid, layout.along, int(part[0]), labels)
                runs[member].append(Span(block, 0, tuple(times[part].tolist())))
    return list(runs.values())


def _stacks(files: list[File], notes: list[str]) -> list[Stack]:
    """In the order of time. Files of the same moments but other variables are joined."""
    by_times: dict[bytes, list[Stack]] = defaultdict(list)
    for file in files:
        with reading(file.name), cf.opened(file) as dataset:
            times = cf.times(dataset)
            numeric = {name: array for name, array in dataset.data_vars.items() if array.dtype.kind in "buif"}
        alike = by_times[times.values.tobytes() if times else b""]
        stack = next((stack for stack in alike if not stack.variables.keys() & numeric.keys()), None)
        if stack is None:
            alike.append(stack := Stack(file.name, {}, {}, times))
        stack.variables.update(numeric)
        stack.files.update(dict.fromkeys(numeric, file))
    if len(by_times) > 1 and (timeless := by_times.pop(b"", [])):
        notes.append(f"Left out, for having no time coordinate: {listing(stack.name for stack in timeless)}.")
    stacks = [stack for alike in by_times.values() for stack in alike]
    return sorted(stacks, key=lambda stack: stack.times.values[0] if stack.times else 0)


def _dimensions(array: Any, stated: str | None) -> Dimensions | None:
    """None for a variable that lies on no grid."""
    dims = [str(name) for name in array.dims]
    roles = {name: cf.role(array, name) for name in dims}
    if stated and len(stated) == len(dims):
        letters = {"n": "member", "t": "time", "c": "level", "h": "grid", "w": "grid"}
        roles = {name: letters[letter] for name, letter in zip(dims, stated, strict=True)}
        grid = [dims[stated.index("h")], dims[stated.index("w")]]
    else:
        grid = [name for name in dims if roles[name] == "grid"]
        grid = grid if len(grid) == 2 else [name for name in dims if array.sizes[name] > 1][-2:]
    others = [name for name in dims if name not in grid]
    if len(grid) < 2 or (not others and "time" in roles.values()):
        return None
    samples = [name for role in ("time", "member") for name in others if roles[name] == role]
    samples = samples or [name for name in others if not roles[name]][:1]
    levels = tuple(name for name in others if name not in samples)
    return Dimensions(tuple(grid), next(iter(samples), None), tuple(samples[1:]), levels)


def _choose(stack: Stack, settings: FieldDataSettings, notes: list[str]) -> tuple[Channels, dict[str, Dimensions]]:
    found = {name: _dimensions(array, settings.axes) for name, array in stack.variables.items()}
    dimensions = {name: own for name, own in found.items() if own}
    if not dimensions:
        held = listing(f"{name}({', '.join(array.dims)})" for name, array in stack.variables.items()) or "no variables"
        raise UserError(f"{stack.name} has no field on a grid of two dimensions. It has {held}.")
    if not settings.fields and any(own.along for own in dimensions.values()):
        if constant := [name for name, own in dimensions.items() if not own.along]:
            notes.append(f"Left out, for being the same in all samples: {listing(constant)}.")
        dimensions = {name: own for name, own in dimensions.items() if own.along}
    shapes, slicings = {}, {}
    for name, own in dimensions.items():
        array = stack.variables[name]
        shapes[name] = tuple(array.sizes[dim] for dim in (*own.levels, *own.grid))
        slicings[name] = Slicing((len(own.levels), len(own.levels) + 1), [cf.labels(array, dim) for dim in own.levels])
        for dim in own.levels:
            is_deep = array.sizes[dim] > (MAX_CHANNEL_AXIS if dim.lower() == "z" else 2 * MAX_CHANNEL_AXIS)
            if is_deep and cf.role(array, dim) == "level" and name in (settings.fields or [name]):
                sides = " × ".join(f"{array.sizes[dim]} {dim}" for dim in (*own.levels, *own.grid))
                refuse_volume(name, stack.name, sides, f"{name}_{cf.labels(array, dim)[-1]}")
    channels = Channels.choose(shapes, settings, stack.name, slicings=slicings)
    used = [dimensions[name] for name in channels.shapes]
    if len({own.grid for own in used}) > 1 or len({own.along for own in used} - {None}) > 1:
        each = listing(f"{name}({', '.join(stack.variables[name].dims)})" for name in channels.shapes)
        raise UserError(f"The fields in {stack.name} lie on different grids: {each}. Choose some with data.fields.")
    return channels, dimensions


def _check_alike(stack: Stack, first: Stack, channels: Channels, dimensions: dict[str, Dimensions]) -> None:
    for name in channels.shapes:
        if name not in stack.variables:
            raise UserError(f"{stack.name} lacks the field {name}, which {first.name} has. Choose files with a glob.")
        ours, theirs = first.variables[name], stack.variables[name]
        differences = ["dimensions"] if set(ours.dims) != set(theirs.dims) else []
        for dim in () if differences else (*dimensions[name].grid, *dimensions[name].levels):
            a, b = ours[dim].values, theirs[dim].values
            if a.shape != b.shape or not (np.allclose(a, b) if a.dtype.kind == "f" else np.array_equal(a, b)):
                differences.append(dim)
        differences += ["units"] if ours.attrs.get("units") != theirs.attrs.get("units") else []
        if differences:
            raise UserError(
                f"The field {name} differs in its {listing(differences)} between {first.files[name].name} and "
                f"{stack.files[name].name}. Convert one of them, or choose files with a glob."
            )


def _usual_step(stacks: list[Stack]) -> float:
    """Within the files or, if each has one frame, between them."""
    times = [stack.times.values for stack in stacks if stack.times] or [np.arange(2.0)]
    steps = np.concatenate([np.diff(own) for own in times])
    steps = steps if len(steps) else np.diff(np.unique(np.concatenate(times)))
    return float(np.sort(abs(steps))[(len(steps) - 1) // 2]) if len(steps) else 1.0


def _block_rows(array: Any, layout: Dimensions, frame_bytes: int) -> int:
    chunk = array.encoding.get("preferred_chunks", {}).get(layout.along, 1)
    return max(1, min(chunk * max(1, _BLOCK_BYTES // frame_bytes // chunk), _MOST_BLOCK_BYTES // frame_bytes))


def _chained(spans: list[Span], step: float) -> list[list[Span]]:
    """Trajectories: each span goes on from the one that ended a step before it, if there is one."""
    trajectories: list[list[Span]] = []
    recent: list[list[Span]] = []
    for span in sorted(spans, key=lambda span: span.times[0]):
        recent = [own for own in recent if span.times[0] - own[-1].times[-1] <= (1 + _UNEVEN) * step]
        before = [own for own in recent if span.times[0] - own[-1].times[-1] >= (1 - _UNEVEN) * step]
        if before:
            before[0].append(span)
        else:
            trajectories.append([span])
            recent.append(trajectories[-1])
    return trajectories


def _axis(array: Any, dim: str) -> Axis | None:
    if dim not in array.coords:
        return None
    coordinate = array[dim]
    return Axis.of(dim, cf.unpacked(coordinate.values, coordinate.attrs), str(coordinate.attrs.get("units", "")))
