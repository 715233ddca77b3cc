"""A space in which the squared distance between two images says how different they look."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from hfgen.models.encoders import PIXELS, load_encoder

MAX_SIDE = 256


class Perceptual(nn.Module):
    """From images in [−1, 1] to vectors, differentiably. As in LPIPS, each position's features have length 1."""

    def __init__(self, features: str, shape: Sequence[int]) -> None:
        super().__init__()
        self.is_plain, self.reduction = features == PIXELS, max(1, min(shape[1:]) // MAX_SIDE)
        self.encoder, _ = load_encoder(features, (shape[0], *(side // self.reduction for side in shape[1:])))

    def forward(self, images: Tensor) -> Tensor:
        maps = self.encoder(F.avg_pool2d(images, self.reduction) / 2 + 0.5)
        maps = maps / math.sqrt(maps.shape[1]) if self.is_plain else F.normalize(maps, dim=1)
        return maps.flatten(1) / math.sqrt(maps[0, 0].numel())
