"""One pass over a dataset in source order, for inspecting it and for packing it."""

from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np
from tqdm import tqdm

from hfgen.data.dataset import Dataset
from hfgen.data.records import Broken, Record, read_block
from hfgen.data.workers import Decoded, Workers, usable_cores

_CHUNK = 64
_SMALL_DOWNLOAD = 2**28


class Scan:
    """Iterates over batches of (uint8 [N, H, W, C], class ids), leaving out what is broken."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self.workers = dataset, dataset.settings.workers
        if self.workers is None:
            self.workers = 0 if dataset.source.decoded or dataset.info.count < 1000 else min(16, usable_cores())
        self.broken = {entry.name: entry for entry in dataset.source.broken}
        self.count = 0

    def __iter__(self) -> Iterator[tuple[np.ndarray, list[int]]]:
        progress = tqdm(total=self.dataset.info.count, unit=" pictures", disable=None, leave=False)
        with Workers(self.dataset.decoder, self.workers or 0) as workers, progress:
            for records, decoded, flipped in self._jobs(workers):
                samples = list(map(self.dataset.sample, records, decoded.result()))
                self.broken |= {sample.name: sample for sample in samples if isinstance(sample, Broken)}
                progress.update(len(records))
                if good := [sample for sample in samples if not isinstance(sample, Broken)]:
                    images = np.stack([pixels for pixels, _ in good])
                    self.count += len(good)
                    yield images[:, :, ::-1] if flipped else images, [label for _, label in good]

    def _jobs(self, workers: Workers) -> Iterator[tuple[list[Record], Future[Decoded], bool]]:
        jobs: deque[tuple[list[Record], Future[Decoded], bool]] = deque()
        for part in self.dataset.parts:
            block = read_block(self.dataset.source.blocks[part.block])
            if isinstance(block, Broken):
                self.broken[block.name] = block
                continue
            rows = part.rows(len(block)).tolist()
            for start in range(0, len(rows), _CHUNK):
                records = [block[row] for row in rows[start : start + _CHUNK]]
                jobs.append((records, workers.submit(records), part.flipped))
                if len(jobs) > 2 * workers.count:
                    yield jobs.popleft()
        yield from jobs


def inspect(scan: Scan, everything: bool) -> dict[str, Any]:
    """What training will see. A large Hub dataset is described from its index, unless `everything` is asked for."""
    dataset = scan.dataset
    download = sum(block.size for block in dataset.source.blocks) or dataset.info.count * 2**18
    reads = everything or dataset.hub_id is None or download <= _SMALL_DOWNLOAD
    counts = Counter(label for _, labels in scan for label in labels) if reads else Counter()
    return {
        "count": scan.count if reads else dataset.info.count,
        "exact": reads or dataset.source.exact,
        "read_all": reads,
        "shape": list(dataset.info.shape),
        "classes": list(dataset.info.class_names),
        "class_counts": [counts[index] for index in range(dataset.info.num_classes)] if reads else None,
        "validation": dataset.validation.info.count if dataset.validation else 0,
        "skipped": [{"file": entry.name, "reason": entry.reason} for entry in scan.broken.values()],
    }
