"""The vocabulary of the data layer: a source is a list of blocks, and a block reads as a sequence of records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from hfgen.data.latents import PackedLatents
from hfgen.data.storage.files import File
from hfgen.errors import HfgenError, first_line

Label = int | str | tuple[float, ...] | None


class Broken(NamedTuple):
    """A file, or a row of one, that cannot be used."""

    name: str
    reason: str
    samples: int = 1
    """About how many samples are lost with it."""


class Record(NamedTuple):
    """One sample before decoding."""

    name: str
    content: File | bytes | np.ndarray | Broken
    label: Label = None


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
    """Turns a fetched record into a sample: uint8 [H, W, C] for an image, else float32 of `shape`. It must pickle."""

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
    numbers: list[int] | None = None
    """The label that stands for each class, where that is a number other than the class's id."""
    split: str | None = None
    """Its name, where the data has several."""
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
    broken: list[Broken] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Choices that the reader made and that the user should hear of."""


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


def read_block(block: Block) -> Sequence[Record] | Broken:
    """A damaged block is a result. A Hub that stays down is an error, and never looks like missing data."""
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
