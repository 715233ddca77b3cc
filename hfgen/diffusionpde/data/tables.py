"""Fields in the columns of Arrow and parquet files, as `datasets` writes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from hfgen.data.formats import tables
from hfgen.data.formats.columns import nested_array, nesting
from hfgen.data.records import LazyRecords, Record, Source
from hfgen.data.storage.files import File
from hfgen.diffusionpde.data.channels import Channels
from hfgen.diffusionpde.data.containers import reading
from hfgen.diffusionpde.data.settings import FieldDataSettings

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
    return Grids([field.name for field in schema if nesting(field.type) >= 2])


def read(files: list[File], settings: FieldDataSettings, marks: Sequence[str]) -> tuple[Source, Channels]:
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
    if (array := nested_array(table.column(column), row)) is None or not array.size:
        raise ValueError(f"the field {column} is empty, or its rows differ in length")
    return array
