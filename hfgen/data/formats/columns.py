"""Images and labels in the columns of a table, be it parquet or Arrow."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfgen.config.settings import DataSettings
from hfgen.data import splits
from hfgen.data.companions import main_of
from hfgen.data.labels import (
    LABEL_COLUMNS,
    NumericLabelError,
    as_caption,
    as_label,
    choose_caption_column,
    choose_label_column,
    choose_number_columns,
    find_column,
    plain,
)
from hfgen.data.pixels import channels_last
from hfgen.data.records import NUMBERS_MARK, Broken, Content, LazyRecords, Record, Source
from hfgen.data.storage.files import File, LocalFile
from hfgen.errors import UserError, listing


@dataclass(frozen=True)
class Columns:
    image: str
    label: str | None
    caption: str | None = None
    companions: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    number_names: tuple[str, ...] = ()
    is_multi_hot: bool = False
    """Whether the one column of `numbers` lists the ids of some of `number_names`."""

    @classmethod
    def choose(cls, schema: pa.Schema, settings: DataSettings, where: str) -> Self:
        images = image_columns(schema)
        if settings.column:
            image = find_column(schema.names, settings.column, "data.column", where)
        else:
            chosen = main_of(images, settings.conditioning_column)
            if len(chosen) != 1:
                raise UserError(
                    f"Cannot tell which column of {where} holds the images. Set data.column to one of "
                    f"{listing(chosen or schema.names, 20)}. For physical fields or motion, see --kind."
                )
            image = chosen[0]
        if settings.conditional is False:
            return cls(image, None)
        companions = tuple(name for name in images if name != image)
        scalars = [one.name for one in schema if not pa.types.is_nested(one.type) and one.name not in (image, *images)]
        vectors = [one.name for one in schema if pa.types.is_floating(getattr(one.type, "value_type", pa.null()))]
        likely = [name for name in class_names(schema) if not splits.may_hold_splits(name)]
        if settings.label_column in _integer_lists(schema):
            raise NumericLabelError(f"The column {settings.label_column} of {where} holds lists, and not classes.")
        label = choose_label_column(scalars + vectors, settings, where, likely)
        caption = choose_caption_column([name for name in schema.names if name != label], settings, where)
        return cls(image, label, caption, companions, *_number_columns(schema, label, settings, where))

    @property
    def names(self) -> list[str]:
        return [
            name
            for name in dict.fromkeys((self.image, self.label, self.caption, *self.companions, *self.numbers))
            if name
        ]

    def describe(self, source: Source) -> None:
        source.label_origin = self.label and f"the column {self.label}"
        source.caption_origin = self.caption and f"the column {self.caption}"
        source.companions = list(self.companions)
        source.number_columns, source.number_names = list(self.numbers), list(self.number_names) or None

    def records(self, table: pa.Table | pa.RecordBatch, file: File, first_row: int) -> Sequence[Record]:
        images, companions = table.column(self.image), {name: table.column(name) for name in self.companions}
        labels, captions = (
            table.column(name).to_pylist() if name else [None] * len(table) for name in (self.label, self.caption)
        )
        captions = list(map(as_caption, captions)) if self.caption else captions
        is_grid = nesting(images.type) > 0

        def numbers(row: int) -> dict[str, Any] | None:
            cells = {name: table.column(name)[row].as_py() for name in self.numbers}
            if self.is_multi_hot:
                return {
                    name: [index in (ids or ()) for index in range(len(self.number_names))]
                    for name, ids in cells.items()
                }
            return cells or None

        def record(row: int) -> Record:
            name, content = _read_cell(images, row, file, f"{file.name}, row {first_row + row}", is_grid)
            paired = _read_companions(companions, row, file, name) if companions else None
            return Record(
                name, content, as_label(labels[row]), captions[row], paired, numbers(row) if self.numbers else None
            )

        return LazyRecords(len(table), record)


def _number_columns(
    schema: pa.Schema, label: str | None, settings: DataSettings, where: str
) -> tuple[tuple[str, ...], tuple[str, ...], bool]:
    """Those that the settings or a pack name or, without other labels, a usual label column with lists of integers."""
    packed = json.loads((schema.metadata or {}).get(NUMBERS_MARK.encode(), "[]"))
    if packed:
        return ("numbers",), tuple(map(str, packed)), False
    columns = choose_number_columns(schema.names, settings, where)
    if not (columns or label):
        columns = tuple(name for name in _integer_lists(schema) if plain(name) in LABEL_COLUMNS)[:1]
    names = _listed_class_names(schema, columns[0]) if len(columns) == 1 else ()
    return columns, names, bool(names)


def _integer_lists(schema: pa.Schema) -> list[str]:
    items = {one.name: one.type.value_type for one in schema if nesting(one.type) == 1 and pa.types.is_nested(one.type)}
    return [name for name, kind in items.items() if pa.types.is_integer(kind) or pa.types.is_boolean(kind)]


def _listed_class_names(schema: pa.Schema, column: str) -> tuple[str, ...]:
    """Those of a column that holds lists of `ClassLabel`."""
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        return tuple(map(str, (feature[0] if isinstance(feature, list) else feature["feature"])["names"]))
    except (TypeError, KeyError, ValueError):
        return ()


def image_columns(schema: pa.Schema) -> list[str]:
    """Those of encoded images or, without any, those of grids of numbers."""
    encoded = [field.name for field in schema if is_encoded(field.type)]
    return encoded or [field.name for field in schema if nesting(field.type) >= 2]


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of each `ClassLabel` column, which `datasets` keeps in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: list(map(str, kind["names"])) for name, kind in features.items() if "names" in kind}
    except (TypeError, KeyError, ValueError):
        return {}


def is_encoded(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _read_companions(columns: dict[str, Any], row: int, table: File, name: str) -> dict[str, Content]:
    return {key: _read_cell(cells, row, table, name, nesting(cells.type) > 0)[1] for key, cells in columns.items()}


def _read_cell(column: Any, row: int, table: File, name: str, is_grid: bool) -> tuple[str, Content]:
    """The image in a cell, and `name` with the image's own name if it has one."""
    cell = nested_array(column, row) if is_grid and column[row].is_valid else column[row].as_py()
    if isinstance(cell, dict):
        name += f" ({cell['path']})" if cell.get("path") else ""
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return name, cell
    if isinstance(cell, str):  # a table from the Hub must not make us read this machine's files
        if not isinstance(table, LocalFile):
            return name, Broken(name, "it is only a path")
        return name, LocalFile(cell, table.path.parent)
    if cell is None and not (is_grid and column[row].is_valid):
        return name, Broken(name, "the cell is empty", samples=0)
    try:
        return name, channels_last(cell)
    except ValueError as error:
        return name, Broken(name, str(error))


def nesting(kind: Any) -> int:
    """How many lists deep a column's numbers lie."""
    inner = getattr(getattr(kind, "storage_type", kind), "value_type", None)
    return 0 if inner is None else 1 + nesting(inner)


def nested_array(column: pa.Array | pa.ChunkedArray, row: int) -> np.ndarray | None:
    """One row's nested lists, without going through Python's; None if they are ragged. A missing number is NaN."""
    values: Any = column.slice(row, 1)
    values = next(chunk for chunk in getattr(values, "chunks", [values]) if len(chunk))
    values, shape = getattr(values, "storage", values), []
    for _ in range(nesting(values.type)):
        lengths = pc.unique(pc.list_value_length(values)).to_pylist()
        if len(lengths) > 1 or None in lengths:
            return None
        shape.append(lengths[0] if lengths else 0)
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(shape)
