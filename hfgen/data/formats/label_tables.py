"""Tables beside image files, which list the images with their labels, splits, captions and companions."""

import csv
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from hfgen.config.settings import DataSettings
from hfgen.data import pixels, splits
from hfgen.data.companions import main_of
from hfgen.data.formats.delimited import NoHeaderError, Row, read_rows
from hfgen.data.formats.table_rows import headless_rows, json_rows, jsonl_rows, numbered_rows, parquet_rows
from hfgen.data.labels import LABEL_COLUMNS, caption_column, choose_label_column, plain
from hfgen.data.storage.files import File, LocalFile, suffix_of
from hfgen.errors import HfgenError, UserError, did_you_mean, first_line, listing
from hfgen.files import decode_text

NO_TABLE = "folders"
"""The value of `data.labels` that ignores all tables."""

_USUAL = re.compile(r"metadata\.(csv|tsv|jsonl|parquet)|dataset\.json|_classes\.csv")
_FILE_COLUMNS = (
    "filename imagefilename filepath imagepath file path image img imgpath imagename imgname fname imageid imgid id "
    "name key"
).split()
_ABOUT_LABELS = re.compile(r"label|class|truth|split|partition")
_MOST_TABLES, _LARGE_BYTES = 1000, 2**24


class Rank(IntEnum):
    """Why a table is read. A lower rank takes precedence."""

    STATED = 0
    USUAL = 1
    """It has a name such as `metadata.csv`."""
    FOUND = 2
    """One of its columns names the images."""


class Entry(NamedTuple):
    line: int
    name: str
    image: int | None
    """The index of the file that it names, if there is one."""
    split: str | None
    cells: dict[str, Any]


@dataclass
class Table:
    name: str
    rank: Rank
    entries: list[Entry] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    """Those that name neither files nor splits."""
    companion_columns: list[str] = field(default_factory=list)
    has_split_column: bool = False
    is_used: bool = True
    """False for one that lists the images, but has nothing that is known to be a label, a caption or a split."""

    @property
    def folder(self) -> str:
        return self.name[: self.name.rfind("/") + 1]

    @property
    def stem(self) -> str:
        return posixpath.splitext(posixpath.basename(self.name))[0]

    @property
    def split(self) -> str | None:
        """That which its name gives."""
        return splits.parse(self.stem).split

    @cached_property
    def one_hot_labels(self) -> list[str | None] | None:
        """For each row the name of the column that holds its 1, if the table has a column for each class."""
        rows = []
        for entry in self.entries if len(self.columns) > 1 else ():
            cells = [str(entry.cells.get(column)).strip().removesuffix(".0") for column in self.columns]
            if not set(cells) <= {"0", "1"} or cells.count("1") > 1:
                return None
            rows.append(self.columns[cells.index("1")] if "1" in cells else None)
        return rows if rows and 10 * rows.count(None) <= len(rows) else None

    @cached_property
    def multi_hot_columns(self) -> list[str]:
        """All but the captions, if there are several and each holds only 1 and 0, or 1 and −1."""
        columns = [column for column in self.columns if column != caption_column(self.columns)]
        cells = (
            str(entry.cells.get(column)).strip().removesuffix(".0") for entry in self.entries for column in columns
        )
        return columns if len(columns) > 1 and all(cell in ("0", "1", "-1") for cell in cells) else []

    def label_column(self, settings: DataSettings, guess: bool) -> str | None:
        """With `guess`, a sole other column whose values repeat is taken for the labels, whatever its name."""
        others = [column for column in self.columns if column != caption_column(self.columns)]
        is_about_labels = self.rank < Rank.FOUND or self.split or _ABOUT_LABELS.search(self.stem.lower())
        likely = []
        if len(others) == 1 and ((guess and is_about_labels) or self.rank == Rank.STATED):
            distinct = {str(entry.cells.get(others[0])) for entry in self.entries}
            likely = others if 2 * len(distinct) <= len(self.entries) else []
        return choose_label_column(self.columns, settings, self.name, likely)

    def has_column(self, name: str | None) -> bool:
        return name is not None and plain(name) in map(plain, self.columns)


class Index:
    """Finds the image that a cell names: by its path, the end of its path, or its name without the extension."""

    def __init__(self, files: Sequence[File], places: Sequence[splits.Place], companions: Iterable[int]) -> None:
        self.files, self.places, self.companions = files, places, set(companions)

    @cached_property
    def paths(self) -> list[str]:
        return [normal_path(file.name) for file in self.files]

    @cached_property
    def _by_path(self) -> dict[str, int]:
        folded = {path.casefold(): index for index, path in enumerate(self.paths)}
        return folded | {path: index for index, path in enumerate(self.paths)}

    @cached_property
    def _by_stem(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, path in enumerate(self.paths):
            indices[_stem(path)].append(index)
        return indices

    @cached_property
    def _folders(self) -> set[str]:
        parents = {path[: path.rfind("/") + 1] for path in self.paths}
        return {parent[: mark.end()] for parent in parents for mark in re.finditer("/", parent)}

    @cached_property
    def _splits(self) -> set[str]:
        return {place.split for place in self.places}

    @property
    def has_splits(self) -> bool:
        return len(self._splits) > 1

    def find(self, name: str, folder: str = "", split: str | None = None) -> int | None:
        """`folder` is the table's own, and `split` that of the row."""
        for path in (normal_path(posixpath.join(folder, name)), normal_path(name)):
            index = self._by_path.get(path, self._by_path.get(path.casefold()))
            if index is not None:
                return index
        path = normal_path(name).casefold().lstrip("./")
        candidates = self._by_stem.get(_stem(path), [])
        if "/" in path:
            parent = f"/{posixpath.dirname(path)}"
            parents = {index: f"/{posixpath.dirname(self.paths[index]).casefold()}" for index in candidates}
            candidates = [index for index, own in parents.items() if own.endswith(parent) or parent.endswith(own)]
        if folder in self._folders:
            candidates = [index for index in candidates if self.paths[index].startswith(normal_path(folder) + "/")]
        if split in self._splits and self.has_splits:
            candidates = [index for index in candidates if self.places[index].split == split]
        if len(candidates) > 1:
            for narrowed in (
                {index for index in candidates if self.paths[index].casefold().endswith(path)},
                set(candidates) - self.companions,
                {index for index in candidates if self.places[index].split == splits.TRAIN},
            ):
                candidates = [index for index in candidates if index in narrowed] or candidates
        return candidates[0] if len(candidates) == 1 else None


def normal_path(path: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(path.replace("\\", "/")))


def _stem(path: str) -> str:
    """Without folder, image extension, case and the zeros that a spreadsheet drops from a number."""
    name = path.rpartition("/")[2].casefold()
    name = name.rpartition(".")[0] if suffix_of(name) in (*pixels.SUFFIXES, "npy") else name
    return name.lstrip("0") or "0" if name.isdecimal() else name


def is_usual(file: File) -> bool:
    return _USUAL.fullmatch(posixpath.basename(file.name).lower()) is not None


def read_tables(nearby: list[File], index: Index, settings: DataSettings) -> list[Table]:
    """The tables that say something about the images, in order of precedence."""
    if settings.labels == NO_TABLE:
        return []
    stated = _find_stated(settings.labels, nearby) if settings.labels else None
    folders = {file.name[: file.name.rfind("/") + 1] for file in index.files} if nearby else set()
    usual = [
        file
        for file in nearby
        if is_usual(file) and any(folder.startswith(file.name[: file.name.rfind("/") + 1]) for folder in folders)
    ]
    others = [file for file in nearby if _may_be_table(file) and file not in usual]
    if not index.has_splits:  # COCO's annotations are large, so they are read only where no folder gives the split
        others += [file for file in nearby if suffix_of(file.name) == "json" and _is_annotations(file.name)]
    if len(others) > _MOST_TABLES:  # then there is one for each image
        others = [file for file in others if _has_telling_name(file)][:_MOST_TABLES]
    ranks = dict.fromkeys(others, Rank.FOUND) | dict.fromkeys(usual, Rank.USUAL)
    if stated:
        ranks[stated] = Rank.STATED
    tables = (_read(file, rank, index, settings, nearby) for file, rank in ranks.items())
    return sorted(_that_count([table for table in tables if table], index, settings), key=lambda table: table.rank)


def _find_stated(name: str, nearby: list[File]) -> File:
    """By its path in the source, on disk, or by its name alone."""
    path = Path(name).expanduser()
    matches = [file for file in nearby if file.name == normal_path(name)]
    if not matches and path.is_file():
        inside = [file for file in nearby if isinstance(file, LocalFile) and file.path == path.resolve()]
        return inside[0] if inside else LocalFile(path.name, path.parent.resolve())
    matches = matches or [file for file in nearby if file.name.endswith(f"/{normal_path(name)}")]
    if len(matches) != 1:
        tables = [file.name for file in matches or nearby if _may_be_table(file) or is_usual(file)]
        known = f"{did_you_mean(name, tables)} The source has {listing(tables)}." if tables else ""
        raise UserError(f"data.labels={name}: there is no one such table.{known}")
    return matches[0]


def _may_be_table(file: File) -> bool:
    suffix = suffix_of(file.name)
    if suffix == "txt":
        stem = posixpath.basename(file.name)[:-4]
        return splits.parse(stem).is_plain or stem in ("captions", "labels", "list_eval_partition", "train_test_split")
    return suffix in ("csv", "tsv", "jsonl", "parquet") and "submission" not in file.name.lower()


def _is_annotations(path: str) -> bool:
    """Such as `instances_train2017.json`, and not `train_001.json` beside its image."""
    stem = posixpath.basename(path).removesuffix(".json")
    return splits.parse(stem).split is not None and not re.search(r"\d", re.sub(r"20\d\d$", "", stem))


def _has_telling_name(file: File) -> bool:
    stem = posixpath.splitext(posixpath.basename(file.name))[0]
    return splits.parse(stem).is_plain or _ABOUT_LABELS.search(stem.lower()) is not None


def _that_count(tables: list[Table], index: Index, settings: DataSettings) -> Iterator[Table]:
    """A table that was only found must give splits, or give labels or captions for most images of a split."""
    listed: dict[tuple[str, ...], set[int | None]] = defaultdict(set)
    for table in tables:
        listed[tuple(table.columns)] |= {entry.image for entry in table.entries}
    by_split = defaultdict(set)
    for image, place in enumerate(index.places if tables else ()):
        if image not in index.companions:
            by_split[place.split].add(image)
    for table in tables:
        covers = any(2 * len(listed[tuple(table.columns)] & images) >= len(images) for images in by_split.values())
        has_labels = any(map(table.has_column, (settings.label_column, *LABEL_COLUMNS))) or table.one_hot_labels
        has_conditions = table.companion_columns or caption_column(table.columns, settings.caption_column)
        has_numbers = any(map(table.has_column, settings.numeric_columns or ()))
        describes = has_labels or has_conditions or has_numbers or _ABOUT_LABELS.search(table.stem.lower())
        names_files = any(entry.image is not None and not entry.name.isdecimal() for entry in table.entries)
        is_split = table.split and (covers or names_files or splits.parse(table.stem).is_plain)
        if table.rank < Rank.FOUND or table.has_split_column or is_split or (covers and describes):
            yield table
        elif covers and table.columns:
            table.is_used = bool(settings.label_column)
            yield table


def _read(file: File, rank: Rank, index: Index, settings: DataSettings, nearby: list[File]) -> Table | None:
    """None if it is not about these images. One that should be, going by its name, is refused instead."""
    table = Table(file.name, rank)
    if rank == Rank.FOUND and not _is_worth_reading(file, index):
        return None
    try:
        rows = list(numbered_rows(file, nearby) or _rows(file, index, settings.column))
    except (ValueError, TypeError, OSError, csv.Error, RecursionError, pa.ArrowException) as error:
        if rank == Rank.FOUND and (isinstance(error, NoHeaderError) or not _has_telling_name(file)):
            return None
        reason = str(error) if isinstance(error, HfgenError) else f"Cannot read {file.name}: {first_line(error)}."
        raise UserError(f"{reason} To train without it, set data.labels={NO_TABLE}.") from None
    columns = list(dict.fromkeys(column for _, cells in rows for column in cells if column))
    file_column, companions = _file_columns(table, rows, columns, index, settings.column)
    if file_column is None:
        return _unmatched(file, table, rows, columns, index, settings)

    rows = [(line, cells) for line, cells in rows if _text(cells.get(file_column))]
    row_splits: Sequence[str | None] = [table.split] * len(rows)
    table.companion_columns = companions
    for column in (column for column in columns if column not in (file_column, *companions)):
        is_label = plain(column) in (*LABEL_COLUMNS, plain(settings.label_column or ""))
        found = None if is_label else splits.in_column(column, [cells.get(column) for _, cells in rows])
        if found and not table.has_split_column:
            row_splits, table.has_split_column = found, True
        elif not re.fullmatch(r"Unnamed: \d+|index", column):
            table.columns.append(column)
    for (line, cells), split in zip(rows, row_splits, strict=True):
        name = _text(cells[file_column])
        table.entries.append(Entry(line, name, index.find(name, table.folder, split), split, cells))
    return table


def _is_worth_reading(file: File, index: Index) -> bool:
    """A large table is read only if its name or its first lines point to the images."""
    with suppress(OSError):
        if suffix_of(file.name) == "txt" and index.find(file.name.removesuffix(".txt")) is not None:
            return False  # it is that image's caption
        if file.size <= _LARGE_BYTES or _has_telling_name(file):
            return True
        words = re.findall(r"[^\s,;|\"]+", file.read_range(0, 2**16).decode(errors="replace"))
        return any(index.find(word) is not None for word in words if not word.isdecimal())
    return False


def _unmatched(
    file: File, table: Table, rows: list[Row], columns: list[str], index: Index, settings: DataSettings
) -> Table | None:
    """For a table that names none of the images. One without entries is NVIDIA's mark for unlabelled data."""
    is_nvidia = suffix_of(table.name) == "json" and table.rank == Rank.USUAL
    if is_nvidia and not rows:
        return table if b'"labels"' in file.read() else None
    if table.rank == Rank.FOUND:
        return None
    if table.rank == Rank.USUAL and rows and settings.conditional is False:
        return None
    if not rows:
        raise UserError(f"Cannot read {table.name}: it has no rows. To train without it, set data.labels={NO_TABLE}.")
    column = next((column for name in _FILE_COLUMNS for column in columns if plain(column) == name), columns[0])
    raise UserError(
        f"{table.name} lists none of the images: it has {rows[0][1].get(column)}, and the first image is "
        f"{index.paths[0]}. Correct its paths or, to train without it, set data.labels={NO_TABLE}."
    )


def _file_columns(
    table: Table, rows: list[Row], columns: list[str], index: Index, chosen: str | None
) -> tuple[str | None, list[str]]:
    """The column that names the images, and those that name their companions."""

    def found(column: str, some: list[Row]) -> list[int]:
        images = (index.find(name, table.folder) for _, cells in some if (name := _text(cells.get(column))))
        return [image for image in images if image is not None]

    def holds_files(column: str) -> bool:
        cells = [text for _, cells in some if (text := _text(cells.get(column)))]
        has_names = not all(cell.lstrip("-").isdecimal() for cell in cells) and len(set(cells)) > len(cells) // 20
        return has_names and 2 * len(found(column, some)) > len(cells) and plain(column) not in LABEL_COLUMNS[:-1]

    some = rows[:: 1 + len(rows) // 200]
    with_files = [column for column in columns if holds_files(column) and column != caption_column(columns)]
    known = (column for name in (plain(chosen or "\0"), *_FILE_COLUMNS) for column in columns if plain(column) == name)
    main = next((column for column in known if plain(column) and (found(column, some) or found(column, rows))), None)
    if with_files and (main is None or plain(main) in ("id", "key", "name")):
        candidates = main_of(with_files)
        if main is None and len({tuple(found(column, some)) for column in candidates}) > 1:
            raise UserError(
                f"Several columns of {table.name} name images. Set data.column to one of {listing(candidates)}."
            )
        main = candidates[0] if len(candidates) == 1 or main is None else main
    if main is None:
        return None, []
    return main, [column for column in with_files if found(column, some) != found(main, some)]


def _text(cell: Any) -> str:
    cell = cell.get("path") if isinstance(cell, dict) else cell
    return "" if cell is None else str(cell).strip()


def _rows(file: File, index: Index, chosen: str | None) -> Iterable[Row]:
    suffix = suffix_of(file.name)
    if suffix == "parquet":
        return parquet_rows(file)
    text = decode_text(file.read(), file.name)
    if suffix in ("json", "jsonl"):
        return json_rows(text) if suffix == "json" else jsonl_rows(text)
    first = next(csv.reader(text.splitlines()[:1], delimiter="\t" if "\t" in text[:200] else ","), [])
    is_headless = bool(first) and index.find(first[0].strip()) is not None and plain(first[0]) not in _FILE_COLUMNS
    if is_headless or (suffix == "txt" and not (len(first) > 1 and plain(first[0]) in _FILE_COLUMNS)):
        return headless_rows(text, "partition" if "partition" in file.name else "label")
    known = {*_FILE_COLUMNS, plain(chosen or "file")}
    with suppress(NoHeaderError):
        return list(read_rows(text, lambda header: any(plain(cell) in known for cell in header), "a column file_name"))
    return read_rows(text, lambda header: len(header) > 1 and all(header[1:]), "a column file_name")
