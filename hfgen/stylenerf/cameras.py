"""Pinhole cameras that look at the origin, with z up. The frontal one sits on +x."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hfgen.errors import UserError

MAX_PITCH = math.pi / 2 - 1e-3
"""At the poles a camera has no sideways direction."""


class Cameras(NamedTuple):
    """Each field is [N]. Yaw and pitch (the height above the equator) are in radians, and `fov` is in degrees."""

    yaw: Tensor
    pitch: Tensor
    radius: Tensor
    fov: Tensor

    def frame(self) -> tuple[Tensor, Tensor]:
        """The position, [N, 3], and the axes right, up and backwards as the rows of [N, 3, 3]."""
        yaw, pitch = self.yaw, self.pitch
        back = torch.stack([pitch.cos() * yaw.cos(), pitch.cos() * yaw.sin(), pitch.sin()], dim=1)
        right = torch.stack([-yaw.sin(), yaw.cos(), torch.zeros_like(yaw)], dim=1)
        return self.radius[:, None] * back, torch.stack([right, torch.linalg.cross(back, right), back], dim=1)

    def rays(self, screen: Tensor) -> tuple[Tensor, Tensor]:
        """The origin, [N, 1, 3], and directions through `screen`, [N or 1, P, 2]. Their length is 1 along the axis."""
        position, axes = self.frame()
        local = F.pad(screen * self._half_width(), (0, 1), value=-1)
        return position[:, None], (local[..., None] * axes[:, None]).sum(2)

    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Where points, [N, P, 3], lie on the screen, and their depths."""
        position, axes = self.frame()
        local = ((points - position[:, None])[:, :, None] * axes[:, None]).sum(3)
        return local[..., :2] / (-local[..., 2:] * self._half_width()), -local[..., 2]

    def _half_width(self) -> Tensor:
        return (self.fov.deg2rad() / 2).tan()[:, None, None]


def on_screen(rows: Tensor, columns: Tensor, side: int) -> Tensor:
    """The centres of pixels as (x, y), which run from −1 to 1, rightwards and upwards."""
    return torch.stack([(2 * columns + 1) / side - 1, 1 - (2 * rows + 1) / side], dim=-1)


def pixel_grid(side: int, device: torch.device | None = None) -> Tensor:
    """[1, side², 2], row by row."""
    index = torch.arange(side**2, device=device)[None]
    return on_screen(index // side, index % side, side)


@dataclass(frozen=True)
class CameraPrior:
    """Three intervals. Under `normal`, the half-width of the first two is one standard deviation."""

    distribution: str = "normal"
    yaw: Sequence[float] = (-0.3, 0.3)
    pitch: Sequence[float] = (-0.155, 0.155)
    radius: Sequence[float] = (1.0, 1.0)
    fov: float = 12.0
    extent: float = 0.12
    """The object lies within this distance of the origin."""

    def __post_init__(self) -> None:
        for name in ("yaw", "pitch", "radius"):
            if getattr(self, name)[0] > getattr(self, name)[1]:
                raise UserError(f"camera.{name} is an interval, so its lower end comes first")
        reach = (
            abs(sum(self.pitch) / 2) + (3 if self.distribution == "normal" else 1) * (self.pitch[1] - self.pitch[0]) / 2
        )
        if reach > math.pi / 2 + 1e-3:
            raise UserError("camera.pitch reaches past a pole. It is the height above the equator, in radians")
        if self.yaw[1] - self.yaw[0] > 2 * math.pi + 0.01:
            raise UserError("camera.yaw spans more than a full turn. It is in radians")
        if self.yaw[0] == self.yaw[1] and self.pitch[0] == self.pitch[1]:
            raise UserError("A camera that never turns cannot show a shape. Give camera.yaw or camera.pitch a width")
        if self.radius[0] <= self.extent:
            raise UserError("The camera would be inside the object. Make camera.radius larger than camera.extent")
        if not 0.1 < self.radius[0] * math.tan(math.radians(min(self.fov, 179)) / 2) / self.extent < 10:
            raise UserError("The object would be tiny in the image, or far larger. Match camera.fov to camera.extent")

    def modes(self, uniform: Tensor) -> Tensor:
        """From uniform numbers, [N, 3], to draws in which 0 and 1 are the ends of each interval."""
        angles, radius = uniform.split([2, 1], dim=1)
        if self.distribution == "normal":
            angles = 0.5 + torch.erfinv(2 * angles - 1) / math.sqrt(2)  # an Apple GPU has no ndtri
        elif self.distribution == "sphere" and self.pitch[0] < self.pitch[1]:  # uniform by area
            low, high = map(math.sin, self.pitch)
            pitch = (low + (high - low) * angles[:, 1]).asin()
            angles = torch.stack([angles[:, 0], (pitch - self.pitch[0]) / (self.pitch[1] - self.pitch[0])], dim=1)
        return torch.cat([angles, radius], dim=1)

    def cameras(self, modes: Tensor) -> Cameras:
        intervals = self.yaw, self.pitch, self.radius
        yaw, pitch, radius = (low + (high - low) * mode for (low, high), mode in zip(intervals, modes.T, strict=True))
        return Cameras(yaw, pitch.clamp(-MAX_PITCH, MAX_PITCH), radius, torch.full_like(yaw, self.fov))
