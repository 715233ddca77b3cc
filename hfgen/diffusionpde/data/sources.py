"""Where fields come from: which files of a source hold them, tables of them, and the built-in equations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hfgen.data import splits
from hfgen.data.formats import tables
from hfgen.data.formats.columns import nested_array, nesting
from hfgen.data.records import LazyRecords, Record, Source
from hfgen.data.sources import Listing
from hfgen.data.storage import archives
from hfgen.data.storage.files import File, suffix_of
from hfgen.diffusionpde.data import arrays, cf
from hfgen.diffusionpde.data.channels import Channels, Found
from hfgen.diffusionpde.data.containers import reading
from hfgen.diffusionpde.data.settings import FieldDataSettings
from hfgen.diffusionpde.geometry import Geometry
from hfgen.diffusionpde.physics import EQUATIONS, Grid
from hfgen.errors import UserError, listing
from hfgen.runtime.randomness import derive_seed

BUILTIN_SOURCES = {f"builtin:{name}": name for name in EQUATIONS}
BUILTIN_COUNTS = {"train": 50_000, "validation": 1000, "test": 1000}
DEFAULT_SIDE, SIDES = 128, range(4, 513)
CASES_FOLDER = "PosteriorDataset_hf"
"""In PosteriorBench's repository, the test cases. They have the same names as its training sets."""


class FieldFiles(NamedTuple):
    is_table: bool
    """Whether the files are Arrow or parquet tables, and not files of arrays."""
    splits: splits.Splits
    nearby: list[File]

    def metadata(self, file: File) -> File | None:
        """The `metadata.json` beside a file or, for a split of a `DatasetDict`, one folder up."""
        folders = file.name.split("/")[:-1]
        by_name = {other.name: other for other in self.nearby}
        names = ("/".join([*folders[:depth], "metadata.json"]) for depth in (len(folders), len(folders) - 1))
        return next((by_name[name] for name in names if name in by_name), None)


def find_files(listed: Listing, settings: FieldDataSettings, cases: bool = False) -> FieldFiles:
    """The files that hold fields. With `cases`, test cases are preferred to training data of the same name."""
    files, nearby = cf.with_stores(listed.files), listed.nearby
    archives.forget_archives()
    if listed.whole and splits.are_left_to_datasets(files, any(map(tables.accepts, files))):
        return FieldFiles(True, splits.by_datasets(files, settings)[0], nearby)
    if settings.name:
        named = [file for file in files if settings.name in file.name.split("/")[:-1]]
        if not named:
            folders = dict.fromkeys(filter(None, (file.name.rpartition("/")[0] for file in files)))
            remedy = f"It has {listing(folders)}." if folders else "Leave it out."
            raise UserError(f"data.name={settings.name}: {settings.source} has no such folder. {remedy}")
        files = named
    files = [file for file in files if (CASES_FOLDER in file.name) == cases] or files
    if not any(tables.accepts(file) or arrays.accepts(file) for file in files):
        with reading(str(settings.source)):
            packed = [file for file in files if archives.is_tar(file) or suffix_of(file.name) == "zip"]
            inside = sorted((member for file in packed for member in archives.members(file)), key=lambda m: m.name)
        files, nearby = inside or files, inside or nearby
    if chosen := [file for file in files if tables.accepts(file)]:
        return FieldFiles(True, splits.by_layout(chosen, nearby, True, settings.split), nearby)
    if chosen := [file for file in files if arrays.accepts(file)]:
        inside_file = dict.fromkeys(arrays.split_names(chosen[0]), chosen) if len(chosen) == 1 else {}
        return FieldFiles(False, inside_file or splits.by_layout(chosen, nearby, True, settings.split), nearby)
    raise UserError(
        f"data.source={settings.source} holds no NetCDF, Zarr, .npz, .npy, .mat, HDF5, .pt, Arrow or parquet files. "
        f"It holds {listing((file.name for file in files), 3)}."
    )


@dataclass(frozen=True)
class GridColumns:
    """The columns of a table that hold fields. Before `channels` are chosen, these are all columns of nested lists."""

    names: list[str]
    channels: Channels | None = None

    def records(self, table: pa.Table | pa.RecordBatch, file: File, first_row: int) -> Sequence[Record]:
        def record(row: int) -> Record:
            assert self.channels is not None
            name = f"{file.name}, row {first_row + row}"
            return Record(name, self.channels.stack(name, lambda column: read_cell(table, column, row)))

        return LazyRecords(len(table), record)


def grid_columns(schema: pa.Schema, where: str) -> GridColumns:
    return GridColumns([field.name for field in schema if nesting(field.type) >= 2])


def read_tables(files: list[File], settings: FieldDataSettings, extra_names: Sequence[str]) -> Found:
    if settings.frames:
        raise UserError("data.frames needs files of arrays, and not tables. Choose frames with data.fields.")
    source, surveys = tables.survey(files, grid_columns)
    first = surveys[0].blocks[0]
    with reading(first.file.name):
        table = first.table(first.columns.names)
        shapes = {column: read_cell(table, column, 0).shape for column in first.columns.names}
    channels = Channels.choose(shapes, settings, first.file.name, extra_names)
    columns = GridColumns(list(channels.shapes), channels)
    source.blocks = [replace(block, columns=columns) for survey in surveys for block in survey.blocks]
    source.decoded = True
    return Found(source, channels, Geometry.of(channels.grid), settings)


def read_cell(table: pa.Table | pa.RecordBatch, column: str, row: int) -> np.ndarray:
    array = nested_array(table.column(column), row)
    if array is None or not array.size:
        raise ValueError(f"the field {column} is empty, or its rows differ in length")
    return array


@dataclass(frozen=True)
class SeedBlock:
    """A built-in split. Sample i's record is only a seed, from the split and i, so the loader's workers solve it."""

    name: str
    rows: int

    size = 0

    def read(self) -> Sequence[Record]:
        return LazyRecords(self.rows, lambda i: Record(f"{self.name}, row {i}", np.array(derive_seed(self.name, i))))


@dataclass(frozen=True)
class Solver:
    """From a seed to the chosen fields of a built-in equation."""

    equation: str
    channels: Channels

    def __call__(self, seed: np.ndarray) -> np.ndarray:
        equation = EQUATIONS[self.equation]
        fields = equation.draw(np.random.default_rng(seed.item()), self.channels.grid)
        return fields[[equation.fields.index(channel.variable) for channel in self.channels.chosen.values()]]


def generate(settings: FieldDataSettings) -> tuple[Source, Solver]:
    if settings.source not in BUILTIN_SOURCES:
        raise UserError(
            f"data.source={settings.source} names no fields. The built-in ones are {listing(BUILTIN_SOURCES)}."
        )
    name = BUILTIN_SOURCES[settings.source]
    grid: Grid = settings.resolution or (DEFAULT_SIDE, DEFAULT_SIDE)
    if not set(grid) <= set(SIDES):
        raise UserError(f"{settings.source} is made at a data.resolution from {SIDES[0]} to {SIDES[-1]}.")
    if settings.crop or settings.frames:
        raise UserError(f"{settings.source} is made whole, as single samples. Leave data.crop and data.frames out.")
    if settings.equation not in (None, name):
        raise UserError(f"{settings.source} does not obey data.equation={settings.equation}. Leave that key out.")
    split = splits.choose({split: [] for split in BUILTIN_COUNTS}, settings.split)
    plain = settings.model_copy(update={"axes": None})
    channels = Channels.choose(dict.fromkeys(EQUATIONS[name].fields, grid), plain, settings.source)
    return Source([SeedBlock(f"{name}/{split}", BUILTIN_COUNTS[split])], split=split), Solver(name, channels)
