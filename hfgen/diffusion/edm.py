"""EDM: Karras et al. 2022, "Elucidating the Design Space of Diffusion-Based Generative Models", arXiv 2206.00364."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import torch
from diffusers import DDIMPipeline, DDPMPipeline, DiffusionPipeline
from torch import Tensor

from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.diffusion.alignment import Aligned
from hfgen.diffusion.augment import LABEL_DIM, Augmentation
from hfgen.diffusion.denoiser import Denoiser
from hfgen.diffusion.networks import build_backbone, describe_backbone, is_static, usable_conditions
from hfgen.diffusion.pipelines import EDMPipeline, EDMPipelineBase
from hfgen.diffusion.preconditioning import EDMPrecond, Preconditioning, preconditioning
from hfgen.diffusion.settings import EDMSettings
from hfgen.diffusion.sizing import (
    suggest_noise,
    suggest_optimizer,
    suggest_sampler,
    suggest_small_adm,
    suggest_transformer,
    suggest_unet,
)
from hfgen.diffusion.stock import loading
from hfgen.diffusion.stock.pipeline import StockPipeline, check_trainable
from hfgen.diffusion.stock.schedule import DiscretePrecond
from hfgen.errors import UserError
from hfgen.method import Batch, Loss, Method, Optimizer, Phase, Progress, require_kind
from hfgen.runtime.randomness import SampleRandom


class EDMBase(Method):
    """What EDM and EDM2 share. Each builds `unet` and `precond`, and states its `loss`."""

    averaged = ("unet",)
    pipeline_class: ClassVar[type[EDMPipelineBase]]
    precond: Preconditioning
    unet: Any
    sigma_factor: Tensor

    def __init__(self, settings: Any, data: DataInfo) -> None:
        super().__init__(settings, data)
        self.register_buffer("sigma_factor", torch.ones(()), persistent=False)

    @property
    def denoiser(self) -> Denoiser:
        return Denoiser(self.unet, self.precond)

    def draw_sigma(self, random: SampleRandom) -> Tensor:
        """[N]: each sample's noise level in training (table 1)."""
        sigma = self.precond.draw_sigma(random)
        return sigma * self.sigma_factor if self.training else sigma

    def before_step(self, progress: Progress) -> None:
        if self.settings.method.p_mean_fall and isinstance(self.precond, EDMPrecond):
            tenfolds = min(4, math.log10(max(1, progress.samples / 20_000)))
            self.sigma_factor.fill_(math.exp(-self.settings.method.p_mean_fall * tenfolds))

    def loss_weight(self, sigma: Tensor) -> Tensor:
        """λ(σ), in the shape of `sigma` (table 1)."""
        return self.precond.loss_weight(sigma)

    def loss(self, batch: Batch) -> Loss:
        raise NotImplementedError

    def phases(self) -> list[Phase]:
        optimizer = Optimizer("unet", [self.unet], self.settings.optim)
        return [Phase("denoise", self.loss, [optimizer], dense=True, static=is_static(self.unet))]

    def pipeline(self, networks: dict[str, Any]) -> EDMPipelineBase:
        sampler = self.settings.sampler
        kind = StockPipeline if isinstance(self.precond, DiscretePrecond) else self.pipeline_class
        return kind.assemble(
            networks["unet"],
            self.precond,
            self.data.class_names,
            sampler.model_dump(exclude={"steps"}, exclude_none=True),
            num_inference_steps=sampler.steps,
            guidable=self.settings.method.label_dropout > 0,
        )

    @classmethod
    def usable_conditions(cls, settings: Any) -> tuple[str, ...]:
        return usable_conditions(settings.model)

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        require_kind(pipeline, cls.pipeline_class)
        architecture = describe_backbone(pipeline.unet, cls.schema.sections()["model"])
        return architecture | {"method.sigma_data": pipeline.config.precond.get("sigma_data", 0.5)}


class EDM(Aligned, EDMBase):
    """A subclass may override `draw_sigma`, `loss_weight` or the whole `loss`."""

    name = "edm"
    schema = EDMSettings
    pipeline_class = EDMPipeline
    lora_bases: ClassVar[tuple[type, ...]] = (EDMPipeline,)
    sums_over_values = True
    settings: EDMSettings

    def __init__(self, settings: EDMSettings, data: DataInfo) -> None:
        super().__init__(settings, data)
        method = settings.method
        if method.precond == "discrete":
            self.precond = DiscretePrecond.from_settings(method)
        elif method.precond in ("edm", "sample"):
            self.precond = preconditioning(
                method.precond, **method.model_dump(include={"sigma_data", "p_mean", "p_std"})
            )
        else:
            self.precond = preconditioning(method.precond)
        self.unet = build_backbone(
            settings.model, data.shape, data.num_classes, LABEL_DIM if method.augment else 0, data.conditions
        )
        self.add_alignment()

    def phases(self) -> list[Phase]:
        return [self.with_alignment(phase) for phase in super().phases()]

    def loss(self, batch: Batch) -> Loss:
        """λ(σ)·‖D(y + n; σ) − y‖² with n ~ N(0, σ²·I): equations 2 and 8, with the D of equation 7."""
        batch = self.augment(batch).with_label_dropout(self.settings.method.label_dropout)
        y, labels, random = batch
        sigma = self.draw_sigma(random).reshape(-1, 1, 1, 1)
        n = sigma * random.normal(*y.shape[1:])
        denoised = self.denoiser(y + n, sigma, labels=labels, **batch.condition)
        loss = self.loss_weight(sigma) * (denoised - y).square()
        # The paper's learning rates and Adam's epsilon assume a sum over the pixels. The log shows their mean.
        return loss.sum() / len(loss), {"loss": loss.mean()}

    def augment(self, batch: Batch) -> Batch:
        """Transform the images, and add the condition that tells the network how (appendix F.2)."""
        if not self.settings.method.augment:
            return batch
        augmentation = Augmentation.draw(batch.random, self.settings.method.augment)
        condition = {**batch.condition, "augment_labels": augmentation.labels}
        if "condition_image" not in condition:
            return replace(batch, samples=augmentation(batch.samples), condition=condition)
        both = batch.samples, condition["condition_image"]
        samples, image = augmentation(torch.cat(both, dim=1)).split([part.shape[1] for part in both], dim=1)
        return replace(batch, samples=samples, condition=condition | {"condition_image": image})

    @classmethod
    def check(cls, settings: Any, data: DataInfo, micro_batch: int) -> None:
        if settings.method.precond == "discrete":
            check_trainable(settings, data)

    @classmethod
    def unshardable(cls, settings: Any) -> str | None:
        return None

    @classmethod
    def suggest(cls, data: DataInfo, gpu_memory: int | None, processes: int = 1) -> Values:
        values = suggest_unet(data, gpu_memory) | suggest_transformer(data, gpu_memory)
        values |= suggest_optimizer(gpu_memory) | suggest_noise(data) | suggest_sampler(gpu_memory)
        values["model.arch"] = "adm"
        if gpu_memory:
            return values | {"model.norm_groups": values["model.channels"] // 4}  # equal, as Diffusers has them
        values |= suggest_small_adm(data, values) | {"model.norm_groups": 4, "method.augment": 0}
        return values | {"method.precond": "sample", "method.p_std": 1.0}

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        if isinstance(pipeline, DDPMPipeline | DDIMPipeline):  # as a method from outside the package saves them
            pipeline = loading.wrap(pipeline)
        if isinstance(pipeline, StockPipeline):
            return pipeline.fine_tuning_settings()
        inherited, precond = super().inherit(pipeline), pipeline.config.precond["name"]
        if precond == "iddpm":
            raise UserError("run.init_from names a model with iDDPM's preconditioning, which has no training loss.")
        return inherited | {"method.precond": precond}
