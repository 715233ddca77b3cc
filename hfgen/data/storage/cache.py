"""What has been streamed of a Hub dataset, kept on disk for all of a machine's processes.

Each file of the dataset has a sparse file here, which fills page by page. A page carries its length and a checksum,
so one that is absent, half written or damaged is simply downloaded. No failure of the disk is an error.
"""

import hashlib
import json
import logging
import os
import shutil
import struct
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from filelock import Timeout
from huggingface_hub import constants

from hfgen.config.section import Auto
from hfgen.data.storage.scratch import SPARE_BYTES
from hfgen.runtime.lock import Lock

log = logging.getLogger(__name__)

_HEADER = struct.Struct("<II")
_SLOT_BYTES = 2**16
PAGE_BYTES = _SLOT_BYTES - _HEADER.size
_SHARES = {"auto": 0.5, True: 0.9, False: 0.0}
_LOCKS = 1024
_LOCK_SECONDS = 600
"""After this wait, whoever is downloading the same pages is taken to be suspended."""

Download = Callable[[int, int], Iterator[bytes]]


@dataclass(frozen=True)
class DiskCache:
    folder: Path
    share: float
    """Of the space that would be free without this dataset, the most that it takes. With 0, the disk is not used."""

    @classmethod
    def of(cls, repo_id: str, download: Auto) -> Self:
        name = quote(repo_id.lower().replace("/", "--"), safe="")
        return cls(Path(constants.HF_ASSETS_CACHE, "hfgen", "downloads", name), _SHARES[download])

    def describe(self, size: int) -> str:
        """For a dataset of about `size` bytes, or of 0 if that is not known."""
        room = 0
        with suppress(OSError):
            room = _space(self.folder) - self._reserve() if self.share else 0
        amount = f"about {size / 2**30:,.1f} GiB, " if size >= 2**27 else ""
        if room <= 0:
            return f"{amount}not kept on disk" + (f", since {self.folder} has no room" if self.share else "")
        if size <= room:
            return f"{amount}kept in {self.folder}"
        return (
            f"{amount}of which {room / 2**30:,.1f} GiB fit in {self.folder}. The rest is downloaded again in every "
            f"epoch; {self._remedy}"
        )

    def note(self, key: object, answer: Any) -> None:
        """Keep one of the Hub's answers."""
        if self.share and self.recall(key) != answer:
            with suppress(OSError):
                _write(self._path(key), 0, json.dumps(answer).encode())

    def recall(self, key: object) -> Any:
        content = _read(self._path(key), 0, -1) if self.share else None
        return json.loads(content) if content else None

    def read(self, key: object, size: int, start: int, stop: int, download: Download) -> Iterator[bytes]:
        """Bytes `start:stop` of a file of `size` bytes. Each stretch that is not on disk is one download."""
        if not self.share:
            yield from download(start, stop)
            return
        pages = range(start // PAGE_BYTES, -(-stop // PAGE_BYTES))
        for page, content in zip(pages, self._pages(self._path(key), size, pages, download), strict=True):
            yield content[max(0, start - page * PAGE_BYTES) : stop - page * PAGE_BYTES]

    def _pages(self, path: Path, size: int, pages: range, download: Download) -> Iterator[bytes]:
        page = pages.start
        while page < pages.stop:
            if content := _read(path, page):
                yield content
                page += 1
                continue
            with self._alone(f"{path.name} {pages.stop}"):  # another process may have fetched them meanwhile
                missing = len(list(takewhile(lambda later: not _read(path, later), range(page, pages.stop))))
                for content in _paged(download(page * PAGE_BYTES, min(size, (page + missing) * PAGE_BYTES))):
                    self._keep(path, page, content)
                    yield content
                    page += 1

    def _keep(self, path: Path, page: int, content: bytes) -> None:
        with suppress(OSError):
            if self._has_room():
                return _write(path, page, content)
        return _warn_of_disk(self.folder, self._remedy)

    def _has_room(self) -> bool:
        """What any process writes leaves the reserve as it is, so they need not know of each other."""
        return self._reserve() + _SLOT_BYTES <= shutil.disk_usage(self.folder).free

    def _reserve(self) -> int:
        return max(SPARE_BYTES, round((1 - self.share) * _space(self.folder)))

    @property
    def _remedy(self) -> str:
        return "set HF_HOME to a larger disk" + (", or data.download=true" if self.share < _SHARES[True] else "")

    @contextmanager
    def _alone(self, name: str) -> Iterator[None]:
        """The lock only saves a second download, so one that cannot be had is done without."""
        lock = Lock(self.folder / "locks" / str(zlib.crc32(name.encode()) % _LOCKS))
        deadline = time.monotonic() + _LOCK_SECONDS
        with suppress(OSError):
            lock.path.parent.mkdir(parents=True, exist_ok=True)
            while self._has_room() and time.monotonic() < deadline:
                with suppress(Timeout):
                    lock.acquire()
                    break
        try:
            yield
        finally:
            with suppress(OSError):
                lock.release()

    def _path(self, key: object) -> Path:
        return self.folder / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


@cache
def _space(folder: Path) -> int:
    """What would be free without the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    statuses = [entry.stat() for entry in os.scandir(folder)]
    used = sum(512 * status.st_blocks if hasattr(status, "st_blocks") else status.st_size for status in statuses)
    return used + shutil.disk_usage(folder).free


@cache
def _warn_of_disk(folder: Path, remedy: str) -> None:
    log.warning(f"No more fits in {folder}, so the rest is downloaded again in every epoch. To keep it, {remedy}.")


def _paged(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        rest += chunk
        whole = len(rest) - len(rest) % PAGE_BYTES
        yield from (rest[first : first + PAGE_BYTES] for first in range(0, whole, PAGE_BYTES))
        rest = rest[whole:]
    if rest:
        yield rest


def _checksum(path: Path, page: int, content: bytes) -> int:
    return zlib.crc32(content, zlib.crc32(f"{path.name} {page}".encode()))


def _read(path: Path, page: int, most: int = PAGE_BYTES) -> bytes | None:
    with suppress(OSError, struct.error), path.open("rb") as file:
        file.seek(page * _SLOT_BYTES)
        length, checksum = _HEADER.unpack(file.read(_HEADER.size))
        content = file.read(most)[:length] if length else None
        return content if content and _checksum(path, page, content) == checksum else None
    return None


def _write(path: Path, page: int, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666)) as file:
        file.seek(page * _SLOT_BYTES)
        file.write(_HEADER.pack(len(content), _checksum(path, page, content)) + content)
