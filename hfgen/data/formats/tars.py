"""Tar files in WebDataset's layout, where the members `0001.jpg` and `0001.cls` make one sample.

A tar file has no index, but its headers are aligned and carry a checksum, so reading can start anywhere. A block is
therefore a range of bytes, and a stream resumes in the middle of a shard. A compressed shard is one block.
"""

import io
import json
import posixpath
import re
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any, NamedTuple

from hfgen.config.settings import DataSettings
from hfgen.data import pixels, splits
from hfgen.data.companions import main_of, role_of
from hfgen.data.labels import (
    NumericLabelError,
    as_caption,
    as_label,
    choose_caption_column,
    choose_label_column,
    choose_number_columns,
    find_column,
    set_classes,
)
from hfgen.data.records import Broken, Caption, Label, Record, Source, keep_rows, read_block
from hfgen.data.storage.archives import (
    MAX_UNPACKED_BYTES,
    CheckedTarInfo,
    Damaged,
    check_tar_end,
    first_names,
    is_compressed_tar,
    is_tar,
    members,
)
from hfgen.data.storage.files import File, check_size, is_litter, suffix_of
from hfgen.errors import HfgenError, UserError, first_line, listing
from hfgen.runtime.threads import thread_map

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
        return [record for record, _ in self.records_and_splits()]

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
                    others = _json_fields(sample) | fields if self.caption or self.numbers else {}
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
                    check_tar_end(self.file.read_range(tar.offset, HEADER_BYTES), tar.offset, self.file.size)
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


def _json_fields(sample: Sample) -> dict[str, Any]:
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


SMALL_DOWNLOAD, SMALL_ON_DISK = 2**28, 2**30
"""Up to these sizes, reading tar files through at the start is quick enough."""


def accepts(file: File) -> bool:
    return is_tar(file)


def are_archives(files: list[File], nested: bool) -> bool:
    """Whether these are better read as archives of a folder than as WebDataset shards, judging by the first."""
    total = sum(file.size for file in files)
    is_small = total <= (SMALL_DOWNLOAD if files[0].remote else SMALL_ON_DISK)
    is_costly = not is_small and (files[0].remote or (len(files) > 1 and is_compressed_tar(files[0])))
    patterns = {re.sub(r"\d", "", file.name.rpartition("/")[2]) for file in files}
    if is_costly and len(patterns) < len(files):
        return False
    names: list[str] = []
    with suppress(Damaged):
        found = first_names(files[0]) if is_costly else (member.name for member in members(files[0]))
        names += islice(found, None if is_small else 200)
    images = Counter(sample_key(name) for name in names if is_image(name))
    described = {sample_key(name) for name in names if suffix_of(name) in ("cls", "json")} & images.keys()
    if described and len({*map(sample_key, names)}) < len(list(groupby(map(sample_key, names)))):
        raise UserError(
            f"The members of a sample in {files[0].name} do not lie together. Make it with tar --sort=name."
        )
    has_folders = len({posixpath.dirname(name) for name in names if is_image(name)}) > 1
    if described or (len(images) > 1 and min(images.values()) > 1 and not has_folders):
        return False
    if is_costly:  # the names of several tars may be classes
        are_splits = any(splits.parse(name).split for name in patterns)
        return any("/" in name for name in names) or (len(files) > 1 and not are_splits)
    return nested or len(patterns) > 1 or any("/" in name or sample_key(name) not in images for name in names)


def read(files: list[File], nearby: list[File], settings: DataSettings) -> Source:
    total = sum(file.size for file in files)
    length = min(2**23, max(2**18, total // 64 // HEADER_BYTES * HEADER_BYTES))
    blocks = [
        TarBlock(file, start, min(start + step, file.size))
        for file in files
        for step in [max(file.size, 1) if is_compressed_tar(file) else length]
        for start in range(0, max(file.size, 1), step)
    ]
    chosen = _choose_columns(blocks, settings)
    blocks = [replace(chosen, file=block.file, start=block.start, stop=block.stop) for block in blocks]

    needs_classes = chosen.label is not None and not settings.classes
    counted = (needs_classes and total <= SMALL_DOWNLOAD) if files[0].remote else total <= SMALL_ON_DISK
    if needs_classes and not counted:
        raise UserError(
            "Tar files do not say how many classes they hold, and these are too large to read through first. "
            "Give the number or the names as data.classes, or set data.conditional=false."
        )
    probed = blocks if counted else blocks[:: -(-len(blocks) // 4)]
    surveys = thread_map(_survey, probed, threads=4)
    whole = [(block, found) for block, found in zip(probed, surveys, strict=True) if isinstance(found, _Survey)]
    rows, size = sum(len(found.labels) for _, found in whole), sum(block.size for block, _ in whole)
    source = Source([], streamed=True, exact=counted, companions=list(chosen.companions))
    source.number_columns = list(chosen.numbers)
    source.label_origin = chosen.label and f"each sample's {chosen.label}"
    source.caption_origin = chosen.caption and f"each sample's {chosen.caption}"
    source.broken += [entry for _, found in whole for entry in found.broken]
    source.broken += [x._replace(samples=rows // max(1, len(whole))) for x in surveys if isinstance(x, Broken)]
    whole = [(block, found) for block, found in whole if found.labels]
    in_split = _splits([found for _, found in whole], settings)
    if not counted:
        if len(set(in_split)) > 1:
            raise UserError(
                f"{files[0].name} mixes the splits {listing(sorted(set(in_split)))}, and is too large to sort. "
                "Write each split to shards of its own, or unpack it."
            )
        source.labels = {label for _, found in whole for label in found.labels}
        source.blocks += [replace(block, rows=max(1, round(block.size * rows / max(1, size)))) for block in blocks]
        return source
    source.blocks += [replace(block, rows=len(found.labels)) for block, found in whole]
    source.row_labels = [found.labels for _, found in whole]
    if splits.choose_inside(source, in_split, settings.split):
        kept = (split == source.split for split in in_split)
        keep_rows(source, [list(islice(kept, block.rows)) for block in source.blocks])
    set_classes(source, (label for labels in source.row_labels for label in labels))
    return source


class _Survey(NamedTuple):
    paths: list[str]
    labels: list[Label]
    splits: list[Any]
    broken: list[Broken]


def _survey(block: TarBlock) -> _Survey | Broken:
    found = _Survey([], [], [], [])
    try:
        for record, split in block.records_and_splits():
            found.paths.append(record.name.removeprefix(f"{block.file.name}/"))
            found.labels.append(record.label)
            found.splits.append(split)
            if isinstance(record.content, Broken):
                found.broken.append(record.content)
    except (HfgenError, MemoryError):
        raise
    except Exception as error:
        return Broken(block.name, first_line(error))
    return found


def _splits(surveys: list[_Survey], settings: DataSettings) -> list[str]:
    """Of each sample, by its JSON member or else by its folders."""
    stated = [split for found in surveys for split in found.splits]
    if any(split is not None for split in stated):
        return splits.in_column("split", stated) or []
    paths = [path for found in surveys for path in found.paths]
    return [place.split for place in splits.places(paths, settings.split, settings.classes or ())]


def _choose_columns(blocks: list[TarBlock], settings: DataSettings) -> TarBlock:
    """A block with the image's extension, where there is a choice, and the names of what goes with it."""
    block = next((block for block in blocks[:8] if _has_images(block)), None)
    if block is None:
        first = read_block(blocks[0])
        reason = first.reason if isinstance(first, Broken) else "it holds no images"
        raise UserError(f"Cannot use {blocks[0].file.name}: {reason}.")
    samples = [sample for sample in block.samples() if any(map(is_image, sample))]
    everywhere = [name for name in samples[0] if is_image(name) and all(name in sample for sample in samples)]
    where, image, main = block.file.name, None, main_of(everywhere, settings.conditioning_column)
    if settings.column:
        image = find_column(list(samples[0]), settings.column, "data.column", where)
    elif len(main) > 1 and len(samples) > 1:
        raise UserError(f"Each sample of {where} has several images. Set data.column to one of {listing(main)}.")
    elif len(main) == 1 and (
        settings.conditioning_column
        or any(role_of(name) < role_of(main[0]) for sample in samples for name in sample if is_image(name))
    ):
        image = main[0]
    fields = list(label_fields(samples[0]))
    everything = list(_json_fields(samples[0]) | label_fields(samples[0]))
    label = choose_label_column(everything if settings.label_column else fields, settings, where)
    if label and label not in fields:
        raise NumericLabelError(f"The {label} of each sample of {where} is a fraction or a list, and not a class.")
    if settings.conditional is False:
        return replace(block, image=image)
    companions = tuple(name for name in everywhere if image and name != image)
    caption = choose_caption_column([name for name in everything if name != label], settings, where)
    numbers = choose_number_columns(everything, settings, where)
    return replace(block, image=image, label=label, caption=caption, companions=companions, numbers=numbers)


def _has_images(block: TarBlock) -> bool:
    records = read_block(block)
    return not isinstance(records, Broken) and any(isinstance(record.content, bytes) for record in records)
