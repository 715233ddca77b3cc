"""What EDM and EDM2 share: a denoiser trained on noisy samples, its sampler, and sizes that suit the data."""

import math
from typing import Annotated, Any, ClassVar, Literal

from diffusers import DiffusionPipeline
from torch import Tensor

from hfgen.config.section import AnyCase, Fraction, NonNegative, Positive, PositiveCount, Section
from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.errors import UserError
from hfgen.methods.backbones import describe_backbone, is_static
from hfgen.methods.base import Batch, Loss, Method, Optimizer, Phase
from hfgen.pipelines.denoiser import DenoiserPipeline
from hfgen.randomness import SampleRandom
from hfgen.schedulers.preconditioning import Preconditioning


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

    def errors(
        self, clean: Tensor, labels: Tensor | None, random: SampleRandom, *conditions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """λ(σ)·(D(clean + σ·noise; σ) − clean)² for each element, and each sample's σ."""
        if labels is not None and self.settings.method.label_dropout:
            labels = labels * random.chance(1 - self.settings.method.label_dropout, 1)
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
    def suggest(cls, data: DataInfo, gpu_memory: int | None, processes: int = 1) -> Values:
        side, pixels = min(data.shape[1:]), math.prod(data.shape[1:])
        levels = 1 + max(0, math.ceil(math.log2(side / 8)))  # halve until the shorter side is 8 or less
        shared = {
            "model.channel_mult": [1] * (levels - 4) + [1, 2, 2, 2][:levels],
            "method.label_dropout": 0.1 if data.num_classes else 0,
            "optim.warmup": 0.03,
            "optim.schedule": "cosine",
        }
        if gpu_memory is None:
            batch_size = 16 if pixels <= 48**2 else 8
            return shared | {
                "model.channels": 16,
                "model.num_blocks": 1,
                "model.attn_resolutions": [],
                "model.embed_mult": 8,
                "model.dropout": 0,
                "method.p_mean": -0.1,
                "optim.betas": [0.9, 0.99],
                "train.batch_size": batch_size,
                "train.micro_batch": min(batch_size, max(1, 2**18 // pixels)),
                "train.minutes": 10,
            }
        batch_size = 128 if pixels <= 64**2 else 32
        return shared | {
            "model.channels": 128 if data.count >= 10_000 else 64,
            "model.num_blocks": 2,
            "model.attn_resolutions": [side >> level for level in range(levels) if 8 < side >> level <= 16],
            "model.dropout": 0.1,
            "train.batch_size": batch_size,
            "train.micro_batch": min(batch_size, max(1, gpu_memory // 2**16 // pixels)),
            "train.kimg": min(20_000, max(2_000, data.count // 5)),
        }

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        if not isinstance(pipeline, cls.exports):
            kinds = type(pipeline).__name__, cls.exports.__name__
            raise UserError("run.init_from names an {}, but this method starts only from an {}.".format(*kinds))
        architecture = describe_backbone(pipeline.unet, cls.schema.sections()["model"])
        return architecture | {"method.sigma_data": pipeline.config.precond.get("sigma_data", 0.5)}
