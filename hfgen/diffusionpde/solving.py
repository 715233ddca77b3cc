"""`hfgen solve`: from a table of sensors to a file of posterior fields and its figure.

The table has the columns field, row, col and value, and optionally noise, height and width.
"""

import csv
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hfgen.data.formats.delimited import decimal_mark, read_number, read_rows
from hfgen.data.labels import plain
from hfgen.data.storage.files import check_size
from hfgen.diffusionpde.posterior.observations import Boxes, Observation
from hfgen.errors import UserError, did_you_mean, first_line, listing
from hfgen.files import decode_text
from hfgen.outputs import Outputs

Noise = float | Mapping[str, float] | None

_REQUIRED = ("field", "row", "col", "value")
_NUMBERS = ("row", "col", "value", "noise", "height", "width")
_SYNONYMS = {"column": "col"}


class _Sensor(NamedTuple):
    field: str
    row: int
    col: int
    height: int
    width: int
    value: float
    noise: float


def read_sensors(path: Path, fields: Sequence[str], grid: Sequence[int], noise: Noise) -> list[Observation]:
    """One observation for each field that has sensors. `noise` serves the lines that state none."""
    if isinstance(noise, Mapping):
        noise = {_field(name, fields, "--noise"): level for name, level in noise.items()}
    try:
        check_size(path.stat().st_size)
        found = read_rows(decode_text(path.read_bytes(), "it"), _is_header, f"the columns {listing(_REQUIRED)}")
        rows = [(line, {_column(name): cell for name, cell in cells.items()}) for line, cells in found]
    except (OSError, ValueError, csv.Error) as error:
        reason = "it is a workbook; save it as CSV" if path.suffix.lower() in (".xlsx", ".xls", ".ods") else None
        reason = reason or getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"Cannot read the sensors in {path}: {reason}.") from None
    if not rows:
        raise UserError(f"{path} lists no sensors. Add some, or leave --sensors out to draw from the prior.")
    mark = decimal_mark(cells.get(column, "") for _, cells in rows for column in _NUMBERS)
    sensors = [_sensor(cells, mark, fields, grid, noise, f"{path}, line {line}") for line, cells in rows]
    observations = []
    for field in fields:
        if own := [sensor[1:] for sensor in sensors if sensor.field == field]:
            *boxes, values, levels = zip(*own, strict=True)
            observations.append(Observation(Boxes(field, *boxes), values, levels))
    return observations


def _column(name: str) -> str:
    return _SYNONYMS.get(plain(name), plain(name))


def _is_header(cells: list[str]) -> bool:
    columns = list(map(_column, cells))
    if not set(_REQUIRED) <= set(columns):
        return False
    for column in ("field", *_NUMBERS):
        if columns.count(column) > 1:
            raise ValueError(f"it has two columns called {column}")
    return True


def _field(name: str, fields: Sequence[str], where: str) -> str:
    """Letter case counts only where fields differ by nothing else."""
    name = name.strip().strip("\u200b\ufeff")
    matches = [name] if name in fields else [field for field in fields if field.casefold() == name.casefold()]
    if len(matches) != 1:
        hint = did_you_mean(name, fields)
        raise UserError(f"{where}: the model has no field {name[:40]!r}.{hint} It has {listing(fields)}.")
    return matches[0]


def _sensor(
    cells: dict[str, str], mark: str | None, fields: Sequence[str], grid: Sequence[int], noise: Noise, where: str
) -> _Sensor:
    def number(column: str, default: float | None = None) -> float:
        if default is not None and not cells.get(column, "").strip():
            return default
        try:
            value = read_number(cells.get(column, ""), mark)
        except ValueError as error:
            raise UserError(f"{where}, column {column}: {error}.") from None
        if abs(value) > 1e38 or (column not in ("value", "noise") and value % 1):
            raise UserError(f"{where}: {column} is {value:g}; it should be a finite number, and whole for a position.")
        return value

    field = _field(cells.get("field", ""), fields, where)
    row, col, height, width = map(int, (number("row"), number("col"), number("height", 1), number("width", 1)))
    if not (0 <= row < row + height <= grid[0] and 0 <= col < col + width <= grid[1]):
        block = f", {height}×{width} nodes," if (height, width) != (1, 1) else ""
        raise UserError(
            f"{where}: the sensor at row {row}, col {col}{block} is off the model's grid, whose rows run from 0 to "
            f"{grid[0] - 1} and whose columns from 0 to {grid[1] - 1}."
        )
    stated = noise.get(field) if isinstance(noise, Mapping) else noise
    level = number("noise", math.nan if stated is None else stated)
    if not level >= 0:
        raise UserError(
            f"{where}: the sensor of {field} needs its noise, a standard deviation of 0 or more in the field's units. "
            "Give --noise, or a column noise."
        )
    return _Sensor(field, row, col, height, width, number("value"), level)


log = logging.getLogger(__name__)

_UNUSUAL = 10
"""A sensor this many standard deviations from the mean of its field gets a warning."""


def solve_to(
    out: Path,
    pipeline: Any,
    sensors: Path | None,
    noise: Noise,
    count: int,
    seed: int,
    overwrite: bool = False,
    **options: Any,
) -> Path:
    """Write `samples`, `mean`, `std` and `fields` to `out`, and return the figure's path, which is beside it."""
    from hfgen.diffusionpde.figures import draw_posterior

    figure = out.with_suffix(".png") if out.suffix.lower() == ".npz" else None
    if figure is None or out.is_dir() or figure.is_dir():
        raise UserError(f"--out should name a file that ends in .npz, not {out}.")
    if sensors is None and noise is not None:
        raise UserError("--noise is that of the sensors. Give --sensors too, or neither to draw from the prior.")
    outputs, config = Outputs.beside([out, figure], "fields", overwrite), pipeline.config
    observations = read_sensors(sensors, pipeline.fields, pipeline.sample_shape[1:], noise) if sensors else []
    for observation in observations:
        index = pipeline.fields.index(observation.field)
        mean, std = config.field_mean[index], config.field_std[index]
        distance = (observation.values - mean).abs()
        if distance.max() > _UNUSUAL * std:
            log.warning(
                f"warning: A sensor of {observation.field} reads {observation.values[distance.argmax()]:g}, but the "
                f"training data has {mean:.3g} ± {std:.3g}. Check its units."
            )
    with outputs.writing(out.name) as draft, draft.open("wb") as file:  # opened first, to fail before the work
        posterior = pipeline(observations, generator=pipeline.generators(count, seed), **options)
        np.savez(file, **posterior)
    with outputs.writing(figure.name) as draft:
        draw_posterior(posterior, observations).save(draft, "png")
    return figure
