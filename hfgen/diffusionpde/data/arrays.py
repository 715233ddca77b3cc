"""Fields in files of arrays: many samples to a file, a file to each sample, or an HDF5 group to each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hfgen.data import splits
from hfgen.data.records import Block, Broken, LazyRecords, Record, Source
from hfgen.data.storage.files import File, shared_folder, suffix_of
from hfgen.diffusionpde.data import cf, containers, layouts
from hfgen.diffusionpde.data.channels import MAX_CHANNEL_AXIS, Channels, Found
from hfgen.diffusionpde.data.containers import Variable, reading
from hfgen.diffusionpde.data.layouts import Layout
from hfgen.diffusionpde.data.netcdf import read_netcdf
from hfgen.diffusionpde.data.regrid import time_range
from hfgen.diffusionpde.data.settings import FieldDataSettings
from hfgen.diffusionpde.data.windows import Span, describe_windows, window_blocks
from hfgen.errors import UserError, listing

_ONLY_ARRAY = "data"


class FileSet(NamedTuple):
    """The files that hold the same samples: one of named arrays, or a `.npy` file for each field."""

    files: dict[str, File]
    split: str

    @property
    def name(self) -> str:
        return " + ".join(file.name for file in self.files.values())

    def open(self) -> dict[str, Variable]:
        """The arrays by name. Of `x_train` and `x_test`, only this split's is given, as `x`."""
        found = {
            name or stem: variable
            for stem, file in self.files.items()
            for name, variable in containers.variables(file).items()
        }
        by_split = _by_split(found)
        if by_split and self.split not in by_split:
            raise UserError(f"{self.name} has no split {self.split}, only {listing(by_split)}.")
        return by_split.get(self.split, found)


@dataclass
class StackedBlock:
    """A block of many samples in one file set. Each process opens it once; open files are not pickled."""

    file_set: FileSet
    channels: Channels
    layout: Layout
    rows: int
    unpacks: bool
    opened: dict[str, Variable] | None = field(default=None, repr=False, compare=False)

    size = 0

    @property
    def name(self) -> str:
        return self.file_set.name

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"opened": None}

    def read(self) -> Sequence[Record]:
        opened = self.opened = self.opened or self.file_set.open()
        if not self.layout.groups:
            for variable in self.channels.shapes:
                opened[self.layout.names[variable]].load()  # so that a damaged file fails once, and not for each row

        def record(row: int) -> Record:
            def array(variable: str) -> Any:
                stored, index = self.layout.find(variable, row)
                return _values(opened[stored], index, self.unpacks)

            name = f"{self.name}, {self.layout.describe(row)}"
            return Record(name, self.channels.stack(name, array))

        return LazyRecords(self.rows, record)


@dataclass
class PerFileBlock:
    """A block with one sample in each file set."""

    name: str
    file_sets: list[FileSet]
    channels: Channels
    unpacks: bool

    size = 0

    @property
    def rows(self) -> int:
        return len(self.file_sets)

    @property
    def files(self) -> list[File]:
        """The first file of each sample."""
        return [next(iter(file_set.files.values())) for file_set in self.file_sets]

    def read(self) -> Sequence[Record]:
        return LazyRecords(self.rows, self._record)

    def _record(self, row: int) -> Record:
        file_set = self.file_sets[row]
        opened: dict[str, Variable] = {}

        def array(variable: str) -> Any:
            if not opened:
                opened.update(file_set.open())
            if variable not in opened:
                raise ValueError(f"the field {variable} is missing")
            return _values(opened[variable], (), self.unpacks)

        content: np.ndarray | Broken = self.channels.stack(file_set.name, array)
        return Record(file_set.name, content)


def _values(variable: Variable, index: tuple[Any, ...], unpacks: bool) -> Any:
    return cf.unpacked(variable.load()[index], variable.attributes if unpacks else {})


def accepts(file: File) -> bool:
    return suffix_of(file.name) in containers.SUFFIXES or cf.accepts(file)


def split_names(file: File) -> list[str]:
    """The splits that the names of the file's arrays show, as in `x_train`."""
    with reading(file.name):
        return [] if suffix_of(file.name) == "npy" or cf.accepts(file) else list(_by_split(containers.variables(file)))


def read_arrays(files: list[File], settings: FieldDataSettings, extra_names: Sequence[str]) -> Found:
    """`extra_names` are names besides the arrays' that may identify a published layout."""
    axes, unpacks = settings.axes, not settings.scale
    if axes and (axes.count("h") != 1 or axes.count("w") != 1 or axes.count("n") > 1):
        raise UserError(f"data.axes={settings.axes} needs one h, one w and at most one n, as in nchw.")
    with reading(files[0].name):
        is_hdf5 = suffix_of(files[0].name) in ("h5", "hdf5", "hdf")
        is_netcdf = cf.accepts(files[0]) or (is_hdf5 and unpacks and cf.is_netcdf(files[0]))
    if is_netcdf:
        return read_netcdf(files, settings)
    if time_range(settings.crop):
        raise UserError(f"{files[0].name} has no time coordinate for data.crop.")
    file_sets = _file_sets(files, splits.usual_name(settings.split or "train"))
    where, notes = file_sets[0].name, list[str]()
    with reading(where):
        opened = file_sets[0].open()
        is_one = _is_one_sample(opened, len(file_sets), settings, where)
        settings = layouts.settled(opened, settings, where, is_one, notes)
        layout = Layout.of(opened, settings, where, is_one)
        channels = Channels.choose(layout.shapes, settings, where, extra_names, layout.slicings)
        geometry = layout.geometry(opened, channels)

    blocks: list[Block] = []
    trajectories: list[list[Span]] = []
    if is_one and layout.length is None:
        blocks.append(PerFileBlock(where, file_sets, channels, unpacks))
        trajectories.append([Span(blocks[0], 0, range(len(file_sets)))])
    for file_set in () if blocks else file_sets:
        if file_set is not file_sets[0]:
            with reading(file_set.name):
                layout = Layout.of(file_set.open(), settings, file_set.name, is_one)
                channels.check(layout.shapes)
        if rows := layout.rows(channels, file_set.name):
            blocks.append(
                StackedBlock(file_set, channels, layout, rows, unpacks, opened if file_set is file_sets[0] else None)
            )
            before, length = int(trajectories[-1][0].times[-1]) + 1 if trajectories else 0, layout.length or rows
            starts = range(0, rows, length)
            trajectories += [[Span(blocks[-1], row, range(before + row, before + row + length))] for row in starts]
    if not blocks:
        raise UserError(f"{where} holds no samples.")
    if settings.frames:
        blocks = window_blocks(trajectories, settings.frames)
        notes.append(describe_windows(trajectories, settings.frames))
    return Found(Source(blocks, decoded=True, notes=notes), channels, geometry, settings)


def _by_split(found: dict[str, Variable]) -> dict[str, dict[str, Variable]]:
    by_split: dict[str, dict[str, Variable]] = {}
    for name, variable in found.items():
        words = re.split("[_/]", name)
        for word in filter(splits.is_split_name, words):
            bare = "_".join(other for other in words if other != word) or _ONLY_ARRAY
            by_split.setdefault(splits.usual_name(word), {})[bare] = variable
    return by_split if len(by_split) > 1 else {}


def _file_sets(files: list[File], split: str) -> list[FileSet]:
    """`.npy` files belong together where their paths differ in words only, as a/7.npy and u/7.npy do."""
    by_field: dict[str, list[File]] = {}
    shared = shared_folder(files)
    for file in files:
        words = re.findall(r"[^\W\d_]+", file.name.removeprefix(shared).rpartition(".")[0])
        by_field.setdefault("_".join(word for word in words if not splits.is_split_name(word)), []).append(file)
    numbers = {repr([re.findall(r"\d+", file.name) for file in group]) for group in by_field.values()}
    if any(suffix_of(file.name) != "npy" for file in files) or len(by_field) > 2 * MAX_CHANNEL_AXIS:
        return [FileSet({_ONLY_ARRAY: file}, split) for file in files]
    if len(numbers) > 1:
        each = listing(f"{len(group):,} like {group[0].name}" for group in by_field.values())
        raise UserError(f"These .npy files do not pair up as fields: {each}. Add the missing ones, or give a glob.")
    names = [name or _ONLY_ARRAY for name in by_field] if len(by_field) > 1 or len(files) == 1 else [_ONLY_ARRAY]
    return [FileSet(dict(zip(names, row, strict=True)), split) for row in zip(*by_field.values(), strict=True)]


def _is_one_sample(opened: dict[str, Variable], file_sets: int, settings: FieldDataSettings, where: str) -> bool:
    if settings.axes:
        return "n" not in settings.axes
    if file_sets == 1 or not opened or layouts.groups_of(opened):
        return False
    name, (shape, *_) = max(opened.items(), key=lambda item: len(item[1].shape))
    if len(shape) != 3 or shape[-1] <= MAX_CHANNEL_AXIS:
        return len(shape) <= 3
    if len(opened) > 1:
        return len({other[0] for other, *_ in opened.values() if len(other) > 1 and min(other) > 1}) > 1
    if shape[0] > MAX_CHANNEL_AXIS and name != _ONLY_ARRAY:
        return False
    if shape[0] > MAX_CHANNEL_AXIS:
        raise UserError(
            f"Cannot tell whether the field {name} in {where}, which is {list(shape)}, is one sample or several. "
            "Set data.axes to nhw, chw or hwc."
        )
    return True
