"""Room for the bytes of a block that is too large to hold in memory."""

import logging
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from functools import cache
from typing import BinaryIO

log = logging.getLogger(__name__)

LARGE_BYTES = 2**24
"""A block larger than this waits on disk."""
SPARE_BYTES = 2**31
"""Neither this nor the disk cache takes the last of a disk, which checkpoints may need."""


class Scratch:
    """Bytes in a temporary file without a name. Few bytes, and those that the disk has no room for, stay in memory."""

    def __init__(self, size: int) -> None:
        """`size` is about how many there will be."""
        self._file: BinaryIO | None = None
        self._on_disk, self._rest, self._lock = 0, bytearray(), threading.Lock()
        if size > LARGE_BYTES:
            with suppress(OSError):
                if shutil.disk_usage(tempfile.gettempdir()).free > size + SPARE_BYTES:
                    self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
            if self._file is None:
                _warn_of_memory()

    def append(self, content: bytes) -> int:
        """All appending comes before any reading. Returns the length of `content`."""
        written = 0
        if self._file and not self._rest:
            with suppress(OSError):
                written = self._file.write(content)
            if written < len(content):
                _warn_of_memory()
        self._on_disk += written
        self._rest += content[written:]
        return len(content)

    def read(self, start: int, stop: int) -> bytes:
        content = b""
        if self._file and start < self._on_disk:
            with self._lock:
                self._file.seek(start)
                content = self._file.read(min(stop, self._on_disk) - start)
        return content + memoryview(self._rest)[max(0, start - self._on_disk) : max(0, stop - self._on_disk)]


@cache
def _warn_of_memory() -> None:
    log.warning("The temporary folder has no room for large blocks of data, so they stay in memory. Set TMPDIR.")
