"""The run folder: its name, its lock, and the record of which run it holds."""

import hashlib
import json
import shutil
from itertools import count
from pathlib import Path

from filelock import Timeout

from hfgen.config.text import Values, to_yaml
from hfgen.errors import UserError, first_line
from hfgen.files import FORMAT_VERSION, check_version, safe_name, write_text
from hfgen.run_folder.checkpoints import Checkpoints
from hfgen.run_folder.record import Record
from hfgen.runtime.lock import Lock

INDEX = "model_index.json"
"""The file that makes a folder a pipeline."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.manifest = path / "config.yaml", path / "run.json"
        self.log, self.metrics = path / "log.txt", path / "metrics.jsonl"
        self.previews, self.pipeline = path / "previews", path / "pipeline"
        self.best, self.snapshots = path / "best", path / "ema"
        self.fast_path, self.superseded = path / "fast_path.json", path / "superseded"
        self.lora_base = path / "lora_base"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._lock = Lock(path / ".lock")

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
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Stop it, or choose another run.dir.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {first_line(error)}. Choose another run.dir.") from None

    def unlock(self) -> None:
        self._lock.release()

    @property
    def has_begun(self) -> bool:
        """Whether there is a checkpoint, of the run or of one of its stages."""
        return bool(self.checkpoints.paths() or any(self.path.glob("stages/*/checkpoints/step-*")))

    def recall(self, method: str, requested: Values, defaults: Values) -> Record | None:
        """The record of the run that this launch continues; None if it starts at step 0 and nothing could be lost."""
        if not self.manifest.exists():
            ours = [self.config, self.log, self.metrics, self.previews, self.pipeline, self.best, self.snapshots]
            ours += [self.checkpoints.folder, self.fast_path, self.lora_base]
            if taken := next(filter(Path.exists, ours), None):
                raise UserError(f"{self.path} is not a run folder, and a run would overwrite {taken}. Choose another.")
            if (self.path / INDEX).exists():
                raise UserError(f"{self.path} holds a model, and is not a run folder. Choose another run.dir.")
            return None
        record = self.read()
        if not self.has_begun and self.pipeline.exists():
            raise UserError(
                f"{self.path} has a trained pipeline but no checkpoint to resume from. "
                "Choose another run.dir; run.init_from starts it from these weights."
            )
        has_models = self.has_begun or any(any(self.path.glob(f"{home}*/{INDEX}")) for home in ("", "stages/*/"))
        if has_models and (changes := record.changes(method, requested, defaults)):
            raise UserError(
                f"{self.path} holds another run: {changes}. Choose a new run.dir or, to resume that run, give "
                f"run.dir={self.path} and none of the settings that define it."
            )
        return record if self.has_begun else None

    def set_aside(self, *paths: Path, copies: tuple[Path, ...] = ()) -> Path:
        """Move outdated results to a new folder in `superseded/`, and return that."""
        home = next(home for home in (self.superseded / str(number) for number in count(1)) if not home.exists())
        home.mkdir(parents=True)
        for path in filter(Path.exists, copies):
            shutil.copytree(path, home / path.name, symlinks=True)
        for path in filter(Path.exists, paths):
            path.rename(home / path.name)
        return home

    def read(self) -> Record:
        try:
            manifest = json.loads(self.manifest.read_bytes())
            check_version(manifest["format_version"], self.path)
            return Record(**{field: manifest[field] for field in Record._fields if field in manifest})
        except UserError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{self.manifest} is damaged, or is not hfgen's ({first_line(error)}). Restore it from a backup, or "
                "choose another run.dir."
            ) from None

    def write(self, record: Record) -> None:
        settings = {key: value for key, value in record.settings.items() if key != "run.dir"}
        manifest = {"format_version": FORMAT_VERSION, **record._replace(settings=settings)._asdict()}
        write_text(self.manifest, json.dumps(manifest, indent=1))
        write_text(self.config, to_yaml(settings))
