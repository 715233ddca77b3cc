"""A file, wherever it lies; the files on disk; and which of them to leave out."""

import glob
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from hfgen.outputs import recorded

MAX_FILE_BYTES = 2**29
"""The limit on one image or label table, in or out of an archive."""

LFS_POINTER = b"version https://git-lfs"
"""How a file starts in a clone that was made without Git LFS."""

_LITTER = {
    *("__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "system volume information", "lost+found"),
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"),
}


def is_litter(path: str) -> bool:
    """Whether an operating system, an editor or a notebook left this behind."""
    return any(
        (part.startswith((".", "~$")) and part not in (".", ".."))
        or part in _LITTER
        or part.endswith(":zone.identifier")
        for part in path.lower().split("/")
    )


def suffix_of(path: str) -> str:
    """The last extension in lower case, without its dot."""
    _, dot, suffix = path.rpartition("/")[2].rpartition(".")
    return suffix.lower() if dot else ""


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(f"its {size / 2**20:,.0f} MiB exceed the limit of {MAX_FILE_BYTES // 2**20} MiB for one file")


@dataclass(frozen=True, slots=True)
class File(ABC):
    name: str
    """The path below the source's root, with forward slashes."""

    @property
    def remote(self) -> bool:
        return False

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def open(self) -> IO[bytes]:
        """A seekable stream."""

    def buffered(self, size: int) -> IO[bytes]:
        """A stream that reads `size` bytes ahead, where each read would otherwise be a request."""
        return self.open()

    def prefetched(self, start: int, stop: int) -> IO[bytes]:
        """A stream in which all reads from `start` to `stop` together take one request."""
        return self.open()

    def read(self) -> bytes:
        check_size(size := self.size)
        return self.read_range(0, size)

    def read_range(self, start: int, length: int) -> bytes:
        with self.open() as stream:
            stream.seek(start)
            return stream.read(length)


def shared_folder(files: list[File]) -> str:
    """The deepest folder that holds all of the sorted `files`, with its closing slash. Empty if there is none."""
    folder = files[0].name
    while not (folder.endswith("/") and files[-1].name.startswith(folder)) and folder:
        folder = folder[:-1]
    return folder


_OF_A_RUN = ("previews/", "pipeline/", "best/", "stages/", "superseded/", "checkpoints/", "ema/", "metrics.jsonl")
_NO_SAMPLES = ("", "txt", "md", "json", "jsonl", "yaml", "csv", "tsv", "py", "safetensors")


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
    return [LocalFile(name, root) for name in _without_our_output(root, sorted(_walk(root, "", {root.resolve()})))]


def list_matches(patterns: list[str]) -> list[File]:
    """The files that globs match and those in the folders that they match, named from their common folder."""
    matches = [Path(match).absolute() for pattern in patterns for match in glob.glob(pattern, recursive=True)]
    if not matches:
        return []
    root = Path(os.path.commonpath([match.parent for match in matches]))
    names: set[str] = set()
    for match in matches:
        name = match.relative_to(root).as_posix()
        if not match.is_dir():
            names.add(name)
        elif "**" not in patterns[0]:  # under **, the files inside are matches of their own
            names.update(_walk(match, f"{name}/", {match.resolve()}))
    found = sorted(name for name in names if not is_litter(name))
    return [LocalFile(name, root) for name in _without_our_output(root, found)]


def _walk(folder: Path, prefix: str, ancestors: set[Path]) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_litter(entry.name):
                continue
            if not entry.is_dir():
                if entry.is_file() or entry.is_symlink():
                    yield prefix + entry.name
            elif (real := Path(entry.path).resolve()) not in ancestors:
                yield from _walk(real, f"{prefix}{entry.name}/", ancestors | {real})


def _without_our_output(root: Path, names: list[str]) -> list[str]:
    """Without hfgen's previews and generated samples. The samples are kept if there is no other data."""
    parents = {name[: name.rfind("/") + 1] for name in names}
    folders = {parent[: end + 1] for parent in parents for end, mark in enumerate(parent) if mark == "/"} | {""}
    prefixes, files = [], set()
    for folder in folders:
        files |= {folder + name for name in recorded(root / folder)}
        if (root / folder / "run.json").is_file() and (root / folder / "config.yaml").is_file():
            prefixes += [folder + name for name in _OF_A_RUN]
        if (root / folder / "model_index.json").is_file():
            files.add(f"{folder}preview.png")
    ours = tuple(prefixes)
    rest = [name for name in names if name not in files and not name.startswith(ours)]
    has_data = any(suffix_of(name) not in _NO_SAMPLES for name in rest)
    return rest if has_data else [name for name in names if not name.startswith(ours)]
