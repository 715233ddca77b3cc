"""EDM on physical fields: the prior of DiffusionPDE (Huang et al., arXiv 2406.17763) and of PosteriorBench."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
from diffusers import DiffusionPipeline
from PIL import Image
from torch import Tensor

from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.diffusion.edm import EDM
from hfgen.diffusion.pipelines import EDMPipeline
from hfgen.diffusion.sizing import suggest_transformer, suggest_unet
from hfgen.diffusionpde.covariance import FieldCovariance
from hfgen.diffusionpde.data.dataset import FieldDataset, FieldInfo, open_fields
from hfgen.diffusionpde.data.settings import FieldDataSettings
from hfgen.diffusionpde.denoiser import FieldDenoiser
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
        assert settings.data.field_mean and settings.data.field_std
        frames = settings.data.frames or 1
        self.means, self.stds = settings.data.field_mean * frames, settings.data.field_std * frames
        unit = torch.tensor(self.stds) / settings.method.normalization_scale
        self.register_buffer("field_mean", torch.tensor(self.means)[:, None, None], persistent=False)
        self.register_buffer("field_unit", unit[:, None, None], persistent=False)
        values = math.prod(data.shape)
        self.calibration_samples = min(data.count, _CALIBRATION_SAMPLES, max(64, _CALIBRATION_VALUES // values))
        rank = min(settings.method.covariance_rank, values, self.calibration_samples // 2)
        has_nodes = data.mask is not None or any(data.logged + data.by_node)
        self.covariance = FieldCovariance(list(data.shape), rank, list(data.logged) if has_nodes else None)
        if self.covariance.nodes and data.mask is not None:
            self.covariance.nodes.valid.copy_(torch.from_numpy(~data.mask))
        stated = settings.method.gaussian_skip
        self.gaussian_skip = all(data.by_node) if stated is None else stated

    @property
    def denoiser(self) -> FieldDenoiser:
        return FieldDenoiser(self.unet, self.precond, self.covariance, self.gaussian_skip)

    def loss_weight(self, sigma: Tensor) -> Tensor:
        return self.covariance.error(sigma) ** -2 if self.gaussian_skip else super().loss_weight(sigma)

    def augmented(self, batch: Batch) -> Tensor:
        samples = batch.samples
        for symmetry in self.symmetries:
            samples = symmetry(samples, batch.random.uniform())
        return samples

    def normalised(self, samples: Tensor) -> Tensor:
        if self.covariance.nodes:
            return self.settings.method.normalization_scale * self.covariance.nodes.standardise(samples)
        return (samples - self.field_mean) / self.field_unit

    def loss(self, batch: Batch) -> Loss:
        """EDM's, on fields that are augmented by their symmetries and normalised."""
        return super().loss(replace(batch, samples=self.normalised(self.augmented(batch))))

    def calibrate(self, batches: Iterator[Batch]) -> None:
        samples = torch.cat([self.augmented(batch) for batch in batches])[: self.calibration_samples]
        if self.covariance.nodes:
            self.covariance.nodes.fit(
                samples, self.data.by_node, samples.new_tensor(self.means), samples.new_tensor(self.stds)
            )
        samples = self.normalised(samples)
        self.covariance.fit(samples)

    def pipeline(self, networks: dict[str, Any]) -> DiffusionPDEPipeline:
        prior, equation, regrid = super().pipeline(networks), self.settings.data.equation, self.data.regrid
        return DiffusionPDEPipeline(
            prior.unet,
            prior.scheduler,
            networks["covariance"],
            names_by_id(self.data.fields),
            self.means,
            self.stds,
            self.settings.method.normalization_scale,
            levels=self.data.levels,
            equation=equation,
            spacing=EQUATIONS[equation].spacing(regrid.stored, regrid.strides) if equation else None,
            precond=prior.config.precond,
            num_inference_steps=self.settings.sampler.steps,
            geometry_config=asdict(self.data.geometry),
            gaussian_skip=self.gaussian_skip,
        )

    def preview(self, pipeline: DiffusionPipeline, max_batch: int) -> Image.Image:
        from hfgen.diffusionpde.figures import draw_samples

        pipeline.set_progress_bar_config(disable=True)
        generators = pipeline.generators(_PREVIEW_SAMPLES, self.settings.run.seed)
        return draw_samples(pipeline, pipeline(generator=generators, micro_batch=max_batch, rounded=False).samples)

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
        values = suggest_unet(data, gpu_memory) | suggest_transformer(data, gpu_memory) | {"optim.name": "muon"}
        values |= {"optim.lr": 5e-4} if gpu_memory else {"optim.lr": 3e-3, "model.arch": "adm"}
        return {key: value for key, value in values.items() if key not in cls.schema.omitted_keys()}

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        """The normalisation is not inherited: new data is brought to the same range by its own."""
        require_kind(pipeline, DiffusionPDEPipeline)
        prior = EDMPipeline(pipeline.unet, pipeline.scheduler, precond=pipeline.config.precond)
        return super().inherit(prior) | {
            f"method.{key}": pipeline.config[key] for key in ("normalization_scale", "gaussian_skip")
        }


def _symmetries(settings: DiffusionPDESettings, data: FieldInfo) -> list[str]:
    """The symmetries to augment with. Without an equation, any that fit the grid are accepted unchecked."""
    wanted, equation, (_, height, width) = settings.method.symmetries, settings.data.equation, data.shape
    if equation:
        valid = list(EQUATIONS[equation].symmetries_on(data.regrid.stored, data.regrid.rows, data.regrid.cols))
    else:
        valid = [name for name in SYMMETRIES if height == width or name not in NEED_A_SQUARE]
    if wanted and data.mask is not None:
        mask = torch.from_numpy(data.mask).float().expand(3, *data.shape)
        draws = torch.tensor(
            [1.5 / max(3.1, height), 1.5 / max(3.1, width), 0.4], device="cpu"
        )  # rolls by one node among them
        valid = [name for name in valid if SYMMETRIES[name](mask, draws).abs().equal(mask)]
    if wanted == ["all"] and not equation:
        raise UserError("method.symmetries=all needs data.equation. Set it, or name the symmetries that the data has.")
    if wanted == ["all"]:
        return valid
    for name in wanted:
        if name not in valid:
            strided = ", without its far edges" if data.regrid.stored != (height, width) else ""
            strided += "" if data.mask is None else ", with its mask"
            raise UserError(
                f"method.symmetries: {name} is not a symmetry of {equation or 'fields'} on {height}×{width}{strided}."
                f"{'' if name in SYMMETRIES else did_you_mean(name, valid)} Valid here: {listing(valid) or 'none'}."
            )
    return [name for name in valid if name in wanted]
