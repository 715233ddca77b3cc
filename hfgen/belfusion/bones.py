"""From what the networks predict to motion that a body can make: it starts without a jump, and bones stay whole.

Poses are [N, frames, joints, 3], relative to the root and without it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hfgen.belfusion.data.skeleton import Skeleton

JOIN = 0.35
"""The seconds over which a future takes over from the motion before it."""


def takeover(frames: int, length: float, like: Tensor) -> Tensor:
    """A future's share in each of its frames, which rises smoothly from 0 to 1 in `length` frames."""
    time = (torch.arange(1, frames + 1).to(like) / length).clamp(max=1)
    return time**2 * (3 - 2 * time)


def bones(poses: Tensor, skeleton: Skeleton) -> Tensor:
    """Each joint, relative to its parent."""
    return poses - F.pad(poses, (0, 0, 1, 0))[..., list(skeleton.parents[1:]), :]


def joined(past: Tensor, future: Tensor, fps: float) -> Tensor:
    """`future`, faded in over `past` as it would go on at its last velocity."""
    last, step = past[:, -1:], past[:, -1:] - past[:, -2:][:, :1]
    share = takeover(future.shape[1], JOIN * fps, future)[:, None, None]
    return torch.lerp(last + step * (1 - share).cumsum(0), future, share)


def rigid(poses: Tensor, last: Tensor, skeleton: Skeleton) -> Tensor:
    """Each bone keeps its direction, and takes its length in `last`, [N, 1, joints, 3]. The pelvis turns as one."""
    vectors, rest = bones(poses, skeleton), bones(last, skeleton)
    whole = rest.norm(dim=-1, keepdim=True) * F.normalize(vectors, dim=-1)
    if len(pelvis := [joint - 1 for joint in skeleton.children[0]]) > 2:
        whole[:, :, pelvis] = _turned_towards(rest[:, :, pelvis].cpu(), vectors[:, :, pelvis].cpu()).to(whole)
    joints = {0: torch.zeros_like(whole[:, :, 0])}
    for joint in skeleton.order[1:]:
        joints[joint] = joints[skeleton.parents[joint]] + whole[:, :, joint - 1]
    return torch.stack([joints[joint] for joint in range(1, len(skeleton))], dim=2)


def _turned_towards(points: Tensor, targets: Tensor) -> Tensor:
    """`points` under the rotation that brings them nearest to `targets` (Kabsch)."""
    points, targets = points.double(), targets.double().nan_to_num(0, 0, 0)
    left, _, right = torch.linalg.svd(points.mT @ targets)
    left[..., 2] *= torch.linalg.det(left @ right)[..., None]
    return points @ left @ right
