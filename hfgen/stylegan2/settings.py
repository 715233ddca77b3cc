"""StyleGAN2-ADA's settings, and those that are chosen for the data when there is no config."""

import math
from typing import Annotated, Literal

from pydantic import Field, field_validator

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
from hfgen.config.settings import DataSettings, EMASettings, OptimSettings, Settings, TrainSettings
from hfgen.config.text import Values
from hfgen.errors import listing

Architecture = Annotated[Literal["orig", "skip", "resnet"], AnyCase]
Width = Annotated[PositiveCount, Field(le=8192)]
Depth = Annotated[Count, Field(le=64)]

BLIT = ("xflip", "rotate90", "xint")
GEOMETRY = ("scale", "rotate", "aniso", "xfrac")
COLOUR = ("brightness", "contrast", "lumaflip", "hue", "saturation")
TRANSFORMS = (*BLIT, *GEOMETRY, *COLOUR, "imgfilter", "noise", "cutout")
AUGMENT_PIPELINES = {
    "blit": BLIT,
    "geom": GEOMETRY,
    "color": COLOUR,
    "filter": ("imgfilter",),
    "noise": ("noise",),
    "cutout": ("cutout",),
    "bg": (*BLIT, *GEOMETRY),
    "bgc": (*BLIT, *GEOMETRY, *COLOUR),
    "bgc0": ("xint", "scale", "aniso", "xfrac", *COLOUR),
    "bgcf": (*BLIT, *GEOMETRY, *COLOUR, "imgfilter"),
    "bgcfn": (*BLIT, *GEOMETRY, *COLOUR, "imgfilter", "noise"),
    "bgcfnc": TRANSFORMS,
}
"""The values of `method.transforms`."""


class GeneratorSettings(Section):
    arch: Architecture = "skip"
    """The generator's architecture: skip, orig or resnet."""
    z_dim: Width = 512
    """The length of a latent z."""
    w_dim: Width = 512
    """The length of an intermediate latent w."""
    mapping_layers: Annotated[Depth, Field(ge=1)] = 8
    """The depth of the mapping from z to w."""
    mapping_rate: Positive = 0.01
    """A factor on the mapping's learning rate."""
    embed_dim: Width | None = None
    """The width of the label's embedding; by default w_dim."""
    mapping_dim: Width | None = None
    """The width of the mapping's hidden layers; by default w_dim."""
    channel_base: PositiveCount = 32768
    """The block at resolution r has this many channels divided by r, in both networks. fmaps 1 is 32768."""
    channel_max: Width = 512
    """The most channels of any block."""
    half_levels: Depth = 4
    """How many of the highest resolutions compute in half precision, under a train.precision of bf16 or fp16."""
    clamp: Positive | None = 256
    """The limit on every convolution's output; null for none."""
    use_noise: bool = True
    """Add noise after each of the generator's convolutions."""
    resample_taps: Annotated[list[Positive], Listed, Field(min_length=2)] = [1, 3, 3, 1]
    """The resampling filter."""

    def ignored_keys(self) -> dict[str, str]:
        return {"mapping_dim": "a mapping of one layer has no hidden layers"} if self.mapping_layers == 1 else {}


class DiscriminatorSettings(Section):
    arch: Architecture = "resnet"
    """The discriminator's architecture: resnet, orig or skip."""
    channel_base: PositiveCount | None = None
    """By default the generator's."""
    channel_max: Width | None = None
    """By default the generator's."""
    mbstd_group: PositiveCount = 4
    """How many images share a minibatch standard deviation. The micro-batch must be a multiple of it."""
    mbstd_features: Depth = 1
    """How many channels that statistic adds; 0 leaves it out."""
    projection_dim: Width | None = None
    """The width of the label's projection; by default that of the last block."""
    mapping_layers: Depth = 8
    """The depth of the mapping from the label to its projection."""
    mapping_rate: Positive = 0.01
    """A factor on that mapping's learning rate."""
    lr: Positive | None = None
    """The discriminator's learning rate; by default optim.lr."""
    freeze: Count = 0
    """Freeze-D: do not train this many layers, from the highest resolution down. A block has 3, the first 4."""

    def ignored_keys(self) -> dict[str, str]:
        ignored = {}
        if not self.mbstd_features:
            ignored["mbstd_group"] = "discriminator.mbstd_features=0 leaves the minibatch standard deviation out"
        if not self.mapping_layers:
            ignored["mapping_rate"] = "discriminator.mapping_layers=0 leaves that mapping out"
        return ignored


class AdversarialSettings(Section):
    gamma: NonNegative | None = None
    """The weight of R1; by default 0.0002·resolution²/batch. It is the first setting to tune."""
    r1_every: PositiveCount = 16
    """Steps between R1 phases."""
    pl_weight: NonNegative = 2
    """The weight of the path length regulariser; 0 is off."""
    pl_every: PositiveCount = 4
    """Steps between path length phases."""
    style_mixing: Probability = 0.9
    """How often an image takes its finer styles from a second latent."""
    augment: Annotated[Probability | Literal["ada"], AnyCase] = "ada"
    """The probability of each transform of what the discriminator sees: ada to adapt it, or a fixed one; 0 is off."""
    transforms: Annotated[str, AnyCase] = "bgc"
    """Those transforms: blit, geom, color, filter, noise, cutout, bg, bgc, bgc0, bgcf, bgcfn or bgcfnc."""
    ada_target: Fraction = 0.6
    """The mean sign of the real images' logits that `ada` steers to."""
    ada_kimg: Positive = 500
    """How many thousand images `ada` needs to go from a probability of 0 to 1. With run.init_from, 100."""

    @field_validator("transforms")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in AUGMENT_PIPELINES:
            raise ValueError(f"should be one of {listing(AUGMENT_PIPELINES, 20)}")
        return name


class PixelData(DataSettings):
    omitted = ("vae", "vae_unit_range", "latent_mean", "latent_std")


class StyleGAN2Settings(Settings):
    data: PixelData = PixelData()
    model: GeneratorSettings = GeneratorSettings()
    discriminator: DiscriminatorSettings = DiscriminatorSettings()
    method: AdversarialSettings = AdversarialSettings()
    optim: OptimSettings = OptimSettings(lr=0.0025, betas=(0.0, 0.99))
    ema: EMASettings = EMASettings(halflife_kimg=10)
    train: TrainSettings = TrainSettings(kimg=25_000, batch_size=32)


def paper_rate(side: int) -> float:
    return 0.002 if side >= 1024 else 0.0025


def sized_for_gpus(side: int, processes: int) -> Values:
    """The paper's `auto`."""
    batch_size = max(min(processes * min(4096 // side, 32), 64), processes)
    local_batch = math.ceil(batch_size / processes)
    return {
        "model.channel_base": 32768 if side >= 512 else 16384,
        "model.mapping_layers": 2,
        "discriminator.mbstd_group": next(size for size in (4, 3, 2, 1) if local_batch % size == 0),
        "optim.lr": paper_rate(side),
        "ema.halflife_kimg": 10 * batch_size / 32,
        "train.batch_size": batch_size,
    }


def sized_for_cpu(side: int, processes: int) -> Values:
    """The quickstart's recipe, which shows something in minutes."""
    return {
        "model.z_dim": 64,
        "model.w_dim": 64,
        "model.mapping_layers": 2,
        "model.mapping_rate": 0.1,
        "model.channel_base": 8 * side,
        "model.channel_max": 48,
        "model.clamp": None,
        "discriminator.mapping_layers": 0,
        "method.pl_weight": 0,
        "method.style_mixing": 0,
        "method.ada_kimg": 50,
        "optim.lr": 0.015,
        "optim.schedule": "cosine",
        "train.batch_size": 4 * processes * math.ceil(4 / processes),
        "train.minutes": 10,
    }
