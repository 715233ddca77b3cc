"""Parquet, Arrow and JSON Lines tables with a clip in each row, as Hub datasets of sequences have them."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from hfgen.belfusion.data.arrays import POSITIONS, make_clip, named_fields
from hfgen.belfusion.data.clip import Clip
from hfgen.belfusion.data.settings import MotionDataSettings
from hfgen.data.formats.columns import class_names, nested_array, nesting
from hfgen.data.labels import find_column, plain
from hfgen.data.records import Broken
from hfgen.data.storage.files import File, suffix_of
from hfgen.errors import listing
from hfgen.files import decode_text


def read_table(file: File, settings: MotionDataSettings) -> Iterator[Clip | Broken]:
    table = _load(file)
    column = _positions_column(table.schema, settings, file.name)
    columns = named_fields({name: name for name in table.column_names if name != column}, settings, file.name)
    classes = class_names(table.schema)
    for row in range(len(table)):
        fields = {}
        for field, source in columns.items():
            value, names = table[source][row].as_py(), classes.get(source, [])
            fields[field] = names[value] if isinstance(value, int) and 0 <= value < len(names) else value
        name = f"{file.name}, {fields.get('name') or f'row {row}'}"
        positions = nested_array(table[column], row)
        yield Broken(name, "its frames differ in size") if positions is None else make_clip(name, positions, fields)


def _load(file: File) -> pa.Table:
    with file.buffered(2**22) as stream:
        if suffix_of(file.name) == "parquet":
            return pq.ParquetFile(stream).read()
        content = stream.read()
    if suffix_of(file.name) == "jsonl":
        lines = pa.BufferReader(decode_text(content, file.name).encode())
        return pyarrow.json.read_json(lines, pyarrow.json.ReadOptions(block_size=2**28))
    table = (pa.ipc.open_file if content.startswith(b"ARROW1") else pa.ipc.open_stream)(content).read_all()
    table.validate(full=True)
    return table


def _positions_column(schema: pa.Schema, settings: MotionDataSettings, where: str) -> str:
    if settings.column:
        return find_column(schema.names, settings.column, "data.column", where)
    nested = [field.name for field in schema if nesting(field.type) >= 2]
    chosen = [name for name in nested if plain(name) in POSITIONS] or nested
    if len(chosen) != 1:
        choices = listing(chosen or schema.names, 20)
        raise ValueError(f"it should have one column of [frames, joints, 3]. Set data.column to one of {choices}")
    return chosen[0]
