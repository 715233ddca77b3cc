"""BVH files: a tree of joints, then a row of channels for each frame. Any joint may have any channels, in any order."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from hfgen.belfusion.data.rigs import body, nearest_axis, stance
from hfgen.belfusion.data.skeleton import Clip, Skeleton, forward_kinematics, rotations_about
from hfgen.files import decode_text

_MOTION = re.compile(r"\bMOTION\s+Frames\s*:\s*(\d+)\s+Frame\s+Time\s*:\s*(\S+)", re.IGNORECASE)
_STATEMENT = re.compile(
    r"\b(?:ROOT|JOINT)[ \t]+(?P<joint>[^\r\n{]+)|(?P<site>\bEnd\s+Site)[^\r\n{]*|(?P<close>})"
    r"|\bOFFSET(?P<offset>(?:\s+[^\s}]+){3})|\bCHANNELS\s+(?P<count>\d+)(?P<channels>(?:\s+[XYZ]\w+)*)",
    re.IGNORECASE,
)
_CHUNK = 4096


@dataclass
class Joint:
    name: str
    parent: int
    offset: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])
    channels: list[str] = field(default_factory=list)
    """In lower case, as in `xrotation`."""
    is_end_site: bool = False


@dataclass(frozen=True, eq=False)
class Rig:
    """All that a BVH file holds. Its joints are in the file's order."""

    joints: list[Joint]
    rows: np.ndarray
    """[frames, channels]"""
    fps: float

    @cached_property
    def skeleton(self) -> Skeleton:
        return Skeleton.of([joint.parent for joint in self.joints], [joint.name for joint in self.joints])

    @cached_property
    def channels(self) -> list[tuple[int, str]]:
        """The joint and the channel of each column."""
        return [(index, channel) for index, joint in enumerate(self.joints) for channel in joint.channels]

    def local(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each joint's offset [frames, joints, 3] and rotation [frames, joints, 3, 3] in its parent."""
        offsets = np.tile([joint.offset for joint in self.joints], (len(rows), 1, 1))
        rotations = np.tile(np.eye(3), (len(rows), len(self.joints), 1, 1))
        for (index, channel), values in zip(self.channels, rows.T, strict=True):
            axis = "xyz".index(channel[0])
            if channel.endswith("position"):
                offsets[:, index, axis] = values
            elif channel.endswith("rotation"):
                rotations[:, index] = rotations[:, index] @ rotations_about(axis, values)
            elif not np.allclose(values, 1, atol=1e-3):
                raise ValueError(f"it scales the joint {self.joints[index].name}. Export it without scale channels")
        return offsets, rotations

    def positions(self) -> np.ndarray:
        chunks = np.split(self.rows, range(_CHUNK, len(self.rows), _CHUNK))
        return np.concatenate([forward_kinematics(self.skeleton, *self.local(rows)) for rows in chunks])


def read_bvh(name: str, raw: bytes) -> Clip:
    """End sites become joints called `<parent>_End`. A leading T-pose is dropped."""
    text = decode_text(raw, name)
    motion = _MOTION.search(text)
    if not motion:
        raise ValueError("it is not a whole BVH file: the lines MOTION, Frames: and Frame Time: are missing")
    joints = _hierarchy(text[: motion.start()])
    rows = _rows(text[motion.end() :], int(motion[1]), sum(len(joint.channels) for joint in joints))
    rig = Rig(joints, rows, _rate(motion[2]))
    skeleton, positions = rig.skeleton, rig.positions()
    if _starts_with_t_pose(positions, skeleton):
        rig, positions = replace(rig, rows=rows[1:]), positions[1:]
    return Clip(name, positions, skeleton, rig.fps, up_axis=_up_axis(rig, positions), rig=rig)


def write_bvh(rig: Rig) -> str:
    lines = ["HIERARCHY", *_joint_lines(rig, 0), "MOTION", f"Frames: {len(rig.rows)}", f"Frame Time: {1 / rig.fps:.8f}"]
    return "\n".join([*lines, *(" ".join(f"{value:.6f}" for value in row) for row in rig.rows.tolist()), ""])


def _joint_lines(rig: Rig, index: int) -> list[str]:
    joint = rig.joints[index]
    inside = ["OFFSET " + " ".join(f"{value:.6f}" for value in joint.offset)]
    if not joint.is_end_site:
        inside.append(" ".join(["CHANNELS", str(len(joint.channels)), *map(str.capitalize, joint.channels)]))
    for child in rig.skeleton.children[index]:
        inside += _joint_lines(rig, child)
    title = "End Site" if joint.is_end_site else f"{'JOINT' if index else 'ROOT'} {joint.name}"
    return [title, "{", *(f"\t{line}" for line in inside), "}"]


def _up_axis(rig: Rig, positions: np.ndarray) -> str | None:
    """That of a figure which stands upright at rest, and whose trunk points the same way as it moves."""
    skeleton, columns = rig.skeleton.select([rig.skeleton.names[joint] for joint in body(rig.skeleton)])
    offsets = np.array([[joint.offset for joint in rig.joints]])
    at_rest = forward_kinematics(rig.skeleton, offsets, np.tile(np.eye(3), (1, len(rig.joints), 1, 1)))
    rest, moving = (stance(poses[:, columns], skeleton) for poses in (at_rest, positions))
    axes = {nearest_axis(direction) for direction in (rest.trunk, rest.legs, moving.trunk)}
    return axes.pop() if len(axes) == 1 else None


def _number(text: str) -> float:
    return float(text.replace(",", "."))  # some exporters follow the locale


def _hierarchy(text: str) -> list[Joint]:
    joints: list[Joint] = []
    stack: list[int] = []
    for statement in _STATEMENT.finditer(text):
        if statement["joint"] and joints and not stack:
            raise ValueError(f"it holds a second skeleton, {statement['joint'].strip()}. Export one to a file")
        if statement["joint"] or (statement["site"] and stack):
            name = (statement["joint"] or f"{joints[stack[-1]].name}_End").strip()
            joints.append(Joint(name, stack[-1] if stack else -1, is_end_site=bool(statement["site"])))
            stack.append(len(joints) - 1)
        elif not stack:
            raise ValueError(f"its hierarchy has {statement[0].split()[0]} outside any joint")
        elif statement["close"]:
            stack.pop()
        elif statement["offset"]:
            joints[stack[-1]].offset = [_number(value) for value in statement["offset"].split()]
        else:
            channels = joints[stack[-1]].channels = statement["channels"].lower().split()
            kinds = {channel[1:] for channel in channels}
            if len(channels) != int(statement["count"]) or kinds - {"position", "rotation", "scale"}:
                raise ValueError(f"the channels of {joints[stack[-1]].name} are damaged")
    if stack or not joints:
        raise ValueError("its hierarchy is empty or lacks a closing brace")
    return joints


def _rows(text: str, frames: int, width: int) -> np.ndarray:
    values = np.array(text.replace(",", ".").split(), dtype=np.float64)
    # Exporters miscount their frames by one now and then. More than that is a file cut short.
    if not (len(values) and width) or len(values) % width or len(values) < (frames - 1) * width:
        raise ValueError(f"it should hold {frames:,} frames of {width} numbers, but has {len(values):,} numbers in all")
    return np.where(np.isfinite(values), values, np.nan).reshape(-1, width)


def _starts_with_t_pose(positions: np.ndarray, skeleton: Skeleton) -> bool:
    """Whether the first frame is far from the second, compared with how the figure moves afterwards."""
    start = positions[:12] - positions[:12, :1]
    steps = np.linalg.norm(np.diff(start, axis=0), axis=2).max(axis=1)
    reach = skeleton.reach(skeleton.bone_lengths(start))
    return len(steps) > 1 and bool(steps[0] > max(4 * np.median(steps[1:]), 0.08 * reach))


def _rate(text: str) -> float:
    """Files round or cut the time between frames, as in 0.0083 for 120 a second. 0.008 is exactly 125."""
    if not 1e-4 <= (frame_time := _number(text)) <= 1:
        raise ValueError(f"its Frame Time is {frame_time:g}, but should be the seconds between two frames")
    rate, decimals = 1 / frame_time, len(f"{frame_time:.12f}".rstrip("0")) - 2
    if decimals > 2 and abs(rate - round(rate)) > 1e-6:
        rates, lowest = [24, 30, 60, 90, 120, 240], -0.5  # 0.009 is no rounding of 1/120
        if decimals > 3:
            rates, lowest = [*rates, round(rate)], -1
        rate = next((own for own in rates if lowest < (1 / own - frame_time) * 10**decimals < 1), rate)
    return round(float(rate), 3)
