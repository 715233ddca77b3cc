"""Choosing what guides a sampler: the model itself without its labels, or another model."""

import warnings
from pathlib import Path
from typing import Any, TypeVar

from hfgen.errors import UserError
from hfgen.pipelines.auto import AutoPipeline
from hfgen.pipelines.image import ImagePipeline

P = TypeVar("P", bound=ImagePipeline)


def choose_guide(pipeline: P, guide: Any, scale: float, interval: Any, kind: type[P], kind_name: str) -> P:
    """`guide` is None, a pipeline or its name. It must be of the class `kind`, which users know as `kind_name`."""
    if len(interval) != 2 or not interval[0] < interval[1]:
        raise UserError(f"The guidance interval is two noise levels, the lower one first, not {interval}.")
    if guide is None:
        if scale != 1 and not pipeline.num_classes:
            raise UserError("This model is unconditional, so only another model can guide it. Give a guide.")
        if scale != 1 and not pipeline.config.guidable:
            warnings.warn("This model was trained without label dropout, so guidance may do harm.", stacklevel=4)
        return pipeline
    if scale == 1:
        raise UserError("A guide does nothing at a guidance scale of 1. Set one such as 2.")
    if isinstance(guide, str | Path):
        guide = AutoPipeline.from_pretrained(guide).to(pipeline.device)
    if not isinstance(guide, kind) or guide.latent_shape[0] != pipeline.latent_shape[0]:
        raise UserError(f"The guide must be {kind_name} with the same channels as this one.")
    if guide.num_classes not in (0, pipeline.num_classes):
        raise UserError(f"The guide has {guide.num_classes} classes; it needs none, or {pipeline.num_classes}.")
    if not pipeline.shares_space_with(guide):
        raise UserError("The guide must work in the same space: the same latents with the same scaling, or pixels.")
    return guide
