"""The terms of the data layer: a source is a list of blocks, and a block reads as a sequence of records."""

import io
import json
import pickle
import threading
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate, compress
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from hfgen.data.storage.files import File
from hfgen.data.storage.scratch import LARGE_BYTES, Scratch
from hfgen.errors import HfgenError, UserError, first_line
from hfgen.files import FORMAT_VERSION, check_version

NUMBERS_MARK = "hfgen_numbers"
"""The key under which a pack names the numbers in its column `numbers`."""
MARK = "hfgen_latents"
"""The key under which a parquet schema or an `.npz` file describes its latents."""
RANGE_MARK, CHANNELS_MARK = "hfgen_value_range", "hfgen_channels"
"""Those under which packed images state their black and white, and that they are meant to be in colour."""


@dataclass(frozen=True)
class PackedLatents:
    """Each sample is float32 [h, w, 2C]: the posterior's means, then its standard deviations."""

    vae: str
    unit_range: bool
    picture_shape: tuple[int, ...]
    shape: tuple[int, int, int]
    """2C, h and w."""

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str | bytes, where: str) -> Self:
        try:
            fields = json.loads(text)
            check_version(fields["format_version"], where)
            return cls(fields["vae"], fields["unit_range"], tuple(fields["picture_shape"]), tuple(fields["shape"]))
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise UserError(f"{where} does not describe its latents: {first_line(error)}. Pack it again.") from None

    def read(self, content: bytes | np.ndarray) -> np.ndarray:
        moments = np.load(io.BytesIO(content), allow_pickle=False) if isinstance(content, bytes) else content
        if moments.shape != (*self.shape[1:], self.shape[0]) or not np.isfinite(moments).all():
            raise ValueError("it does not hold finite latents of the stated shape")
        return moments.astype(np.float32, copy=False)


Label = int | str | tuple[float, ...] | None


class Broken(NamedTuple):
    """A file, or a row of one, that cannot be used."""

    name: str
    reason: str
    samples: int = 1
    """About how many samples are lost with it."""


Content = File | bytes | np.ndarray | Broken
Caption = str | tuple[str, ...] | File | None
"""A caption, several to choose from, or a text file that holds one."""


class Record(NamedTuple):
    """One sample before decoding."""

    name: str
    content: Content
    label: Label = None
    caption: "Caption" = None
    companions: Mapping[str, Content] | None = None
    """The masks and conditioning images that belong to it, by the name of their column, folder or suffix."""
    numbers: Mapping[str, Any] | None = None
    """Its cells in the columns of numbers, as they are stored."""


class Extras(NamedTuple):
    """A decoded sample's conditions, besides its class."""

    captions: tuple[str, ...] = ("",)
    image: np.ndarray | None = None
    numbers: tuple[float, ...] = ()


Decoded = np.ndarray | tuple[np.ndarray, Extras] | Broken


class Block(Protocol):
    """The unit that is read at once: a row group, a stretch of a tar file, or a whole list of image files.

    A block describes where its data lies and holds none, so that one process can find blocks and send them to others.
    """

    @property
    def name(self) -> str: ...

    @property
    def rows(self) -> int:
        """The number of records; an estimate where the source is not `exact`."""

    @property
    def size(self) -> int:
        """The bytes that reading it takes in memory; 0 where records are fetched one by one."""

    def read(self) -> Sequence[Record]: ...


class Decodes(Protocol):
    """Turns a fetched record into a sample: [H, W, C] for an image, else float32 of `shape`. It must pickle."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a sample as a method sees it."""

    def __call__(self, record: Record) -> np.ndarray | Broken: ...


@dataclass
class Source:
    blocks: list[Block]
    classes: list[str] = field(default_factory=list)
    labels: set[Label] | None = None
    """The labels that the reader met; None where it did not look."""
    row_labels: list[Sequence[Label]] | None = None
    """For each block, the label of each row, where the reader has seen them all."""
    label_origin: str | None = None
    """Where the labels are from, in words."""
    caption_origin: str | None = None
    companions: list[str] = field(default_factory=list)
    """The names under which records have companions."""
    number_columns: list[str] = field(default_factory=list)
    number_names: list[str] | None = None
    """Of each number in those columns, where the data has names for them."""
    numbers: list[int] | None = None
    """The label that stands for each class, where that is a number other than the class's id."""
    split: str | None = None
    """Its name, where the data has several."""
    splits: list[str] = field(default_factory=list)
    label_dim: int = 0
    """The length of the labels, where they are vectors and not classes."""
    streamed: bool = False
    """Whether records are cheap only block by block. Otherwise any record can be fetched on its own."""
    exact: bool = True
    """Whether the blocks know how many records they hold."""
    decoded: bool = False
    """Whether records hold pixels already."""
    generated: bool = False
    """Whether records are made on demand, and so are all whole and of one size."""
    latents: PackedLatents | None = None
    value_range: tuple[float, float] | None = None
    channels: int | None = None
    """These two are set where the files state them."""
    broken: list[Broken] = field(default_factory=list)
    broken_rows: set[tuple[int, int]] = field(default_factory=set)
    """The block and row of each sample that is known to be broken."""
    left_out: list[str] = field(default_factory=list)
    """What is sound but no part of the dataset, each as a phrase that says how many and why."""
    notes: list[str] = field(default_factory=list)
    """Choices that the reader made, as sentences for the user."""


class LazyRecords(Sequence[Record]):
    """Records that are made when they are asked for."""

    def __init__(self, count: int, make: Callable[[int], Record]) -> None:
        self.length, self.make = count, make

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, row: int) -> Record:  # type: ignore[override]
        if not 0 <= row < self.length:
            raise IndexError(row)
        return self.make(row)


_UNPACKING = threading.Semaphore(2)


def held(records: Iterable[Record], size: int) -> Sequence[Record]:
    """The records of a block of `size` bytes. Those of a large one wait on disk, and few such are read at once."""
    if size <= LARGE_BYTES:
        return list(records)
    with _UNPACKING:
        scratch = Scratch(size)  # no name leads to it, so what is unpickled is what this process wrote
        ends = array("q", accumulate((scratch.append(pickle.dumps(record)) for record in records), initial=0))
    return LazyRecords(len(ends) - 1, lambda row: pickle.loads(scratch.read(ends[row], ends[row + 1])))


@dataclass(frozen=True)
class Filtered:
    """Some rows of a block."""

    block: Block
    kept: bytes
    """For each row of `block`, whether it is kept."""

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def rows(self) -> int:
        return sum(self.kept)

    @property
    def size(self) -> int:
        return self.block.size

    def read(self) -> Sequence[Record]:
        records, rows = self.block.read(), np.flatnonzero(np.frombuffer(self.kept, bool)).tolist()
        return LazyRecords(len(rows), lambda row: records[rows[row]])


def keep_rows(source: Source, kept: Sequence[Sequence[bool]]) -> None:
    """Leave out the rows that `kept`, which has an entry for each block, does not mark."""
    pairs = [(block, marks) for block, marks in zip(source.blocks, kept, strict=True) if any(marks)]
    source.blocks = [block if all(marks) else Filtered(block, bytes(marks)) for block, marks in pairs]
    if source.row_labels is not None:
        chosen = (list(compress(labels, marks)) for labels, marks in zip(source.row_labels, kept, strict=True))
        source.row_labels = [labels for labels in chosen if labels]


def read_block(block: Block) -> Sequence[Record] | Broken:
    """Damage is returned as `Broken`. A failure of the Hub is raised, so that it is not taken for missing data."""
    try:
        return block.read()
    except (HfgenError, MemoryError):
        raise
    except Exception as error:
        return Broken(block.name, first_line(error), block.rows)


def fetch(record: Record) -> Record:
    """The record with its file's bytes in place of the file."""
    if not isinstance(record.content, File):
        return record
    try:
        return record._replace(content=record.content.read())
    except (HfgenError, MemoryError):
        raise
    except Exception as error:
        return record._replace(content=Broken(record.name, first_line(error)))
