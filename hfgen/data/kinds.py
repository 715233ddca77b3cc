"""The kinds of data, for the commands that are given a source and no method. Images are the default."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import create_model

from hfgen import registry
from hfgen.config.schema import validate
from hfgen.config.section import Section
from hfgen.config.settings import DataSettings
from hfgen.config.text import Values
from hfgen.data.dataset import Dataset
from hfgen.data.scan import Scan


class Kind(NamedTuple):
    settings: type[DataSettings]
    recognises: Callable[[str], bool]
    """Whether a source is plainly of this kind, told cheaply and without the network. It never raises."""
    open: Callable[[Any], Dataset]
    pack: Callable[[Scan, Path], None]


def find_kind(stated: Values, name: str | None = None) -> Kind | None:
    """The kind that is named, or whose own keys are stated, or that knows the source. None stands for images."""
    kinds = {name: registry.load(kind) for name, kind in reversed(registry.DATA_KINDS.items())}
    if name:
        return kinds.get(name)
    shared = dict(DataSettings.entries()).keys()
    keys = {key.removeprefix("data.") for key in stated} - shared
    by_keys = [kind for kind in kinds.values() if keys & dict(kind.settings.entries()).keys()]
    by_source = [kind for kind in by_keys or kinds.values() if kind.recognises(stated["data.source"])]
    return next(iter(by_source or by_keys), None)


def data_settings(kind: type[DataSettings], *layers: Values) -> Any:
    """The `data.*` keys of `layers`, checked as `kind`."""
    return validate(create_model("DataOnly", __base__=Section, data=(kind, kind())), *layers).data  # type: ignore[attr-defined]
