"""Images and labels in the columns of a table, be it parquet or Arrow."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfgen.config.settings import DataSettings
from hfgen.data.labels import as_label, choose_label_column, find_column
from hfgen.data.records import Broken, LazyRecords, Record
from hfgen.data.storage.files import File, LocalFile
from hfgen.errors import UserError, listing


@dataclass(frozen=True)
class Columns:
    image: str
    label: str | None

    @classmethod
    def choose(cls, schema: pa.Schema, settings: DataSettings, where: str) -> Self:
        if settings.column:
            image = find_column(schema.names, settings.column, "data.column", where)
        else:
            images = [field.name for field in schema if _is_encoded(field.type)]
            images = images or [field.name for field in schema if nesting(field.type) >= 2]
            if len(images) != 1:
                raise UserError(
                    f"Cannot tell which column of {where} holds the images. "
                    f"Set data.column to one of {listing(images or schema.names, 20)}."
                )
            image = images[0]
        scalars = [field.name for field in schema if not pa.types.is_nested(field.type) and field.name != image]
        vectors = [field.name for field in schema if pa.types.is_floating(getattr(field.type, "value_type", pa.null()))]
        return cls(image, choose_label_column(scalars + vectors, settings, where, likely=list(class_names(schema))))

    @property
    def names(self) -> list[str]:
        return [self.image, *([self.label] if self.label else [])]

    def records(self, table: pa.Table | pa.RecordBatch, file: File, first_row: int) -> Sequence[Record]:
        images = table.column(self.image)
        labels = table.column(self.label).to_pylist() if self.label else [None] * len(table)

        def record(row: int) -> Record:
            name, cell = f"{file.name}, row {first_row + row}", images[row].as_py()
            if isinstance(cell, dict):
                name += f" ({cell['path']})" if cell.get("path") else ""
                cell = cell.get("bytes") or cell.get("path")
            return Record(name, _content(cell, file, name), as_label(labels[row]))

        return LazyRecords(len(table), record)


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of each `ClassLabel` column, which `datasets` keeps in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: list(map(str, kind["names"])) for name, kind in features.items() if "names" in kind}
    except (TypeError, KeyError, ValueError):
        return {}


def _is_encoded(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _content(cell: Any, table: File, name: str) -> File | bytes | np.ndarray | Broken:
    if isinstance(cell, bytes):
        return cell
    if isinstance(cell, str):  # a table from the Hub must not make us read this machine's files
        return LocalFile(cell, table.path.parent) if isinstance(table, LocalFile) else Broken(name, "it is only a path")
    try:
        pixels = np.atleast_3d(values := np.asarray(cell))
        if values.ndim in (2, 3) and pixels.dtype.kind in "iu" and 0 <= pixels.min() <= pixels.max() <= 255:
            return pixels.astype(np.uint8)
    except ValueError:
        pass
    return Broken(name, "the cell holds neither an encoded image nor a grid of integers from 0 to 255")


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
