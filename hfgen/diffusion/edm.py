"""EDM: Karras et al. 2022, "Elucidating the Design Space of Diffusion-Based Generative Models", arXiv 2206.00364."""

from dataclasses import replace
from typing import Annotated, Literal

from diffusers import DiffusionPipeline

from hfgen.config.section import AnyCase, Probability
from hfgen.config.settings import OptimSettings, Settings
from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.diffusion.augment import LABEL_DIM, Augmentation
from hfgen.diffusion.backbones import BackboneSettings, build_backbone
from hfgen.diffusion.denoising import Denoising, NoiseSettings, SamplerSettings
from hfgen.diffusion.pipelines.edm import EDMPipeline
from hfgen.diffusion.schedulers.preconditioning import preconditioning
from hfgen.diffusion.sizing import CPU_NOISE, suggest_transformer, suggest_unet
from hfgen.errors import UserError
from hfgen.method import Batch, Loss


class EDMNoiseSettings(NoiseSettings):
    precond: Annotated[Literal["vp", "ve", "edm"], AnyCase] = "edm"
    """The preconditioning and its loss: vp, ve or edm. Only edm uses sigma_data, p_mean and p_std."""
    augment: Probability = 0.12
    """The probability of each transform of the non-leaking augmentation; 0 is off."""


class EDMSettings(Settings):
    model: BackboneSettings = BackboneSettings()
    method: EDMNoiseSettings = EDMNoiseSettings()
    sampler: SamplerSettings = SamplerSettings()
    optim: OptimSettings = OptimSettings(warmup_kimg=10_000)


class EDM(Denoising):
    name = "edm"
    schema = EDMSettings
    exports = EDMPipeline
    settings: EDMSettings

    def __init__(self, settings: EDMSettings, data: DataInfo) -> None:
        super().__init__(settings, data)
        method = settings.method
        constants = method.model_dump(include={"sigma_data", "p_mean", "p_std"}) if method.precond == "edm" else {}
        self.precond = preconditioning(method.precond, **constants)
        self.unet = build_backbone(settings.model, data, LABEL_DIM if method.augment else 0)

    def loss(self, batch: Batch) -> Loss:
        if probability := self.settings.method.augment:
            augmentation = Augmentation.draw(batch.random, probability)
            errors, _ = self.errors(replace(batch, samples=augmentation(batch.samples)), augmentation.labels)
        else:
            errors, _ = self.errors(batch)
        # The paper's rates and Adam's epsilon assume a sum over the pixels. Their mean is the figure to read.
        return errors.sum() / len(errors), {"loss": errors.mean()}

    @classmethod
    def suggest(cls, data: DataInfo, gpu_memory: int | None, processes: int = 1) -> Values:
        on_cpu = CPU_NOISE | {"model.arch": "adm", "method.augment": 0, "optim.lr": 3e-3}
        networks = suggest_unet(data, gpu_memory) | suggest_transformer(data, gpu_memory)
        return networks | ({"optim.lr": 5e-4} if gpu_memory else on_cpu)

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        inherited, precond = super().inherit(pipeline), pipeline.config.precond["name"]
        if precond == "iddpm":
            raise UserError("run.init_from names a model with iDDPM's preconditioning, which has no training loss.")
        return inherited | {"method.precond": precond}
