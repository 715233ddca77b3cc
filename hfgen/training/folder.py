"""The run folder: its name, its lock, and the record of which run it holds."""

import hashlib
import json
from glob import escape, glob
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from hfgen.config.schema import show
from hfgen.config.text import Values, to_yaml
from hfgen.errors import UserError, first_line
from hfgen.files import FORMAT_VERSION, check_version, safe_name, write_text
from hfgen.training.checkpoints import Checkpoints

_FREE = (
    *("run.dir", "run.name", "run.stage", "run.deterministic", "data.workers", "data.cache"),
    *("data.retry_minutes", "train.", "sampler.", "log.", "checkpoint.", "eval.", "hub.", "ema.snapshot_every"),
    "model.gradient_checkpointing",
)


def defines_run(key: str) -> bool:
    """Whether another value would make another run. The other keys may change whenever a run resumes."""
    return key == "train.batch_size" or not key.startswith(_FREE)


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

    def moved(self, requested: Values) -> Values:
        """The requested paths that stand in for recorded ones which are gone."""
        pairs = {key: (str(self.settings.get(key)), requested.get(key)) for key in ("data.source", "data.vae")}
        gone = {
            key: new
            for key, (old, new) in pairs.items()
            if Path(old).is_absolute() and not glob(old) + glob(escape(old))
        }
        return {key: new for key, new in gone.items() if new and Path(new).is_absolute()}

    def changes(self, method: str, requested: Values) -> str:
        """How a launch differs from this run, in words; empty if it does not."""
        if method != self.method:
            return f"the method is {method}, but was {self.method}"
        recorded = requested | self.settings | self.moved(requested)
        changed = [
            key for key, new in requested.items() if new not in (recorded[key], self.requested.get(key, recorded[key]))
        ]
        return "; ".join(f"{key} is {show(requested[key])}, but was {show(recorded[key])}" for key in changed)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.manifest = path / "config.yaml", path / "run.json"
        self.log, self.metrics = path / "log.txt", path / "metrics.jsonl"
        self.previews, self.pipeline = path / "previews", path / "pipeline"
        self.best, self.snapshots = path / "best", path / "ema"
        self.fast_path = path / "fast_path.json"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._lock = FileLock(path / ".lock", timeout=1)

    @classmethod
    def choose(cls, stated: str | None, method: str, requested: Values) -> "RunFolder":
        if stated:
            return cls(Path(stated).expanduser())
        data = str(requested.get("data.source")).removeprefix("builtin:")
        digest = hashlib.sha256(json.dumps(requested, sort_keys=True).encode()).hexdigest()[:8]
        return cls(Path("runs", f"{safe_name(method)}-{safe_name(Path(data).name, 32)}-{digest}"))

    def stage(self, name: str) -> "RunFolder":
        return RunFolder(self.path / "stages" / name)

    def crash_note(self, rank: int) -> Path:
        return self.path / f".crash-{rank}"

    def lock(self) -> None:
        """The operating system holds the lock, so it ends with its process, however that ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Stop it, or choose another run.dir.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {first_line(error)}. Choose another run.dir.") from None

    def unlock(self) -> None:
        self._lock.release(force=True)

    def recall(self, method: str, requested: Values) -> Record | None:
        """The record of the run that this launch continues; None if the folder holds nothing that could be lost."""
        if not self.manifest.exists():
            ours = (self.config, self.log, self.metrics, self.previews, self.pipeline, self.best, self.snapshots)
            for path in filter(Path.exists, (*ours, self.checkpoints.folder)):
                raise UserError(f"{self.path} is not a run folder, and a run would overwrite {path}. Choose another.")
            return None
        if not self.checkpoints.paths() and not any(self.path.glob("stages/*/checkpoints/step-*")):
            if self.pipeline.exists():
                raise UserError(
                    f"{self.path} has a trained pipeline but no checkpoint to resume from. "
                    "Choose another run.dir; run.init_from starts it from these weights."
                )
            return None
        record = self.read()
        if changes := record.changes(method, requested):
            raise UserError(
                f"{self.path} holds another run: {changes}. Choose a new run.dir, or resume that run "
                f"with --config {self.config} run.dir={self.path}."
            )
        return record

    def read(self) -> Record:
        try:
            manifest = json.loads(self.manifest.read_bytes())
            check_version(manifest["format_version"], self.path)
            return Record(*(manifest[field] for field in Record._fields))
        except UserError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.manifest} is damaged: {first_line(error)}. Restore it from a backup.") from None

    def write(self, record: Record) -> None:
        settings = {key: value for key, value in record.settings.items() if key != "run.dir"}
        manifest = {"format_version": FORMAT_VERSION, **record._replace(settings=settings)._asdict()}
        write_text(self.manifest, json.dumps(manifest, indent=1))
        write_text(self.config, to_yaml(settings))
