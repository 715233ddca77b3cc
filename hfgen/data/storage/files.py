"""A file, wherever it lies, and which files to leave out."""

import io
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import IO

MAX_FILE_BYTES = 2**29
"""The limit on one image or label table, in or out of an archive."""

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
        stream = self.open()
        return io.BufferedReader(stream, size) if isinstance(stream, io.RawIOBase) else stream

    def read(self) -> bytes:
        check_size(size := self.size)
        return self.read_range(0, size)

    def read_range(self, start: int, length: int) -> bytes:
        with self.open() as stream:
            stream.seek(start)
            return stream.read(length)


def shared_folder(files: list[File]) -> str:
    """The deepest folder that holds all of `files`, which are sorted, with its closing slash; or else nothing."""
    folder = files[0].name
    while not (folder.endswith("/") and files[-1].name.startswith(folder)) and folder:
        folder = folder[:-1]
    return folder
