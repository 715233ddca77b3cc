"""Diffusers' own pipelines, for a method that exports one. They keep their call, and gain what hfgen's have."""

import inspect
from functools import cache
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline

from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.image import ImagePipeline


class _Unconditional(ImagePipeline):
    """For those that make images from noise alone, as `DDPMPipeline` and `DDIMPipeline` do."""

    @property
    def num_classes(self) -> int:
        return 0

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return self.unet.config.in_channels, *np.broadcast_to(self.unet.config.sample_size, 2).tolist()

    def pixels(self, labels: list[int] | None, generators: list[torch.Generator], **options: Any) -> np.ndarray:
        images = self(batch_size=len(generators), generator=generators, output_type="np", **options).images
        return (255 * images).round().astype(np.uint8)


@cache
def extended(kind: type[DiffusionPipeline]) -> type[Pipeline]:
    """`kind` as an hfgen pipeline of the same name, so that Diffusers alone can still load what it saves."""
    if issubclass(kind, Pipeline):
        return kind
    parts, arguments = (inspect.signature(method).parameters.keys() for method in (kind.__init__, kind.__call__))
    is_plain = parts == {"self", "unet", "scheduler"} and {"batch_size", "generator", "output_type"} <= arguments
    return type(kind.__name__, (_Unconditional if is_plain else Pipeline, kind), {"__module__": kind.__module__})


def extend(pipeline: DiffusionPipeline) -> Pipeline:
    pipeline.__class__ = extended(pipeline.__class__)
    return pipeline
