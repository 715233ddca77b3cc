"""Perceptual path length (Karras et al. 2019, arXiv 1812.04948): how far an image moves for a small step in z or w."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from hfgen.errors import UserError, with_article
from hfgen.evaluation.evaluator import Sampled
from hfgen.models.encoders import Perceptual
from hfgen.pipelines.image import ImagePipeline
from hfgen.runtime.precision import full_precision
from hfgen.runtime.randomness import SampleRandom, derive_seed
from hfgen.runtime.world import World
from hfgen.stylegan2.pipeline import StyleGAN2Pipeline

EPSILON = 1e-4


def scores(
    metrics: Sequence[str], pipeline: ImagePipeline, features: str, sampled: Sampled, world: World
) -> dict[str, float]:
    return {metric: path_length(metric, pipeline, features, *sampled, world) for metric in metrics}


def path_length(
    metric: str,
    pipeline: ImagePipeline,
    features: str,
    classes: Sequence[int],
    count: int,
    seed: int,
    batch_size: int,
    world: World,
) -> float:
    """`ppl` is taken at the ends of paths in W. The others name their space and position, and crop to a face."""
    if not isinstance(pipeline, StyleGAN2Pipeline):
        raise UserError(
            f"{metric} is a score of StyleGAN2 models, and this is {with_article(type(pipeline).__name__)}."
        )
    if features in ("inception", "custom"):
        raise UserError(f"{metric} cannot be taken in {features} features. Use pixels or a transformers vision model.")
    channels, side, _ = pipeline.image_shape
    window = (slice(None), slice(None))
    if metric != "ppl":
        window = (slice(3 * side // 8, 7 * side // 8), slice(side // 4, 3 * side // 4))
    perceptual = Perceptual(features, (channels, *torch.empty(side, side)[window].shape)).to(world.device)
    network = in_float32(pipeline.generator)
    starts, results = range(0, count, batch_size)[world.rank :: world.size], []
    for start in tqdm(
        starts, unit=" paths", unit_scale=batch_size * world.size, disable=world.rank > 0 or None, leave=False
    ):
        indices = torch.arange(start, min(count, start + batch_size), device=world.device)
        random, pool = SampleRandom.at(derive_seed(seed, "paths"), indices), pipeline.generator.labels
        labels = pipeline.label_rows([classes[index] for index in indices.tolist()]) if classes else None
        labels = labels if pool is None else pool[indices % len(pool)]
        with torch.no_grad(), full_precision(world.device):
            results.append(
                _squared_speeds(metric, network, lambda x: perceptual(x[:, :, *window]), labels, random).cpu()
            )
    speeds = torch.cat([part for parts in world.gather(results) for part in parts]).double()
    low, high = speeds.quantile(0.01, interpolation="lower"), speeds.quantile(0.99, interpolation="higher")
    return float(speeds[(low <= speeds) & (speeds <= high)].mean())


def in_float32(network: Any) -> Any:
    """A step of `EPSILON` is lost in the rounding of a network that was loaded in half precision."""
    if all(parameter.dtype == torch.float32 for parameter in network.parameters()):
        return network
    copy = type(network).from_config(network.config).to(network.device).eval()
    copy.load_state_dict(network.state_dict())
    return copy


def _squared_speeds(
    metric: str,
    network: Any,
    perceptual: Callable[[Tensor], Tensor],
    labels: Tensor | None,
    random: SampleRandom,
) -> Tensor:
    first, second = random.normal(2, network.config.z_dim).unbind(1)
    t = random.uniform(1)
    if not metric.endswith("full"):
        t = torch.zeros_like(t)
    noise = random.normal(network.noise_size) if network.noise_size else None

    def at(t: Tensor) -> Tensor:
        if metric.startswith("ppl_z"):
            return perceptual(network(network.styles(slerp(first, second, t), labels), noise))
        return perceptual(
            network(network.styles(first, labels).lerp(network.styles(second, labels), t[:, None]), noise)
        )

    return (at(t + EPSILON) - at(t)).square().sum(1) / EPSILON**2


def slerp(a: Tensor, b: Tensor, t: Tensor) -> Tensor:
    """The point a fraction t of the way along the unit sphere from the direction of a to that of b."""
    a, b = F.normalize(a), F.normalize(b)
    cosine = (a * b).sum(1, keepdim=True)
    angle = t * cosine.clamp(-1, 1).acos()
    return a * angle.cos() + F.normalize(b - cosine * a) * angle.sin()
