"""The windows of some clips: every run of frames that is long enough and has no gap.

A window's multimodal ground truth is the futures of all windows whose last observed pose is near its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from hfgen.belfusion.data.skeleton import Clip, MotionFormat
from hfgen.data.records import Broken, LazyRecords, Record
from hfgen.errors import UserError, listing


def relative(positions: np.ndarray) -> np.ndarray:
    """Poses: [..., joints, 3] relative to the root, and without it."""
    return positions[..., 1:, :] - positions[..., :1, :]


def describe_gaps(clip: Clip, frames: slice = slice(None)) -> str | None:
    assert clip.skeleton and clip.fps
    lost = np.isnan(clip.positions).any(axis=2)
    times = np.arange(len(lost))[frames][lost[frames].any(axis=1)] / clip.fps
    if not len(times):
        return None
    joints = listing(np.array(clip.skeleton.names)[lost[frames].any(axis=0)])
    return f"the joints {joints} have gaps between {times[0]:.2f} s and {times[-1]:.2f} s"


@dataclass(eq=False)
class Windows:
    """All windows as one `Block` of records. They overlap, so each is copied out only when it is read."""

    positions: np.ndarray
    """The frames of all clips, end to end."""
    starts: np.ndarray
    observed_frames: int
    future_frames: int
    labels: np.ndarray
    """Each window's class id."""
    similar: np.ndarray | None = None
    """For each window, the similar windows whose futures are appended to its record."""
    with_root: bool = False
    """Whether a record has the root's path from its start, as one more joint after the others."""

    name, size = "windows", 0

    @classmethod
    def cut(cls, clips: list[Clip], form: MotionFormat, stride: int, first: int, broken: list[Broken]) -> Self:
        starts, offset = [], 0
        for clip in clips:
            gaps = np.concatenate([[0], np.isnan(clip.positions).any(axis=(1, 2)).cumsum()])
            fitting = np.arange(first, len(gaps) - form.frames, stride)
            whole = fitting[gaps[fitting + form.frames] == gaps[fitting]]
            if not len(fitting):
                reason = f"it is too short: {len(gaps) - 1} frames at {form.fps:g} fps, of {first + form.frames} needed"
                broken.append(Broken(clip.name, reason, 0))
            elif lost := len(fitting) - len(whole):
                reason = f"{describe_gaps(clip)}, so {lost:,} of its {len(fitting):,} windows are left out"
                broken.append(Broken(clip.name, reason, 0))
            starts.append(offset + whole)
            offset += len(clip.positions)
        ids = np.unique([clip.label or "" for clip in clips], return_inverse=True)[1]
        labels = np.repeat(ids, [len(own) for own in starts])
        positions = np.concatenate([clip.positions for clip in clips])
        return cls(positions, np.concatenate(starts), form.observed_frames, form.future_frames, labels)

    def __len__(self) -> int:
        return len(self.starts)

    def observed(self, rows: np.ndarray) -> np.ndarray:
        return self._poses(rows, 0, self.observed_frames)

    def futures(self, rows: np.ndarray) -> np.ndarray:
        return self._poses(rows, self.observed_frames, self.future_frames)

    def path(self, rows: np.ndarray) -> np.ndarray:
        """The root in each frame of these windows."""
        return self.positions[self.starts[rows, None] + np.arange(self.observed_frames + self.future_frames), 0]

    def last_observed(self) -> np.ndarray:
        return relative(self.positions[self.starts + self.observed_frames - 1])

    def window(self, row: int) -> np.ndarray:
        start = self.starts[row]
        own = relative(self.positions[start : start + self.observed_frames + self.future_frames])
        if self.with_root:
            path = self.path(np.array([row]))[0, :, None]
            return np.concatenate([own, path - path[0]], axis=1)
        return own if self.similar is None else np.concatenate([own, *self.futures(self.similar[row])])

    @property
    def rows(self) -> int:
        return len(self)

    def read(self) -> Sequence[Record]:
        return LazyRecords(len(self), lambda row: Record(self.name, self.window(row)))

    def _poses(self, rows: np.ndarray, offset: int, frames: int) -> np.ndarray:
        return relative(self.positions[self.starts[rows, None] + offset + np.arange(frames)])


MAX_WINDOWS = 1_000_000
"""The work grows with the square of their number."""
_PAIRS = 2**24
"""How many distances are held at once. The sets are never all in memory, as they could fill the whole square."""


def similar_sets(poses: np.ndarray, threshold: float, rows: np.ndarray) -> Iterator[np.ndarray]:
    """For each of `poses[rows]` in turn, the indices of those strictly closer than `threshold`, its own included."""
    points = torch.from_numpy(poses).flatten(1).float()
    points = points - points.mean(0)
    squares, at_once = points.square().sum(1), max(1, _PAIRS // len(points))
    distances = torch.empty(min(at_once, len(rows)), len(points))
    for chunk in np.split(rows, range(at_once, len(rows), at_once)):
        partial_distances = torch.addmm(squares, points[chunk], points.T, alpha=-2, out=distances[: len(chunk)]).numpy()
        for row, distance in zip(chunk.tolist(), partial_distances, strict=True):
            distance[row] = -np.inf
            yield np.flatnonzero(distance < threshold**2 - float(squares[row]))


def similar_windows(poses: np.ndarray, threshold: float, count: int) -> np.ndarray:
    """[windows, count]: members spread evenly over each set, repeated where it is smaller."""
    if len(poses) > MAX_WINDOWS:
        raise UserError(
            f"data.multimodal_futures compares all pairs of windows, and takes at most {MAX_WINDOWS:,}. "
            f"There are {len(poses):,}, so raise data.stride."
        )
    table, places = np.empty((len(poses), count), np.int32), (np.arange(count) + 0.5) / count
    for row, members in zip(table, similar_sets(poses, threshold, np.arange(len(poses))), strict=True):
        row[:] = members[(places * len(members)).astype(int)]
    return table
