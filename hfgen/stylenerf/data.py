"""`builtin:objects`: toy bears' heads made of ellipsoids, each traced from one random camera."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hfgen.config.settings import DataSettings
from hfgen.data.records import LazyRecords, Record, Source
from hfgen.runtime.randomness import SampleRandom
from hfgen.stylenerf.rendering import CameraPrior, Cameras, pixel_grid

NAME, COUNT = "builtin:objects", 2000
PRIOR = CameraPrior("uniform", yaw=(-0.9, 0.9), pitch=(-0.3, 0.3))
_LIGHT = F.normalize(torch.tensor([0.7, 0.3, 0.65]), dim=0)


class Shape(NamedTuple):
    """Ellipsoids with a colour each, [K, 3], and the frequency of the stripes across the first."""

    centres: Tensor
    radii: Tensor
    colours: Tensor
    stripes: float

    def trace(self, camera: Cameras, side: int) -> tuple[Tensor, Tensor]:
        """The image, [3, side, side] in [0, 1] on grey, and the depth, which is infinite where nothing is hit."""
        origin, directions = (part[0] for part in camera.rays(pixel_grid(side)))
        start, step = (origin - self.centres) / self.radii, directions[:, None] / self.radii
        a, b, c = step.square().sum(2), (start * step).sum(2), start.square().sum(1) - 1
        depth, hit = ((-b - (b.square() - a * c).sqrt()) / a).nan_to_num(torch.inf).min(1)
        points = origin + depth[:, None] * directions
        normals = F.normalize((points - self.centres[hit]) / self.radii[hit].square(), dim=1)
        texture = 1 - 0.15 * (hit == 0) * (1 + (self.stripes * points[:, 1]).cos())
        colours = self.colours[hit] * (texture * (0.55 + 0.45 * (normals @ _LIGHT).clamp(min=0)))[:, None]
        return torch.where(depth.isinf()[:, None], 0.5, colours).T.reshape(3, side, side), depth.reshape(side, side)


def bear(index: int) -> tuple[Shape, Cameras]:
    """The true shape and camera of one image."""
    random = SampleRandom.at(0, torch.tensor([index]))
    hue, shade, wide, tall, ear, snout, stripes = random.uniform(7)[0].tolist()
    fur = colorsys.hsv_to_rgb(hue, 0.5 + 0.3 * shade, 0.9)
    wide, tall, ear, snout = 6 + 1.2 * wide, 5.6 + 0.9 * tall, 2.2 + 0.9 * ear, 2.6 + 1.2 * snout
    parts: list[tuple[Sequence[float], ...]] = [
        ((0, 0, -1), (6, wide, tall), fur),
        ((5, 0, -2.8), (snout, 3, 2.4), (1, 0.9, 0.7)),
        ((4.6 + snout, 0, -2.1), (1.1, 1.4, 1.1), (0.1, 0.05, 0.05)),
    ]
    for sign in (-1, 1):
        parts += [((0, sign * 0.78 * wide, 0.85 * tall - 0.5), (1.6, ear, ear), tuple(0.65 * part for part in fur))]
        parts += [((4.8, sign * 0.42 * wide, 0.9), (1.15, 1.15, 1.15), (0.05, 0.05, 0.1))]
    centres, radii, colours = torch.tensor(parts).unbind(1)
    return Shape(centres / 100, radii / 100, colours, 120 + 80 * stripes), PRIOR.cameras(PRIOR.modes(random.uniform(3)))


@dataclass(frozen=True)
class Bears:
    side: int

    name = NAME
    rows = COUNT
    size = 0

    def read(self) -> Sequence[Record]:
        return LazyRecords(COUNT, lambda index: Record(f"{NAME}, row {index}", self._pixels(index)))

    def _pixels(self, index: int) -> np.ndarray:
        shape, camera = bear(index)
        smooth = F.avg_pool2d(shape.trace(camera, 2 * self.side)[0], 2)
        return (255 * smooth).round().byte().permute(1, 2, 0).numpy()


def source(settings: DataSettings) -> Source:
    return Source([Bears(min(1024, max(settings.resolution or [64])))], decoded=True, generated=True)
