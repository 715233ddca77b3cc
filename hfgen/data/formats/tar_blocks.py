"""Reading tar files in WebDataset's layout, where the members `0001.jpg` and `0001.cls` make one sample.

A tar file has no index, but its headers are aligned and carry a checksum, so reading can start anywhere. A block is
therefore a range of bytes, and a stream resumes in the middle of a shard. A compressed shard is one block.
"""

import io
import json
import re
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from hfgen.data import pixels
from hfgen.data.labels import (
    as_caption,
    as_label,
)
from hfgen.data.records import Broken, Caption, Record, held
from hfgen.data.storage.archives import (
    MAX_UNPACKED_BYTES,
    CheckedTarInfo,
    Damaged,
    check_tar_end,
    is_compressed_tar,
)
from hfgen.data.storage.files import File, check_size, is_litter, suffix_of
from hfgen.errors import UserError

HEADER_BYTES = tarfile.BLOCKSIZE

Sample = dict[str, tuple[str, bytes | Broken]]
"""A sample's members by extension: name and content."""


@dataclass(frozen=True)
class TarBlock:
    file: File
    start: int
    stop: int
    image: str | None = None
    label: str | None = None
    rows: int = 1
    caption: str | None = None
    companions: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.file.name}, bytes {self.start} to {self.stop}"

    @property
    def size(self) -> int:
        return self.stop - self.start

    def read(self) -> Sequence[Record]:
        return held((record for record, _ in self.records_and_splits()), self.size)

    def records_and_splits(self) -> Iterator[tuple[Record, Any]]:
        """Each record, with what its JSON member gives as `split`."""
        for sample in self.samples():
            shared = label_fields(sample)
            companions = {name: sample[name][1] for name in self.companions if name in sample}
            for extension, (name, content) in sample.items():
                wanted = extension == self.image if self.image else is_image(extension)
                if wanted or isinstance(content, Broken):
                    fields = shared if len(sample) < 4 else shared | label_fields(_named_like(extension, sample))
                    label = None if self.label is None else as_label(fields.get(self.label))
                    others = json_fields(sample) | fields if self.caption or self.numbers else {}
                    caption, numbers = (
                        _caption(others.get(self.caption or "")),
                        {n: others.get(n) for n in self.numbers},
                    )
                    record = Record(
                        f"{self.file.name}/{name}", content, label, caption, companions or None, numbers or None
                    )
                    yield record, fields.get("split")

    def samples(self) -> Iterator[Sample]:
        for _, group in groupby(self._members(), key=lambda member: sample_key(member[0])):
            if sample := {extension_of(name): (name, content) for name, content in group}:
                yield sample

    def _members(self) -> Iterator[tuple[str, bytes | Broken]]:
        """The members of the samples that belong to this block.

        The first member found may have lost the long name that precedes it, and the second may continue a sample. So
        a sample belongs to the block that holds the header two members before its first, and every block agrees.
        """
        span = _Span(self.file, self.start, self.size)
        packed = is_compressed_tar(self.file)
        if self.start > 0 and not span.find_header(self.stop):
            return
        anchors, key, owned, seen = [0, 0] if self.start == 0 else [-1, -1], None, False, 0
        stream: Any = span
        with tarfile.open(fileobj=stream, mode="r|*" if packed else "r:", tarinfo=CheckedTarInfo) as tar:
            for member in tar:
                if packed and member.offset_data + member.size > MAX_UNPACKED_BYTES:
                    raise ValueError(f"it unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB; unpack it to a plain .tar")
                if key != (key := sample_key(member.name)):
                    if anchors[0] >= self.stop and not packed:
                        return
                    owned, seen = anchors[0] >= 0, seen + 1
                anchors = [anchors[1], member.offset_data - HEADER_BYTES]
                if owned and member.isfile() and not is_litter(member.name):
                    yield member.name, self._content(tar, member)
                if not packed and tar.offset > self.file.size:  # the file was cut short inside this member
                    return
            if not packed and anchors[1] < self.stop:
                try:
                    span.seek(tar.offset)
                    check_tar_end(span.read(HEADER_BYTES), tar.offset, self.file.size)
                except Damaged as error:
                    lost = (self.stop - tar.offset) * seen // max(1, tar.offset - self.start)
                    yield "", Broken(self.file.name, str(error), max(1, lost))

    def _content(self, tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes | Broken:
        try:
            check_size(member.size)
            return (tar.extractfile(member) or io.BytesIO()).read()
        except (ValueError, tarfile.ReadError) as error:
            if isinstance(error, UserError):
                raise
            return Broken(f"{self.file.name}/{member.name}", str(error))


class _Span:
    """A file read ahead from `start`: in one request, the block and a margin for the samples that end beyond it."""

    def __init__(self, file: File, start: int, length: int) -> None:
        self.file, self.size, self.start, self.position = file, file.size, start, start
        self.content = file.read_range(start, length + max(2**14, length // 16))

    def tell(self) -> int:
        return self.position

    def seek(self, position: int) -> None:
        self.position = position

    def seekable(self) -> bool:
        return True

    def read(self, length: int) -> bytes:
        length = max(0, min(length, self.size - self.position))
        if not self.start <= self.position <= self.start + len(self.content) - length:
            self.start, self.content = self.position, self.file.read_range(self.position, max(length, 2**17))
        content = self.content[self.position - self.start : self.position - self.start + length]
        self.position += len(content)
        return content

    def find_header(self, stop: int) -> bool:
        """Move to the first header before `stop`, if there is one."""
        for position in range(self.position, stop, HEADER_BYTES):
            self.seek(position)
            header = self.read(HEADER_BYTES)
            try:
                tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape")
            except tarfile.HeaderError:
                continue
            self.seek(position)
            return True
        return False


def label_fields(sample: Sample) -> dict[str, Any]:
    """What could be a label: the members that are not images, and the values of a JSON member."""
    fields: dict[str, Any] = {}
    for extension, (_, content) in sample.items():
        kind = extension.rpartition(".")[2]
        if kind == "json" and isinstance(content, bytes):
            try:
                fields |= {key: value for key, value in json.loads(content).items() if isinstance(value, int | str)}
            except (ValueError, AttributeError, RecursionError):
                continue
        elif not is_image(extension) and isinstance(content, bytes):
            fields[extension] = content
            fields.setdefault(kind, content)  # output.cls is a cls member
    return fields


def json_fields(sample: Sample) -> dict[str, Any]:
    """All values of a JSON member, floats and lists too."""
    fields: dict[str, Any] = {}
    for extension, (_, content) in sample.items():
        if extension.rpartition(".")[2] == "json" and isinstance(content, bytes):
            with suppress(ValueError, AttributeError, RecursionError):
                fields |= dict(json.loads(content).items())
    return fields


def _named_like(extension: str, sample: Sample) -> Sample:
    """The members whose names differ from this one's only after the last dot. `a.x.jpg` and `a.y.jpg` share a key."""
    start = extension.rpartition(".")[0]
    return {other: member for other, member in sample.items() if other.rpartition(".")[0] == start}


def _caption(value: Any) -> Caption:
    return as_caption(value.decode("utf-8-sig", "replace") if isinstance(value, bytes) else value)


def is_image(extension: str) -> bool:
    return suffix_of(f".{extension}") in pixels.SUFFIXES


def _split(path: str) -> tuple[str, str]:
    """A sample's key and a member's extension, which starts at the first dot that no number follows.

    The `._name` that macOS adds stays with `name`.
    """
    folder, _, name = path.rpartition("/")
    stem, *rest = re.split(r"\.(?!\d)", name.removeprefix("._"), maxsplit=1)
    return f"{folder}/{stem}", "".join(rest).lower()


def sample_key(path: str) -> str:
    return _split(path)[0]


def extension_of(path: str) -> str:
    return _split(path)[1]
