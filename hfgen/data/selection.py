"""Choosing among a source's samples (subsets, held-out samples, mirrored copies), and telling samples apart."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from hfgen.data.formats.tars import SMALL_ON_DISK
from hfgen.data.records import Block, Broken, Record, Source, fetch, read_block
from hfgen.data.storage.files import File
from hfgen.runtime.randomness import derive_seed


def shuffled(count: int, *seed: int | str) -> np.ndarray:
    """A permutation that is a function of `seed`. NumPy keeps `RandomState` the same in every release."""
    return np.random.RandomState(divmod(derive_seed(*seed), 2**32)).permutation(count)


def scaled(start: int, stop: int, nominal: int, actual: int) -> slice:
    """`start:stop` of `nominal` rows as a slice of `actual` rows. Adjacent ranges stay adjacent."""
    return slice(start * actual // nominal, stop * actual // nominal)


@dataclass(frozen=True)
class Part:
    """Rows `start:stop` of a block's `nominal` rows, counted in a fixed random order; or the rows `chosen`."""

    block: int
    nominal: int
    start: int
    stop: int
    flipped: bool = False
    chosen: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self.stop - self.start

    def rows(self, actual: int) -> np.ndarray:
        """Its rows in the block's own order, now that the block is known to have `actual` of them."""
        if self.chosen:
            rows = np.array(self.chosen)
            return rows[rows < actual]
        if len(self) == self.nominal:
            return np.arange(actual)
        return np.sort(shuffled(actual, "selection", self.block)[scaled(self.start, self.stop, self.nominal, actual)])


def take(parts: list[Part], count: int) -> tuple[list[Part], list[Part]]:
    """Split off `count` rows from all over the source, touching as few of its blocks as a fair spread allows."""
    total = sum(map(len, parts))
    stride = max(1, min(len(parts) // 64, total // count))
    while stride > 1 and sum(map(len, parts[::stride])) < count:
        stride -= 1
    available = sum(map(len, parts[::stride]))
    count = min(count, available)
    taken, rest, passed = [], [], 0
    for index, part in enumerate(parts):
        cut = part.start
        if index % stride == 0:
            share = scaled(passed, passed + len(part), available, count)
            cut, passed = cut + share.stop - share.start, passed + len(part)
        taken.append(replace(part, stop=cut))
        rest.append(replace(part, start=cut))
    return [part for part in taken if len(part)], [part for part in rest if len(part)]


def where(parts: list[Part], mask: np.ndarray) -> list[Part]:
    """The rows that `mask` marks. It has an entry for each row of `parts`, which are whole blocks."""
    masks = np.split(mask, np.cumsum([len(part) for part in parts])[:-1])
    rows = (tuple(np.flatnonzero(own).tolist()) for own in masks)
    return [replace(part, stop=len(own), chosen=own) for part, own in zip(parts, rows, strict=True) if own]


def mirrored(parts: list[Part]) -> list[Part]:
    return parts + [replace(part, flipped=True) for part in parts]


MAX_HASHED_FILES = 100_000
"""With more files than this, or more bytes than `SMALL_ON_DISK`, samples are not told apart by their content."""
DIGEST_BYTES, DIGEST_FILES, DIGEST_ROWS = 2**28, 10_000, 200_000
"""About the most that a digest reads."""


def checksum(content: bytes | np.ndarray) -> str:
    return hashlib.sha256(content if isinstance(content, bytes) else content.tobytes()).hexdigest()[:16]


def keys_of(identities: Iterable[str]) -> list[int]:
    """A random number for each identity, which the others do not change. Copies are counted, so all numbers differ."""
    seen: Counter[str] = Counter()
    keys = []
    for identity in identities:
        keys.append(derive_seed(identity, seen[identity]) >> 15)  # 48 bits, which any JSON reader keeps exact
        seen[identity] += 1
    return keys


def choose_rule(source: Source) -> str:
    """The best `data.select_by` that a source on disk can afford."""
    files = sum(len(_files(block)) for block in source.blocks)
    if source.exact and files <= MAX_HASHED_FILES and _bytes(source) <= SMALL_ON_DISK:
        return "content"
    return "path" if files else "position"


def sample_keys(source: Source, rule: str) -> np.ndarray:
    """A key for each row of each block, from its content or from its path below the source's root."""

    def identities(block: Block) -> list[str]:
        if rule == "path" and (files := _files(block)):
            return [file.name for file in files]
        records = read_block(block)
        if isinstance(records, Broken) or len(records) != block.rows:
            return [block.name] * block.rows
        return [(rule == "content" and _content(record)) or record.name for record in records]

    return np.array(keys_of(chain.from_iterable(map(identities, source.blocks))))


def digest(source: Source) -> str:
    """Of the labels and file sizes that are known without reading, and of records from all over the source."""
    blocks = source.blocks
    facts: list[object] = [
        (block.rows, block.size, getattr(block, "labels", None), list(map(_size, _files(block)))) for block in blocks
    ]
    most = DIGEST_FILES if _files(blocks[0]) else DIGEST_ROWS
    stride = 1 + max(_bytes(source) // DIGEST_BYTES, sum(block.rows for block in blocks) // most)
    block_stride = min(stride, len(blocks))
    for records in map(read_block, blocks[::block_stride]):
        if not isinstance(records, Broken):
            some = (records[row] for row in range(0, len(records), stride // block_stride))
            facts += [(_content(record), record.label) for record in some]
    return checksum(repr(facts).encode())


def _content(record: Record) -> str | None:
    content = fetch(record).content
    return checksum(content) if isinstance(content, bytes | np.ndarray) else None


def _files(block: Block) -> Sequence[File]:
    """A file for each row, if the block is a list of files."""
    return getattr(block, "files", ())


def _size(file: File) -> int:
    try:
        return file.size
    except OSError:
        return 0


def _bytes(source: Source) -> int:
    """About how much reading all of it takes."""
    if source.streamed:
        return sum(block.size for block in source.blocks)
    if files := _files(source.blocks[0]):
        sizes = list(map(_size, files[:: 1 + len(files) // 100]))
    else:
        records = read_block(source.blocks[0])
        some = () if isinstance(records, Broken) else islice(records, 8)
        sizes = [record.content.nbytes for record in some if isinstance(record.content, np.ndarray)]
    return sum(sizes) * sum(block.rows for block in source.blocks) // max(1, len(sizes))
