"""Frozen networks that gradients pass through: from images in [0, 1] to feature maps [N, C, H, W]."""

import inspect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hfgen.errors import UserError, did_you_mean
from hfgen.models import pretrained
from hfgen.runtime.randomness import SampleRandom

PIXELS, RANDOM = "pixels", "random-convnet"
MAX_SIDE = 256
"""Larger images are reduced before their perceptual distance is taken."""
NAMES = (PIXELS, RANDOM, *pretrained.ALIASES)


class Resize(nn.Module):
    """`F.interpolate` without antialiasing, as two matrix products: their gradient is fast and deterministic."""

    rows: Tensor
    columns: Tensor

    def __init__(self, height: int, width: int, side: int, mode: str) -> None:
        super().__init__()
        for name, length in (("rows", height), ("columns", width)):
            weights = F.interpolate(torch.eye(length)[None, None], (side, length), mode=mode)[0, 0]
            self.register_buffer(name, weights, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.rows @ x @ self.columns.T


class RandomConvNet(nn.Module):
    """Untrained convolutions, which halve an image until its shorter side is 4 or less. They are always the same."""

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        random = SampleRandom.at(0, torch.arange(1))
        self.layers = nn.ModuleList()
        for level in range(max(1, math.ceil(math.log2(side / 4)))):
            layer = nn.Conv2d(channels, min(16 << level, 512), 3, padding=1)
            weight = random.normal(*layer.weight.shape)[0] * math.sqrt(2 / (9 * channels))
            # After a ReLU all inputs are positive, and a filter with a large mean would be always on or always off.
            layer.weight = nn.Parameter(weight - weight.mean((1, 2, 3), keepdim=True) if level else weight)
            # Without a bias, no gradient would pass at the flat grey with which an untrained generator starts.
            layer.bias = nn.Parameter(0.02 * random.normal(layer.out_channels)[0])
            self.layers.append(layer)
            channels = layer.out_channels

    def forward(self, x: Tensor) -> Tensor:
        x = 2 * x - 1
        for layer in self.layers:
            x = F.relu(F.max_pool2d(layer(x), 2, ceil_mode=True))
        return x


class PretrainedEncoder(nn.Module):
    """The last feature map of a `transformers` vision model or, of a ViT, its final patch tokens laid out as one."""

    statistics: Tensor

    def __init__(self, name: str, height: int, width: int, side: int | None) -> None:
        super().__init__()
        is_outline = torch.get_default_device().type == "meta"  # a dry run, which needs no weights
        network, folder, *_ = pretrained.load_model(name, weights=not is_outline)
        self.network: Any = getattr(network, "vision_model", network).float()
        if getattr(self.network, "use_head", False):  # SigLIP's pooling
            self.network.use_head = False
        own_side, statistics = pretrained.preprocessing(folder)
        side, patch = side or own_side, getattr(self.network.config, "patch_size", None)
        self.grid = side // patch if patch else 0
        self.resize = Resize(height, width, side, "bicubic" if patch else "bilinear")
        self.register_buffer("statistics", torch.tensor(statistics)[:, :, None, None], persistent=False)
        self.accepted = set(inspect.signature(self.network.forward).parameters)
        self.interpolates = side != own_side and "interpolate_pos_encoding" in self.accepted

    def forward(self, x: Tensor) -> Tensor:
        mean, std = self.statistics
        options: dict[str, Any] = {"interpolate_pos_encoding": True} if self.interpolates else {}
        if "noise" in self.accepted:  # MAE sorts its patches by this, even when it masks none
            options["noise"] = torch.arange(self.grid**2, device=x.device).expand(len(x), -1)
        h = self.network(pixel_values=(pretrained.rgb(self.resize(x)) - mean) / std, **options).last_hidden_state
        if h.ndim == 4:
            return h
        return h[:, -(self.grid**2) :].unflatten(1, (self.grid, self.grid)).permute(0, 3, 1, 2)


def load_encoder(name: str, shape: tuple[int, ...], side: int | None = None) -> tuple[nn.Module, tuple[int, ...]]:
    """An encoder for images of `shape`, which it resizes to `side`, and the shape of its features."""
    channels, height, width = shape
    if "/" not in name and name not in NAMES and not Path(name).expanduser().is_dir():
        raise UserError(
            f"Unknown space {name}.{did_you_mean(name, NAMES)} Give a Hub id, a folder or one of {', '.join(NAMES)}."
        )
    with pretrained.explained(name), torch.no_grad():
        if name in (PIXELS, RANDOM):
            encoder: nn.Module = nn.Sequential(
                Resize(height, width, side, "bilinear") if side else nn.Identity(),
                RandomConvNet(channels, side or min(height, width)) if name == RANDOM else nn.Identity(),
            )
        else:
            encoder = PretrainedEncoder(name, height, width, side)
        return encoder.eval().requires_grad_(False), tuple(encoder(torch.zeros(1, *shape)).shape[1:])


class Perceptual(nn.Module):
    """From images in [−1, 1] to vectors, whose squared distance says how different two images look.

    As in LPIPS, each position's features have length 1.
    """

    def __init__(self, features: str, shape: Sequence[int]) -> None:
        super().__init__()
        self.is_plain, self.reduction = features == PIXELS, max(1, min(shape[1:]) // MAX_SIDE)
        self.encoder, _ = load_encoder(features, (shape[0], *(side // self.reduction for side in shape[1:])))

    def forward(self, images: Tensor) -> Tensor:
        maps = self.encoder(F.avg_pool2d(images, self.reduction) / 2 + 0.5)
        maps = maps / math.sqrt(maps.shape[1]) if self.is_plain else F.normalize(maps, dim=1)
        return maps.flatten(1) / math.sqrt(maps[0, 0].numel())
