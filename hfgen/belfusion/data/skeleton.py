"""Skeletons, clips recorded on them, and their geometry. The settings import this, so it uses no PyTorch."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from hfgen.errors import listing

MAX_JOINTS = 2048

_LEFT = re.compile(r"left|Left|LEFT|(?<![A-Za-z])[lL](?![a-z])|^l(?=[a-z])")
_RIGHT = {"left": "right", "Left": "Right", "LEFT": "RIGHT", "l": "r", "L": "R"}


def plain_name(joint: str) -> str:
    """A joint's name without case or an exporter's namespace, as in `mixamorig:Hips`."""
    return joint.rpartition(":")[2].casefold()


@dataclass(frozen=True)
class Skeleton:
    """A tree of named joints. Its errors are ValueErrors whose text is meant to follow a file's name."""

    names: tuple[str, ...]
    parents: tuple[int, ...]
    """The root's is −1."""

    @classmethod
    def of(cls, parents: Sequence[int], names: Sequence[str] | None = None) -> Self:
        count = len(parents)
        names = [f"joint{index}" for index in range(count)] if names is None else names
        if len(names) != count or not 2 <= count <= MAX_JOINTS:
            raise ValueError(f"it has {len(names)} joint names and {count} parents; each should be 2 to {MAX_JOINTS}")
        seen: Counter[str] = Counter()
        unique = []
        for name in names:
            seen[plain_name(name)] += 1
            unique.append(name if seen[plain_name(name)] == 1 else f"{name}_{seen[plain_name(name)]}")
        skeleton = cls(tuple(unique), tuple(int(parent) if 0 <= parent < count else -1 for parent in parents))
        if skeleton.parents.count(-1) != 1 or len(skeleton.order) != count:
            raise ValueError(f"the parents {listing(parents, 30)} are not a tree with one root, whose parent is -1")
        return skeleton

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def children(self) -> list[list[int]]:
        children: list[list[int]] = [[] for _ in self.parents]
        for joint, parent in enumerate(self.parents):
            if parent >= 0:
                children[parent].append(joint)
        return children

    @cached_property
    def order(self) -> list[int]:
        """The joints, the root first and none before its parent."""
        order = [self.parents.index(-1)]
        for joint in order:
            order += self.children[joint]
        return order

    @cached_property
    def leaves(self) -> list[int]:
        return [joint for joint, children in enumerate(self.children) if not children]

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {plain_name(name): index for index, name in enumerate(self.names)}

    def find(self, name: str) -> int | None:
        return self._indices.get(plain_name(name))

    def above(self, joint: int) -> list[int]:
        """From its parent up to the root."""
        above = []
        while (joint := self.parents[joint]) >= 0:
            above.append(joint)
        return above

    def below(self, joint: int) -> list[int]:
        """All that hang from it, the nearest first."""
        below = list(self.children[joint])
        for child in below:
            below += self.children[child]
        return below

    def between(self, top: int, joint: int) -> list[int]:
        """The way down from `top` to `joint`, without either."""
        above = self.above(joint)
        return above[: above.index(top)][::-1]

    def meeting_point(self, joints: Iterable[int]) -> int:
        """The lowest joint that all of these are, or hang from."""
        shared = set.intersection(*({joint, *self.above(joint)} for joint in joints))
        return max(shared, key=self.order.index)

    def select(self, names: Sequence[str]) -> tuple["Skeleton", list[int]]:
        """The skeleton of these joints, its root first, and their indices. Each hangs from the nearest one above."""
        if missing := [name for name in names if self.find(name) is None]:
            raise ValueError(f"it lacks the joints {listing(missing, 12)}; it has {listing(self.names, 12)}")
        kept = list(dict.fromkeys(self._indices[plain_name(name)] for name in names))
        above: dict[int, int] = {}
        for joint in self.order:
            parent = self.parents[joint]
            above[joint] = parent if parent < 0 or parent in kept else above[parent]
        roots = [joint for joint in kept if above[joint] < 0]
        if len(roots) > 1:
            raise ValueError(f"no chosen joint connects {listing(self.names[joint] for joint in roots)}")
        kept.sort(key=lambda joint: above[joint] >= 0)
        parents = [-1, *(kept.index(above[joint]) for joint in kept[1:])]
        return Skeleton.of(parents, [self.names[joint] for joint in kept]), kept

    def first_fork(self, joint: int) -> int:
        """The nearest joint, from `joint` on, that has several children or none."""
        while len(self.children[joint]) == 1:
            joint = self.children[joint][0]
        return joint

    @cached_property
    def trunk(self) -> tuple[int, int]:
        """The hips and the chest: the first fork, and the next one in its largest branch."""
        sizes = [1] * len(self)
        for joint in self.order[:0:-1]:
            sizes[self.parents[joint]] += sizes[joint]
        hips = self.first_fork(self.order[0])
        if not self.children[hips]:
            return self.order[0], hips
        return hips, self.first_fork(max(self.children[hips], key=sizes.__getitem__))

    @cached_property
    def sides(self) -> list[tuple[int, int]]:
        """Pairs of a left and a right joint, told from their names, those nearest to the root first."""
        indices = {name: index for index, name in enumerate(self.names)}
        twins = {joint: _LEFT.sub(lambda left: _RIGHT[left[0]], self.names[joint], count=1) for joint in self.order}
        return [(joint, indices[twin]) for joint, twin in twins.items() if indices.get(twin, joint) != joint]

    @property
    def limbs(self) -> list[tuple[int, int]]:
        """Bones as indices among the joints without the root. A ring through the root's children replaces its bones."""
        ring = self.children[0]
        across = {(min(pair), max(pair)) for pair in zip(ring, ring[1:] + ring[:1], strict=True) if len(ring) > 1}
        bones = [(parent, joint) for joint, parent in enumerate(self.parents) if parent > 0]
        return [(first - 1, second - 1) for first, second in sorted(across) + bones]

    def bone_lengths(self, positions: np.ndarray) -> np.ndarray:
        """Each joint's median distance from its parent in [frames, joints, 3], which may have gaps."""
        some = positions[:: 1 + len(positions) // 200]
        lengths = np.linalg.norm(some - some[:, np.maximum(self.parents, 0)], axis=2)
        lengths[:, self.order[0]] = 0
        return np.ma.median(np.ma.masked_invalid(lengths), axis=0).filled(0)

    def reach(self, bone_lengths: Sequence[float] | np.ndarray) -> float:
        """The length of the longest chain of bones. In a person it runs from a hand to a foot: about 2 m."""
        below, longest = [0.0] * len(self), 0.0
        for joint in self.order[:0:-1]:
            parent, way = self.parents[joint], below[joint] + float(bone_lengths[joint])
            longest, below[parent] = max(longest, below[parent] + way), max(below[parent], way)
        return longest


SKELETONS = {
    "h36m": Skeleton.of(
        [-1, 0, 1, 2, 0, 4, 5, 0, 7, 8, 9, 8, 11, 12, 8, 14, 15],
        (
            "pelvis right_hip right_knee right_ankle left_hip left_knee left_ankle torso neck nose head left_shoulder "
            "left_elbow left_wrist right_shoulder right_elbow right_wrist"
        ).split(),
    ),
    "smpl": Skeleton.of(
        [-1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19],
        (
            "pelvis left_hip right_hip spine1 left_knee right_knee spine2 left_ankle right_ankle spine3 left_foot "
            "right_foot neck left_collar right_collar head left_shoulder right_shoulder left_elbow right_elbow "
            "left_wrist right_wrist"
        ).split(),
    ),
    "cmu": Skeleton.of(
        [-1, 0, 1, 2, 3, 0, 5, 6, 7, 0, 9, 10, 11, 12, 10, 14, 15, 10, 17, 18],
        (
            "Hips LeftUpLeg LeftLeg LeftFoot LeftToeBase RightUpLeg RightLeg RightFoot RightToeBase Spine Spine1 Neck1 "
            "Head Head_End LeftArm LeftForeArm LeftHand RightArm RightForeArm RightHand"
        ).split(),
    ),
}

_H36M_KEPT = [0, 1, 2, 3, 6, 7, 8, 12, 13, 14, 15, 17, 18, 19, 25, 26, 27]


def columns_of(skeleton: Skeleton, count: int) -> list[int]:
    """Where the joints of `skeleton` lie in an array of `count` unnamed ones."""
    if skeleton == SKELETONS["h36m"] and count == 32:
        return _H36M_KEPT
    if count == len(skeleton) or (skeleton == SKELETONS["smpl"] and count > len(skeleton)):
        return list(range(len(skeleton)))
    raise ValueError(f"it has {count} joints, but the skeleton has {len(skeleton)}: {listing(skeleton.names, 12)}")


@dataclass(frozen=True)
class MotionFormat:
    """The form of the motion that a model works on. It is saved with the model."""

    joint_names: list[str]
    """The root first. Poses are relative to it and leave it out."""
    parents: list[int]
    bone_lengths: list[float]
    """In metres."""
    fps: float
    observed_frames: int
    future_frames: int
    up_axis: str = "y"
    """The up axis of the training files."""
    unit: float = 1.0
    """The unit of the training files, in metres."""
    pose_offset: list[float] | None = None
    pose_scale: list[float] | None = None

    @cached_property
    def skeleton(self) -> Skeleton:
        return Skeleton.of(self.parents, self.joint_names)

    @property
    def reach(self) -> float:
        return self.skeleton.reach(self.bone_lengths)

    @property
    def joints(self) -> int:
        """The number of joints, without the root."""
        return len(self.parents) - 1

    @property
    def frames(self) -> int:
        return self.observed_frames + self.future_frames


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
    """A recording of one figure, with what its file says about it."""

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
    """A hash of the clip as its file holds it."""
    rig: Any = None
    """The `Rig` of a BVH file, for writing one like it."""
    links: Sequence[Any] = ()
    """The `Link` of each joint to those of the file."""


def upright(up_axis: str) -> np.ndarray:
    """`positions @ upright(axis)` has y up, and its transpose turns them back."""
    return np.array(AXES[up_axis], np.float32).T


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
