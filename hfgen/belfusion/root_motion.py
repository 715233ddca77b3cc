"""Root motion: where the root goes, given the poses around it.

A joint that rests on the floor stands still in the room, so the root moves by minus that joint's step in the pose. A
network learns which joint that is, and a step of its own for when none rests, as in a jump.
"""

import torch
import torch.nn.functional as F
from diffusers.configuration_utils import ConfigMixin, register_to_config
from torch import Tensor, nn

from hfgen.belfusion.bones import JOIN, takeover
from hfgen.belfusion.data.space import rotate_y
from hfgen.models.base import StrictModel

_DILATIONS = (1, 2, 4, 8)
_SETTLING = 0.1
"""Seconds in which a figure that has a footing comes back to the floor."""


class RootMotion(StrictModel, ConfigMixin):
    """Convolutions over time, which see 15 frames to either side.

    Args:
        joints: Their number, without the root.
        hips: The left and the right one, by which each frame is turned to face one way; None leaves it as it is.
    """

    @register_to_config
    def __init__(self, joints: int = 16, fps: float = 50, hips: list[int] | None = None, width: int = 64) -> None:
        super().__init__()
        self.stem = nn.Linear(7 * joints, width)
        self.blocks = nn.ModuleList(nn.Conv1d(width, width, 3, padding=step, dilation=step) for step in _DILATIONS)
        self.head = nn.Linear(width, joints + 2 + 3)
        nn.init.zeros_(self.head.weight)

    def forward(self, poses: Tensor) -> tuple[Tensor, Tensor]:
        """For each step between two of [N, frames, joints, 3]: the logits and the root's velocity under each footing.

        The footings are the root, each other joint, and none: [N, frames − 1, joints + 2], and the same by 3 in m/s.
        """
        middle, velocities = (poses[:, 1:] + poses[:, :-1]).flatten(0, 1) / 2, self.config.fps * poses.diff(dim=1)
        angles = torch.zeros_like(middle[:, 0, 0])
        if self.config.hips:
            across = middle[:, self.config.hips[0]] - middle[:, self.config.hips[1]]
            angles = torch.atan2(across[:, 2], across[:, 0])
        heights = middle[..., 1:2] - middle[..., 1:2].amin(1, keepdim=True)
        nearness = (-heights / 0.05).exp()
        features = torch.cat([2 * rotate_y(middle, angles), rotate_y(velocities.flatten(0, 1), angles), nearness], 2)
        hidden = self.stem(features.reshape(*velocities.shape[:2], -1).to(self.dtype)).transpose(1, 2)
        for block in self.blocks:
            hidden = hidden + block(F.silu(hidden))
        logits, free = self.head(F.silu(hidden).transpose(1, 2)).float().split([poses.shape[2] + 2, 3], dim=2)
        free = rotate_y(free.flatten(0, 1), -angles).view_as(free)[:, :, None]
        return logits, torch.cat([torch.zeros_like(free), -velocities, free], dim=2)

    def trajectory(self, poses: Tensor, seen: Tensor) -> Tensor:
        """The root's positions in the frames of `poses` that follow those `seen`, [N, observed frames, 3].

        The floor is level, at the lowest joint observed.
        """
        fps, known = self.config.fps, seen.shape[1]
        logits, velocities = self(poses)
        weights = logits[:, known - 1 :].softmax(2)
        steps = (weights[..., None] * velocities[:, known - 1 :]).sum(2) / fps
        last_step = seen[:, -1:] - seen[:, -2:][:, :1]
        is_moving = last_step.any(2, keepdim=True)  # poses without a root say nothing of its velocity
        steps = torch.lerp(last_step, steps, takeover(steps.shape[1], JOIN * fps, steps)[:, None]).where(
            is_moving, steps
        )
        path = seen[:, -1:] + steps.cumsum(1)

        # Errors in height would add up, so a figure with a footing settles on the floor, and none sinks into it.
        lowest = poses[..., 1].amin(2).clamp(max=0)
        floor = (seen[..., 1] + lowest[:, :known]).amin(1, keepdim=True)
        rises = steps[..., 1] + lowest[:, known - 1 :].diff(dim=1)
        kept = (-(1 - weights[..., -1]) / (_SETTLING * fps)).exp()
        clearances = [seen[:, -1, 1] + lowest[:, known - 1] - floor[:, 0]]
        for rise, share in zip(rises.T, kept.T, strict=True):
            clearances.append((share * (clearances[-1] + rise)).clamp(min=0))
        path[..., 1] = floor + torch.stack(clearances[1:], dim=1) - lowest[:, known:]
        return path
