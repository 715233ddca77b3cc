"""Scores of 3-D consistency. They catch a billboard, or a texture that sticks to the screen."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from hfgen.errors import UserError, with_article
from hfgen.evaluation.evaluator import Sampled
from hfgen.pipelines.image import ImagePipeline
from hfgen.runtime.precision import full_precision
from hfgen.runtime.randomness import numbered_generators
from hfgen.runtime.world import World
from hfgen.stylenerf.pipeline import StyleNeRFPipeline
from hfgen.stylenerf.rendering import Cameras, pixel_grid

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


IDENTITIES, TURN, MAX_SIDE = 256, 0.3, 128
DEPTH_TOLERANCE = 0.02
"""As a share of the depth range."""


def scores(
    metrics: Sequence[str], pipeline: ImagePipeline, features: str, sampled: Sampled, world: World
) -> dict[str, float]:
    with full_precision(world.device):
        return shape_scores(metrics, pipeline, sampled.classes, sampled.count, sampled.seed, world)


@torch.no_grad()
def shape_scores(
    metrics: Collection[str], pipeline: ImagePipeline, classes: Sequence[int], count: int, seed: int, world: World
) -> dict[str, float]:
    if not isinstance(pipeline, StyleNeRFPipeline):
        raise UserError(f"{', '.join(metrics)}: {with_article(type(pipeline).__name__)} has no shape to score.")
    network, extent, found = pipeline.generator, pipeline.generator.prior.extent, []
    mine = range(min(count, IDENTITIES))[world.rank :: world.size]
    for index in tqdm(mine, unit=" objects", unit_scale=world.size, disable=world.rank > 0 or None, leave=False):
        ws = pipeline.styles(1, classes[index] if classes else None, generator=numbered_generators([index], seed))
        first, second = (_view(pipeline, ws, side * TURN / 2) for side in (-1, 1))
        gap = torch.zeros(())
        if "path_gap" in metrics:
            scene, growth = pipeline.scene(ws), network.growth()
            gap = (
                ((network(scene, growth).clamp(-1, 1) - network.traced_image(scene, growth).clamp(-1, 1)) / 2)
                .square()
                .mean()
            )
        found.append(
            [*map(float, (gap, plane_residual(first)[0], *reproject(first, second, DEPTH_TOLERANCE * 2 * extent)))]
        )
    gap, residual, *rest = torch.tensor([row for share in world.gather(found) for row in share]).mean(0)
    means = Reprojection(*rest)
    scores = {
        "reprojection": means.error / means.pixels,
        "reprojection_unwarped": means.unwarped_error / means.pixels,
        "reprojection_psnr": _decibels(means.squared_error / means.pixels),
        "reprojection_coverage": means.pixels / means.solid_pixels,
        "path_gap": gap.sqrt(),
        "path_gap_psnr": _decibels(gap),
        "flatness": residual / extent,
    }
    return {name: float(score) for name, score in scores.items() if name.startswith(tuple(metrics))}


def _view(pipeline: StyleNeRFPipeline, ws: Tensor, turn: float) -> View:
    yaw, side = sum(pipeline.generator.prior.yaw) / 2 + turn, min(MAX_SIDE, pipeline.image_shape[1])
    images = pipeline(ws=ws, yaw=yaw, output_type="pt").images
    images = torch.nn.functional.avg_pool2d(images, images.shape[2] // side)
    depth, opacity, _ = pipeline.geometry(ws, side, yaw=yaw)
    return View(images, depth, opacity, pipeline.scene(ws, yaw).cameras)


def _decibels(squared_error: Tensor) -> Tensor:
    return -10 * squared_error.clamp(min=1e-10).log() / math.log(10)
