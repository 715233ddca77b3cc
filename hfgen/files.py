"""Reading text, and writing so that a crash leaves the old version or the new one."""

import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hfgen.errors import UserError

FORMAT_VERSION = 2
"""Of run folders, checkpoints and pipelines. Every earlier one must still open, and 2 only adds to 1."""


def check_version(version: int, path: Path | str) -> None:
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}; this hfgen reads up to {FORMAT_VERSION}. Upgrade hfgen.")


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path beside `path`. The file or folder written there takes its place, once it is on disk."""
    draft, old = (path.with_name(f".{path.name}.{suffix}") for suffix in ("draft", "old"))
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    try:
        yield draft
        for written in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
            if written.suffix == ".safetensors" or path.suffix == ".safetensors":
                give_usual_mode(written)
            if durable and not written.is_symlink():
                _sync(written)
        if draft.is_dir() and path.is_dir():
            remove(old)
            path.rename(old)
        draft.replace(path)
        if durable:
            _sync(path.parent)
        remove(old)
    finally:
        remove(draft)


def decode_text(raw: bytes, name: Path | str) -> str:
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def link_or_copy(source: Path | str, target: Path | str) -> None:
    """A hard link takes no room, but not every file system has them."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


def give_usual_mode(path: Path) -> None:
    """That of any new file in its folder. safetensors writes files that only their owner may read."""
    (probe := path.with_name(f".{path.name}.mode")).touch()
    with suppress(OSError):  # not every file system has modes
        shutil.copymode(probe, path)
    probe.unlink()


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            value = zlib.crc32(chunk, value)
    return value


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def safe_name(text: str, limit: int = 48) -> str:
    """`text` as part of a file name: letters and digits of any script, the rest turned into hyphens."""
    return re.sub(r"[^\w]+", "-", text)[:limit].strip("-") or "unnamed"


def _sync(path: Path) -> None:
    if os.name == "nt":  # Windows syncs neither folders nor read-only handles
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
