"""One pass over a dataset in source order, for inspecting it and for packing it."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future

import numpy as np
from tqdm import tqdm

from hfgen.data.dataset import Dataset, Sample
from hfgen.data.records import Broken, Record, read_block
from hfgen.data.workers import Decoded, Workers
from hfgen.errors import UserError
from hfgen.runtime.threads import usable_cores

_CHUNK = 64


Place = tuple[int, int]
"""A chunk's part, and its first row there. Places sort in source order."""
_Job = tuple[Place, list[int], list[Record], Future[Decoded]]


class Scan:
    """Iterates over batches of (samples, class ids), leaving out what is broken.

    Of several processes, each reads its own part.
    """

    def __init__(self, dataset: Dataset, rank: int = 0, processes: int = 1) -> None:
        self.dataset, self.rank, self.processes = dataset, rank, processes
        self.broken = {entry.name: entry for entry in dataset.source.broken}
        self.count = 0
        self.failed: list[tuple[int, int]] = []
        """The block and row of each sample that was left out. The row of a broken block is −1."""

    def __iter__(self) -> Iterator[tuple[np.ndarray, list[int]]]:
        return (chunk[1:] for chunk in self.chunks())

    def checked(self) -> Iterator[tuple[np.ndarray, list[int]]]:
        """The same batches, followed by an error if too much was broken, so that a writer discards its draft."""
        return (_stacked(samples) for samples in self.checked_samples())

    def checked_samples(self) -> Iterator[list[Sample]]:
        yield from (samples for _, samples in self.samples())
        self.dataset.check_broken(self.broken.values())
        if not self.count:
            example = "".join(f" {entry.name}: {entry.reason}." for entry in list(self.broken.values())[:3])
            raise UserError(f"Nothing in {self.dataset.settings.source} can be read.{example}")

    def chunks(self) -> Iterator[tuple[Place, np.ndarray, list[int]]]:
        return ((place, *_stacked(samples)) for place, samples in self.samples())

    def samples(self) -> Iterator[tuple[Place, list[Sample]]]:
        dataset, count = self.dataset, self.dataset.settings.workers
        if count is None:
            is_quick = dataset.source.decoded or dataset.info.count < 1000
            count = 0 if is_quick else min(16, usable_cores() // self.processes)
        progress = tqdm(total=dataset.info.count, unit=f" {dataset.noun}", disable=self.rank > 0 or None, leave=False)
        with Workers(dataset.decoder, count, dataset.conditions) as workers, progress:
            for place, rows, records, decoded in self._jobs(workers):
                samples = list(map(dataset.sample, records, decoded.result()))
                self.broken |= {sample.name: sample for sample in samples if isinstance(sample, Broken)}
                block = dataset.parts[place[0]].block
                self.failed += [(block, row) for row, x in zip(rows, samples, strict=True) if isinstance(x, Broken)]
                progress.update(len(records) * self.processes)
                if good := [sample for sample in samples if not isinstance(sample, Broken)]:
                    self.count += len(good)
                    yield place, [sample.flipped() for sample in good] if dataset.parts[place[0]].flipped else good

    def _jobs(self, workers: Workers) -> Iterator[_Job]:
        jobs: deque[_Job] = deque()
        mine, parts = slice(self.rank, None, self.processes), list(enumerate(self.dataset.parts))
        by_part = self.dataset.source.streamed and len(parts) >= self.processes  # or else by chunk
        for index, part in parts[mine] if by_part else parts:
            block = read_block(self.dataset.source.blocks[part.block])
            if isinstance(block, Broken):
                self.broken[block.name] = block
                self.failed.append((part.block, -1))
                continue
            rows = part.rows(len(block)).tolist()
            starts = range(0, len(rows), _CHUNK)
            for start in starts if by_part else starts[mine]:
                chunk = rows[start : start + _CHUNK]
                records = [block[row] for row in chunk]
                jobs.append(((index, start), chunk, records, workers.submit(records)))
                if len(jobs) > 2 * workers.count:
                    yield jobs.popleft()
        yield from jobs


def _stacked(samples: list[Sample]) -> tuple[np.ndarray, list[int]]:
    return np.stack([sample.values for sample in samples]), [sample.label for sample in samples]
