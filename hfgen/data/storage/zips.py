"""Files inside zip archives. They are read in place; nothing is extracted."""

import io
import zipfile
from dataclasses import dataclass
from functools import lru_cache
from typing import IO

from hfgen.data.storage.files import File, is_litter
from hfgen.errors import UserError, first_line

_UTF8_NAMES = 0x800


@dataclass(frozen=True, slots=True)
class ZipMember(File):
    archive: File
    index: int

    @property
    def remote(self) -> bool:
        return self.archive.remote

    @property
    def size(self) -> int:
        return _opened(self.archive).infolist()[self.index].file_size

    def open(self) -> IO[bytes]:
        archive = _opened(self.archive)
        return archive.open(archive.infolist()[self.index])


def list_zip(archive: File, prefix: str = "") -> list[File]:
    _opened.cache_clear()  # the file may have been rewritten since an earlier listing
    try:
        entries = _opened(archive).infolist()
    except (zipfile.BadZipFile, OSError) as error:
        raise UserError(f"{archive.name} is not a whole zip archive: {first_line(error)}. Copy it again.") from None
    if any(entry.flag_bits & 1 for entry in entries):
        raise UserError(f"{archive.name} is encrypted. Unpack it, and give the folder as data.source.")
    names = {_name(entry): index for index, entry in enumerate(entries) if not entry.is_dir()}
    return [ZipMember(prefix + name, archive, names[name]) for name in sorted(names) if not is_litter(name)]


def _name(entry: zipfile.ZipInfo) -> str:
    name = entry.filename.replace("\\", "/").removeprefix("./")
    try:  # macOS writes UTF-8 names without saying so
        return name if entry.flag_bits & _UTF8_NAMES else name.encode("cp437").decode()
    except UnicodeError:
        return name


@lru_cache(maxsize=256)
def _opened(archive: File) -> zipfile.ZipFile:
    stream = archive.open()
    return zipfile.ZipFile(io.BufferedReader(stream, 2**16) if isinstance(stream, io.RawIOBase) else stream)
