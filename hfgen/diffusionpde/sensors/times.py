"""The times of a sensor table: choosing one, or telling each line's frame."""

import math
import re
from collections import Counter

import numpy as np

from hfgen.data.formats.delimited import Row, read_number
from hfgen.diffusionpde.geometry import Geometry
from hfgen.diffusionpde.sensors.columns import Columns
from hfgen.errors import UserError, listing

ALL = "all"


def moment(cells: dict[str, str], columns: Columns) -> str:
    parts = [cells.get(name, "").strip() for name in columns.times]
    if len(parts) > 1 and all(map(str.isdecimal, parts)):  # year, month, day, hour
        return "".join(mark + part.zfill(2) for mark, part in zip(["", "-", "-", " ", ":"], parts, strict=False))
    return " ".join(filter(None, parts))


def at_time(rows: list[Row], columns: Columns, time: str, where: str) -> list[Row]:
    """The lines whose time starts so: 2020-07 takes 2020-07-15, but 1 does not take 10."""
    kept = [row for row in rows if re.match(rf"{re.escape(time)}(?!\d|\.\d*[1-9])", moment(row[1], columns))]
    if not kept:
        moments = listing(dict.fromkeys(filter(None, (moment(cells, columns) for _, cells in rows))), 4)
        raise UserError(
            f"--time {time}: {where} has {f'only the times {moments}' if moments else 'no column of times'}."
        )
    return kept


def require_one_time(rows: list[Row], columns: Columns, where: str) -> None:
    """Fields that are numbered, as w0 and w1 are, may be frames, and may each have a time of their own."""
    pairs = {(cells.get(columns.roles.get("field", ""), ""), moment(cells, columns)) for _, cells in rows}
    moments, counts = sorted({time for _, time in pairs} - {""}), Counter(name for name, _ in pairs)
    if len(moments) > 1 and not all(count == 1 and name[-1:].isdecimal() for name, count in counts.items()):
        raise UserError(
            f"{where} has readings of {len(moments):,} times, {listing(moments, 3)}, but the model's fields are of one "
            f"moment. Choose one, as in --time '{moments[-1]}', or give --time {ALL} if they count as the same."
        )


def frames_of(rows: list[Row], columns: Columns, geometry: Geometry, mark: str | None, where: str) -> dict[int, int]:
    """By line, for a model of several frames. The table's first time is frame 0."""
    clock = {}
    for line, cells in rows:
        text = moment(cells, columns).removesuffix("Z")
        try:
            if geometry.dated and re.fullmatch(r"\d{4}(-[-\d:.T ]+)?", text):
                clock[line] = float(np.datetime64(text, "s").astype(float))
            else:
                clock[line] = math.nan if geometry.dated else read_number(text, mark)
        except ValueError:
            clock[line] = math.nan
    first = min(filter(math.isfinite, clock.values()), default=math.nan)
    offsets = {line: (time - first) / (geometry.step or math.nan) for line, time in clock.items()}
    for line, cells in rows:
        if not (abs(offsets[line] - np.round(offsets[line])) <= 0.25 and offsets[line] < (geometry.frames or 1) - 0.5):
            raise UserError(
                f"{where}, line {line}: the time {moment(cells, columns)!r} is none of the model's {geometry.frames} "
                "frames, counted from the table's first time. Write dates as 2020-01-31 12:00, or add a column frame."
            )
    return {line: round(offset) for line, offset in offsets.items()}
