"""The one rule for what hfgen may replace: its own earlier output, unchanged since. Anything else needs `overwrite`."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from hfgen.errors import UserError, listing
from hfgen.files import checksum, replacing, write_text

RECORD = ".hfgen-outputs.jsonl"
"""In a folder of results: a line for each file that hfgen wrote there."""


class Entry(NamedTuple):
    name: str
    kind: str
    size: int
    checksum: int


def refuse_to_replace(foreign: Iterable[Path], overwrite: bool) -> None:
    """`foreign` are the files in the way that are not hfgen's own. Not even `overwrite` puts a file over a folder."""
    foreign = list(foreign)
    if folders := [path for path in foreign if path.is_dir()]:
        raise UserError(f"{folders[0]} is a folder. Choose another name.")
    if foreign and not overwrite:
        raise UserError(
            f"This would replace {listing(foreign, 3)}, which is not an earlier result of this command, or has been "
            "changed since. Choose another name, or add --overwrite (in Python, overwrite=True)."
        )


def require_new(path: Path, overwrite: bool = False) -> None:
    """For a model or a packed dataset, which took too long to make for even hfgen's own to be replaced unasked."""
    if not overwrite and (path.is_file() or (path.is_dir() and any(path.iterdir()))):
        raise UserError(f"{path} already exists. Choose another name, or add --overwrite.")


def recorded(folder: Path) -> dict[str, Entry]:
    entries = {}
    with contextlib.suppress(OSError):
        for line in (folder / RECORD).read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):  # a kill may have cut the last line short
                entry = Entry(*json.loads(line))
                if not (Path(entry.name).is_absolute() or ".." in Path(entry.name).parts):
                    entries[entry.name] = entry
    return entries


class Outputs:
    """Results of one `kind` in a folder. Before any work, it refuses to replace what is not an earlier one."""

    def __init__(self, folder: Path, names: Iterable[str], kind: str, overwrite: bool = False) -> None:
        self.folder, self.kind = folder, kind
        self._earlier, self._written = recorded(folder), set[str]()
        if folder.exists() and not folder.is_dir():
            raise UserError(f"{folder} exists and is not a folder. Choose another name.")
        in_the_way = (name for name in names if (folder / name).exists() or (folder / name).is_symlink())
        refuse_to_replace((folder / name for name in in_the_way if not self._is_own(name)), overwrite)

    @classmethod
    def beside(cls, paths: Iterable[Path], kind: str, overwrite: bool = False) -> "Outputs":
        """For some files in one folder."""
        paths = list(paths)
        return cls(paths[0].parent, [path.name for path in paths], kind, overwrite)

    @contextlib.contextmanager
    def writing(self, name: str, durable: bool = True) -> Iterator[Path]:
        """Yield a path to write the file to, whose suffix means nothing. Many small files need not be `durable`."""
        with replacing(self.folder / name, durable) as draft:
            yield draft
        self.note(name)

    def note(self, name: str) -> None:
        path = self.folder / name
        with (self.folder / RECORD).open("a", encoding="utf-8") as record:
            record.write(json.dumps(Entry(name, self.kind, path.stat().st_size, checksum(path))) + "\n")
        self._written.add(name)

    def remove_earlier(self) -> None:
        """For a set of files that replaces an earlier set, whose rest would be mistaken for a part of it."""
        for name in filter(self._is_own, self._earlier.keys() - self._written):
            path = self.folder / name
            path.unlink()
            if path.parent != self.folder and not any(path.parent.iterdir()):
                path.parent.rmdir()
        left = (entry for entry in recorded(self.folder).values() if (self.folder / entry.name).exists())
        write_text(self.folder / RECORD, "".join(json.dumps(entry) + "\n" for entry in left))

    def _is_own(self, name: str) -> bool:
        entry, path = self._earlier.get(name), self.folder / name
        if entry is None or entry.kind != self.kind or path.is_symlink() or not path.is_file():
            return False
        return path.stat().st_size == entry.size and checksum(path) == entry.checksum
