"""What the columns of a sensor table are."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from hfgen.data.labels import plain
from hfgen.diffusionpde.geometry import EAST, NORTH, Geometry

_NOISE = (
    "noise sigma σ std sd stdev stddev standarddeviation error err uncertainty unc se stderr standarderror noisestd "
    "obserror errorstd"
).split()
_ROLES = {
    "field": ["field", "variable", "var", "parameter"],
    "value": ["value", "reading", "measurement", "observation", "obs"],
    "noise": _NOISE,
    "variance": ["variance", "errorvariance"],
    "units": ["units", "unit"],
    "row": ["row"],
    "col": ["col", "column"],
    "height": ["height"],
    "width": ["width"],
    "level": ["level", "lev", "plev", "pressurelevel", "depth"],
    "frame": ["frame"],
}
_TIMES = "date datetime timestamp year month day time t validtime obstime datetimeutc timeutc hour minute".split()


@dataclass
class Columns:
    """Each is known by its header."""

    place: tuple[str, str]
    """Along the model's rows, and along its columns."""
    by_coordinates: bool
    roles: dict[str, str]
    readings: dict[str, str | None]
    """The columns of values, each with that of its noise."""
    times: list[str]
    ignored: list[str]
    units: dict[str, str] = field(default_factory=dict)

    @property
    def is_long(self) -> bool:
        return "value" in self.roles

    @property
    def numeric(self) -> list[str]:
        return [*self.place, *self.readings, *filter(None, self.readings.values())]


def split_unit(header: str) -> tuple[str, str]:
    """`sst (K)` and `sst [K]` as the name and the unit."""
    parts = re.fullmatch(r"(.+?)\s*[(\[](.*)[)\]]", header)
    return (parts[1], parts[2].strip()) if parts else (header, "")


def find_columns(header: list[str], fields: list[str], geometry: Geometry) -> Columns | None:
    """None if this line is no header of a table for these fields."""
    names = [(own, plain(split_unit(own)[0])) for own in header if own]
    left = list(names)

    def take(words: Sequence[str], what: str) -> str | None:
        found = [pair for pair in left if pair[1] in words]
        found = [pair for pair in found if pair[1] == what] or found if what in ("field", "value") else found
        if len(found) > 1:
            raise ValueError(f"it has two columns for {what}: {found[0][0]} and {found[1][0]}")
        return left.pop(left.index(found[0]))[0] if found else None

    def has(words: Sequence[str]) -> bool:
        return any(name in words for _, name in names)

    axes = [axis.names for axis in geometry.axes]
    as_on_maps = [({NORTH: "y", EAST: "x"}.get(axis.units, ""),) for axis in geometry.axes]
    options = [(_ROLES["row"], _ROLES["col"]), axes, as_on_maps]
    chosen = next((option for option in options if all(map(has, option))), None)
    if chosen is None:
        return None
    rows, cols = (str(take(words, words[0])) for words in chosen)

    stems = {stem for name in fields for stem in _stems(name)}
    readings: dict[str, str | None] = {}
    if not (has(_ROLES["value"]) and has(_ROLES["field"])):
        for own, name in [pair for pair in left if pair[1] in map(plain, stems)]:
            if own in readings:
                raise ValueError(f"it has two columns called {own}")
            left.remove((own, name))
            readings[own] = take(
                [form for word in _NOISE for form in (name + word, word + name)], f"the noise of {own}"
            )
    is_block = has(["width"]) and chosen is options[0]  # a height alone is above the ground
    unused = ["field", "value"] * bool(readings) + ["height", "width"] * (not is_block)
    roles = {
        role: taken
        for role, words in _ROLES.items()
        if role not in (*unused, "row", "col") and (taken := take(words, role))
    }
    if "value" in roles and ("field" in roles or len(fields) == (geometry.frames or 1)):
        readings[roles["value"]] = take([f"value{word}" for word in _NOISE], "noise")
    if not readings:
        return None
    if "noise" in roles and "variance" in roles:
        raise ValueError(f"it has two columns for noise: {roles['noise']} and {roles['variance']}")
    readings = {own: noise or roles.get("noise") or roles.get("variance") for own, noise in readings.items()}
    times = [own for word in _TIMES for own, name in left if name == word]
    times += [own for own, name in left if own not in times and re.search(r"(?i)(^|[\W_])(date|time)([\W_]|$)", own)]
    ignored = [own for own, _ in left if own not in times]
    units = {own: split_unit(own)[1] for own, _ in names}
    return Columns((rows, cols), chosen is not options[0], roles, readings, times, ignored, units)


def _stems(name: str) -> list[str]:
    """`t_500_2`, and the same without its frame, and without its level."""
    without_one = re.sub(r"_[-+.\de]*\d$", "", name)
    return [name, without_one, re.sub(r"_[-+.\de]*\d$", "", without_one)]
