"""Parquet and Arrow files. A block is a row group or a record batch, found without reading any of them."""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import dropwhile, takewhile
from typing import NamedTuple, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from hfgen.config.settings import DataSettings
from hfgen.data.formats.columns import Columns, class_names
from hfgen.data.labels import as_label, classes_of, same_classes, stated_count
from hfgen.data.records import MARK, Broken, Label, PackedLatents, Record, Source
from hfgen.data.storage.files import File, suffix_of
from hfgen.errors import HfgenError, UserError, first_line
from hfgen.runtime.threads import thread_map


class Reading(Protocol):
    """Which columns to read, and how their cells become records."""

    @property
    def names(self) -> list[str]: ...

    def records(self, table: pa.Table | pa.RecordBatch, file: File, first_row: int) -> Sequence[Record]: ...


@dataclass(frozen=True)
class TableBlock:
    file: File
    columns: Reading
    position: int
    """The index of a row group, or the offset of a record batch."""
    first_row: int
    rows: int
    size: int

    @property
    def name(self) -> str:
        return f"{self.file.name}, rows {self.first_row} to {self.first_row + self.rows - 1}"

    def read(self) -> Sequence[Record]:
        return self.columns.records(self.table(self.columns.names), self.file, self.first_row)

    def table(self, columns: list[str]) -> pa.Table | pa.RecordBatch:
        if _is_parquet(self.file):
            with self.file.open() as stream:
                parquet = pq.ParquetFile(stream, metadata=_footer(self.file), pre_buffer=False)
                return parquet.read_row_group(self.position, columns, use_threads=False)
        content = _preamble(self.file) + self.file.read_range(self.position, self.size)
        batch = pa.ipc.open_stream(content).read_next_batch()
        batch.validate(full=True)
        return batch


def accepts(file: File) -> bool:
    return _is_parquet(file) or suffix_of(file.name) in ("arrow", "feather")


class Survey(NamedTuple):
    """What a file's index tells."""

    blocks: list[TableBlock]
    schema: pa.Schema
    label_bounds: set[Label] | None


def survey(files: list[File], choose: Callable[[pa.Schema, str], Reading]) -> tuple[Source, list[Survey]]:
    """The blocks of all readable files. `choose` is given each file's schema and name."""
    _footer.cache_clear()  # a file may have been rewritten since it was last read
    _preamble.cache_clear()

    def look_at(file: File) -> Survey | Broken:
        try:
            schema = _schema(file)
            columns = choose(schema, file.name)
            blocks, first_row = [], 0
            for position, rows, size in _row_groups(file) if _is_parquet(file) else _record_batches(file):
                blocks += [TableBlock(file, columns, position, first_row, rows, size)] if rows else []
                first_row += rows
            return Survey(blocks, schema, _label_bounds(file, columns.label) if isinstance(columns, Columns) else None)
        except HfgenError:
            raise
        except (pa.ArrowException, OSError, ValueError, struct.error) as error:
            return Broken(file.name, first_line(error))

    surveys = thread_map(look_at, files)
    good = [found for found in surveys if isinstance(found, Survey) and found.blocks]
    broken = [found for found in surveys if isinstance(found, Broken)]
    if not good:
        raise UserError(
            f"Cannot read {broken[0].name}: {broken[0].reason}." if broken else f"{files[0].name} is empty."
        )
    source = Source([block for found in good for block in found.blocks], streamed=True)
    rows_a_file = sum(block.rows for block in source.blocks) // len(good)
    source.broken = [file._replace(samples=rows_a_file) for file in broken]
    return source, good


def read(files: list[File], companions: list[File], settings: DataSettings) -> Source:
    source, good = survey(files, lambda schema, where: Columns.choose(schema, settings, where))
    blocks = [block for found in good for block in found.blocks]
    if described := (good[0].schema.metadata or {}).get(MARK.encode()):
        source.latents = PackedLatents.from_json(described, blocks[0].file.name)
    label = Columns.choose(good[0].schema, settings, blocks[0].file.name).label
    if label and settings.classes:
        count = stated_count(settings.classes) or len(settings.classes)
        too_high = any(isinstance(top, int) and top >= count for found in good for top in found.label_bounds or ())
        if too_high or not (blocks[0].file.remote or label in class_names(good[0].schema)):
            source.labels = set(_scan_labels(blocks, label))
    elif label:
        names: list[str] = []
        for file_blocks, schema, _ in good:
            names = same_classes(names, class_names(schema).get(label, []), file_blocks[0].file.name)
        bounds = [found.label_bounds for found in good]
        if all(bound is not None for bound in bounds):  # a split whose labels are all −1 has no classes
            source.classes = classes_of(label for bound in bounds for label in bound or ())
            source.classes = source.classes and (names or source.classes)
        else:
            source.classes = names or classes_of(_scan_labels(blocks, label))
    return source


def _is_parquet(file: File) -> bool:
    return suffix_of(file.name) in ("parquet", "parq", "pq")


@lru_cache(maxsize=128)
def _footer(file: File) -> pq.FileMetaData:
    with file.open() as stream:
        return pq.read_metadata(stream)


@lru_cache(maxsize=128)
def _preamble(file: File) -> bytes:
    """The messages that every record batch of an Arrow file depends on: the schema and the dictionaries."""
    leading = takewhile(lambda message: message[1] != RECORD_BATCH, messages(file))
    return b"".join(file.read_range(offset, size) for offset, _, _, size in leading)


def _schema(file: File) -> pa.Schema:
    return _footer(file).schema.to_arrow_schema() if _is_parquet(file) else pa.ipc.open_stream(_preamble(file)).schema


def _row_groups(file: File) -> Iterator[tuple[int, int, int]]:
    footer = _footer(file)
    for index in range(footer.num_row_groups):
        group = footer.row_group(index)
        yield index, group.num_rows, group.total_byte_size


def _record_batches(file: File) -> Iterator[tuple[int, int, int]]:
    for offset, kind, rows, size in dropwhile(lambda message: message[1] != RECORD_BATCH, messages(file)):
        if kind == DICTIONARY:
            raise UserError(f"The categories in {file.name} change from batch to batch. Save it as parquet.")
        yield offset, rows, size


def _label_bounds(file: File, label: str | None) -> set[Label] | None:
    """The largest id of each row group, where the footer tells. That is enough to count the classes."""
    if not (label and _is_parquet(file) and pa.types.is_integer(_schema(file).field(label).type)):
        return None
    footer = _footer(file)
    index = [footer.schema.column(index).path for index in range(footer.num_columns)].index(label)
    statistics = [footer.row_group(group).column(index).statistics for group in range(footer.num_row_groups)]
    known = all(entry is not None and entry.has_min_max for entry in statistics)
    return {as_label(entry.max) for entry in statistics} if known else None


def _scan_labels(blocks: list[TableBlock], label: str) -> list[Label]:
    if blocks[0].file.remote and not _is_parquet(blocks[0].file) and sum(block.size for block in blocks) > 2**28:
        raise UserError(
            f"Finding the classes in the column {label} would download the whole dataset. "
            "Give their number or their names as data.classes, or set data.conditional=false."
        )

    def labels(block: TableBlock) -> list[Label]:
        try:
            return [as_label(value) for value in block.table([label]).column(label).unique().to_pylist()]
        except (pa.ArrowException, OSError):  # it is named and counted when training reaches it
            return []

    return [label for found in thread_map(labels, blocks) for label in found]


DICTIONARY, RECORD_BATCH = 2, 3  # message types in Arrow's Message.fbs


def messages(file: File) -> Iterator[tuple[int, int, int, int]]:
    """Offset, type, rows and size of each message of an Arrow file. PyArrow's reader would fetch their bodies too."""
    offset = 8 if file.read_range(0, 6) == b"ARROW1" else 0
    while offset < file.size:
        head = file.read_range(offset, 1024)
        marker, length = struct.unpack_from("<iI", head)
        if marker != -1 or length > 2**26:
            raise ValueError("it is not an Arrow file")
        if length == 0:
            return
        message = head[8:] if length + 8 <= len(head) else file.read_range(offset + 8, length)
        root = struct.unpack_from("<I", message)[0]
        kind, body = _number(message, root, 1, "<B"), _number(message, root, 3, "<Q")
        header = _field(message, root, 2) + _number(message, root, 2, "<I")
        size = 8 + length + body
        if offset + size > file.size:
            raise ValueError("the file is cut short")
        yield offset, kind, _number(message, header, 0, "<Q") if kind == RECORD_BATCH else 0, size
        offset += size


def _field(buffer: bytes, table: int, index: int) -> int:
    """Where field `index` of a FlatBuffers table lies; 0 if it is absent."""
    vtable = table - struct.unpack_from("<i", buffer, table)[0]
    present = 4 + 2 * index < struct.unpack_from("<H", buffer, vtable)[0]
    offset = struct.unpack_from("<H", buffer, vtable + 4 + 2 * index)[0] if present else 0
    return offset and table + offset


def _number(buffer: bytes, table: int, index: int, code: str) -> int:
    position = _field(buffer, table, index)
    return position and struct.unpack_from(code, buffer, position)[0]
