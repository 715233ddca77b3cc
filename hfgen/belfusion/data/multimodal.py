"""Multimodal ground truth: a window's possible futures are those of all windows that end their observation alike."""

from collections.abc import Iterator

import numpy as np
import torch

from hfgen.errors import UserError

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
        rests = torch.addmm(squares, points[chunk], points.T, alpha=-2, out=distances[: len(chunk)]).numpy()
        for row, rest in zip(chunk.tolist(), rests, strict=True):
            rest[row] = -np.inf
            yield np.flatnonzero(rest < threshold**2 - float(squares[row]))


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
