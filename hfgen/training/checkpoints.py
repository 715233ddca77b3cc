"""Checkpoints: safetensors and JSON, written aside, verified on reading, and pruned only after a newer one is safe."""

import json
import logging
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from hfgen.errors import HfgenError, UserError, first_line
from hfgen.files import FORMAT_VERSION, check_version, remove, replacing
from hfgen.training.updater import Tensors

log = logging.getLogger(__name__)

State = dict[str, Tensors]

_MANIFEST = "state.json"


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
            for old in self.paths()[:-keep] if keep else ():
                remove(old.rename(old.with_name(f".{old.name}.old")))  # never leave half a checkpoint under its name
        except (OSError, SafetensorError) as error:
            raise HfgenError(f"Cannot save {path}: {first_line(error)}. Make room on the disk.") from None
        return path

    def load_newest(self) -> Checkpoint | None:
        """The newest one that is whole. Damaged newer ones are set aside, but only once that one has been found."""
        damaged: dict[Path, str] = {}
        for path in reversed(self.paths()):
            try:
                checkpoint = _read(path)
            except UserError:
                raise
            except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
                damaged[path] = first_line(error)
                continue
            for bad, reason in damaged.items():
                remove(aside := bad.with_name(f"damaged-{bad.name}"))
                bad.rename(aside)
                log.warning(f"{bad} is damaged ({reason}). It is now {aside.name}; resuming from {path.name}.")
            return checkpoint
        for bad, reason in damaged.items():
            raise UserError(
                f"{bad} is damaged ({reason}), and there is no whole checkpoint before it. Restore it from a backup, "
                "or start a new run.dir with run.init_from set to this one."
            )
        return None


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
        save_file(tensors, file := folder / f"{part}.safetensors")
        checksums[part] = _checksum(file)
    content = {**checkpoint.facts, "crc32": checksums}
    manifest = {"format_version": FORMAT_VERSION, **content, "own_crc32": zlib.crc32(json.dumps(content).encode())}
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1))


def _read(folder: Path) -> Checkpoint:
    facts = json.loads((folder / _MANIFEST).read_bytes())
    check_version(facts.pop("format_version"), folder)
    if facts.pop("own_crc32") != zlib.crc32(json.dumps(facts).encode()):
        raise ValueError(f"{_MANIFEST} has changed since it was saved")
    tensors = {}
    for part, checksum in facts.pop("crc32").items():
        if _checksum(file := folder / f"{part}.safetensors") != checksum:
            raise ValueError(f"{file.name} has changed since it was saved")
        tensors[part] = load_file(file)
    return Checkpoint(tensors, facts)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
