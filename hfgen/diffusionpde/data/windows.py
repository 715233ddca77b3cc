"""Frames in the order of time: their windows, and holding out the last of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from hfgen.data.records import Block, Broken, LazyRecords, Record
from hfgen.errors import UserError


class Span(NamedTuple):
    """Rows of a block that follow each other in time."""

    block: Block
    first: int
    times: Sequence[float]
    """Trajectories that have no dates are laid end to end."""


@dataclass
class WindowBlock:
    """The windows that start in the first of some spans. Each record is [frames, C, H, W]."""

    spans: list[Span]
    frames: int
    rows: int
    trajectory: int

    @property
    def name(self) -> str:
        return self.spans[0].block.name

    @property
    def size(self) -> int:
        return sum(span.block.size for span in self.spans)

    def times(self) -> np.ndarray:
        """[2, rows]: of each window's first frame and of its last."""
        times = np.concatenate([span.times for span in self.spans])
        return np.stack([times[: self.rows], times[self.frames - 1 :][: self.rows]])

    def read(self) -> Sequence[Record]:
        read = [(span.block.read(), range(span.first, span.first + len(span.times))) for span in self.spans]
        places = [(records, row) for records, rows in read for row in rows]

        def window(start: int) -> Record:
            frames = [records[row] for records, row in places[start : start + self.frames]]
            broken = [frame.content for frame in frames if isinstance(frame.content, Broken)]
            name = frames[0].name + (f" and {self.frames - 1} more" if self.frames > 1 else "")
            return Record(name, broken[0] if broken else np.stack([np.asarray(frame.content) for frame in frames]))

        return LazyRecords(self.rows, window)


def window_blocks(trajectories: list[list[Span]], frames: int) -> list[Block]:
    blocks: list[Block] = []
    for trajectory, spans in enumerate(trajectories):
        for index, span in enumerate(spans):
            needed, length = [], 0
            for following in spans[index : index + frames]:
                if length < len(span.times) + frames - 1:
                    needed.append(following)
                    length += len(following.times)
            if (rows := min(len(span.times), length - frames + 1)) > 0:
                blocks.append(WindowBlock(needed, frames, rows, trajectory))
    if not blocks:
        longest = max(sum(len(span.times) for span in spans) for spans in trajectories)
        raise UserError(f"data.frames={frames} is longer than any run of evenly spaced frames, which is {longest}.")
    return blocks


def describe_windows(trajectories: list[list[Span]], frames: int) -> str:
    total, count = sum(len(span.times) for span in chain(*trajectories)), len(trajectories)
    sample = f"window of {frames} frames" if frames > 1 else "frame"
    return f"Each {sample} is a sample, of {total:,} frames in {count:,} trajector{'y' if count == 1 else 'ies'}."


def split_in_time(blocks: list[WindowBlock], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Marks for the windows to train on, and for the last `count`. One that shares a moment with those has neither.

    Trajectories that run side by side are all cut at one moment or, if they are too short for that, laid end to end.
    """
    times = np.concatenate([block.times() for block in blocks], axis=1)
    trajectories = np.repeat([block.trajectory for block in blocks], [block.rows for block in blocks])
    ranks = np.searchsorted(np.unique(times), times)
    for starts, ends in (ranks, ranks + trajectories * (ranks.max() + 1)):
        cut = np.sort(starts)[-min(count, len(starts))]
        if 2 * (ends < cut).sum() >= len(starts) - count > 0:
            break
    return ends < cut, starts >= cut
