"""A lock between processes, which ends with its process, however that ends."""

import contextlib
import os
import tempfile
import threading
import time
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

_BEAT_SECONDS, _SILENT_SECONDS, _LONG_DEAD_SECONDS = 2.0, 20.0, 3600


class Lock:
    """The operating system's. On a file system without one, a marker file that its owner touches while it lives."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._held: BaseFileLock | None = None
        self._released = threading.Event()

    def acquire(self) -> None:
        """Raises `filelock.Timeout` if a living process holds it."""
        if self._held is not None:
            return
        is_marker = not _has_flock(self.path.parent)
        lock = (SoftFileLock if is_marker else FileLock)(self.path, timeout=1)
        try:
            lock.acquire()
        except Timeout:
            if not is_marker or self._is_touched():
                raise
            self.path.unlink(missing_ok=True)
            lock.acquire()
        self._held, self._released = lock, threading.Event()
        if is_marker:
            threading.Thread(target=self._beat, args=(self._released,), name="hfgen-lock", daemon=True).start()

    def release(self) -> None:
        if self._held is not None:
            self._released.set()
            self._held.release(force=True)
            self._held = None

    def _beat(self, released: threading.Event) -> None:
        while not released.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self.path)

    def _is_touched(self) -> bool:
        """By watching it, since the clocks of two machines may differ."""
        with contextlib.suppress(FileNotFoundError):
            first, began = self._touched_at(), time.monotonic()
            while time.time() - first < _LONG_DEAD_SECONDS and time.monotonic() - began < _SILENT_SECONDS:
                time.sleep(_BEAT_SECONDS / 2)
                if self._touched_at() != first:
                    return True
        return False

    def _touched_at(self) -> float:
        with self.path.open("rb") as file:  # opening it makes a network file system look again
            return os.fstat(file.fileno()).st_mtime


def _has_flock(folder: Path) -> bool:
    if os.name == "nt":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
