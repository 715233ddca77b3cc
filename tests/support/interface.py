"""What programs may rely on, as lists of names."""

import argparse
import inspect
import re

import hfgen
from hfgen.cli import build_parser
from hfgen.config.text import shipped_configs
from hfgen.registry import METHODS, find_method
from support.runs import ROOT

MANUAL = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))


def _callables(name, public):
    yield f"{name}()", public
    for member, value in inspect.getmembers_static(public) if isinstance(public, type) else ():
        value = getattr(value, "__func__", value)
        is_ours = inspect.isfunction(value) and value.__module__.startswith("hfgen")
        if is_ours and (member in ("__call__", "forward") or re.search(rf"[.`]{member}[(`]", MANUAL)):
            yield f"{name}.{member}()", value


def _flags(parser):
    yield parser.prog, [flag for action in parser._actions for flag in action.option_strings]
    for action in parser._actions:
        for command in action.choices.values() if isinstance(action, argparse._SubParsersAction) else ():
            yield from _flags(command)


def current():
    """Entries that end in () are a callable's parameters, in order."""
    found = {"names": sorted(hfgen.__all__)}
    for name in hfgen.__all__:
        public = getattr(hfgen, name)
        if not (isinstance(public, type) and issubclass(public, Exception | hfgen.Section)):
            found |= {key: list(inspect.signature(value).parameters) for key, value in _callables(name, public)}
    for method in METHODS:
        found[f"keys of {method}"] = [key for key, _ in find_method(method).schema.entries()]
        found[f"configs of {method}"] = list(shipped_configs(method))
    return found | dict(_flags(build_parser()))
