"""Tar files in WebDataset's layout, where the members `0001.jpg` and `0001.cls` make one sample.

A tar file has no index, but its headers are aligned and carry a checksum, so reading can start anywhere. A block is
therefore a range of bytes, and a stream resumes in the middle of a shard. A compressed shard is one block.
"""

import io
import json
import re
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from hfgen.config.settings import DataSettings
from hfgen.data import pixels
from hfgen.data.labels import as_label, choose_label_column, classes_of, find_column
from hfgen.data.records import Broken, Record, Source, read_block
from hfgen.data.storage.files import File, check_size, is_litter, suffix_of
from hfgen.data.threads import thread_map
from hfgen.errors import UserError, listing

MAX_UNPACKED_BYTES = 2**32
"""The limit on one compressed shard, which is unpacked in memory."""

_HEADER = tarfile.BLOCKSIZE
_FOLDER = "/"
"""As a label column: the folder that a picture lies in."""

Sample = dict[str, tuple[str, bytes | Broken]]
"""A sample's members by extension: name and content."""


@dataclass(frozen=True)
class TarBlock:
    file: File
    start: int
    stop: int
    picture: str | None = None
    label: str | None = None
    rows: int = 1

    @property
    def name(self) -> str:
        return f"{self.file.name}, bytes {self.start} to {self.stop}"

    @property
    def size(self) -> int:
        return self.stop - self.start

    def read(self) -> Sequence[Record]:
        records = []
        for sample in self.samples():
            label = None if self.label is None else as_label(_fields(sample).get(self.label))
            for extension, (name, content) in sample.items():
                wanted = extension == self.picture if self.picture else _is_picture(extension)
                if wanted or isinstance(content, Broken):
                    records.append(Record(f"{self.file.name}/{name}", content, label))
        return records

    def samples(self) -> Iterator[Sample]:
        for _, members in groupby(self._members(), key=lambda member: _key(member[0])):
            if sample := {_extension(name): (name, content) for name, content in members}:
                yield sample

    def _members(self) -> Iterator[tuple[str, bytes | Broken]]:
        """The members of the samples that belong to this block.

        The first member found may have lost the long name that precedes it, and the second may continue a sample. So
        a sample belongs to the block that holds the header two members before its first, and every block agrees.
        """
        span = _Span(self.file, self.start, self.size)
        packed = _is_compressed(self.file)
        if self.start > 0 and not span.find_header(self.stop):
            return
        anchors, key, owned = [0, 0] if self.start == 0 else [-1, -1], None, False
        stream: Any = span
        with tarfile.open(fileobj=stream, mode="r|*" if packed else "r:") as tar:
            for member in tar:
                if packed and member.offset_data + member.size > MAX_UNPACKED_BYTES:
                    raise ValueError(f"it unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB; unpack it to a plain .tar")
                if key != (key := _key(member.name)):
                    if anchors[0] >= self.stop and not packed:
                        return
                    owned = anchors[0] >= 0
                anchors = [anchors[1], member.offset_data - _HEADER]
                if owned and member.isfile() and not is_litter(member.name):
                    yield member.name, self._content(tar, member)
                if not packed and tar.offset > self.file.size:  # the file was cut short inside this member
                    return
            if not packed and anchors[1] < self.stop and self.file.read_range(tar.offset, _HEADER).strip(b"\0"):
                yield "", Broken(self.name, f"the header at byte {tar.offset} is damaged")

    def _content(self, tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes | Broken:
        try:
            check_size(member.size)
            return (tar.extractfile(member) or io.BytesIO()).read()
        except (ValueError, tarfile.ReadError) as error:
            if isinstance(error, UserError):
                raise
            return Broken(f"{self.file.name}/{member.name}", str(error))


class _Span:
    """A file read ahead from `start`: the block in one request, and what lies beyond it in small ones."""

    def __init__(self, file: File, start: int, length: int) -> None:
        self.file, self.start, self.position = file, start, start
        self.content = file.read_range(start, length + 2**14)

    def tell(self) -> int:
        return self.position

    def seek(self, position: int) -> None:
        self.position = position

    def seekable(self) -> bool:
        return True

    def read(self, length: int) -> bytes:
        if not self.start <= self.position <= self.start + len(self.content) - length:
            self.start, self.content = self.position, self.file.read_range(self.position, max(length, 2**17))
        content = self.content[self.position - self.start : self.position - self.start + length]
        self.position += len(content)
        return content

    def find_header(self, stop: int) -> bool:
        """Move to the first header before `stop`, if there is one."""
        for position in range(self.position, stop, _HEADER):
            self.seek(position)
            header = self.read(_HEADER)
            try:
                tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape")
            except tarfile.HeaderError:
                continue
            self.seek(position)
            return True
        return False


def accepts(file: File) -> bool:
    return suffix_of(file.name) == "tar" or _is_compressed(file)


def read(files: list[File], companions: list[File], settings: DataSettings) -> Source:
    total = sum(file.size for file in files)
    length = min(2**23, max(2**18, total // 64 // _HEADER * _HEADER))
    blocks = [
        TarBlock(file, start, min(start + step, file.size))
        for file in files
        for step in [max(file.size, 1) if _is_compressed(file) else length]
        for start in range(0, max(file.size, 1), step)
    ]
    picture, label = _choose_columns(blocks, settings)
    blocks = [replace(block, picture=picture, label=label) for block in blocks]

    needs_classes = label is not None and not settings.classes
    counted = (needs_classes and total <= 2**28) if files[0].remote else total <= 2**30
    if needs_classes and not counted and label != _FOLDER:
        raise UserError(
            "Tar files do not say how many classes they hold, and these are too large to read through first. "
            "Give the number or the names as data.classes, or set data.conditional=false."
        )
    probed = blocks if counted else blocks[:: -(-len(blocks) // 4)]
    labels = thread_map(_labels, probed, threads=4)
    density = sum(map(len, labels)) / max(1, sum(block.size for block in probed))
    if counted:  # a damaged block keeps a place, so that training reaches it and names it
        blocks = [replace(block, rows=len(found)) for block, found in zip(blocks, labels, strict=True) if found]
    else:
        blocks = [replace(block, rows=max(1, round(density * block.size))) for block in blocks]
    classes = classes_of(label for found in labels for label in found) if counted else []
    return Source([*blocks], classes if label != _FOLDER or len(classes) > 1 else [], streamed=True, exact=counted)


def _labels(block: TarBlock) -> list[Any]:
    records = read_block(block)
    return [None] if isinstance(records, Broken) else [record.label for record in records]


def _choose_columns(blocks: list[TarBlock], settings: DataSettings) -> tuple[str | None, str | None]:
    """The picture's extension, where there is a choice, and the label's extension or its key in the JSON member."""
    block = next((block for block in blocks[:8] if _has_pictures(block)), None)
    if block is None:
        first = read_block(blocks[0])
        reason = first.reason if isinstance(first, Broken) else "it holds no pictures"
        raise UserError(f"Cannot use {blocks[0].file.name}: {reason}.")
    samples = [sample for sample in block.samples() if any(map(_is_picture, sample))]
    everywhere = [name for name in samples[0] if _is_picture(name) and all(name in sample for sample in samples)]
    where, picture = block.file.name, None
    if settings.column:
        picture = find_column(list(samples[0]), settings.column, "data.column", where)
    elif len(everywhere) > 1 and len(samples) > 1:
        raise UserError(
            f"Each sample of {where} has several pictures. Set data.column to one of {listing(everywhere)}."
        )
    fields = [name for name in _fields(samples[0]) if name != _FOLDER]
    by_folder = _FOLDER if settings.conditional is not False and not fields else None
    return picture, choose_label_column(fields, settings, where) or by_folder


def _has_pictures(block: TarBlock) -> bool:
    records = read_block(block)
    return not isinstance(records, Broken) and any(isinstance(record.content, bytes) for record in records)


def _fields(sample: Sample) -> dict[str, Any]:
    """What could be a label: the small members, the values of a JSON member, and the folder."""
    fields: dict[str, Any] = {}
    for extension, (name, content) in sample.items():
        fields[_FOLDER] = name.rpartition("/")[0].rpartition("/")[2].strip(".")
        if extension == "json" and isinstance(content, bytes):
            try:
                fields |= {key: value for key, value in json.loads(content).items() if isinstance(value, int | str)}
            except (ValueError, AttributeError):
                continue
        elif not _is_picture(extension) and isinstance(content, bytes):
            fields[extension] = content
    return fields


def _is_compressed(file: File) -> bool:
    return re.search(r"\.(tgz|tar\.(gz|bz2|xz))$", file.name.lower()) is not None


def _is_picture(extension: str) -> bool:
    return suffix_of(f".{extension}") in pixels.SUFFIXES


def _key(path: str) -> str:
    """The path up to its name's first dot. The `._name` that macOS adds stays with `name`."""
    folder, _, name = path.rpartition("/")
    return f"{folder}/{name.removeprefix('._').partition('.')[0]}"


def _extension(path: str) -> str:
    return path.rpartition("/")[2].partition(".")[2].lower()
