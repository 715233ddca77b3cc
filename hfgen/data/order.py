"""The order of a run's samples: a function of the seed and the data, whatever the number of processes.

The run's samples are numbered, and sample p comes from lane p mod L. For each epoch the source is cut into L arcs of
equal length, starting at a random place, and each lane reads one: its blocks in random order, a window of them at a
time, shuffled within the window. So every batch draws on L distant places of the source, even when that is sorted by
class, and a process reads only the lanes of its local batch. A source whose records can be fetched one by one
has one lane and one window, which is a plain permutation of every epoch.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hfgen.data.records import Record
from hfgen.data.selection import Part, scaled, shuffled
from hfgen.data.storage.scratch import LARGE_BYTES
from hfgen.errors import UserError
from hfgen.runtime.randomness import derive_seed
from hfgen.runtime.threads import in_background

ROW_BYTES = 2**14
"""A row larger than this counts as several when windows are filled."""
_LANES_BYTES = {"narrow": 2**30, "wide": 2**33}
"""By `data.mixing`. Each lane holds at least one block, so large blocks mean fewer lanes."""


class Piece(NamedTuple):
    """Rows `start:stop` of a part, counted in an order that `seed` decides."""

    part: Part
    start: int
    stop: int
    seed: int

    def rows(self, block_rows: int) -> np.ndarray:
        rows = self.part.rows(block_rows)
        if self.stop - self.start == len(self.part):
            return rows
        return rows[shuffled(len(rows), self.seed)[scaled(self.start, self.stop, len(self.part), len(rows))]]


class Loaded(NamedTuple):
    part: Part
    rows: np.ndarray
    records: Sequence[Record]


Load = Callable[[Piece], Loaded]


class Cursor(NamedTuple):
    """Where a lane stands. It is all that a checkpoint needs to keep of the data."""

    epoch: int
    window: int
    start: int
    """How many samples the lane gave before this window."""


@dataclass
class Plan:
    parts: list[Part]
    seed: int
    lanes: int = 1
    window_rows: float = np.inf
    row_costs: Sequence[float] | None = None
    """For each block, what one of its rows counts for in a window."""

    def __post_init__(self) -> None:
        self.ends = np.array(list(accumulate(map(len, self.parts))))
        self.total = int(self.ends[-1])

    @classmethod
    def for_stream(
        cls, parts: list[Part], seed: int, batch_size: int, block_sizes: Sequence[int], buffer_rows: int, mixing: str
    ) -> "Plan":
        most = 64 if len(parts) >= 1024 else 16
        if mixing == "wide" and max(block_sizes) > LARGE_BYTES:
            most = max(most, min(64, len(block_sizes)))
        if sum(block_sizes) > _LANES_BYTES[mixing]:
            most = min(most, max(1, _LANES_BYTES[mixing] // max(block_sizes)))
        lanes = max(count for count in range(1, most + 1) if batch_size % count == 0)
        costs = [1.0] * len(block_sizes)
        for part in parts:  # a block is held whole, however few of its rows are wanted
            costs[part.block] = max(1.0, block_sizes[part.block] / ROW_BYTES / len(part))
        return cls(parts, seed, lanes, buffer_rows / lanes, costs)

    def positions(self, step: int, batch_size: int, rank: int, processes: int) -> np.ndarray:
        """The numbers of the samples that one process takes in one step, lane by lane."""
        slots = np.arange(batch_size).reshape(-1, self.lanes).T.reshape(processes, -1)
        return step * batch_size + slots[rank]

    def cursor_at(self, position: int) -> Cursor:
        """A cursor for a lane that has none, which starts a new epoch at sample `position`."""
        return Cursor(-(-position // self.total), 0, position // self.lanes)

    def windows(self, lane: int, epoch: int) -> list[list[Piece]]:
        first, lanes = epoch * self.total, np.arange(self.lanes)
        lengths = (first + self.total - 1 - lanes) // self.lanes - (first - 1 - lanes) // self.lanes
        start = derive_seed(self.seed, "arcs", epoch) % self.total + int(lengths[:lane].sum()) if self.lanes > 1 else 0
        pieces = self._cut(start, start + int(lengths[lane]), epoch)
        windows: list[list[Piece]] = [[]]
        filled = 0.0
        for index in shuffled(len(pieces), self.seed, "pieces", epoch, lane):
            if filled >= self.window_rows:
                windows.append([])
                filled = 0.0
            windows[-1].append(piece := pieces[index])
            filled += (piece.stop - piece.start) * (self.row_costs[piece.part.block] if self.row_costs else 1)
        return windows

    def spare(self, position: int, attempt: int) -> Piece:
        """A part from anywhere in the source, picked by its length."""
        row = derive_seed(self.seed, "spare part", position, attempt) % self.total
        part = self.parts[self.ends.searchsorted(row, side="right")]
        return Piece(part, 0, len(part), 0)

    def _cut(self, start: int, stop: int, epoch: int) -> list[Piece]:
        """The pieces between two rows of the source, which is read as a ring."""
        pieces = []
        while start < stop:
            index = int(self.ends.searchsorted(start % self.total, side="right"))
            part = self.parts[index]
            offset = start % self.total - (int(self.ends[index]) - len(part))
            length = min(len(part) - offset, stop - start)
            pieces.append(Piece(part, offset, offset + length, derive_seed(self.seed, "rows", epoch, index)))
            start += length
        return pieces


class Window:
    """Loaded pieces, with their rows shuffled together."""

    def __init__(self, loaded: list[Loaded], seed: int) -> None:
        self.loaded = loaded
        owners = np.repeat(np.arange(len(loaded)), [len(piece.rows) for piece in loaded])
        order = shuffled(len(owners), seed)
        self.owners = owners[order]
        self.rows = np.concatenate([piece.rows for piece in loaded])[order] if loaded else order

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Loaded, int]:
        return self.loaded[self.owners[index]], int(self.rows[index])


class Lane:
    """One endless stream of samples. It loads its next window in the background, halfway through the current one."""

    def __init__(self, plan: Plan, index: int, cursor: Cursor, load: Load) -> None:
        self.plan, self.index, self.cursor, self.load = plan, index, cursor, load
        self._epoch: tuple[int, list[list[Piece]]] = (-1, [])
        self._current = self._request(cursor)
        self._next: tuple[Cursor, Future[Window]] | None = None

    def seek(self, position: int) -> tuple[Window, int]:
        """The window that holds the run's sample `position`, and its place in it. Positions must not go back."""
        last_read = self.cursor.epoch
        while True:
            window = self._current.result()
            offset = position // self.plan.lanes - self.cursor.start
            if self._next is None and 2 * offset >= len(window):
                epoch, index, start = self.cursor
                last = index + 1 >= len(self._windows(epoch))
                following = Cursor(epoch + last, 0 if last else index + 1, start + len(window))
                self._next = following, self._request(following)
            if offset < len(window):
                return window, offset
            if len(window):
                last_read = self.cursor.epoch
            elif self.cursor.epoch - last_read > 100 * self.plan.lanes:
                raise UserError("None of the data can be read any more. Check the files with `hfgen data inspect`.")
            assert self._next is not None
            (self.cursor, self._current), self._next = self._next, None

    def _windows(self, epoch: int) -> list[list[Piece]]:
        if self._epoch[0] != epoch:
            self._epoch = epoch, self.plan.windows(self.index, epoch)
        return self._epoch[1]

    def _request(self, cursor: Cursor) -> Future[Window]:
        pieces = self._windows(cursor.epoch)[cursor.window]
        seed = derive_seed(self.plan.seed, "window", cursor.epoch, self.index, cursor.window)
        return in_background(lambda: Window([self.load(piece) for piece in pieces], seed))
