"""Fields in files of arrays: many samples to a file, a file to each sample, or an HDF5 group to each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hfgen.data import splits
from hfgen.data.records import Broken, LazyRecords, Record, Source
from hfgen.data.storage.files import File, shared_folder, suffix_of
from hfgen.diffusionpde.data import containers
from hfgen.diffusionpde.data.channels import MAX_CHANNEL_AXIS, Channels
from hfgen.diffusionpde.data.containers import Variable, reading
from hfgen.diffusionpde.data.settings import FieldDataSettings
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
    rows: int
    groups: list[str] | None
    """The HDF5 groups that are the samples, if it has such."""
    axes: str | None
    opened: dict[str, Variable] | None = field(default=None, repr=False, compare=False)

    size = 0

    @property
    def name(self) -> str:
        return self.file_set.name

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"opened": None}

    def read(self) -> Sequence[Record]:
        opened = self.opened = self.opened or self.file_set.open()
        if not self.groups:
            for variable in self.channels.shapes:
                opened[variable].load()  # so that a damaged file fails once, and not for each row

        def record(row: int) -> Record:
            def array(variable: str) -> Any:
                if self.groups:
                    return opened[f"{self.groups[row]}/{variable}"].load()[()]
                shape, load = opened[variable]
                return load()[(slice(None),) * _sample_axis(shape, self.axes) + (row,)]

            name = f"{self.name}, row {row}"
            return Record(name, self.channels.stack(name, array))

        return LazyRecords(self.rows, record)


@dataclass
class PerFileBlock:
    """A block with one sample in each file set."""

    name: str
    file_sets: list[FileSet]
    channels: Channels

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
            return opened[variable].load()[()]

        content: np.ndarray | Broken = self.channels.stack(file_set.name, array)
        return Record(file_set.name, content)


def accepts(file: File) -> bool:
    return suffix_of(file.name) in containers.SUFFIXES


def split_names(file: File) -> list[str]:
    """The splits that the names of the file's arrays show, as in `x_train`."""
    with reading(file.name):
        return [] if suffix_of(file.name) == "npy" else list(_by_split(containers.variables(file)))


def read_arrays(files: list[File], settings: FieldDataSettings, extra_names: Sequence[str]) -> tuple[Source, Channels]:
    """`extra_names` are names besides the arrays' that may identify a published layout."""
    axes = settings.axes
    if axes and (axes.count("h") != 1 or axes.count("w") != 1 or axes.count("n") > 1):
        raise UserError(f"data.axes={settings.axes} needs one h, one w and at most one n, as in nchw.")
    file_sets = _file_sets(files, splits.usual_name(settings.split or "train"))
    with reading(file_sets[0].name):
        opened = file_sets[0].open()
    if _is_one_sample(opened, len(file_sets), settings, file_sets[0].name):
        shapes = {name: variable.shape for name, variable in opened.items()}
        channels = Channels.choose(shapes, settings, file_sets[0].name, extra_names)
        return Source([PerFileBlock(file_sets[0].name, file_sets, channels)], decoded=True), channels

    stacks: list[StackedBlock] = []
    for file_set in file_sets:
        with reading(file_set.name):
            opened = file_set.open() if stacks else opened
            groups, counts, shapes = _per_sample(opened, settings.axes)
            channels = stacks[0].channels if stacks else Channels.choose(shapes, settings, file_set.name, extra_names)
            channels.check(shapes)
        if len({counts[variable] for variable in channels.shapes}) > 1:
            each = listing(f"{variable} has {counts[variable]:,}" for variable in channels.shapes)
            raise UserError(
                f"The fields in {file_set.name} differ in their number of samples: {each}. Check data.axes."
            )
        variable = next(iter(channels.shapes))
        rows, length = counts[variable], shapes[variable][-1]
        if not axes and shapes[variable] == (rows, length) and length > 2 * rows:
            raise UserError(
                f"Cannot tell which axis of the field {variable} in {file_set.name} counts the samples: it is "
                f"{[rows, rows, length]}. Set data.axes to nhw or hwn."
            )
        stacks.append(StackedBlock(file_set, channels, rows, groups, settings.axes, None if stacks else opened))
    if not any(stack.rows for stack in stacks):
        raise UserError(f"{file_sets[0].name} holds no samples.")
    return Source([stack for stack in stacks if stack.rows], decoded=True), channels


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
    if file_sets == 1 or not opened or _groups(opened):
        return False
    name, (shape, _) = max(opened.items(), key=lambda item: len(item[1].shape))
    if len(shape) != 3 or shape[-1] <= MAX_CHANNEL_AXIS:
        return len(shape) <= 3
    if len(opened) > 1:
        return len({other[0] for other, _ in opened.values() if len(other) > 1 and min(other) > 1}) > 1
    if shape[0] > MAX_CHANNEL_AXIS and name != _ONLY_ARRAY:
        return False
    if shape[0] > MAX_CHANNEL_AXIS:
        raise UserError(
            f"Cannot tell whether the field {name} in {where}, which is {list(shape)}, is one sample or several. "
            "Set data.axes to nhw, chw or hwc."
        )
    return True


def _groups(opened: dict[str, Variable]) -> list[str]:
    """PDEBench keeps a sample in each of the groups 0000, 0001, ..."""
    tops = {name.partition("/")[0] for name in opened if "/" in name}
    return sorted(filter(str.isdecimal, tops), key=int)


def _per_sample(
    opened: dict[str, Variable], axes: str | None
) -> tuple[list[str] | None, dict[str, int], dict[str, tuple[int, ...]]]:
    """The groups that are samples, and each variable's number of samples and shape of one."""
    if groups := _groups(opened):
        first = f"{groups[0]}/"
        shapes = {name.removeprefix(first): shape for name, (shape, _) in opened.items() if name.startswith(first)}
        return groups, dict.fromkeys(shapes, len(groups)), shapes
    counts, shapes = {}, {}
    for name, (shape, _) in opened.items():
        if shape:
            axis = _sample_axis(shape, axes)
            counts[name], shapes[name] = shape[axis], shape[:axis] + shape[axis + 1 :]
    return None, counts, shapes


def _sample_axis(shape: tuple[int, ...], axes: str | None) -> int:
    if axes and len(axes) == len(shape):
        return axes.index("n")
    return len(shape) - 1 if axes and axes.endswith("n") else 0
