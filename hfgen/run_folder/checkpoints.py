"""Checkpoints: safetensors and JSON, written aside, verified on reading, and pruned only after a newer one is safe."""

import json
import logging
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from hfgen.errors import HfgenError, UserError, first_line
from hfgen.files import FORMAT_VERSION, check_version, checksum, remove, replacing, write_text

log = logging.getLogger(__name__)

Tensors = dict[str, Tensor]
State = dict[str, Tensors]

_MANIFEST = "state.json"
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError)


class Checkpoint(NamedTuple):
    tensors: State
    facts: dict[str, Any]


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def paths(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name[5:]))

    def save(self, step: int, checkpoint: Checkpoint, keep: int) -> Path:
        path = self.folder / f"step-{step:08d}"
        try:
            for leftover in self.folder.glob(".step-*"):
                remove(leftover)
            with replacing(path) as draft:
                _write(draft, checkpoint)
            for old in self._surplus(keep):
                remove(old.rename(old.with_name(f".{old.name}.old")))  # never leave half a checkpoint under its name
        except (OSError, SafetensorError) as error:
            raise HfgenError(f"Cannot save {path}: {first_line(error)}. Make room on the disk.") from None
        return path

    def amend(self, facts: dict[str, Any]) -> None:
        """Replace some facts of the newest checkpoint."""
        path = self.paths()[-1]
        try:
            write_text(path / _MANIFEST, _manifest(_read_facts(path) | facts))
        except OSError as error:
            raise HfgenError(f"Cannot save {path}: {first_line(error)}. Make room on the disk.") from None

    def facts(self, path: Path) -> dict[str, Any]:
        """Empty if they are damaged."""
        try:
            return _read_facts(path)
        except _DAMAGE:
            return {}

    def before_explosion(self) -> list[Path]:
        """Those saved while the loss had not exploded."""
        return [path for path in self.paths() if not self.facts(path).get("losses", {}).get("has_exploded")]

    def _surplus(self, keep: int) -> list[Path]:
        """Checkpoints saved after the loss exploded do not count against those saved before."""
        if not keep:
            return []
        sound = self.before_explosion()[-keep:]
        return [path for path in self.paths()[:-keep] if path not in sound]

    def load_newest(self) -> Checkpoint | None:
        """The newest one that is whole. Damaged newer ones are set aside, but only once that one has been found."""
        damaged: dict[Path, str] = {}
        for path in reversed(self.paths()):
            try:
                checkpoint = _read(path)
            except UserError:
                raise
            except _DAMAGE as error:
                damaged[path] = first_line(error)
                continue
            for bad, reason in damaged.items():
                aside = bad.with_name(f"damaged-{bad.name}")
                remove(aside)
                bad.rename(aside)
                log.warning(f"{bad} is damaged ({reason}). It is now {aside.name}; resuming from {path.name}.")
            return checkpoint
        if damaged:
            bad, reason = next(iter(damaged.items()))
            raise UserError(
                f"{bad} is damaged ({reason}), and there is no whole checkpoint before it. Restore it from a backup, "
                "or start a new run.dir with run.init_from set to this one."
            )
        return None


def verified_part(folder: Path, part: str) -> Path:
    """The file of one part of a checkpoint, if it is whole."""
    file = folder / f"{part}.safetensors"
    try:
        is_whole = _read_facts(folder)["crc32"][part] == checksum(file)
    except UserError:
        raise
    except _DAMAGE:
        is_whole = False
    if not is_whole:
        raise UserError(f"{folder} is damaged: it has changed since it was saved. Choose another checkpoint.")
    return file


def host_copy(tensors: Tensors) -> Tensors:
    """A copy to save, which training no longer changes."""
    copies = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}
    for key, value in copies.items():
        if not value.isfinite().all():
            raise HfgenError(f"Not saving, because {key} is not finite. Lower optim.lr.")
    return copies


def _write(folder: Path, checkpoint: Checkpoint) -> None:
    folder.mkdir()
    checksums = {}
    for part, tensors in checkpoint.tensors.items():
        file = folder / f"{part}.safetensors"
        save_file(tensors, file)
        checksums[part] = checksum(file)
    (folder / _MANIFEST).write_text(_manifest({**checkpoint.facts, "crc32": checksums}), "utf-8")


def _manifest(facts: dict[str, Any]) -> str:
    own = zlib.crc32(json.dumps(facts).encode())
    return json.dumps({"format_version": FORMAT_VERSION, **facts, "own_crc32": own}, indent=1)


def _read_facts(folder: Path) -> dict[str, Any]:
    facts = json.loads((folder / _MANIFEST).read_bytes())
    check_version(facts.pop("format_version"), folder)
    if facts.pop("own_crc32") != zlib.crc32(json.dumps(facts).encode()):
        raise ValueError(f"{_MANIFEST} has changed since it was saved")
    return facts


def _read(folder: Path) -> Checkpoint:
    facts = _read_facts(folder)
    tensors = {}
    for part, saved in facts.pop("crc32").items():
        file = folder / f"{part}.safetensors"
        if checksum(file) != saved:
            raise ValueError(f"{file.name} has changed since it was saved")
        tensors[part] = load_file(file)
    return Checkpoint(tensors, facts)
