"""EDM's non-leaking augmentation (appendix F.2). The transform is a condition, which sampling leaves at zero."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hfgen.data.warp import rotation, warp
from hfgen.runtime.randomness import SampleRandom

LABEL_DIM = 9


class Augmentation(NamedTuple):
    """The transform of each sample of a batch. Every field is [N], and 0 where it does not apply."""

    mirror_columns: Tensor
    mirror_rows: Tensor
    zoom: Tensor
    rotation: Tensor
    stretch: Tensor
    stretch_angle: Tensor
    shift_x: Tensor
    shift_y: Tensor

    @classmethod
    def draw(cls, random: SampleRandom, probability: float) -> Self:
        """Columns are mirrored in half of all samples; each other transform applies with `probability`."""
        flips, zooms, rotates, stretches, shifts = random.chance(probability, 5).T
        column_coin, row_coin, angle_coin = random.chance(0.5, 3).T
        zoom, stretch, shift_x, shift_y = random.normal(4).T
        angle, stretch_angle = math.pi * (2 * random.uniform(2).T - 1)
        return cls(
            mirror_columns=column_coin,
            mirror_rows=flips * row_coin,
            zoom=zooms * zoom,
            rotation=rotates * angle,
            stretch=stretches * stretch,
            stretch_angle=stretches * angle_coin * stretch_angle,
            shift_x=shifts * shift_x,
            shift_y=shifts * shift_y,
        )

    @property
    def labels(self) -> Tensor:
        """[N, 9], all zero for a sample that is left as it was."""
        turn = (self.rotation.cos() - 1, self.rotation.sin())
        stretch = (self.stretch * self.stretch_angle.cos(), self.stretch * self.stretch_angle.sin())
        mirrors = (self.mirror_columns, self.mirror_rows)
        return torch.stack([*mirrors, self.zoom, *turn, *stretch, self.shift_x, self.shift_y], dim=1)

    def __call__(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        with torch.autocast(images.device.type, enabled=False):
            images = torch.where(self.mirror_columns.bool()[:, None, None, None], images.flip(3), images)
            images = torch.where(self.mirror_rows.bool()[:, None, None, None], images.flip(2), images)
            scales = 2 ** (0.2 * torch.stack([-self.zoom - self.stretch, -self.zoom + self.stretch], dim=1))
            matrix = rotation(self.rotation - self.stretch_angle) @ scales.diag_embed() @ rotation(self.stretch_angle)
            shift = torch.stack([width * self.shift_x, height * self.shift_y], dim=1) / 8
            return warp(images, matrix, -(matrix * shift[:, None]).sum(2))
