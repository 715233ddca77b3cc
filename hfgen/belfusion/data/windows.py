"""The windows of some clips: every run of frames that is long enough and has no gap."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from hfgen.belfusion.data.clip import Clip
from hfgen.belfusion.data.format import MotionFormat
from hfgen.data.records import Broken, LazyRecords, Record
from hfgen.errors import listing


def relative(positions: np.ndarray) -> np.ndarray:
    """Poses: [..., joints, 3] relative to the root, and without it."""
    return positions[..., 1:, :] - positions[..., :1, :]


def describe_gaps(clip: Clip, frames: slice = slice(None)) -> str | None:
    assert clip.skeleton and clip.fps
    lost = np.isnan(clip.positions).any(axis=2)
    if not len(times := np.arange(len(lost))[frames][lost[frames].any(axis=1)] / clip.fps):
        return None
    joints = listing(np.array(clip.skeleton.names)[lost[frames].any(axis=0)])
    return f"the joints {joints} have gaps between {times[0]:.2f} s and {times[-1]:.2f} s"


@dataclass(eq=False)
class Windows:
    """A block of the data layer. Windows overlap, so they are cut only when read."""

    positions: np.ndarray
    """The frames of all clips, end to end."""
    starts: np.ndarray
    observed_frames: int
    future_frames: int
    labels: np.ndarray
    """Each window's class id."""
    similar: np.ndarray | None = None
    """For each window, those whose futures follow its own frames in a record."""

    name, size = "windows", 0

    @classmethod
    def cut(cls, clips: list[Clip], form: MotionFormat, stride: int, first: int, broken: list[Broken]) -> Self:
        starts, passed = [], 0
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
            starts.append(passed + whole)
            passed += len(clip.positions)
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

    def last_observed(self) -> np.ndarray:
        return relative(self.positions[self.starts + self.observed_frames - 1])

    def window(self, row: int) -> np.ndarray:
        start = self.starts[row]
        own = relative(self.positions[start : start + self.observed_frames + self.future_frames])
        return own if self.similar is None else np.concatenate([own, *self.futures(self.similar[row])])

    @property
    def rows(self) -> int:
        return len(self)

    def read(self) -> Sequence[Record]:
        return LazyRecords(len(self), lambda row: Record(self.name, self.window(row)))

    def _poses(self, rows: np.ndarray, offset: int, frames: int) -> np.ndarray:
        return relative(self.positions[self.starts[rows, None] + offset + np.arange(frames)])
