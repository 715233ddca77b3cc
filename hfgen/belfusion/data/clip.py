"""A recording of one figure, with what its file says about it."""

from dataclasses import dataclass

import numpy as np

from hfgen.belfusion.data.skeleton import Skeleton

MAX_BYTES = 2**34
"""The most joint positions that are held in memory. That is 300 hours of 22 joints at 60 frames a second."""

AXES = {
    "y": ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    "z": ((1, 0, 0), (0, 0, 1), (0, -1, 0)),
    "x": ((0, -1, 0), (1, 0, 0), (0, 0, 1)),
    "-y": ((1, 0, 0), (0, -1, 0), (0, 0, -1)),
    "-z": ((1, 0, 0), (0, 0, -1), (0, 1, 0)),
    "-x": ((0, 1, 0), (-1, 0, 0), (0, 0, 1)),
}
"""For each up axis, the rotation that turns it into y. Models see all motion with y up."""


@dataclass(frozen=True, eq=False)
class Clip:
    name: str
    positions: np.ndarray
    """float32 [frames, joints, 3], with NaN in the gaps."""
    skeleton: Skeleton | None = None
    fps: float | None = None
    unit: float | None = None
    """In metres."""
    up_axis: str | None = None
    subject: str | None = None
    label: str | None = None
    split: str | None = None
    checksum: str | None = None
    """Of its content as the file holds it."""


def upright(up_axis: str) -> np.ndarray:
    """`positions @ upright(axis)` has y up, and its transpose turns them back."""
    return np.array(AXES[up_axis], np.float32).T


def trunk_direction(positions: np.ndarray, skeleton: Skeleton) -> np.ndarray:
    """The sum over the frames of the unit vector from the hips to the chest."""
    hips, chest = skeleton.trunk
    vectors = np.nan_to_num(positions[:, chest] - positions[:, hips])
    return (vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)).sum(0)


def nearest_axis(direction: np.ndarray) -> str:
    return max(AXES, key=lambda axis: float(np.dot(AXES[axis][1], direction)))


def forward_kinematics(skeleton: Skeleton, offsets: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    """Positions from each joint's offset [frames, joints, 3] and rotation [frames, joints, 3, 3] in its parent."""
    positions, rotations = offsets.copy(), rotations.copy()
    for joint in skeleton.order[1:]:
        parent = skeleton.parents[joint]
        positions[:, joint] = positions[:, parent] + (rotations[:, parent] @ offsets[:, joint, :, None])[..., 0]
        rotations[:, joint] = rotations[:, parent] @ rotations[:, joint]
    return positions.astype(np.float32)


def rotations_about(axis: int, degrees: np.ndarray) -> np.ndarray:
    """[frames, 3, 3], for column vectors."""
    first, second, angles = (axis + 1) % 3, (axis + 2) % 3, np.radians(degrees)
    matrices = np.zeros((len(degrees), 3, 3))
    matrices[:, axis, axis] = 1
    matrices[:, first, first] = matrices[:, second, second] = np.cos(angles)
    matrices[:, second, first], matrices[:, first, second] = np.sin(angles), -np.sin(angles)
    return matrices
