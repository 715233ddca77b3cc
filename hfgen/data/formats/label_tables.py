"""Labels kept beside image files: `metadata.csv`, `metadata.jsonl` and NVIDIA's `dataset.json`."""

import csv
import io
import json
import posixpath
import unicodedata
from collections.abc import Iterator

from hfgen.config.settings import DataSettings
from hfgen.data.formats.delimited import Row, read_rows
from hfgen.data.labels import as_label, choose_label_column, plain
from hfgen.data.records import Label
from hfgen.data.storage.files import File
from hfgen.errors import UserError, first_line
from hfgen.files import decode_text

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
        text = decode_text(table.read(), table.name)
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
    return read_rows(text, lambda header: _file_column(header) is not None, "a column file_name")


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
