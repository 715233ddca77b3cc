"""Reading a table of sensors: long or with a column for each field, by nodes or by coordinates."""

import csv
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hfgen.data.formats.delimited import Row, decimal_mark, read_number, read_rows
from hfgen.data.storage.files import check_size
from hfgen.diffusionpde.data.survey import is_like_a_fill
from hfgen.diffusionpde.geometry import EAST, NORTH
from hfgen.diffusionpde.posterior.observations import Boxes, Observation
from hfgen.diffusionpde.sensors import times
from hfgen.diffusionpde.sensors.columns import Columns, find_columns, split_unit
from hfgen.diffusionpde.units import conversion
from hfgen.errors import UserError, counted, did_you_mean, first_line, listing
from hfgen.files import decode_text

if TYPE_CHECKING:
    from hfgen.diffusionpde.pipeline import DiffusionPDEPipeline

Noise = float | Mapping[str, float] | None

_EMPTY = ("", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none", "missing", "-", "--", "–", "—", "m", "mm")
_UNUSUAL = 10
"""A reading this many standard deviations from the mean of its field is in doubt."""
_CONFLICT = 5
"""Two readings at one place contradict each other if they are this many of their standard errors apart."""


class SensorTable(NamedTuple):
    observations: list[Observation]
    """One for each field that has sensors."""
    notes: list[str]
    """What was read, in sentences."""


class _Sensor(NamedTuple):
    box: tuple[float, ...]
    value: float
    noise: float
    line: int
    has_unit: bool


def read_sensors(path: Path, model: "DiffusionPDEPipeline", noise: Noise, time: str | None = None) -> SensorTable:
    """`noise`, in the model's units, serves the lines that state none. `time` keeps those whose time starts so."""
    found: list[Columns] = []

    def is_header(cells: list[str]) -> bool:
        found.extend(filter(None, [find_columns(cells, model.fields, model.geometry)]))
        return bool(found)

    place = " or ".join(dict.fromkeys([f"{model.geometry.rows.name} and {model.geometry.cols.name}", "row and col"]))
    wanted = f"the columns {place}, and either field and value or one named after a field: {listing(model.fields)}"
    wanted += "" if model.geometry.has_coordinates else ". The model's data had no coordinates"
    try:
        check_size(path.stat().st_size)
        rows = list(read_rows(decode_text(path.read_bytes(), "it"), is_header, wanted))
    except (OSError, ValueError, csv.Error) as error:
        reason = "it is a workbook; save it as CSV" if path.suffix.lower() in (".xlsx", ".xls", ".ods") else None
        reason = reason or getattr(error, "strerror", None) or str(error)[:400].rstrip(".") or first_line(error)
        raise UserError(f"Cannot read the sensors in {path}: {reason}.") from None
    return _Reader(path, model, found[0], noise).read(rows, time)


def _is_empty(cell: str) -> bool:
    return cell.strip().casefold() in _EMPTY


@dataclass
class _Reader:
    path: Path
    model: "DiffusionPDEPipeline"
    columns: Columns
    noise: Noise

    def __post_init__(self) -> None:
        self.fields, self.geometry, self.mask = self.model.fields, self.model.geometry, self.model.mask
        self.mark: str | None = "."
        self.conversions: dict[tuple[str, str], tuple[float, float]] = {}
        self.skipped: Counter[str] = Counter()
        self.notes: list[str] = []

    def read(self, rows: list[Row], time: str | None) -> SensorTable:
        columns, levels = self.columns, self._noise_by_field()
        if rows and self._is_row_of_units(rows[0][1]):
            columns.units |= {name: cell.strip().strip("[]()") for name, cell in rows[0][1].items() if cell.strip(" -")}
            rows = rows[1:]
        self.mark = decimal_mark(cells.get(name, "") for _, cells in rows for name in columns.numeric)
        if time and time != times.ALL:
            count, rows = len(rows), times.at_time(rows, columns, time, str(self.path))
            self.notes.append(f"Using the {counted(len(rows), 'line')} of {time}, out of {count:,}.")
        frames = self._frames(rows, time)
        sensors: dict[str, list[_Sensor]] = defaultdict(list)
        for line, cells in rows:
            where = f"{self.path}, line {line}"
            for column in columns.readings:
                if _is_empty(cells.get(column, "")):
                    self.skipped["empty reading"] += 1
                    continue
                field = self._channel(cells, column, frames.get(line), where)
                if sensor := self._sensor(cells, column, field, levels.get(field), line):
                    sensors[field].append(sensor)
        if not sensors:
            raise UserError(f"{self.path} lists no sensors with a reading. Leave --sensors out to draw from the prior.")

        observations, how = [], f"by {columns.place[0]} and {columns.place[1]}"
        for field in (name for name in self.fields if name in sensors):
            self._check(field, sensors[field])
            boxes, values, noises, _, _ = zip(*sensors[field], strict=True)
            observations.append(Observation(Boxes(field, *np.transpose(boxes)), values, noises))
            unit, blocks = self.geometry.unit(self.fields.index(field)), sum(box[2:] != (1, 1) for box in boxes)
            of_blocks = f", {blocks:,} of them block means" if blocks else ""
            self.notes.append(
                f"{field}: {counted(len(values), 'sensor')} {how}{of_blocks}, "
                f"reading {_span(values, unit)}, with a noise of {_span(noises, unit)}."
            )
        self.notes += [f"Converted from {a} to {b}." for (a, b), change in self.conversions.items() if change != (1, 0)]
        self.notes += [f"Skipped {counted(count, what)}." for what, count in self.skipped.items()]
        has_levels = any(self._name(cells, own) not in self.fields for _, cells in rows for own in columns.readings)
        ignored = columns.ignored + [own for role, own in columns.roles.items() if role == "level" and not has_levels]
        self.notes += [f"Columns that were not used: {listing(ignored)}."] if ignored else []
        return SensorTable(observations, self.notes)

    def _noise_by_field(self) -> dict[str, float]:
        """A name without its frame or level stands for all of them."""
        if not isinstance(self.noise, Mapping):
            return {} if self.noise is None else dict.fromkeys(self.fields, self.noise)
        levels: dict[str, float] = {}
        for name, level in sorted(self.noise.items(), key=lambda item: len(item[0])):
            slices = [own for own in self.fields if re.fullmatch(rf"{re.escape(name)}(_[-+.\de]+)+", own)]
            meant = slices if slices and name not in self.fields else [self._field([name], "--noise")]
            levels |= dict.fromkeys(meant, level)
        return levels

    def _is_row_of_units(self, cells: dict[str, str]) -> bool:
        """Units may hold digits, as `1e-3` and `1` do, but those of a position do not start with one."""
        texts = [cells.get(name, "").strip() for name in self.columns.numeric]
        has_place = any(re.match(r"[-+−]?[.,]?\d", text) for text in texts[:2])
        has_reading = any(re.fullmatch(r"[-+−]?[\d.,]{2,}", text) for text in texts[2:])
        return not (has_place or has_reading or cells.get(self.columns.roles.get("field", ""), "") in self.fields)

    def _frames(self, rows: list[Row], time: str | None) -> dict[int, int]:
        """Each line's frame, where the table tells it."""
        columns, where = self.columns, str(self.path)
        rows = [row for row in rows if not all(_is_empty(row[1].get(own, "")) for own in columns.readings)]
        if column := columns.roles.get("frame"):
            return {line: self._whole(cells, column, f"{where}, line {line}") for line, cells in rows}
        names = {self._name(cells, column) for _, cells in rows for column in columns.readings}
        has_frames = (self.geometry.frames or 1) > 1
        if not (has_frames or time):
            times.require_one_time(rows, columns, where)
        if has_frames and columns.times and not names <= set(self.fields):
            frames = times.frames_of(rows, columns, self.geometry, self.mark, where)
            first = next(cells for line, cells in rows if not frames[line])
            self.notes.append(f"Frame 0 is {times.moment(first, columns)}.")
            return frames
        return {}

    def _name(self, cells: dict[str, str], column: str) -> str:
        if not self.columns.is_long:
            return split_unit(column)[0]
        own = self.columns.roles.get("field")
        return cells.get(own, "").strip().strip("\u200b\ufeff") if own else self.model.frame_fields[0]

    def _channel(self, cells: dict[str, str], column: str, frame: int | None, where: str) -> str:
        names, level = [self._name(cells, column)], self.columns.roles.get("level", "")
        if not _is_empty(cells.get(level, "")) and names[0] not in self.fields:
            names.insert(0, f"{names[0]}_{self._number(cells, level, where):g}")
        if frame is not None:
            in_full = [own for own in names if not frame or own.endswith(f"_{frame}")]
            names = [f"{own}_{frame}" for own in names] + in_full
        return self._field(names, where)

    def _field(self, names: list[str], where: str) -> str:
        """The first that the model has. Letter case and spaces count only where fields differ by nothing else."""
        for name in names:
            folded = re.sub(r"[ -](?=\D)", "_", name).casefold()
            matches = [name] if name in self.fields else [own for own in self.fields if own.casefold() == folded]
            if len(matches) == 1:
                return matches[0]
        is_stem = any(own.startswith(f"{names[-1]}_") for own in self.fields)
        hint = " Name one in full, or add a column frame or level." if is_stem else did_you_mean(names[0], self.fields)
        raise UserError(f"{where}: the model has no field {names[0][:40]!r}.{hint} It has {listing(self.fields)}.")

    def _number(self, cells: dict[str, str], column: str, where: str) -> float:
        try:
            return read_number(cells.get(column, ""), self.mark)
        except ValueError as error:
            raise UserError(f"{where}, column {column}: {error}.") from None

    def _whole(self, cells: dict[str, str], column: str, where: str) -> int:
        if (number := self._number(cells, column, where)) % 1 != 0:
            raise UserError(f"{where}: {column} is {number:g}; it should be a whole number.")
        return int(number)

    def _conversion(self, source: str, target: str, where: str) -> tuple[float, float]:
        if (source, target) not in self.conversions:
            try:
                self.conversions[source, target] = conversion(source, target)
            except ValueError as error:
                raise UserError(f"{where}: {first_line(error)}. Correct the unit, or leave it out.") from None
        return self.conversions[source, target]

    def _sensor(self, cells: dict[str, str], column: str, field: str, noise: float | None, line: int) -> _Sensor | None:
        columns, index, where = self.columns, self.fields.index(field), f"{self.path}, line {line}"
        config, target = self.model.config, self.geometry.unit(index)
        unit = columns.units[column] or cells.get(columns.roles.get("units", ""), "").strip()
        reading, (factor, offset) = self._number(cells, column, where), self._conversion(unit, target, where)
        value = reading * factor + offset
        is_unusual = abs(value - config.field_mean[index]) > _UNUSUAL * config.field_std[index]
        if is_unusual and math.isfinite(reading) and is_like_a_fill(reading):
            self.skipped["fill value"] += 1
            return None
        if abs(value) > 1e38:
            raise UserError(f"{where}: {column} is {value:g}; it should be a finite number.")
        if (own := columns.readings[column]) and not _is_empty(cells.get(own, "")):
            noise = self._number(cells, own, where)
            if own == columns.roles.get("variance"):
                noise = math.copysign(abs(noise) ** 0.5 * factor, noise)
            else:
                noise *= self._conversion(columns.units[own] or unit, target, where)[0]
        if noise is None or not 0 <= noise < math.inf:
            raise UserError(
                f"{where}: the sensor of {field} needs its noise, a standard deviation of 0 or more in the field's "
                "units. Give --noise, or a column noise."
            )
        return _Sensor(self._box(cells, field, where), value, noise, line, bool(unit))

    def _box(self, cells: dict[str, str], field: str, where: str) -> tuple[float, ...]:
        columns, geometry, box = self.columns, self.geometry, []
        for column, axis in zip(columns.place, geometry.axes, strict=True):
            sides = {NORTH: "NS", EAST: "EW"}.get(axis.units, "") if columns.by_coordinates else ""
            text = cells.get(column, "").strip().replace("°", "")
            side = text[-1].upper() if sides and re.fullmatch(rf"(?i).*\d ?[{sides}]", text) else ""
            number = self._number({column: text[: len(text) - len(side)]}, column, where)
            number = -abs(number) if side in ("S", "W") else number
            if columns.by_coordinates:
                is_in_degrees = side or (sides and not re.search("(?i)w|rad", columns.units[column]))
                unit = "" if is_in_degrees else columns.units[column]
                number = float(axis.locate(number * self._conversion(unit, axis.units, where)[0]))
            box.append(number)
        for role in ("height", "width"):
            is_given = not _is_empty(cells.get(columns.roles.get(role, ""), ""))
            box.append(self._whole(cells, columns.roles[role], where) if is_given else 1)
        place = ", ".join(f"{column} {cells[column].strip()}" for column in columns.place)
        if columns.by_coordinates and np.isnan(box).any():
            raise UserError(f"{where}: the sensor at {place} is off the model's grid: {geometry.describe()}.")
        mask = None if self.mask is None else self.mask[self.fields.index(field)]
        if fault := Boxes.fault(np.array(box), self.model.sample_shape[1:], mask, geometry.wraps):
            raise UserError(f"{where}: the sensor at {place} {fault}.")
        return tuple(box)

    def _check(self, field: str, sensors: list[_Sensor]) -> None:
        by_place = defaultdict(list)
        for sensor in sensors:
            by_place[tuple(np.round(sensor.box, 2))].append(sensor)
        for a, b in (pair for alike in by_place.values() for pair in combinations(alike[:200], 2)):
            if abs(a.value - b.value) > _CONFLICT * math.hypot(a.noise, b.noise):
                raise UserError(
                    f"{self.path}, lines {a.line} and {b.line}: {field} reads {a.value:g} and {b.value:g} at one "
                    "place, which their noise cannot explain. Keep one, or raise the noise."
                )
        index, config = self.fields.index(field), self.model.config
        mean, std, unit = config.field_mean[index], config.field_std[index], self.geometry.unit(index)
        unusual = [sensor for sensor in sensors if abs(sensor.value - mean) > _UNUSUAL * math.hypot(std, sensor.noise)]
        if unusual and not (self.model.is_logged(field) and unusual[0].value > 0):
            doubt = f"{self.path}, line {unusual[0].line}: {field} reads {unusual[0].value:g}, "
            doubt += f"but the training data has {mean:.4g} ± {std:.3g} {unit}".strip()
            if unit and not unusual[0].has_unit:
                raise UserError(f"{doubt}. Correct it, or state its unit in the header, as in `{field} ({unit})`.")
            self.notes.append(f"warning: {doubt}. Check its units.")


def _span(values: Any, unit: str) -> str:
    return " ".join(
        filter(None, [" to ".join(dict.fromkeys(f"{end:.5g}" for end in (min(values), max(values)))), unit])
    )
