"""The scores of a 3-D model that catch a billboard, or a texture that sticks to the screen."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from hfgen.errors import UserError, with_article
from hfgen.evaluation.evaluator import Sampled
from hfgen.pipelines.image import ImagePipeline
from hfgen.runtime.precision import full_precision
from hfgen.runtime.randomness import numbered_generators
from hfgen.runtime.world import World
from hfgen.stylenerf.geometry import Reprojection, View, plane_residual, reproject
from hfgen.stylenerf.pipeline import StyleNeRFPipeline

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
