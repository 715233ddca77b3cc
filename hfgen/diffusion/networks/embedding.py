"""The vector through which an EDM U-Net learns of the noise level, the class and the augmentation."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hfgen.models.classes import ClassTable


class Embedding(nn.Module):
    """Always computed in float32: under `vp` preconditioning the sinusoids' arguments reach 999."""

    frequencies: Tensor

    def __init__(
        self, features: int, width: int, num_classes: int, augment_dim: int, *, adm: bool, fourier: bool
    ) -> None:
        super().__init__()
        self.adm = adm
        half = features // 2
        if fourier:
            frequencies = 2 * math.pi * 16 * torch.randn(half)
        else:
            frequencies = 10_000 ** -(torch.arange(half) / (half if adm else half - 1))
        self.register_buffer("frequencies", frequencies)
        self.label = nn.Linear(num_classes, width if adm else features, bias=not adm) if num_classes else None
        self.class_tables = {"label.weight": ClassTable(0 if adm else 0.5)} if num_classes else {}
        self.augment = nn.Linear(augment_dim, features, bias=False) if augment_dim else None
        self.layer0 = nn.Linear(features, width)
        self.layer1 = nn.Linear(width, width)

    def forward(self, c_noise: Tensor, labels: Tensor, augment_labels: Tensor | None) -> Tensor:
        with torch.autocast(c_noise.device.type, enabled=False):
            angles = torch.outer(c_noise.float(), self.frequencies.float())
            halves = [angles.cos(), angles.sin()] if self.adm else [angles.sin(), angles.cos()]
            z = torch.cat(halves, dim=1).to(self.layer0.weight.dtype)
            if self.augment is not None and augment_labels is not None:
                z = z + self.augment(augment_labels.to(z.dtype))
            if self.label is None:
                return F.silu(self._mlp(z))
            classes, labels = self.label.in_features, labels.to(z.dtype)
            if self.adm:
                return F.silu(self._mlp(z) + self.label(labels))
            return F.silu(self._mlp(z + self.label(math.sqrt(classes) * labels)))

    def _mlp(self, z: Tensor) -> Tensor:
        return self.layer1(F.silu(self.layer0(z)))
