"""Blocks and decoded samples that a process has in memory. None of this changes the order of a run."""

import threading
from collections import defaultdict
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from math import prod
from weakref import WeakValueDictionary

from hfgen.data.dataset import Dataset, Sample
from hfgen.data.order import Loaded, Piece
from hfgen.data.records import Broken, LazyRecords, Record, read_block

AUTO_BYTES = 2**31
"""Under `data.cache=auto`, the most that is kept of decoded samples, and again of downloaded blocks."""


@dataclass
class Cache:
    dataset: Dataset
    report: Callable[[Broken], None]

    def __post_init__(self) -> None:
        info, blocks, choice = self.dataset.info, self.dataset.source.blocks, self.dataset.settings.cache
        latents = self.dataset.source.latents
        sample_bytes = prod(latents.shape if latents else info.shape) * (1 if self.dataset.holds_pixels else 4)
        self.enabled = info.count * sample_bytes <= AUTO_BYTES if choice == "auto" else choice
        self.samples: defaultdict[int, dict[int, Sample | Broken]] = defaultdict(dict)
        """By block and row. Broken ones are kept even when the cache is off."""
        keeps_blocks = self.enabled and self.dataset.hub_id and sum(block.size for block in blocks) <= AUTO_BYTES
        self._blocks: MutableMapping[int, LazyRecords] = {} if keeps_blocks else WeakValueDictionary()
        self._lengths: dict[int, int] = {}
        self._locks = [threading.Lock() for _ in blocks]

    def keep(self, block: int, row: int, sample: Sample | Broken) -> None:
        if isinstance(sample, Broken):
            self.report(sample)
        if self.enabled or isinstance(sample, Broken):
            self.samples[block][row] = sample

    def load(self, piece: Piece) -> Loaded:
        """A piece's rows and its block's records. The block is not read if all those rows are decoded already."""
        block = piece.part.block
        if block in self._lengths and self.dataset.source.streamed:
            rows = piece.rows(self._lengths[block])
            if all(row in self.samples[block] for row in rows.tolist()):
                return Loaded(piece.part, rows, ())
        records = self._read(block)
        return Loaded(piece.part, piece.rows(len(records)), records)

    def _read(self, block: int) -> Sequence[Record]:
        """Lanes that want the same block at the same time share one copy."""
        with self._locks[block]:
            if (records := self._blocks.get(block)) is None:
                found = read_block(self.dataset.source.blocks[block])
                if isinstance(found, Broken):
                    self.report(found)
                    found = []
                records = self._blocks[block] = LazyRecords(len(found), found.__getitem__)
                self._lengths[block] = len(found)
            return records
