"""Fields in the columns of Arrow and parquet files, as `datasets` writes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfgen.data.fields.channels import Channels
from hfgen.data.fields.containers import reading
from hfgen.data.fields.settings import FieldSettings
from hfgen.data.formats import tables
from hfgen.data.formats.columns import is_grid
from hfgen.data.records import LazyRecords, Record, Source
from hfgen.data.storage.files import File

accepts = tables.accepts


@dataclass(frozen=True)
class Grids:
    """Without `channels`, every column of nested lists."""

    names: list[str]
    channels: Channels | None = None

    def records(self, table: pa.Table | pa.RecordBatch, file: File, first_row: int) -> Sequence[Record]:
        def record(row: int) -> Record:
            assert self.channels is not None
            name = f"{file.name}, row {first_row + row}"
            return Record(name, self.channels.stack(name, lambda column: cell(table, column, row)))

        return LazyRecords(len(table), record)


def grids_of(schema: pa.Schema, where: str) -> Grids:
    return Grids([field.name for field in schema if is_grid(field.type)])


def read(files: list[File], settings: FieldSettings, marks: Sequence[str]) -> tuple[Source, Channels]:
    source, surveys = tables.survey(files, grids_of)
    first = surveys[0].blocks[0]
    with reading(first.file.name):
        table = first.table(first.columns.names)
        shapes = {column: cell(table, column, 0).shape for column in first.columns.names}
    channels = Channels.choose(shapes, settings, first.file.name, marks)
    columns = Grids(list(channels.shapes), channels)
    source.blocks = [replace(block, columns=columns) for survey in surveys for block in survey.blocks]
    source.decoded = True
    return source, channels


def cell(table: pa.Table | pa.RecordBatch, column: str, row: int) -> np.ndarray:
    """Nested lists as an array, without going through Python's lists. A missing number becomes NaN."""
    values: Any = table.column(column).slice(row, 1)
    values = next(chunk for chunk in getattr(values, "chunks", [values]) if len(chunk))
    values = getattr(values, "storage", values)
    shape: list[int] = []
    while hasattr(values, "value_lengths") or pa.types.is_fixed_size_list(values.type):
        lengths = set(pc.list_value_length(values).to_pylist())
        if len(lengths) != 1 or None in lengths:
            raise ValueError(f"the field {column} is empty, or its rows differ in length")
        shape += lengths
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(shape)
