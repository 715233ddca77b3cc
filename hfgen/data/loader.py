"""One process's local batches, read, decoded and cached ahead of training."""

import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from itertools import count
from math import prod
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

import numpy as np

from hfgen.data.dataset import Dataset, Sample
from hfgen.data.order import Cursor, Lane, Loaded, Piece, Plan, Window
from hfgen.data.records import Broken, Extras, LazyRecords, Record, read_block
from hfgen.data.workers import Decoded, Workers
from hfgen.errors import UserError
from hfgen.runtime.randomness import derive_seed
from hfgen.runtime.threads import in_background

AUTO_BYTES = 2**31
"""Under `data.cache=auto`, the most that is kept of decoded samples, and again of downloaded blocks."""


@dataclass
class Cache:
    dataset: Dataset
    report: Callable[[Broken], None]

    def __post_init__(self) -> None:
        info, blocks, choice = self.dataset.info, self.dataset.source.blocks, self.dataset.settings.cache
        latents = self.dataset.source.latents
        sample_bytes = prod(latents.shape if latents else info.shape) * (
            1 if self.dataset.holds_pixels and not self.dataset.is_deep else 4
        )
        if info.conditions.task == "paired":
            value_bytes = 4 if info.conditions.image_range else 1
            sample_bytes += info.conditions.image_channels * prod(info.shape[1:]) * value_bytes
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


_NEARBY_ATTEMPTS, _ATTEMPTS = 8, 200


class LocalBatch(NamedTuple):
    """One process's part of one step's batch."""

    samples: np.ndarray
    """Images are [N, H, W, C] from 0 to 255: uint8, or float32 if they have more bits. Anything else is float32."""
    labels: np.ndarray
    positions: np.ndarray
    """Each sample's number in the run."""
    cursors: dict[int, Cursor]
    """Where each lane that it drew on stands, which is what a resumed run needs."""

    extras: Sequence[Extras] = ()
    """Each sample's further conditions, if the dataset is read with any."""


class _Slot(NamedTuple):
    position: int
    window: Window
    piece: Loaded
    row: int


class _Job(NamedTuple):
    slots: list[_Slot]
    samples: list[Sample | Broken | Record]
    decoded: Future[Decoded]
    cursors: dict[int, Cursor]


class Loader:
    def __init__(
        self,
        dataset: Dataset,
        seed: int,
        batch_size: int,
        *,
        rank: int = 0,
        processes: int = 1,
        workers: int = 0,
        step: int = 0,
        cursors: Mapping[int, Cursor] | None = None,
    ) -> None:
        """To continue a run, give its `step` and the cursors of all processes' batches of the step before."""
        self.dataset, self.batch_size, self.rank, self.processes = dataset, batch_size, rank, processes
        self.plan = Plan(dataset.parts, seed)
        if dataset.source.streamed:
            sizes, settings = [block.size for block in dataset.source.blocks], dataset.settings
            self.plan = Plan.for_stream(
                dataset.parts, seed, batch_size, sizes, settings.shuffle_buffer, settings.mixing
            )
        self.broken: queue.SimpleQueue[Broken] = queue.SimpleQueue()
        """What has been found broken since this queue was last emptied."""
        self._cache = Cache(dataset, self.broken.put)
        self._workers = Workers(dataset.decoder, workers, dataset.conditions)
        self._ready: queue.Queue[LocalBatch] = queue.Queue(maxsize=4)
        self._closing = threading.Event()
        self._reader = in_background(self._read, step, cursors or {})

    def poll(self, seconds: float) -> LocalBatch | None:
        """The next batch, or None if it is not ready in time. An error of the reader is raised here."""
        try:
            return self._ready.get(timeout=seconds)
        except queue.Empty:
            if self._reader.done() and self._ready.empty():
                self._reader.result()
            return None

    def __iter__(self) -> Iterator[LocalBatch]:
        while True:
            if batch := self.poll(0.1):
                yield batch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        while not self._ready.empty():
            self._ready.get()
        wait([self._reader], timeout=0.5)
        self._workers.close()

    def _read(self, first_step: int, cursors: Mapping[int, Cursor]) -> None:
        plan, fresh = self.plan, self.plan.cursor_at(first_step * self.batch_size)
        mine = np.unique(plan.positions(0, self.batch_size, self.rank, self.processes) % plan.lanes).tolist()
        lanes = {lane: Lane(plan, lane, cursors.get(lane, fresh), self._cache.load) for lane in mine}
        jobs: deque[_Job] = deque()
        with self._workers:
            for step in count(first_step):
                jobs.append(self._start(step, lanes))
                while jobs and (len(jobs) > 2 * self._workers.count or jobs[0].decoded.done()):
                    self._ready.put(self._finish(jobs.popleft()))
                    if self._closing.is_set():
                        return

    def _start(self, step: int, lanes: dict[int, Lane]) -> _Job:
        slots = []
        for position in self.plan.positions(step, self.batch_size, self.rank, self.processes).tolist():
            window, offset = lanes[position % self.plan.lanes].seek(position)
            slots.append(_Slot(position, window, *window[offset]))
        samples = [self._find(slot.piece, slot.row) for slot in slots]
        decoded = self._workers.submit([sample for sample in samples if isinstance(sample, Record)])
        return _Job(slots, samples, decoded, {index: lane.cursor for index, lane in lanes.items()})

    def _finish(self, job: _Job) -> LocalBatch:
        decoded = iter(job.decoded.result())
        samples = []
        for slot, sample in zip(job.slots, job.samples, strict=True):
            piece = slot.piece
            if isinstance(sample, Record):
                sample = self._keep(piece, slot.row, sample, next(decoded))
            if isinstance(sample, Broken):
                piece, sample = self._substitute(slot, sample)
            samples.append(sample.flipped() if piece.part.flipped else sample)
        arrays, labels, extras = zip(*samples, strict=True)
        kind = np.float32 if self.dataset.source.label_dim else np.int64
        positions = np.array([slot.position for slot in job.slots])
        return LocalBatch(
            np.stack(arrays), np.array(labels, kind), positions, job.cursors, extras if self.dataset.conditions else ()
        )

    def _find(self, piece: Loaded, row: int) -> Sample | Broken | Record:
        return self._cache.samples[piece.part.block].get(row) or piece.records[row]

    def _keep(self, piece: Loaded, row: int, record: Record, decoded: Any) -> Sample | Broken:
        sample = self.dataset.sample(record, decoded)
        self._cache.keep(piece.part.block, row, sample)
        return sample

    def _substitute(self, slot: _Slot, broken: Broken) -> tuple[Loaded, Sample]:
        """The sample that takes a broken one's place. It depends on the position alone, so no process falls behind."""
        for attempt in range(_ATTEMPTS):
            draw = derive_seed(self.plan.seed, "spare", slot.position, attempt)
            if attempt < _NEARBY_ATTEMPTS:
                piece, row = slot.window[draw % len(slot.window)]
            elif len((piece := self._cache.load(self.plan.spare(slot.position, attempt))).rows):
                row = int(piece.rows[draw % len(piece.rows)])
            else:
                continue
            sample = self._find(piece, row)
            if isinstance(sample, Record):
                sample = self._keep(piece, row, sample, self._workers.submit([sample]).result()[0])
            if not isinstance(sample, Broken):
                return piece, sample
        raise UserError(f"Nearly all of the data is broken. For example, {broken.name}: {broken.reason}.")
