"""Poses on the device: turning and mirroring them, and the form in which the networks see them."""

import math

import torch
from torch import Tensor, nn

from hfgen.belfusion.data.skeleton import MotionFormat
from hfgen.errors import UserError, listing
from hfgen.runtime.randomness import SampleRandom


def rotate_y(poses: Tensor, angles: Tensor) -> Tensor:
    """[N, ..., 3] about y, each by its angle in radians."""
    x, y, z = poses.unbind(-1)
    angles = angles.reshape(-1, *[1] * (x.ndim - 1))
    return torch.stack([angles.cos() * x + angles.sin() * z, y, angles.cos() * z - angles.sin() * x], dim=-1)


def with_root(poses: Tensor, root: Tensor) -> Tensor:
    """Positions in the room, the root first, from poses [..., joints, 3] and the root's own, [..., 3]."""
    return nn.functional.pad(poses, (0, 0, 1, 0)) + root[..., None, :]


def heading(poses: Tensor, form: MotionFormat) -> Tensor:
    """The angles that turn the hips of [N, joints, 3] until their left side lies along x."""
    left, right = form.skeleton.sides[0]
    across = poses[:, left - 1] - poses[:, right - 1]
    return torch.atan2(across[:, 2], across[:, 0])


class PoseSpace(nn.Module):
    """With `align_heading`, the networks see every window turned so that its last observed pose faces one way."""

    offset: Tensor
    scale: Tensor
    opposite: Tensor

    def __init__(self, form: MotionFormat, align_heading: bool) -> None:
        super().__init__()
        if align_heading and not form.skeleton.sides:
            raise UserError(f"model.align_heading needs joints named left and right, not {listing(form.joint_names)}.")
        self.format, self.align_heading = form, align_heading
        opposite = list(range(form.joints + 1))  # the root's path may follow the joints
        for left, right in form.skeleton.sides:
            opposite[left - 1], opposite[right - 1] = right - 1, left - 1
        for name, values in (
            ("offset", form.pose_offset or 0.0),
            ("scale", form.pose_scale or 1.0),
            ("opposite", opposite),
        ):
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def encode(self, poses: Tensor, last_observed: int) -> tuple[Tensor, Tensor | None]:
        """[N, frames, joints, 3] as [N, frames, D], and the angles that `decode` needs to undo the alignment."""
        angles = heading(poses[:, last_observed], self.format) if self.align_heading else None
        poses = poses if angles is None else rotate_y(poses, angles)
        return (poses.flatten(-2) - self.offset) / self.scale, angles

    def decode(self, flat: Tensor, angles: Tensor | None = None) -> Tensor:
        poses = (flat * self.scale + self.offset).unflatten(-1, (-1, 3))
        return poses if angles is None else rotate_y(poses, -angles)

    def augment(self, poses: Tensor, random: SampleRandom, mirror: bool, swap_sides: bool, rotate: bool) -> Tensor:
        """One draw for each window: either horizontal coordinate may be negated, and then the whole is turned."""
        if mirror:
            x, z = (1 - 2 * random.chance(0.5, 2, 1, 1)).unbind(1)
            poses = poses * torch.stack([x, torch.ones_like(x), z], dim=-1)
            if swap_sides:
                poses = torch.where((x * z < 0)[..., None], poses[:, :, self.opposite[: poses.shape[2]]], poses)
        return rotate_y(poses, (360 * random.uniform()).floor() * (math.pi / 180)) if rotate else poses
