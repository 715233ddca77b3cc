"""The settings that define a run, and how a launch differs from them."""

import os
import re
from glob import escape, glob
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from hfgen.config.schema import show
from hfgen.config.text import Values

_FREE = (
    *("run.dir", "run.name", "run.stage", "run.deterministic", "data.workers", "data.cache", "data.download"),
    *("data.retry_minutes", "train.", "sampler.", "log.", "checkpoint.", "eval.", "hub.", "ema.snapshot_every"),
    "model.gradient_checkpointing",
)
_PATHS = ("data.source", "data.vae", "data.conditioning_source", "model.text_encoder")


def defines_run(key: str) -> bool:
    """Whether another value would make another run. The other keys may change whenever a run resumes."""
    return key == "train.batch_size" or not key.startswith(_FREE)


def without_paths(value: Any) -> Any:
    """A setting for others to read. Of a path on the user's disk, or of a URL with its secrets, only the last name."""
    if isinstance(value, list):
        return [without_paths(item) for item in value]
    if not isinstance(value, str) or not re.search(r"[/\\]", value) or value.startswith("hf://"):
        return value
    if re.match(r"\w+://", value):
        return urlsplit(value).path.rpartition("/")[2] or "a URL"
    # Unlike `Path`, `os.path` does not raise for text that is too long to be a name.
    is_like_a_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", value) and not os.path.exists(value)  # noqa: PTH110
    is_a_path = re.match(r"[/\\~.]|[A-Za-z]:[/\\]", value) or os.path.isdir(Path(value).parent)  # noqa: PTH112
    return PureWindowsPath(value).name if is_a_path and not is_like_a_hub_id else value


class Record(NamedTuple):
    method: str
    settings: Values
    """All of them, resolved."""
    requested: Values
    """The defining ones that the user gave, before anything was pinned or sized."""
    sized: list[str]
    """The keys that hfgen chose."""
    license: str | None = None
    """That of the model which the run started from."""
    id: str | None = None
    """Random. A pushed model carries it, which tells whose a repository is. Runs of hfgen 0.1.0 have none."""
    base_revision: str | None = None
    """The commit of `run.init_from`, if that is on the Hub."""

    def moved(self, requested: Values) -> Values:
        """The requested paths that stand in for recorded ones which are gone."""
        pairs = {key: (str(self.settings.get(key)), requested.get(key)) for key in _PATHS}
        gone = {
            key: new
            for key, (old, new) in pairs.items()
            if Path(old).is_absolute() and not glob(old) + glob(escape(old))
        }
        return {key: new for key, new in gone.items() if new and Path(new).is_absolute()}

    def changes(self, method: str, requested: Values, defaults: Values | None = None) -> str:
        """How a launch differs from this run, in words; empty if it does not.

        A setting that it no longer gives is a difference, unless `defaults` says that it gets the same value anyway.
        """
        if method != self.method:
            return f"the method is {method}, but was {self.method}"
        recorded = requested | self.settings | self.moved(requested)
        changed = [
            key for key, new in requested.items() if new not in (recorded[key], self.requested.get(key, recorded[key]))
        ]
        words = [f"{key} is {show(requested[key])}, but was {show(recorded[key])}" for key in changed]
        for key, old in self.requested.items() if defaults is not None else ():
            if key not in requested and old not in (None, (defaults or {}).get(key)):
                words.append(f"{key} is no longer given, but was {show(old)}")
        return "; ".join(words)

    def without_paths(self) -> "Record":
        settings, requested = ({k: without_paths(v) for k, v in own.items()} for own in (self.settings, self.requested))
        return self._replace(settings=settings, requested=requested)

    def with_paths_from(self, given: Values) -> "Record":
        """Undo `without_paths`, with the paths among `given` that end in the same names."""
        paths = {show(without_paths(value)): value for value in given.values() if without_paths(value) != value}

        def restored(values: Values) -> Values:
            own = {key: value for key, value in given.items() if without_paths(value) == values.get(key, ...)}
            return values | {"data.vae": paths.get(vae, vae)} | own if (vae := values.get("data.vae")) else values | own

        return self._replace(settings=restored(self.settings), requested=restored(self.requested))
