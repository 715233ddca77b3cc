"""BVH files: a tree of joints, then a row of channels for each frame. Any joint may have any channels, in any order."""

import re
from dataclasses import dataclass, field

import numpy as np

from hfgen.belfusion.data.skeleton import (
    Clip,
    Skeleton,
    forward_kinematics,
    nearest_axis,
    rotations_about,
    trunk_direction,
)
from hfgen.files import decode_text

_MOTION = re.compile(r"\bMOTION\s+Frames\s*:\s*(\d+)\s+Frame\s+Time\s*:\s*(\S+)", re.IGNORECASE)
_STATEMENT = re.compile(
    r"\b(?:ROOT|JOINT)[ \t]+(?P<joint>[^\r\n{]+)|(?P<site>\bEnd\s+Site)[^\r\n{]*|(?P<close>})"
    r"|\bOFFSET(?P<offset>(?:\s+[^\s}]+){3})|\bCHANNELS\s+(?P<count>\d+)(?P<channels>(?:\s+[XYZ]\w+)*)",
    re.IGNORECASE,
)
_CHUNK = 4096


@dataclass
class _Joint:
    name: str
    parent: int
    offset: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])
    channels: list[str] = field(default_factory=list)


def read_bvh(name: str, raw: bytes) -> Clip:
    """End sites become joints called `<parent>_End`. A leading T-pose is dropped."""
    text = decode_text(raw, name)
    motion = _MOTION.search(text)
    if not motion:
        raise ValueError("it is not a whole BVH file: the lines MOTION, Frames: and Frame Time: are missing")
    joints = _hierarchy(text[: motion.start()])
    skeleton = Skeleton.of([joint.parent for joint in joints], [joint.name for joint in joints])
    rows = _rows(text[motion.end() :], int(motion[1]), sum(len(joint.channels) for joint in joints))
    chunks = [_pose(skeleton, joints, rows[start : start + _CHUNK]) for start in range(0, len(rows), _CHUNK)]
    positions = np.concatenate(chunks)
    positions = positions[1:] if _starts_with_t_pose(positions, skeleton) else positions

    offsets = np.array([[joint.offset for joint in joints]])
    rest = forward_kinematics(skeleton, offsets, np.tile(np.eye(3), (1, len(joints), 1, 1)))
    at_rest, moving = (nearest_axis(trunk_direction(poses, skeleton)) for poses in (rest, positions))
    return Clip(name, positions, skeleton, _rate(_number(motion[2])), up_axis=moving if moving == at_rest else None)


def _number(text: str) -> float:
    return float(text.replace(",", "."))  # some exporters follow the locale


def _hierarchy(text: str) -> list[_Joint]:
    joints: list[_Joint] = []
    stack: list[int] = []
    for statement in _STATEMENT.finditer(text):
        if statement["joint"] and joints and not stack:
            raise ValueError(f"it holds a second skeleton, {statement['joint'].strip()}. Export one to a file")
        if statement["joint"] or (statement["site"] and stack):
            name = (statement["joint"] or f"{joints[stack[-1]].name}_End").strip()
            joints.append(_Joint(name, stack[-1] if stack else -1))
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


def _pose(skeleton: Skeleton, joints: list[_Joint], rows: np.ndarray) -> np.ndarray:
    offsets = np.tile([joint.offset for joint in joints], (len(rows), 1, 1))
    rotations = np.tile(np.eye(3), (len(rows), len(joints), 1, 1))
    channels = [(index, channel) for index, joint in enumerate(joints) for channel in joint.channels]
    for (index, channel), values in zip(channels, rows.T, strict=True):
        axis = "xyz".index(channel[0])
        if channel.endswith("position"):
            offsets[:, index, axis] = values
        elif channel.endswith("rotation"):
            rotations[:, index] = rotations[:, index] @ rotations_about(axis, values)
        elif not np.allclose(values, 1, atol=1e-3):
            raise ValueError(f"it scales the joint {joints[index].name}. Export it without scale channels")
    return forward_kinematics(skeleton, offsets, rotations)


def _starts_with_t_pose(positions: np.ndarray, skeleton: Skeleton) -> bool:
    """Whether the first frame is far from the second, compared with how the figure moves afterwards."""
    start = positions[:12] - positions[:12, :1]
    steps = np.linalg.norm(np.diff(start, axis=0), axis=2).max(axis=1)
    reach = skeleton.reach(skeleton.bone_lengths(start))
    return len(steps) > 1 and bool(steps[0] > max(4 * np.median(steps[1:]), 0.08 * reach))


def _rate(frame_time: float) -> float:
    """Files round the time between frames, as in 0.0083 for 120 a second."""
    if not 1e-4 <= frame_time <= 1:
        raise ValueError(f"its Frame Time is {frame_time:g}, but should be the seconds between two frames")
    decimals = len(f"{frame_time:.12f}".rstrip("0")) - 2
    usual = [rate for rate in (24, 30, 60, 90, 120, 240) if decimals > 2 and abs(1 / rate - frame_time) < 10**-decimals]
    return float(usual[0]) if usual else round(1 / frame_time, 3)
