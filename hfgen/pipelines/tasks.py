"""How a task makes a conditioning image from the image itself, and what a network is given for that and for numbers.

Training, previews, scores and calls all use this code. Images are [N, C, H, W] in [−1, 1].
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hfgen.config.conditions import Conditions
from hfgen.runtime.randomness import SampleRandom

SIGMA_DATA = 0.5
_PROJECTIONS = 4
_BOXES, _STROKES, _ALL_MASKED = 3, 4, 0.05


def shrink(images: Tensor, factor: int) -> Tensor:
    size = [side // factor for side in images.shape[2:]]
    return F.interpolate(images, size, mode="bicubic", antialias=True).clamp(-1, 1)


def enlarge(images: Tensor, factor: int) -> Tensor:
    """With `antialias`, PyTorch's bicubic filter is Pillow's."""
    return F.interpolate(images, scale_factor=factor, mode="bicubic", antialias=True).clamp(-1, 1)


def match_small(images: Tensor, small: Tensor, factor: int) -> Tensor:
    """Back-projection: correct the images so that shrinking them gives `small` again, nearly."""
    for _ in range(_PROJECTIONS):
        images = images.clamp(-1, 1)
        images = images + enlarge(small - shrink(images, factor), factor)
    return images


def luminance(images: Tensor) -> Tensor:
    """Pillow's grey."""
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:3]


def shrink_mask(mask: Tensor, size: torch.Size) -> Tensor:
    """A latent is repainted if any of its pixels is."""
    return F.max_pool2d(mask, mask.shape[2] // size[0])


def random_masks(random: SampleRandom, height: int, width: int) -> Tensor:
    """[N, 1, H, W], 1 where it is repainted: boxes, which may cover whole sides; strokes; and sometimes everything."""
    device = random.keys.device
    rows = ((torch.arange(height, device=device) + 0.5) / height)[:, None]
    columns = (torch.arange(width, device=device) + 0.5) / width

    y, x, tall, wide, chance = random.uniform(5, _BOXES, 1, 1).unbind(1)
    chance[:, 0] = 0  # there is always one box
    inside = ((rows - y).abs() < 0.1 + 0.6 * tall**2) & ((columns - x).abs() < 0.1 + 0.6 * wide**2)
    boxes = (inside & (chance < 0.3)).any(1)

    y, x, y_end, x_end, radius, chance = random.uniform(6, _STROKES, 1, 1).unbind(1)
    dy, dx = y_end - y, x_end - x
    along = (((rows - y) * dy + (columns - x) * dx) / (dy**2 + dx**2 + 1e-8)).clamp(0, 1)
    distance = torch.hypot(rows - y - along * dy, columns - x - along * dx)
    strokes = ((distance < 0.02 + 0.06 * radius) & (chance < 0.25)).any(1)
    return (boxes | strokes | (random.uniform(1, 1) < _ALL_MASKED))[:, None].float()


def degrade(conditions: Conditions, images: Tensor, random: SampleRandom) -> tuple[Tensor, Tensor | None]:
    """The image, and for inpainting the mask, from which the task is to make `images` again."""
    if conditions.task == "upscale":
        return shrink(images, conditions.upscale), None
    if conditions.task == "colorize":
        return luminance(images), None
    return images, random_masks(random, *images.shape[2:])


def network_image(
    conditions: Conditions,
    image: Tensor,
    mask: Tensor | None,
    to_latents: Callable[[Tensor], Tensor] | None,
    level: Tensor,
    normal: Callable[..., Tensor],
) -> Tensor:
    """A network's `condition_image`: any mask, the image at unit variance, and a channel of 1 − `level`.

    That channel tells a grey image from a dropped one, which is all zeros. `level`, [N], is the deviation of the noise
    that is added (arXiv 2106.15282), and `normal(*shape)` draws that noise.
    """
    if conditions.task == "upscale":
        image = enlarge(image, conditions.upscale)
    if mask is not None:
        image = image * (1 - mask)
    if to_latents is not None:
        image = to_latents(image)
    level = level.reshape(-1, 1, 1, 1)
    if conditions.noise:
        image = (image + level * normal(*image.shape[1:])) * (1 + (level / SIGMA_DATA) ** 2).rsqrt()
    masks = [] if mask is None else [shrink_mask(mask, image.shape[2:])]
    return torch.cat([*masks, image / SIGMA_DATA, (1 - level).expand_as(image[:, :1])], dim=1)


def network_numbers(conditions: Conditions, values: np.ndarray) -> Tensor:
    """A network's `numbers`: [N, K] standardised, and a 1 that tells them from dropped ones, which are all zeros."""
    standard = (values.astype(np.float64) - conditions.number_mean) / conditions.number_std
    return F.pad(torch.from_numpy(standard).float(), (0, 1), value=1)
