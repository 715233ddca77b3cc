"""What EDM and EDM2 share: a denoiser trained on noisy samples, its sampler, and sizes that suit the data."""

from typing import Annotated, Any, ClassVar, Literal

from diffusers import DiffusionPipeline
from torch import Tensor

from hfgen.config.section import AnyCase, Fraction, NonNegative, Positive, PositiveCount, Section
from hfgen.config.text import Values
from hfgen.diffusion.backbones import describe_backbone, is_static
from hfgen.diffusion.pipelines.denoiser import DenoiserPipeline
from hfgen.diffusion.schedulers.preconditioning import Preconditioning
from hfgen.method import Batch, Loss, Method, Optimizer, Phase, require_kind


class NoiseSettings(Section):
    sigma_data: Positive = 0.5
    """The data's standard deviation."""
    p_mean: float = -1.2
    """The mean of ln σ in training."""
    p_std: Positive = 1.2
    """The standard deviation of ln σ in training."""
    label_dropout: Fraction = 0
    """How often a sample's class is withheld. Classifier-free guidance needs some, such as 0.1."""


class SamplerSettings(Section):
    steps: PositiveCount | None = None
    """Sampling steps, in previews and as the exported pipeline's default; by default 18 for EDM and 32 for EDM2."""
    solver: Annotated[Literal["heun", "euler"], AnyCase] = "heun"
    """heun (two network calls a step) or euler (one)."""
    s_churn: NonNegative = 0
    """The total amount of fresh noise added while sampling; 0 is deterministic."""
    s_min: NonNegative = 0
    """The lowest noise level at which it is added."""
    s_max: Positive | None = None
    """The highest noise level at which it is added."""
    s_noise: NonNegative = 1
    """A factor on the fresh noise."""


class Denoising(Method):
    """A subclass builds `unet` and `precond`, and states the `loss`."""

    averaged = ("unet",)
    exports: ClassVar[type[DenoiserPipeline]]
    precond: Preconditioning
    unet: Any

    def loss(self, batch: Batch) -> Loss:
        raise NotImplementedError

    def phases(self) -> list[Phase]:
        optimizer = Optimizer("unet", [self.unet], self.settings.optim)
        return [Phase("denoise", self.loss, [optimizer], dense=True, static=is_static(self.unet))]

    def errors(self, batch: Batch, *conditions: Tensor) -> tuple[Tensor, Tensor]:
        """λ(σ)·(D(clean + σ·noise; σ) − clean)² for each element, and each sample's σ."""
        clean, labels, random = batch.with_label_dropout(self.settings.method.label_dropout)
        sigma = self.precond.draw_sigma(random)
        noisy = clean + sigma[:, None, None, None] * random.normal(*clean.shape[1:])
        return self.precond.loss(self.unet, clean, noisy, sigma, labels, *conditions), sigma

    def pipeline(self, networks: dict[str, Any]) -> DenoiserPipeline:
        sampler = self.settings.sampler
        return self.exports.assemble(
            networks["unet"],
            self.precond,
            self.data.class_names,
            sampler.model_dump(exclude={"steps"}),
            num_inference_steps=sampler.steps,
            guidable=self.settings.method.label_dropout > 0,
        )

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        require_kind(pipeline, cls.exports)
        architecture = describe_backbone(pipeline.unet, cls.schema.sections()["model"])
        return architecture | {"method.sigma_data": pipeline.config.precond.get("sigma_data", 0.5)}
