"""Files on disk."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from hfgen.data.storage.files import File, is_litter


@dataclass(frozen=True, slots=True)
class LocalFile(File):
    root: Path

    @property
    def path(self) -> Path:
        return self.root / self.name

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def stamp(self) -> tuple[str, int, int]:
        """Path, size and time of change; zeros for what is not a readable file."""
        status = self.path.stat() if self.path.is_file() else None
        return str(self.path), status.st_size if status else 0, status.st_mtime_ns if status else 0

    def open(self) -> IO[bytes]:
        return self.path.open("rb")


def list_folder(root: Path) -> list[File]:
    """Every file below `root`, sorted by path. Links are followed, but never in a circle."""
    return [LocalFile(name, root) for name in sorted(_walk(root, "", {root.resolve()}))]


def list_matches(pattern: str) -> list[File]:
    """The files that a glob matches and those in the folders it matches, named from their common folder."""
    matches = [Path(match).absolute() for match in glob.glob(pattern, recursive=True)]
    if not matches:
        return []
    root = Path(os.path.commonpath([match.parent for match in matches]))
    names: set[str] = set()
    for match in matches:
        name = match.relative_to(root).as_posix()
        if not match.is_dir():
            names.add(name)
        elif "**" not in pattern:  # under **, the files inside are matches of their own
            names.update(_walk(match, f"{name}/", {match.resolve()}))
    return [LocalFile(name, root) for name in sorted(names) if not is_litter(name)]


def _walk(folder: Path, prefix: str, ancestors: set[Path]) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_litter(entry.name):
                continue
            if not entry.is_dir():
                if entry.is_file() or entry.is_symlink():
                    yield prefix + entry.name
            elif (real := Path(entry.path).resolve()) not in ancestors and not _is_run_folder(real):
                yield from _walk(real, f"{prefix}{entry.name}/", ancestors | {real})


def _is_run_folder(folder: Path) -> bool:
    """A run inside its own data folder must not be trained on its previews."""
    return (folder / "run.json").is_file() and (folder / "config.yaml").is_file()
