"""Parquet and Arrow files. A block is a row group or a record batch, found without reading any of them."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, dropwhile, islice, takewhile
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from hfgen.config.settings import DataSettings
from hfgen.data import splits
from hfgen.data.formats.columns import Columns, class_names, image_columns
from hfgen.data.labels import as_label, numbered, same_classes, set_classes, stated_count
from hfgen.data.records import (
    CHANNELS_MARK,
    MARK,
    RANGE_MARK,
    Broken,
    Label,
    PackedLatents,
    Record,
    Source,
    held,
    keep_rows,
)
from hfgen.data.storage.files import File, suffix_of
from hfgen.data.storage.scratch import LARGE_BYTES
from hfgen.errors import HfgenError, UserError, counted, first_line
from hfgen.runtime.threads import thread_map

DICTIONARY, RECORD_BATCH = 2, 3  # message types in Arrow's Message.fbs
_DAMAGE = (pa.ArrowException, OSError, ValueError, KeyError, OverflowError, StopIteration, struct.error)
_SCANNED_ROWS = 5_000_000
_MOST_ROWS_A_BYTE = 256
_SLICE_BYTES = 2**21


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
        if self.size <= LARGE_BYTES:
            return self.columns.records(self.table(self.columns.names), self.file, self.first_row)
        if not _is_parquet(self.file):
            return held(self._records(map(self.table, [self.columns.names])), self.size)
        with self._parquet(self.columns.names, buffer_size=_SLICE_BYTES) as parquet:
            rows = max(1, self.rows * _SLICE_BYTES // self.size)
            slices = parquet.iter_batches(rows, [self.position], self.columns.names, use_threads=False)
            return held(self._records(slices), self.size)

    def table(self, columns: list[str]) -> pa.Table | pa.RecordBatch:
        if _is_parquet(self.file):
            with self._parquet(columns) as parquet:
                return parquet.read_row_group(self.position, columns, use_threads=False)
        content = _preamble(self.file) + self.file.read_range(self.position, self.size)
        batch = pa.ipc.open_stream(content).read_next_batch()
        batch.validate(full=True)
        return batch

    def _records(self, slices: Iterable[pa.RecordBatch]) -> Iterator[Record]:
        first_row = self.first_row
        for rows in slices:
            yield from self.columns.records(rows, self.file, first_row)
            first_row += len(rows)

    @contextmanager
    def _parquet(self, columns: list[str], buffer_size: int = 0) -> Iterator[pq.ParquetFile]:
        """The file, with these columns of the row group fetched in one request."""
        footer = _footer(self.file)
        chunks = map(footer.row_group(self.position).column, range(footer.num_columns))
        spans = [
            (chunk.dictionary_page_offset or chunk.data_page_offset, chunk.total_compressed_size)
            for chunk in chunks
            if any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns)
        ]
        start, stop = min(spans, default=(0, 0))[0], max(map(sum, spans), default=0)
        with self.file.prefetched(start, stop) as stream:
            yield pq.ParquetFile(stream, metadata=footer, pre_buffer=False, buffer_size=buffer_size)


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
        except _DAMAGE as error:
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


def holds_images(file: File) -> bool:
    """False only for a table that can be read, and has no column of images."""
    try:
        return bool(image_columns(_schema(file)))
    except HfgenError:
        raise
    except _DAMAGE:
        return True


def read(files: list[File], nearby: list[File], settings: DataSettings) -> Source:
    source, good = survey(files, lambda schema, where: Columns.choose(schema, settings, where))
    blocks, schema = [block for found in good for block in found.blocks], good[0].schema
    columns, marks = Columns.choose(schema, settings, blocks[0].file.name), schema.metadata or {}
    columns.describe(source)
    if described := marks.get(MARK.encode()):
        source.latents = PackedLatents.from_json(described, blocks[0].file.name)
    source.channels = 3 if CHANNELS_MARK.encode() in marks else None
    source.value_range = (0, 65_535) if RANGE_MARK.encode() in marks else None

    names: list[str] = []
    if columns.label and not settings.classes:
        for found in good:
            names = same_classes(names, class_names(found.schema).get(columns.label, []), found.blocks[0].file.name)
    kept = _kept_rows(blocks, schema, columns, settings, source)
    bounds = {bound for found in good for bound in found.label_bounds or (None,)}
    if columns.label and _should_scan(blocks, names, bounds, settings):
        source.row_labels = [list(map(as_label, values)) for values in _read_column(blocks, columns.label)]
    if kept:
        keep_rows(source, kept)
    if source.row_labels is not None:
        set_classes(source, chain.from_iterable(source.row_labels), names)
    elif columns.label and not settings.classes:
        highest = max((bound for bound in bounds if isinstance(bound, int)), default=0)
        source.classes = [] if highest < 0 else names or numbered(highest + 1)  # in a test split, all may be −1
    return source


def _should_scan(blocks: list[TableBlock], names: list[str], bounds: set[Label], settings: DataSettings) -> bool:
    """Whether to read all labels: when that is cheap, or when the files' index does not tell the classes."""
    first, size = blocks[0].file, sum(block.size for block in blocks)
    is_small = sum(block.rows for block in blocks) <= _SCANNED_ROWS if _is_parquet(first) else size <= 2**30
    if is_small and not first.remote:
        return True
    ids = [bound for bound in bounds if isinstance(bound, int)]
    if settings.classes:
        return max(ids, default=0) >= (stated_count(settings.classes) or len(settings.classes))
    if names or (0 in ids and min(ids) >= -1 and None not in bounds):
        return False
    if first.remote and not _is_parquet(first) and size > 2**28:
        raise UserError(
            "Finding the classes would download the whole dataset. "
            "Give their number or their names as data.classes, or set data.conditional=false."
        )
    return True


def _kept_rows(
    blocks: list[TableBlock], schema: pa.Schema, columns: Columns, settings: DataSettings, source: Source
) -> list[list[bool]] | None:
    """For each block, the rows that are in the chosen split and have an image. None if that is all of them."""
    kept = None
    for name in (name for name in schema.names if splits.may_hold_splits(name) and name != settings.label_column):
        if pa.types.is_nested(schema.field(name).type):
            continue
        values, words = _read_column(blocks, name), dict(enumerate(class_names(schema).get(name, [])))
        in_split = splits.in_column(name, [words.get(value, value) for own in values for value in own])
        if in_split and splits.choose_inside(source, in_split, settings.split):
            chosen = (split == source.split for split in in_split)
            kept = [list(islice(chosen, len(own))) for own in values]
            break
    has_status = "status" in schema.names and pa.types.is_string(schema.field("status").type)
    if has_status and (not _is_parquet(blocks[0].file) or any(_nulls(block, columns.image) != 0 for block in blocks)):
        present = [[not str(x).startswith("failed") for x in own] for own in _read_column(blocks, "status")]
    else:
        present = [_rows_with_images(block, columns.image) for block in blocks]
    if gaps := sum(own.count(False) for own in present):
        source.left_out.append(f"{counted(gaps, 'row')} without an image")
        pairs = zip(kept or present, present, strict=True)
        kept = [[one and other for one, other in zip(*pair, strict=True)] for pair in pairs]
    if kept and not any(map(any, kept)):
        raise UserError(f"{settings.source} has no rows with an image.")
    return kept


def _nulls(block: TableBlock, column: str) -> int | None:
    """How many cells of an image column the index of a parquet file counts as empty."""
    footer = _footer(block.file)
    group = footer.row_group(block.position)
    for index in range(footer.num_columns):
        if footer.schema.column(index).path in (column, f"{column}.bytes"):
            statistics = group.column(index).statistics
            return statistics.null_count if statistics is not None and statistics.has_null_count else None
    return None


def _rows_with_images(block: TableBlock, column: str) -> list[bool]:
    """Only a local block that is known to have empty cells is read. Others' are passed over in training."""
    if _is_parquet(block.file) and not block.file.remote and _nulls(block, column):
        with suppress(*_DAMAGE):
            cells = block.table([column]).column(column).to_pylist()
            return [any(cell.values()) if isinstance(cell, dict) else cell is not None for cell in cells]
    return [True] * block.rows


def _read_column(blocks: list[TableBlock], column: str) -> list[list[Any]]:
    """Its values in each block. A damaged block has only None, and is named and counted when training reaches it."""

    def of_block(block: TableBlock) -> list[Any]:
        try:
            values = block.table([column]).column(column).to_pylist()
        except HfgenError:
            raise
        except _DAMAGE:
            values = []
        return values if len(values) == block.rows else [None] * block.rows

    return thread_map(of_block, blocks, threads=16 if blocks[0].file.remote else 1)


def _is_parquet(file: File) -> bool:
    return suffix_of(file.name) in ("parquet", "parq", "pq")


@lru_cache(maxsize=1024)
def _footer(file: File) -> pq.FileMetaData:
    with file.open() as stream:
        return pq.read_metadata(stream)


@lru_cache(maxsize=1024)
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
    """The lowest and highest id of each row group, where the footer tells."""
    if not (label and _is_parquet(file) and pa.types.is_integer(_schema(file).field(label).type)):
        return None
    footer = _footer(file)
    index = [footer.schema.column(index).path for index in range(footer.num_columns)].index(label)
    statistics = [footer.row_group(group).column(index).statistics for group in range(footer.num_row_groups)]
    known = all(entry is not None and entry.has_min_max for entry in statistics)
    return {as_label(bound) for entry in statistics for bound in (entry.min, entry.max)} if known else None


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
        rows = _number(message, header, 0, "<Q") if kind == RECORD_BATCH else 0
        if rows > _MOST_ROWS_A_BYTE * size:
            raise ValueError(f"a batch of {size:,} bytes claims {rows:,} rows")
        yield offset, kind, rows, size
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
