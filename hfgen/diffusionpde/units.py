"""Converting between units as UDUNITS, the library of the CF conventions, names them."""

import re
from contextlib import suppress

from hfgen.diffusionpde.data.cf import library

_TEMPERATURE = re.compile(r"(?i)(?:(?:deg(?:rees?)?\.?|[°º˚])[ _]*)?(c|celsius|f|fahrenheit|k|kelvins?)")
_OTHERWISE_MEANT = {"mb": "mbar", "kt": "knot", "kts": "knot", "kn": "knot", "deg": "degree"}


def conversion(source: str, target: str) -> tuple[float, float]:
    """The factor and the offset that lead from one unit to another. An empty one fits any other."""
    if not source or not target or source == target:
        return 1, 0
    library_of_units = library("cf_units")
    with suppress(ValueError):
        own, wanted = (library_of_units.Unit(_spelled(name)) for name in (source, target))
        return (own.convert(1e6, wanted) - own.convert(0.0, wanted)) / 1e6, own.convert(0.0, wanted)
    if source.casefold() != target.casefold():
        raise ValueError(f"{source[:40]} cannot be converted to the model's {target}")
    return 1, 0


def are_same(first: str, second: str) -> bool:
    with suppress(ValueError):
        return conversion(first, second) == (1, 0)
    return False


def _spelled(name: str) -> str:
    """To UDUNITS, C is the coulomb and `degrees Celsius` a product with an angle."""
    if scale := _TEMPERATURE.fullmatch(name):
        return f"deg{scale[1][0].upper()}"
    return _OTHERWISE_MEANT.get(
        name.lower(),
        re.sub(
            r"(?i)^(?:deg(?:rees?)?|°)[ _]*([NEW])(?:orth|ast|est)?$", lambda side: f"degrees_{side[1].upper()}", name
        ),
    )
