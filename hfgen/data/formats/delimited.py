"""Delimited text as spreadsheets save it: any usual separator, title lines, blank rows, decimal commas."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Row = tuple[int, dict[str, Any]]
"""A line number and that line's cells."""

_PADDING = re.compile(r"[\s'’\0\u200b\u200e\u200f\ufeff]")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class NoHeaderError(ValueError):
    pass


def read_rows(text: str, is_header: Callable[[list[str]], bool], wanted: str) -> Iterator[Row]:
    """The header is the first line that `is_header` accepts, under whichever separator gives it the most cells."""
    lines = io.StringIO(text, newline="").readlines()
    for skipped, line in enumerate(lines[:20]):
        headers = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in ",;\t|"}
        mark = max(headers, key=lambda mark: len(headers[mark]))
        header = [cell.strip() for cell in headers[mark]]
        if not is_header(header):
            continue
        reader = csv.reader(lines[skipped + 1 :], delimiter=mark, skipinitialspace=True, strict=True)
        for cells in reader:
            number = skipped + 1 + reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(f"line {number} has more cells than the header; quote values that contain {mark!r}")
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header:
                yield number, dict(zip(header, cells, strict=False))
        return
    raise NoHeaderError(f"it has no header line with {wanted}")


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The one that a table's numbers show beyond doubt; a point if none has a comma."""
    cells = [_PADDING.sub("", cell) for cell in cells]
    shown = {_own_mark(cell) for cell in cells if not _EITHER_WAY.fullmatch(cell)} - {None}
    if not any("," in cell for cell in cells):
        return "."
    return shown.pop() if len(shown) == 1 else None


def read_number(cell: str, mark: str | None) -> float:
    """`mark` is the table's decimal mark. It decides only what `1,234` and `1.234` are."""
    text = _PADDING.sub("", cell).replace("−", "-")
    if not _EITHER_WAY.fullmatch(text):
        mark = _own_mark(text) or ("," if "." in text else ".")
    elif mark is None:
        raise ValueError(f"{text} may be a fraction or thousands; write it with another digit, or without the mark")
    grouping = "," if mark == "." else "."
    whole = rf"\d*|\d{{1,3}}([{grouping}]\d{{2,3}})*[{grouping}]\d{{3}}"
    if not re.fullmatch(rf"[-+]?(?=[.,]?\d)({whole})([{mark}]\d*)?([eE][-+]?\d+)?", text):
        raise ValueError(f"{cell.strip()[:40]!r} is not a number" if text else "it is empty")
    return float(text.replace(grouping, "").replace(mark, "."))


def _own_mark(number: str) -> str | None:
    """The last point or comma, unless it repeats, as only one between thousands does."""
    marks = re.findall("[.,]", number)
    return marks[-1] if marks and marks.count(marks[-1]) == 1 else None
