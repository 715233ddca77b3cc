"""What tells samples and sources apart, wherever they are stored and in whatever order."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, islice

import numpy as np

from hfgen.data.formats.tars import SMALL_ON_DISK
from hfgen.data.records import Block, Broken, Record, Source, fetch, read_block
from hfgen.data.storage.files import File
from hfgen.runtime.randomness import derive_seed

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
