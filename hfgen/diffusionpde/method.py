"""EDM on physical fields: the prior of DiffusionPDE (Huang et al., arXiv 2406.17763) and of PosteriorBench."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from diffusers import DiffusionPipeline
from PIL import Image
from torch import Tensor

from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.diffusion.edm import EDM
from hfgen.diffusion.pipelines import EDMPipeline
from hfgen.diffusionpde.covariance import FieldCovariance
from hfgen.diffusionpde.data.dataset import FieldDataset, FieldInfo, open_fields
from hfgen.diffusionpde.data.settings import FieldDataSettings
from hfgen.diffusionpde.physics import EQUATIONS, NEED_A_SQUARE, SYMMETRIES
from hfgen.diffusionpde.pipeline import DiffusionPDEPipeline
from hfgen.diffusionpde.settings import DiffusionPDESettings
from hfgen.errors import UserError, did_you_mean, listing
from hfgen.method import Batch, Loss, require_kind
from hfgen.pipelines.image import names_by_id

_CALIBRATION_SAMPLES, _CALIBRATION_VALUES = 4096, 2**26
_PREVIEW_SAMPLES = 6


class DiffusionPDE(EDM):
    """A subclass may override what one of `EDM` may."""

    name = "diffusionpde"
    schema = DiffusionPDESettings
    metrics = ("loss",)
    lora_bases = ()
    next_command = "hfgen solve {} --sensors sensors.csv --noise SIGMA --out posterior.npz"
    settings: DiffusionPDESettings
    data: FieldInfo
    field_mean: Tensor
    field_unit: Tensor

    def __init__(self, settings: DiffusionPDESettings, data: FieldInfo) -> None:
        super().__init__(settings, data)
        self.symmetries = [SYMMETRIES[name] for name in _symmetries(settings, data)]
        unit = torch.tensor(settings.data.field_std) / settings.method.normalization_scale
        self.register_buffer("field_mean", torch.tensor(settings.data.field_mean)[:, None, None], persistent=False)
        self.register_buffer("field_unit", unit[:, None, None], persistent=False)
        values = math.prod(data.shape)
        self.calibration_samples = min(data.count, _CALIBRATION_SAMPLES, max(64, _CALIBRATION_VALUES // values))
        rank = min(settings.method.covariance_rank, values, self.calibration_samples // 2)
        self.covariance = FieldCovariance(list(data.shape), rank)

    def normalised(self, batch: Batch) -> Tensor:
        samples = batch.samples
        for symmetry in self.symmetries:
            samples = symmetry(samples, batch.random.uniform())
        return (samples - self.field_mean) / self.field_unit

    def loss(self, batch: Batch) -> Loss:
        """EDM's, on fields that are augmented by their symmetries and normalised."""
        return super().loss(replace(batch, samples=self.normalised(batch)))

    def calibrate(self, batches: Iterator[Batch]) -> None:
        self.covariance.fit(torch.cat([self.normalised(batch) for batch in batches])[: self.calibration_samples])

    def pipeline(self, networks: dict[str, Any]) -> DiffusionPDEPipeline:
        prior, data = super().pipeline(networks), self.settings.data
        assert data.field_mean and data.field_std
        grid = self.data.shape[1], self.data.shape[2]
        return DiffusionPDEPipeline(
            prior.unet,
            prior.scheduler,
            networks["covariance"],
            names_by_id(self.data.fields),
            data.field_mean,
            data.field_std,
            self.settings.method.normalization_scale,
            levels=self.data.levels,
            equation=data.equation,
            spacing=EQUATIONS[data.equation].spacing(self.data.stored, grid) if data.equation else None,
            precond=prior.config.precond,
            num_inference_steps=self.settings.sampler.steps,
        )

    def preview(self, pipeline: DiffusionPipeline, max_batch: int) -> Image.Image:
        from hfgen.diffusionpde.figures import draw_samples

        pipeline.set_progress_bar_config(disable=True)
        generators = pipeline.generators(_PREVIEW_SAMPLES, self.settings.run.seed)
        return draw_samples(
            pipeline(generator=generators, micro_batch=max_batch, rounded=False).samples, self.data.fields
        )

    @classmethod
    def open_data(cls, settings: FieldDataSettings) -> FieldDataset:
        return open_fields(settings)

    @classmethod
    def usable_conditions(cls, settings: Any) -> tuple[str, ...]:
        return ()

    @classmethod
    def check(cls, settings: DiffusionPDESettings, data: DataInfo, micro_batch: int) -> None:
        assert isinstance(data, FieldInfo)
        _symmetries(settings, data)

    @classmethod
    def suggest(cls, data: DataInfo, gpu_memory: int | None, processes: int = 1) -> Values:
        unused = {"method.p_mean", "model.norm_groups", *cls.schema.omitted_keys()}
        if gpu_memory:
            unused.add("model.arch")
        return {key: value for key, value in super().suggest(data, gpu_memory, processes).items() if key not in unused}

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        """The normalisation is not inherited: new data is brought to the same range by its own."""
        require_kind(pipeline, DiffusionPDEPipeline)
        prior = EDMPipeline(pipeline.unet, pipeline.scheduler, precond=pipeline.config.precond)
        return super().inherit(prior) | {"method.normalization_scale": pipeline.config.normalization_scale}


def _symmetries(settings: DiffusionPDESettings, data: FieldInfo) -> list[str]:
    """The symmetries to augment with. Without an equation, any that fit the grid are accepted unchecked."""
    wanted, equation, (_, height, width) = settings.method.symmetries, settings.data.equation, data.shape
    if equation:
        valid = list(EQUATIONS[equation].symmetries_on(data.stored, (height, width)))
    else:
        valid = [name for name in SYMMETRIES if height == width or name not in NEED_A_SQUARE]
    if wanted == ["all"] and not equation:
        raise UserError("method.symmetries=all needs data.equation. Set it, or name the symmetries that the data has.")
    if wanted == ["all"]:
        return valid
    for name in wanted:
        if name not in valid:
            strided = ", without its far edges" if data.stored != (height, width) else ""
            raise UserError(
                f"method.symmetries: {name} is not a symmetry of {equation or 'fields'} on {height}×{width}{strided}."
                f"{'' if name in SYMMETRIES else did_you_mean(name, valid)} Valid here: {listing(valid) or 'none'}."
            )
    return [name for name in valid if name in wanted]
