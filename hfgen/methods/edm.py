"""EDM: Karras et al. 2022, "Elucidating the Design Space of Diffusion-Based Generative Models", arXiv 2206.00364."""

import math
from typing import Annotated, Any, Literal

from diffusers import DiffusionPipeline
from pydantic import Field, model_validator

from hfgen.config.section import (
    AnyCase,
    Count,
    Fraction,
    Listed,
    NonNegative,
    Positive,
    PositiveCount,
    Probability,
    Section,
)
from hfgen.config.settings import OptimSettings, Settings
from hfgen.config.text import Values
from hfgen.data.augment import LABEL_DIM, Augmentation
from hfgen.data.dataset import DataInfo
from hfgen.errors import UserError
from hfgen.methods.base import Batch, Loss, Method, Optimizer, Phase
from hfgen.models.unet import EDMUNet
from hfgen.pipelines.edm import EDMPipeline
from hfgen.schedulers.preconditioning import preconditioning

_ADM_DEFAULTS = {"channels": 192, "channel_mult": [1, 2, 3, 4], "num_blocks": 3, "attn_resolutions": [32, 16, 8]}


class UNetSettings(Section):
    arch: Annotated[Literal["ddpmpp", "ncsnpp", "adm"], AnyCase] = "ddpmpp"
    """ddpmpp, ncsnpp or adm. With adm, the next four default to 192, [1,2,3,4], 3 and [32,16,8]."""
    channels: Annotated[PositiveCount, Field(ge=4, le=4096, multiple_of=2)] = 128
    """The base width."""
    channel_mult: Annotated[list[PositiveCount], Listed, Field(min_length=1, max_length=12)] = [2, 2, 2]
    """Each level's width, in multiples of the base. Each level after the first halves the resolution."""
    num_blocks: Annotated[Count, Field(le=64)] = 4
    """Residual blocks at each level."""
    attn_resolutions: Annotated[list[PositiveCount], Listed] = [16]
    """The levels with self-attention, named by their shorter side."""
    embed_mult: PositiveCount = 4
    """The width of the embedding, in multiples of the base."""
    dropout: Fraction = 0.13
    """Dropout inside the blocks."""

    @model_validator(mode="before")
    @classmethod
    def _adm_defaults(cls, values: Any) -> Any:
        is_adm = isinstance(values, dict) and str(values.get("arch")).lower() == "adm"
        return _ADM_DEFAULTS | values if is_adm else values


class DenoisingSettings(Section):
    precond: Annotated[Literal["vp", "ve", "edm"], AnyCase] = "edm"
    """The preconditioning and its loss: vp, ve or edm."""
    sigma_data: Positive = 0.5
    """The data's standard deviation, for `edm`."""
    p_mean: float = -1.2
    """The mean of ln σ in training, for `edm`."""
    p_std: Positive = 1.2
    """The standard deviation of ln σ in training, for `edm`."""
    augment: Probability = 0.12
    """The probability of each transform of the non-leaking augmentation; 0 is off."""
    label_dropout: Fraction = 0
    """How often a sample's class is withheld. Classifier-free guidance needs some, such as 0.1."""


class SamplerSettings(Section):
    steps: PositiveCount = 18
    """Sampling steps, in previews and as the exported pipeline's default."""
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


class EDMOptimSettings(OptimSettings):
    warmup_kimg: NonNegative | None = 10_000
    """Raise the rate from 0 over this many thousand samples."""


class EDMSettings(Settings):
    model: UNetSettings = UNetSettings()
    method: DenoisingSettings = DenoisingSettings()
    sampler: SamplerSettings = SamplerSettings()
    optim: EDMOptimSettings = EDMOptimSettings()


class EDM(Method):
    name = "edm"
    schema = EDMSettings
    averaged = ("unet",)
    settings: EDMSettings

    def __init__(self, settings: EDMSettings, data: DataInfo) -> None:
        super().__init__(settings, data)
        method = settings.method
        constants = method.model_dump(include={"sigma_data", "p_mean", "p_std"}) if method.precond == "edm" else {}
        self.precond = preconditioning(method.precond, **constants)
        self.unet = EDMUNet(
            sample_size=list(data.shape[1:]),
            in_channels=data.shape[0],
            num_classes=data.num_classes,
            augment_dim=LABEL_DIM if method.augment else 0,
            **settings.model.model_dump(),
        )

    def phases(self) -> list[Phase]:
        return [Phase("denoise", self.loss, [Optimizer("unet", [self.unet], self.settings.optim)], dense=True)]

    def loss(self, batch: Batch) -> Loss:
        clean, labels, random = batch
        method, augment_labels = self.settings.method, None
        if method.augment:
            augmentation = Augmentation.draw(random, method.augment)
            clean, augment_labels = augmentation(clean), augmentation.labels
        if labels is not None and method.label_dropout:
            labels = labels * random.chance(1 - method.label_dropout, 1)
        sigma = self.precond.draw_sigma(random)
        noisy = clean + sigma[:, None, None, None] * random.normal(*clean.shape[1:])
        error = self.precond.loss(self.unet, clean, noisy, sigma, labels, augment_labels)
        # The paper's rates and Adam's epsilon assume a sum over the pixels. Their mean is the figure to read.
        return error.sum() / len(error), {"loss": error.mean()}

    def pipeline(self, networks: dict[str, Any]) -> EDMPipeline:
        sampler = self.settings.sampler
        return EDMPipeline.assemble(
            networks["unet"],
            self.precond,
            self.data.class_names,
            sampler.model_dump(exclude={"steps"}),
            num_inference_steps=sampler.steps,
            guidable=self.settings.method.label_dropout > 0,
        )

    @classmethod
    def suggest(cls, data: DataInfo, gpu_memory: int | None) -> Values:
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
                "model.arch": "adm",
                "model.channels": 16,
                "model.embed_mult": 8,
                "model.num_blocks": 1,
                "model.attn_resolutions": [],
                "model.dropout": 0,
                "method.augment": 0,
                "method.p_mean": -0.1,
                "optim.lr": 3e-3,
                "optim.betas": [0.9, 0.99],
                "train.batch_size": batch_size,
                "train.micro_batch": min(batch_size, max(1, 2**18 // pixels)),
                "train.minutes": 10,
                "log.preview_every": 1000,
            }
        batch_size = 128 if pixels <= 64**2 else 32
        return shared | {
            "model.channels": 128 if data.count >= 10_000 else 64,
            "model.num_blocks": 2,
            "model.attn_resolutions": [side >> level for level in range(levels) if 8 < side >> level <= 16],
            "model.dropout": 0.1,
            "optim.lr": 5e-4,
            "train.batch_size": batch_size,
            "train.micro_batch": min(batch_size, max(1, gpu_memory // 2**16 // pixels)),
            "train.kimg": min(20_000, max(2_000, data.count // 5)),
        }

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        if not isinstance(pipeline, EDMPipeline):
            raise UserError(f"run.init_from names a {type(pipeline).__name__}; EDM starts only from an EDMPipeline.")
        config, precond = pipeline.unet.config, pipeline.config.precond
        channels, *resolution = pipeline.latent_shape
        return {
            **{f"model.{key}": config[key] for key in UNetSettings.model_fields if key != "dropout"},
            "method.precond": precond["name"],
            "method.sigma_data": precond.get("sigma_data", 0.5),
            "data.channels": channels,
            "data.resolution": resolution,
        }
