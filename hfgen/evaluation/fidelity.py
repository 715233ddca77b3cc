"""How near a model with a conditioning image comes to the true image."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hfgen.pipelines import sampling, tasks
from hfgen.pipelines.drawing import from_bytes
from hfgen.pipelines.examples import Examples
from hfgen.pipelines.image import ImagePipeline
from hfgen.runtime.randomness import derive_seed
from hfgen.runtime.world import World

DRAWS, MOST_PAIRS = 8, 500
_LEAST_ERROR = (2 / 255) ** 2 / 12
"""That of rounding to 8 bits. It keeps the mean finite when one image is met exactly."""


def psnr(images: Tensor, truth: Tensor) -> Tensor:
    """In decibels, for each of [N, C, H, W] in [−1, 1]."""
    return 10 * (4 / (images - truth).square().mean((1, 2, 3)).clamp(min=_LEAST_ERROR)).log10()


def score_pairs(
    pipeline: ImagePipeline, examples: Examples, seed: int, batch_size: int, world: World, **options: Any
) -> dict[str, float]:
    """The PSNR of one sample and of the mean of eight; for upscaling, also that of bicubic interpolation.

    A perfect sampler is 3 dB behind the posterior's mean, so the first alone would reward blur.
    """
    examples = examples.first(MOST_PAIRS)
    draw = partial(
        sampling.generate,
        pipeline,
        len(examples),
        classes=examples.classes(pipeline),
        batch_size=batch_size,
        share=(world.rank, world.size),
        inputs=partial(examples.arguments, pipeline),
        **options,
    )
    mine = []
    for batches in zip(
        *(draw(seed=derive_seed(seed, index), progress=index == 0) for index in range(DRAWS)), strict=True
    ):
        samples = torch.stack([from_bytes(torch.from_numpy(batch.images)) for batch in batches], dim=1)
        numbers = range(batches[0].start, batches[0].start + len(samples))
        truth = examples.truth(pipeline, numbers)
        found = {"psnr": psnr(samples[:, 0], truth), "psnr_mean": psnr(samples.mean(1), truth)}
        if pipeline.conditions.task == "upscale":
            small, _ = examples.images(pipeline, numbers)
            found["psnr_bicubic"] = psnr(tasks.enlarge(small, pipeline.conditions.upscale), truth)
        mine.append({name: values.sum().item() for name, values in found.items()})
    sums = [entry for share in world.gather(mine) for entry in share]
    return {name: sum(entry[name] for entry in sums) / len(examples) for name in sums[0]}
