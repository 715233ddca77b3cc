"""The classes that a saved pipeline may name. A name in a file never makes Python import someone else's module."""

from collections.abc import Iterator
from typing import Any

import diffusers

import hfgen
from hfgen.errors import UserError

_STOCK_PIPELINES = ("DDIMPipeline", "DDPMPipeline")
"""Diffusers' other pipelines must have been imported first, since some do more when built than keep their parts."""


def package_of(module: str) -> str:
    return module.partition(".")[0]


def find_class(module: str, name: str, bases: tuple[type, ...]) -> Any:
    """One of hfgen's public classes, a network or scheduler of Diffusers, or a class that the program has defined."""
    if module == "hfgen":
        found = getattr(hfgen, name) if name in hfgen.__all__ else None
    elif module == "diffusers" and (name in _STOCK_PIPELINES or diffusers.DiffusionPipeline not in bases):
        found = getattr(diffusers, name, None)
    else:
        found = _defined(module, name, bases)
    if not (isinstance(found, type) and issubclass(found, bases)):
        remedy = "Upgrade hfgen." if module == "hfgen" else "Import it first, if you trust it."
        raise UserError(f"The pipeline needs {module}.{name}, which is not a class that this hfgen loads. {remedy}")
    return found


def _defined(module: str, name: str, bases: tuple[type, ...]) -> type | None:
    """The module may differ: a script is `__main__` when it trains, and has its own name when it is imported."""

    def may_be(kind: type) -> bool:
        package = package_of(kind.__module__)
        return kind.__name__ == name and package != "hfgen" and (package == "diffusers") == (module == "diffusers")

    latest_first = [kind for base in bases for kind in _descendants(base) if may_be(kind)][::-1]
    return max(latest_first, key=lambda kind: kind.__module__ == module, default=None)


def _descendants(kind: type) -> Iterator[type]:
    child: type
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)
