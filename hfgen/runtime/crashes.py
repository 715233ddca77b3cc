"""A file that outlives a crash, and tells the next launch which part of the fast path was being tried."""

import contextlib
import faulthandler
import os
import sys
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import torch

_open_files: list[BinaryIO] = []


@contextlib.contextmanager
def noted_in(path: Path) -> Iterator[None]:
    """Python writes a segmentation fault or an abort to the file too. If nothing went wrong, the file is removed."""
    was_enabled = faulthandler.is_enabled()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        file.truncate(0)
        _open_files.append(file)
        faulthandler.enable(file)
        try:
            yield
        finally:
            faulthandler.disable()
            if was_enabled and sys.__stderr__:
                faulthandler.enable(sys.__stderr__)
            _open_files.pop()
            is_empty = not file.seek(0, os.SEEK_END)
            file.close()
            if is_empty:
                path.unlink(missing_ok=True)


@contextlib.contextmanager
def trying(piece: str, device: torch.device) -> Iterator[None]:
    """The piece's name stays in the file if the process or the device dies meanwhile."""
    if not _open_files:
        yield
        return
    file = _open_files[-1]
    size = file.seek(0, os.SEEK_END)
    blame([piece])
    try:
        yield
    finally:
        if is_responsive(device):
            file.truncate(size)


def blame(pieces: Iterable[str]) -> None:
    with contextlib.suppress(OSError):  # a full disk must not end a run
        _open_files[-1].write("".join(f"{piece}\n" for piece in pieces).encode())


def pieces_in(path: Path, known: Container[str]) -> list[str]:
    return [line for line in _lines(path) if line in known]


def has_fatal_signal(path: Path, counts_aborts: bool) -> bool:
    fatal = [line for line in _lines(path) if line.startswith(("Fatal Python error", "Windows fatal exception"))]
    return any(counts_aborts or "Aborted" not in line for line in fatal)


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8", "replace").splitlines() if path.exists() else []


def is_responsive(device: torch.device) -> bool:
    """After an error such as an illegal memory access, a GPU refuses all further work of this process."""
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True


def synchronize(device: torch.device) -> None:
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        torch.get_device_module(device).synchronize(device)
