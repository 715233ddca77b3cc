"""Labels kept beside picture files: `metadata.csv`, `metadata.jsonl` and NVIDIA's `dataset.json`."""

import csv
import io
import json
import posixpath
import unicodedata
from collections.abc import Iterator
from typing import Any

from hfgen.config.settings import DataSettings
from hfgen.data.labels import as_label, choose_label_column, plain
from hfgen.data.records import Label
from hfgen.data.storage.files import File
from hfgen.errors import UserError, first_line
from hfgen.files import decode_text

Row = tuple[int, dict[str, Any]]
"""A line number and that line's cells."""

_FILE_COLUMNS = ("filename", "imagefilename", "filepath", "imagepath", "file", "path", "image")


def is_table(file: File) -> bool:
    return file.name.rpartition("/")[2].lower() in ("metadata.csv", "metadata.tsv", "metadata.jsonl", "dataset.json")


def normal_path(path: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(path.replace("\\", "/")))


def read_table(table: File, settings: DataSettings, guess: bool = True) -> dict[str, Label] | None:
    """Labels by the path below the source's root, or None if the table has no label column.

    With `guess`, a sole other column whose values repeat is taken for the labels, whatever its name.
    """
    try:
        text = decode_text(table.read())
        reader = {"json": _nvidia_rows, "jsonl": _jsonl_rows}.get(table.name.rpartition(".")[2].lower(), _csv_rows)
        rows = list(reader(text))
        columns = list(dict.fromkeys(column for _, cells in rows for column in cells if column))
        file_column = _file_column(columns)
        if not rows and reader is not _nvidia_rows:
            raise ValueError("it has no rows")
        if rows and file_column is None:
            raise ValueError("it has no column file_name")
    except UserError:
        raise
    except (ValueError, TypeError, csv.Error, RecursionError) as error:
        raise UserError(f"Cannot read the labels in {table.name}: {first_line(error)}.") from None
    if file_column is None:
        return {} if '"labels"' in text else None

    others = [column for column in columns if column != file_column]
    repeats = guess and len(others) == 1 and 2 * len({str(cells.get(others[0])) for _, cells in rows}) <= len(rows)
    is_caption = repeats and plain(others[0]) in ("text", "caption", "prompt")
    label_column = choose_label_column(others, settings, table.name, others if repeats and not is_caption else ())
    if label_column is None:
        return None
    labels: dict[str, Label] = {}
    for line, cells in rows:
        if not (name := str(cells.get(file_column) or "").strip()):
            continue
        path = normal_path(posixpath.join(posixpath.dirname(table.name), name))
        label = as_label(cells.get(label_column))
        if str(labels.setdefault(path, label)).casefold() != str(label).casefold():
            raise UserError(f"{table.name}, line {line}: {name} has two labels, {labels[path]} and {label}. Keep one.")
    return labels


def _file_column(columns: list[str]) -> str | None:
    return next((column for name in _FILE_COLUMNS for column in columns if plain(column) == name), None)


def _csv_rows(text: str) -> Iterator[Row]:
    """The header is the first line that names the files' column, under whichever separator makes it do so."""
    lines = io.StringIO(text, newline="").readlines()
    for skipped, line in enumerate(lines[:20]):
        headers = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in ",;\t|"}
        mark = max(headers, key=lambda mark: len(headers[mark]))
        header = [cell.strip() for cell in headers[mark]]
        if _file_column(header) is None:
            continue
        reader = csv.reader(lines[skipped + 1 :], delimiter=mark, skipinitialspace=True, strict=True)
        for cells in reader:
            number = skipped + 1 + reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(f"line {number} has more cells than the header; quote values that contain {mark!r}")
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header:
                yield number, dict(zip(header, cells, strict=False))
        return
    raise ValueError("it has no header line with a column file_name")


def _jsonl_rows(text: str) -> Iterator[Row]:
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        try:
            if line.strip():
                yield number, dict(json.loads(line))
        except (ValueError, TypeError):
            raise ValueError(f"line {number} is not one JSON object") from None


def _nvidia_rows(text: str) -> Iterator[Row]:
    content = json.loads(text)
    pairs = content.get("labels") if isinstance(content, dict) else None
    for number, (name, label) in enumerate(pairs or [], start=1):
        yield number, {"file_name": name, "label": label}
