"""Joint rotations that bring a rig to predicted positions: inverse kinematics, frame by frame.

Positions leave a bone's twist open. So each joint turns as little from the clip's last frame as it can, and most
readily in the ways that it turned in the clip: a knee stays a hinge, and the thigh twists for it.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.linalg import block_diag
from scipy.spatial.transform import Rotation

from hfgen.belfusion.data.bvh import Joint, Rig
from hfgen.belfusion.data.rigs import Link, linked
from hfgen.belfusion.data.skeleton import Skeleton

_ITERATIONS = 4
_TOLERANCE = 0.004
"""The error in a position that weighs as much as a usual turn of a joint, as a share of the figure's radius."""
_LEAST_TURN, _USUAL_TURN, _TURN_IN_A_FRAME = np.radians([2, 10, 10])
_BETWEEN = 0.2
"""The weight of a point that the rig has no joint for."""


def fit_rows(rig: Rig, links: Sequence[Link], targets: np.ndarray, fps: float) -> tuple[np.ndarray, float]:
    """[N, frames, channels] at the rig's rate, which follow its last row; and how far off the joints are on average.

    `targets` are the linked joints in the rig's unit and axes, [N, frames, joints, 3] at `fps`.
    """
    solver = _Solver(rig, links)
    turns, miss = solver.solve(targets - targets[:, :, :1])
    hips = np.concatenate([np.tile(solver.places[solver.hips], (len(targets), 1, 1)), targets[:, :, 0]], axis=1)

    knots = np.arange(targets.shape[1] + 1) / fps
    times = np.arange(1, max(1, int(knots[-1] * rig.fps + 1e-6)) + 1) / rig.fps
    quaternions = Rotation.from_matrix(turns.reshape(-1, 3, 3)).as_quat().reshape(*turns.shape[:3], 4)
    agree = (quaternions[:, 1:] * quaternions[:, :-1]).sum(3, keepdims=True) >= 0
    quaternions[:, 1:] *= np.where(agree, 1, -1).cumprod(1)
    quaternions, hips = (CubicSpline(knots, values, axis=1)(times) for values in (quaternions, hips))

    rows = np.tile(rig.rows[-1], (len(targets), len(times), 1))
    _set_rotations(rows, rig, solver.free, quaternions)
    solver.set_travel(rows, hips - solver.places[solver.hips])
    return rows, miss


def rig_for(skeleton: Skeleton, observed: np.ndarray, fps: float) -> tuple[Rig, list[Link]]:
    """A rig that goes through `observed`, [frames, joints, 3], for a clip that has none. It rests in the last pose."""
    joints: list[Joint] = []
    links, pose = {}, observed[-1].astype(float)
    turning = ["zrotation", "xrotation", "yrotation"]

    def add(joint: int, parent: int) -> None:
        name, above = skeleton.names[joint], skeleton.parents[joint]
        if above > 0 and len(skeleton.children[above]) > 1:  # so that each branch can turn by itself
            joints.append(Joint(f"{name}_Base", parent, channels=turning))
            parent = len(joints) - 1
        offset, own = pose[joint] - pose[max(above, 0)], len(joints)
        is_end_site = joint in skeleton.leaves and parent >= 0 and name == f"{joints[parent].name}_End"
        channels = [] if is_end_site else turning if joint else ["xposition", "yposition", "zposition", *turning]
        joints.append(Joint("_".join(name.split()), parent, offset.tolist(), channels, is_end_site))
        links[joint] = Link(own, own)
        for child in skeleton.children[joint]:
            add(child, own)
        if joint in skeleton.leaves and not is_end_site:
            joints.append(Joint(f"{name}_End", own, (offset / 4).tolist(), is_end_site=True))

    add(0, -1)
    last = np.zeros((1, sum(len(joint.channels) for joint in joints)))
    last[0, :3] = pose[0]
    rig, ordered = Rig(joints, last, fps), [links[joint] for joint in range(len(skeleton))]
    earlier = fit_rows(rig, ordered, observed[None, -2::-1], fps)[0][0, ::-1] if len(observed) > 1 else last[:0]
    return replace(rig, rows=np.concatenate([earlier, last])), ordered


class _Solver:
    """Gauss-Newton on δ, where a joint's rotation is its last one times exp(δ). The hips' last is the frame before."""

    def __init__(self, rig: Rig, links: Sequence[Link]) -> None:
        self.rig, self.hips, skeleton = rig, links[0].end, rig.skeleton
        (self.offsets,), (self.last,) = rig.local(rig.rows[-1:])
        self.places, self.frames = self.offsets.copy(), self.last.copy()
        for joint in skeleton.order[1:]:
            parent = skeleton.parents[joint]
            self.places[joint] = self.places[parent] + self.frames[parent] @ self.offsets[joint]
            self.frames[joint] = self.frames[parent] @ self.last[joint]

        # Each point is fixed to the joint whose rotation moves it last.
        points = linked(self.places[None], links)[0, 1:]
        self.carriers = [link.end if link.share > 1 else skeleton.parents[link.end] for link in links[1:]]
        self.held = np.einsum("mji,mj->mi", self.frames[self.carriers], points - self.places[self.carriers])
        chains = [{carrier, *skeleton.above(carrier)} - set(skeleton.above(self.hips)) for carrier in self.carriers]
        self.needed = sorted(set.union(*chains))
        self.free = [joint for joint in self.needed if _axes(rig.joints[joint])]
        self.moves = np.array([[joint in chain for joint in self.free] for chain in chains])
        radius = np.linalg.norm(points - self.places[self.hips], axis=1).max()
        self.weights = np.array([_BETWEEN if link.share < 1 else 1 for link in links[1:]]) / (_TOLERANCE * radius)
        self.stiffness = block_diag(*self._stiffness())

    def _stiffness(self) -> np.ndarray:
        """For each free joint, the inverse of the second moment of δ in the clip, scaled so that all are alike."""
        rows = self.rig.rows[:: 1 + len(self.rig.rows) // 500]
        rows = np.concatenate([rows[np.isfinite(rows).all(1)], self.rig.rows[-1:]])
        turned = self.last[self.free].swapaxes(1, 2) @ self.rig.local(rows)[1][:, self.free]
        deltas = Rotation.from_matrix(turned.reshape(-1, 3, 3)).as_rotvec().reshape(len(rows), -1, 3)
        moments = np.einsum("tki,tkj->kij", deltas, deltas) / len(rows) + _LEAST_TURN**2 * np.eye(3)
        stiffness = np.linalg.inv(moments) * (np.linalg.eigvalsh(moments)[:, -1:, None] + _USUAL_TURN**2)
        for own, joint in zip(stiffness, self.free, strict=True):
            own *= joint != self.hips
            own += 1e9 * np.diag([axis not in _axes(self.rig.joints[joint]) for axis in "XYZ"])
        return stiffness

    def solve(self, targets: np.ndarray) -> tuple[np.ndarray, float]:
        """The free joints' rotations from the last ones on, [N, 1 + frames, free, 3, 3], and the mean error."""
        start = np.tile(self.last[self.free], (len(targets), 1, 1, 1))
        deltas, turns, misses = np.zeros((*start.shape[:2], 3)), [start.copy()], []
        damping = np.eye(len(self.stiffness)) / _TURN_IN_A_FRAME**2
        for target in targets[:, :, 1:].swapaxes(0, 1):
            before = deltas.copy()
            for _ in range(_ITERATIONS):
                points, jacobian = self._linearised(start, deltas)
                errors = (self.weights[:, None] * (target - points)).reshape(len(target), -1, 1)
                flat, change = (values.reshape(len(target), -1, 1) for values in (deltas, deltas - before))
                slope = jacobian.swapaxes(1, 2) @ errors - self.stiffness @ flat - damping @ change
                # A pose out of reach would make a plain step overshoot, so a larger error damps it more.
                caution = np.linalg.norm(errors, axis=1, keepdims=True) * np.eye(len(damping)) * 0.1 / _TOLERANCE
                curvature = jacobian.swapaxes(1, 2) @ jacobian + self.stiffness + damping + caution
                deltas = deltas + np.linalg.solve(curvature, slope).reshape(deltas.shape)
            misses.append(np.linalg.norm(target - points, axis=2).mean())
            turns.append(start @ _exp(deltas))
            if self.free[0] == self.hips:
                start[:, 0], deltas[:, 0] = turns[-1][:, 0], 0
        return np.stack(turns, axis=1), float(np.mean(misses))

    def _linearised(self, start: np.ndarray, deltas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points, [N, points, 3], and their weighted derivatives by δ, [N, 3·points, 3·free]."""
        count, parents = len(start), self.rig.skeleton.parents
        places, frames = np.zeros((count, *self.places.shape)), np.tile(self.last, (count, 1, 1, 1))
        frames[:, self.free] = start @ _exp(deltas)
        if self.hips:
            frames[:, self.hips] = self.frames[parents[self.hips]] @ frames[:, self.hips]
        for joint in self.needed[1:]:
            places[:, joint] = places[:, parents[joint]] + frames[:, parents[joint]] @ self.offsets[joint]
            frames[:, joint] = frames[:, parents[joint]] @ frames[:, joint]
        points = places[:, self.carriers] + (frames[:, self.carriers] @ self.held[..., None])[..., 0]
        levers = (points[:, :, None] - places[:, None, self.free]) * (self.weights[:, None] * self.moves)[..., None]
        jacobian = -_cross_matrix(levers) @ (frames[:, self.free] @ _right_jacobian(deltas))[:, None]
        return points, jacobian.swapaxes(2, 3).reshape(count, 3 * len(self.carriers), -1)

    def set_travel(self, rows: np.ndarray, travel: np.ndarray) -> None:
        """Move the hips by `travel`. A root above them takes the part along which it moved in the clip."""
        rig, skeleton = self.rig, self.rig.skeleton
        movable = [
            (joint, columns)
            for joint in (self.hips, *skeleton.above(self.hips))[::-1]
            if (columns := {"xyz".index(kind[0]): column for column, kind in _columns(rig, joint, "position")})
        ]
        for joint, columns in movable:
            frame = self.frames[skeleton.parents[joint]] if joint else np.eye(3)
            own, taken = travel @ frame, np.zeros_like(travel)
            for axis, column in columns.items():
                if joint == movable[-1][0] or np.nanmax(rig.rows[:, column]) > np.nanmin(rig.rows[:, column]):
                    rows[..., column] += own[..., axis]
                    taken[..., axis] = own[..., axis]
            travel = travel - taken @ frame.T


def _columns(rig: Rig, joint: int, kind: str) -> list[tuple[int, str]]:
    return [(column, name) for column, (own, name) in enumerate(rig.channels) if own == joint and name.endswith(kind)]


def _axes(joint: Joint) -> str:
    """Those of its rotation channels, as in ZXY; none if one is repeated."""
    axes = "".join(channel[0].upper() for channel in joint.channels if channel.endswith("rotation"))
    return axes if len(set(axes)) == len(axes) else ""


def _set_rotations(rows: np.ndarray, rig: Rig, joints: list[int], quaternions: np.ndarray) -> None:
    """Of all the Euler angles of a rotation, those nearest to the frame before, so that curves have no breaks."""
    columns = [[column for column, _ in _columns(rig, joint, "rotation")] for joint in joints]
    angles, before = np.empty((*quaternions.shape[:3], 3)), np.zeros((len(rows), len(joints), 3))
    for index, joint in enumerate(joints):
        order = "".join(dict.fromkeys(_axes(rig.joints[joint]) + "XYZ"))
        with warnings.catch_warnings(action="ignore"):  # at a gimbal lock, any of the answers is right
            found = Rotation.from_quat(quaternions[:, :, index].reshape(-1, 4)).as_euler(order, degrees=True)
        angles[:, :, index] = found.reshape(len(rows), -1, 3)
        before[:, index, : len(columns[index])] = rig.rows[-1, columns[index]]
    for own in angles.swapaxes(0, 1):
        first, second = ((choice - before + 180) % 360 - 180 for choice in (own, 180 + own * (1, -1, 1)))
        is_first = np.abs(first).sum(2, keepdims=True) <= np.abs(second).sum(2, keepdims=True)
        own[:] = before = before + np.where(is_first, first, second)
    for index, own_columns in enumerate(columns):
        rows[..., own_columns] = angles[:, :, index, : len(own_columns)]


def _exp(vectors: np.ndarray) -> np.ndarray:
    return Rotation.from_rotvec(vectors.reshape(-1, 3)).as_matrix().reshape(*vectors.shape, 3)


def _cross_matrix(vectors: np.ndarray) -> np.ndarray:
    return (vectors @ np.cross(np.eye(3)[:, None], np.eye(3)).swapaxes(1, 2).reshape(3, 9)).reshape(*vectors.shape, 3)


def _right_jacobian(vectors: np.ndarray) -> np.ndarray:
    """J, with exp(δ + d) ≈ exp(δ)·exp(J d)."""
    angle, cross = np.linalg.norm(vectors, axis=-1)[..., None, None].clip(min=1e-4), _cross_matrix(vectors)
    return np.eye(3) - (1 - np.cos(angle)) / angle**2 * cross + (angle - np.sin(angle)) / angle**3 * cross @ cross
