"""Whether images of an object, and their depths, belong to one shape."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hfgen.stylenerf.cameras import Cameras, pixel_grid

SOLID = 0.95
"""The opacity above which a pixel counts."""


class View(NamedTuple):
    images: Tensor
    """[N, C, H, H] in [0, 1]. `depth` and `opacity` have one channel."""
    depth: Tensor
    opacity: Tensor
    cameras: Cameras


class Reprojection(NamedTuple):
    """Sums over the pixels of the first view that the second sees too."""

    error: Tensor
    squared_error: Tensor
    unwarped_error: Tensor
    pixels: Tensor
    solid_pixels: Tensor


def reproject(first: View, second: View, tolerance: float) -> Reprojection:
    """Lift the first view by its depth, and look its points up in the second, where the depths agree."""
    side = first.depth.shape[2]
    origins, directions = first.cameras.rays(pixel_grid(side, first.depth.device))
    screen, depth = second.cameras.project(origins + first.depth.flatten(1)[..., None] * directions)
    grid = torch.stack([screen[..., 0], -screen[..., 1]], dim=2).unflatten(1, (side, side))
    found = F.grid_sample(torch.cat([second.depth, second.opacity, second.images], dim=1), grid, align_corners=False)
    solid = first.opacity[:, 0] > SOLID
    seen = solid & (found[:, 1] > SOLID) & ((found[:, 0] - depth.reshape(-1, side, side)).abs() < tolerance)
    warped, unwarped = found[:, 2:] - first.images, second.images - first.images
    sums = ((errors.mean(1) * seen).sum() for errors in (warped.abs(), warped.square(), unwarped.abs()))
    return Reprojection(*sums, seen.sum(), solid.sum())  # type: ignore[call-arg]


def plane_residual(view: View) -> Tensor:
    """[N]: the RMS distance of the solid pixels' points from the plane that fits them best. 0 without such pixels."""
    origins, directions = view.cameras.rays(pixel_grid(view.depth.shape[2], view.depth.device))
    points = (origins + view.depth.flatten(1)[..., None] * directions).cpu().double()
    solid = (view.opacity.flatten(1) > SOLID).cpu()[..., None]
    share = solid / solid.sum(1, keepdim=True).clamp(min=1)
    centred = points - (share * points).sum(1, keepdim=True)
    return torch.linalg.eigvalsh((share * centred).mT @ centred)[:, 0].clamp(min=0).sqrt().float()
