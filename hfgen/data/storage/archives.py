"""Files inside zip and tar archives. They are read in place; nothing is extracted to disk."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import IO, Any

from hfgen.data.storage.files import File, is_litter, suffix_of
from hfgen.errors import HfgenError, UserError, first_line

MAX_UNPACKED_BYTES = 2**32
"""The limit on one compressed tar file, which is unpacked in memory."""

_UTF8_NAMES = 0x800
_DECOMPRESSORS: dict[str, Any] = {"gz": gzip, "tgz": gzip, "bz2": bz2, "xz": lzma}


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


@dataclass(frozen=True, slots=True)
class TarMember(File):
    archive: File
    offset: int
    length: int

    @property
    def size(self) -> int:
        return self.length

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.read())

    def read_range(self, start: int, length: int) -> bytes:
        start, length = self.offset + start, max(0, min(length, self.length - start))
        if _is_held_in_memory(self.archive):
            return _unpacked(self.archive)[start : start + length]
        return self.archive.read_range(start, length)


class Damaged(ValueError):
    """An archive that cannot be read to its end."""


class CheckedTarInfo(tarfile.TarInfo):
    """Python's reader trusts a header's size: it loops on a negative one, and allocates that of a long name."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        is_extension = self.type in (
            tarfile.XHDTYPE,
            tarfile.XGLTYPE,
            tarfile.GNUTYPE_LONGNAME,
            tarfile.GNUTYPE_LONGLINK,
            b"X",
        )
        if 0 <= self.size < (2**20 if is_extension else 2**50):
            member = super()._proc_member(archive)  # type: ignore[misc]
            if 0 <= member.size < 2**50:
                return member
        raise tarfile.ReadError("a header gives an impossible size")


def is_tar(file: File) -> bool:
    return suffix_of(file.name) == "tar" or is_compressed_tar(file)


def is_compressed_tar(file: File) -> bool:
    return re.search(r"\.(tgz|tar\.(gz|bz2|xz))$", file.name.lower()) is not None


def stem(archive: File) -> str:
    return re.sub(r"(?i)\.(zip|tgz|tar(\.\w+)?)$", "", archive.name)


def forget_archives() -> None:
    """They may have been rewritten since they were last listed."""
    _opened.cache_clear()
    _unpacked.cache_clear()


def members(archive: File) -> Iterator[File]:
    """The files in an archive, in its own order."""
    try:
        found = _tar_members(archive) if is_tar(archive) else _zip_members(archive)
        yield from (member for member in found if not is_litter(member.name))
    except (HfgenError, Damaged):
        raise
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError) as error:
        raise Damaged(f"it is not a whole archive ({first_line(error)})") from None


def first_names(archive: File) -> Iterator[str]:
    """Those of a tar file's first members, for which little of it is read."""
    try:
        with archive.buffered(2**16) as stream, tarfile.open(fileobj=stream, tarinfo=CheckedTarInfo) as tar:
            names = (entry.name.removeprefix("./") for entry in tar if entry.isfile() and not is_litter(entry.name))
            yield from islice(names, 32)
    except (tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError) as error:
        raise Damaged(first_line(error)) from None


def check_tar_end(marker: bytes, offset: int, size: int) -> None:
    """Python's reader takes any bad header for the end. The real end is a zero block with little after it."""
    if len(marker) < tarfile.BLOCKSIZE or marker.strip(b"\0") or size - offset > max(2**15, min(2**21, size // 4)):
        raise Damaged(f"it is cut short or damaged at byte {offset:,} of {size:,}")


def _zip_members(archive: File) -> Iterator[File]:
    entries = _opened(archive).infolist()
    if any(entry.flag_bits & 1 for entry in entries):
        raise UserError(f"{archive.name} is encrypted. Unpack it, and give the folder as data.source.")
    return (ZipMember(_name(entry), archive, index) for index, entry in enumerate(entries) if not entry.is_dir())


def _tar_members(archive: File) -> Iterator[File]:
    with io.BytesIO(_unpacked(archive)) if _is_held_in_memory(archive) else archive.open() as stream:
        places: dict[str, tuple[int, int]] = {}
        size = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        with tarfile.open(fileobj=stream, mode="r:", tarinfo=CheckedTarInfo) as tar:
            for entry in tar:
                place = (
                    (entry.offset_data, entry.size) if entry.isfile() else entry.islnk() and places.get(entry.linkname)
                )
                if place:
                    places[entry.name] = place
                    yield TarMember(entry.name.removeprefix("./"), archive, *place)
            stream.seek(tar.offset)
            check_tar_end(stream.read(tarfile.BLOCKSIZE), tar.offset, size)


def _is_held_in_memory(archive: File) -> bool:
    return archive.remote or is_compressed_tar(archive)


@lru_cache(maxsize=1024)
def _unpacked(archive: File) -> bytes:
    if not is_compressed_tar(archive):
        return archive.read_range(0, archive.size)
    with archive.buffered(2**22) as stream, _DECOMPRESSORS[suffix_of(archive.name)].open(stream) as packed:
        content = io.BytesIO()
        while chunk := packed.read(2**24):
            if content.tell() + content.write(chunk) > MAX_UNPACKED_BYTES:
                raise UserError(f"{archive.name} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB. Unpack it first.")
    return content.getvalue()


def _name(entry: zipfile.ZipInfo) -> str:
    name = entry.filename.replace("\\", "/").removeprefix("./")
    try:  # macOS writes UTF-8 names without saying so
        return name if entry.flag_bits & _UTF8_NAMES else name.encode("cp437").decode()
    except UnicodeError:
        return name


@lru_cache(maxsize=256)
def _opened(archive: File) -> zipfile.ZipFile:
    return zipfile.ZipFile(archive.buffered(2**16))
