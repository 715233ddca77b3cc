"""Scores of 3-D consistency. They catch a billboard, or a texture that sticks to the screen."""

import math
from collections.abc import Sequence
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
    """Unproject the first view by its depth, and compare it with the second where their depths agree."""
    side = first.depth.shape[2]
    origins, directions = first.cameras.rays(pixel_grid(side, first.depth.device))
    screen, depth = second.cameras.project(origins + first.depth.flatten(1)[..., None] * directions)
    grid = torch.stack([screen[..., 0], -screen[..., 1]], dim=2).unflatten(1, (side, side))
    looked_up = F.grid_sample(
        torch.cat([second.depth, second.opacity, second.images], dim=1), grid, align_corners=False
    )
    solid = first.opacity[:, 0] > SOLID
    seen = solid & (looked_up[:, 1] > SOLID) & ((looked_up[:, 0] - depth.reshape(-1, side, side)).abs() < tolerance)
    warped, unwarped = looked_up[:, 2:] - first.images, second.images - first.images
    sums = ((errors.mean(1) * seen).sum() for errors in (warped.abs(), warped.square(), unwarped.abs()))
    return Reprojection(*sums, seen.sum(), solid.sum())  # type: ignore[call-arg]


def plane_residual(view: View) -> Tensor:
    """[N]: the RMS distance of the solid pixels' points from the plane that fits them best. 0 without such pixels."""
    origins, directions = view.cameras.rays(pixel_grid(view.depth.shape[2], view.depth.device))
    points = (origins + view.depth.flatten(1)[..., None] * directions).cpu().double()
    solid = (view.opacity.flatten(1) > SOLID).cpu()[..., None]
    weights = solid / solid.sum(1, keepdim=True).clamp(min=1)
    centred = points - (weights * points).sum(1, keepdim=True)
    return torch.linalg.eigvalsh((weights * centred).mT @ centred)[:, 0].clamp(min=0).sqrt().float()


MAX_OBJECTS, MAX_SIDE = 256, 128
TURN = 0.3
"""The yaw between the two views that are compared, in radians."""
DEPTH_TOLERANCE = 0.02
"""As a fraction of the depth range."""


@torch.no_grad()
def scores(
    metrics: Sequence[str], pipeline: ImagePipeline, features: str, sampled: Sampled, world: World
) -> dict[str, float]:
    if not isinstance(pipeline, StyleNeRFPipeline):
        raise UserError(f"{', '.join(metrics)}: {with_article(type(pipeline).__name__)} has no shape to score.")
    rows, local = [], range(min(sampled.count, MAX_OBJECTS))[world.rank :: world.size]
    for index in tqdm(local, unit=" objects", unit_scale=world.size, disable=world.rank > 0 or None, leave=False):
        label = sampled.classes[index] if sampled.classes else None
        with full_precision(world.device):
            ws = pipeline.styles(1, label, generator=numbered_generators([index], sampled.seed))
            rows.append(_measure_object(pipeline, ws, with_gap="path_gap" in metrics))
    gap, residual, *rest = torch.tensor([row for part in world.gather(rows) for row in part]).mean(0)
    means = Reprojection(*rest)
    scores = {
        "reprojection": means.error / means.pixels,
        "reprojection_unwarped": means.unwarped_error / means.pixels,
        "reprojection_psnr": _decibels(means.squared_error / means.pixels),
        "reprojection_coverage": means.pixels / means.solid_pixels,
        "path_gap": gap.sqrt(),
        "path_gap_psnr": _decibels(gap),
        "flatness": residual / pipeline.generator.prior.extent,
    }
    return {name: float(score) for name, score in scores.items() if name.startswith(tuple(metrics))}


def _measure_object(pipeline: StyleNeRFPipeline, ws: Tensor, with_gap: bool) -> list[float]:
    """The squared NeRF-path gap, the plane residual, and the sums of a `Reprojection`."""
    network, gap = pipeline.generator, 0.0
    first, second = _view(pipeline, ws, -TURN / 2), _view(pipeline, ws, TURN / 2)
    if with_gap:
        scene, growth = pipeline.scene(ws), network.growth()
        image, traced = network(scene, growth).clamp(-1, 1), network.traced_image(scene, growth).clamp(-1, 1)
        gap = float(((image - traced) / 2).square().mean())
    sums = reproject(first, second, DEPTH_TOLERANCE * 2 * network.prior.extent)
    return [gap, float(plane_residual(first)[0]), *map(float, sums)]


def _view(pipeline: StyleNeRFPipeline, ws: Tensor, turn: float) -> View:
    yaw, side = sum(pipeline.generator.prior.yaw) / 2 + turn, min(MAX_SIDE, pipeline.image_shape[1])
    images = pipeline(ws=ws, yaw=yaw, output_type="pt").images
    images = torch.nn.functional.avg_pool2d(images, images.shape[2] // side)
    depth, opacity, _ = pipeline.geometry(ws, side, yaw=yaw)
    return View(images, depth, opacity, pipeline.scene(ws, yaw).cameras)


def _decibels(squared_error: Tensor) -> Tensor:
    return -10 * squared_error.clamp(min=1e-10).log() / math.log(10)
