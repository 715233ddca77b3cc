"""Adaptive discriminator augmentation (Karras et al. 2020, arXiv 2006.06676).

The differentiable transforms of appendix B, and the controller that adapts their probability.
"""

import math
from collections.abc import Callable, Collection
from functools import lru_cache, reduce
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from hfgen.data.warp import rotation, warp
from hfgen.runtime.randomness import SampleRandom
from hfgen.stylegan2.layers import MeanAccumulator
from hfgen.stylegan2.settings import AUGMENT_PIPELINES, BLIT, GEOMETRY, TRANSFORMS, AdversarialSettings


class Draw(NamedTuple):
    """One transform's random numbers: [4, N] of each kind. A transform may use fewer than four."""

    applied: Tensor
    uniform: Tensor
    normal: Tensor

    def gaussian(self, std: float, count: int = 1) -> Tensor:
        """[N, count], and 0 where the transform is not applied."""
        return (self.applied[0] * std * self.normal[:count]).T

    def between(self, limit: float, count: int = 1) -> Tensor:
        return (self.applied[0] * limit * (2 * self.uniform[:count] - 1)).T

    def choice(self, options: int) -> Tensor:
        return (self.applied[0] * (options * self.uniform[0]).floor())[:, None]


class Augmentation(NamedTuple):
    """One random draw of all transforms for a batch. Calling it applies them."""

    draws: dict[str, Draw]
    noise: Tensor | None = None
    """Unit noise in the images' shape, for the transform `noise`."""

    @classmethod
    def draw(cls, random: SampleRandom, p: Tensor | float, transforms: Collection[str], shape: Collection[int]) -> Self:
        """Each transform is applied with probability p. For `rotate`, that is the chance of either of its two."""
        coins, uniform = random.uniform(2, len(TRANSFORMS), 4).permute(1, 2, 3, 0)
        normal = random.normal(len(TRANSFORMS), 4).permute(1, 2, 0)
        chances = {"rotate": 1 - (1 - p) ** 0.5}
        draws = {
            name: Draw((coins[slot] < chances.get(name, p)).float(), uniform[slot], normal[slot])
            for slot, name in enumerate(TRANSFORMS)
            if name in transforms
        }
        return cls(draws, random.normal(*shape) if "noise" in transforms else None)

    def __call__(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            images = self._transform_colour(self._transform_geometry(images.float()))
            if bands := self.draws.get("imgfilter"):
                images = _reweigh_bands(images, 2 ** (bands.applied * bands.normal).T)
            if self.noise is not None:
                images = images + self.draws["noise"].gaussian(0.1).abs()[..., None, None] * self.noise
            if cutout := self.draws.get("cutout"):
                centres = [(torch.arange(side, device=images.device) + 0.5) / side for side in images.shape[:1:-1]]
                columns, rows = ((axis - cutout.uniform[i, :, None]).abs() < 0.25 for i, axis in enumerate(centres))
                images = images * (1 - cutout.applied[0, :, None, None] * rows[:, :, None] * columns[:, None])[:, None]
            return images

    def _transform_geometry(self, images: Tensor) -> Tensor:
        """Compose the map from output to input coordinates, in the paper's order, and resample once."""
        if not self.draws.keys() & {*BLIT, *GEOMETRY}:
            return images
        matrix = torch.eye(2, device=images.device).expand(len(images), 2, 2)
        offset = images.new_zeros(len(images), 2)

        def in_pixels(fractions: Tensor) -> Tensor:
            return torch.stack([fractions[:, 0] * images.shape[3], fractions[:, 1] * images.shape[2]], dim=1)

        if draw := self.draws.get("xflip"):
            sign = 1 - 2 * draw.choice(2)
            matrix = matrix * torch.cat([sign, torch.ones_like(sign)], dim=1)[:, None]
        if draw := self.draws.get("rotate90"):
            matrix = matrix @ rotation(draw.choice(4) * math.pi / 2)
        if draw := self.draws.get("xint"):
            offset = offset - (matrix * in_pixels(draw.between(0.125, 2)).round()[:, None]).sum(2)
        if draw := self.draws.get("scale"):
            matrix = matrix * 2 ** -draw.gaussian(0.2)[:, None]
        if rotate := self.draws.get("rotate"):
            angles = rotate.applied * math.pi * (2 * rotate.uniform - 1)
            matrix = matrix @ rotation(angles[0])
        if draw := self.draws.get("aniso"):
            matrix = matrix * 2 ** torch.cat([-draw.gaussian(0.2), draw.gaussian(0.2)], dim=1)[:, None]
        if rotate:
            matrix = matrix @ rotation(angles[1])
        if draw := self.draws.get("xfrac"):
            offset = offset - (matrix * in_pixels(draw.gaussian(0.125, 2))[:, None]).sum(2)
        return warp(images, matrix, offset)

    def _transform_colour(self, images: Tensor) -> Tensor:
        v = images.flatten(2)
        if draw := self.draws.get("brightness"):
            v = v + draw.gaussian(0.2)[..., None]
        if draw := self.draws.get("contrast"):
            v = v * 2 ** draw.gaussian(0.5)[..., None]
        if draw := self.draws.get("lumaflip"):
            v = v - 2 * draw.choice(2)[..., None] * v.mean(1, keepdim=True)
        if (draw := self.draws.get("hue")) and v.shape[1] == 3:  # Rodrigues' rotation about the grey axis
            angle, grey = draw.between(math.pi)[..., None], v.mean(1, keepdim=True)
            v = grey + angle.cos() * (v - grey) + angle.sin() * (v.roll(1, 1) - v.roll(-1, 1)) / math.sqrt(3)
        if (draw := self.draws.get("saturation")) and v.shape[1] > 1:
            v = v.mean(1, keepdim=True).lerp(v, 2 ** draw.gaussian(1.0)[..., None])
        return v.reshape(images.shape)


def band_filters() -> np.ndarray:
    """[4, 43]: four octaves from the lowest up, which add up to the identity."""
    low = np.array([-1, 0, 9, 16, 9, 0, -1]) / 32
    high = np.eye(7)[3] - low

    def spread(taps: np.ndarray, step: int) -> np.ndarray:
        return np.kron(taps, np.eye(step)[0])[: 6 * step + 1]

    chains = ([low, low, low], [low, low, high], [low, high], [high])
    bands = [reduce(np.convolve, (spread(taps, 2**level) for level, taps in enumerate(chain))) for chain in chains]
    return np.stack([np.pad(band, (43 - len(band)) // 2) for band in bands])


def _reweigh_bands(images: Tensor, factors: Tensor) -> Tensor:
    """Multiply each band by its factor ([N, 4]), keeping the expected power of an image with a 1/f spectrum."""
    power = torch.where(torch.arange(4, device=images.device) == 0, 10 / 13, 1 / 13)
    gains = factors / (1 + power * (factors.square() - 1)).sqrt().prod(1, keepdim=True)
    rows, columns = (torch.tensordot(gains, _band_matrices(side, images.device), 1) for side in images.shape[2:])
    return rows[:, None] @ images @ columns[:, None].mT


@lru_cache
def _band_matrices(side: int, device: torch.device) -> Tensor:
    """[4, side, side]: each band's filter, reflecting at the edges as often as a small image needs."""
    padded = np.pad(np.eye(side), ((21, 21), (0, 0)), "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, 43, axis=0)
    return torch.tensor(np.einsum("ijt,bt->bij", windows, band_filters()), dtype=torch.float32, device=device)


ADA_INTERVAL = 4
"""Steps between two adjustments of the probability."""


class AdaptiveAugmentation(nn.Module):
    """Augments with the probability `p`, and adapts it to how much the discriminator overfits."""

    p: Tensor
    overfitting: Tensor
    """The sum, over the steps since the last adjustment, of the real images' mean sign of the logit."""

    def __init__(self, settings: AdversarialSettings, batch_size: int) -> None:
        super().__init__()
        adapts = settings.augment == "ada"
        self.transforms = AUGMENT_PIPELINES[settings.transforms] if settings.augment else ()
        self.target, self.signs = settings.ada_target, MeanAccumulator()
        self.adjustment = ADA_INTERVAL * batch_size / (1000 * settings.ada_kimg) if adapts else 0
        self.register_buffer("p", torch.tensor(0.0 if adapts else float(settings.augment)))
        self.register_buffer("overfitting", torch.zeros(()))

    def forward(self, images: Tensor, random: SampleRandom) -> Tensor:
        if not self.transforms:
            return images
        return Augmentation.draw(random, self.p, self.transforms, images.shape[1:])(images)

    def adapt(self, step: int, mean_across_processes: Callable[[Tensor], Tensor]) -> None:
        """Raise p while the mean sign of the real images' logits is above the target, and lower it otherwise."""
        self.overfitting += self.signs.pop(mean_across_processes, torch.full_like(self.p, self.target))
        if (step + 1) % ADA_INTERVAL == 0:
            self.p.add_((self.overfitting / ADA_INTERVAL - self.target).sign(), alpha=self.adjustment).clamp_(0, 1)
            self.overfitting.zero_()
