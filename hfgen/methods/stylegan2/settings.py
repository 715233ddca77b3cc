"""StyleGAN2-ADA's settings, and those that are chosen for the data when there is no config."""

from typing import Annotated, Literal, Self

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
from hfgen.config.settings import DataSettings, EMASettings, OptimSettings, Settings, TrainSettings
from hfgen.config.text import Values
from hfgen.data.ada import PIPELINES
from hfgen.errors import listing

Architecture = Annotated[Literal["orig", "skip", "resnet"], AnyCase]
Width = Annotated[PositiveCount, Field(le=8192)]
Depth = Annotated[Count, Field(le=64)]


class GeneratorSettings(Section):
    architecture: Architecture = "skip"
    """The generator's: skip, orig or resnet."""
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


class DiscriminatorSettings(Section):
    architecture: Architecture = "resnet"
    """resnet, orig or skip."""
    channel_base: PositiveCount | None = None
    """By default the generator's."""
    channel_max: Width | None = None
    """By default the generator's."""
    mbstd_group: PositiveCount = 4
    """How many pictures share a minibatch standard deviation. The micro-batch must be a multiple of it."""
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
    """Freeze-D: keep this many layers as they start, from the highest resolution down. 4, 7, 10: 1, 2, 3 blocks."""


class AdversarialSettings(Section):
    gamma: NonNegative | None = None
    """The weight of R1; by default 0.0002·resolution²/batch. Of all settings, this one most repays a search."""
    r1_every: PositiveCount = 16
    """Steps between R1 phases."""
    pl_weight: NonNegative = 2
    """The weight of the path length regulariser; 0 is off."""
    pl_every: PositiveCount = 4
    """Steps between path length phases."""
    style_mixing: Probability = 0.9
    """How often a picture takes its finer styles from a second latent."""
    aug: Annotated[Literal["ada", "fixed", "noaug"], AnyCase] = "ada"
    """Augment what the discriminator sees: ada (adaptively), fixed (with probability `p`) or noaug."""
    augpipe: Annotated[str, AnyCase] | None = None
    """The transforms: blit, geom, color, filter, noise, cutout, bg, bgc (default), bgc0, bgcf, bgcfn or bgcfnc."""
    p: Probability | None = None
    """The probability of each transform, under `fixed`."""
    target: Fraction | None = None
    """The mean sign of the real pictures' logits that `ada` steers to; by default 0.6."""
    ada_kimg: Positive = 500
    """How many thousand pictures `ada` needs to take p from 0 to 1. With run.init_from, by default 100."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.aug == "fixed" and self.p is None:
            raise ValueError("method.aug=fixed needs a probability, such as method.p=0.2")
        if self.aug != "fixed" and self.p is not None:
            raise ValueError("method.p is a fixed probability. Add method.aug=fixed, or leave it out")
        if self.aug != "ada" and self.target is not None:
            raise ValueError("method.target steers adaptive augmentation. Add method.aug=ada, or leave it out")
        if self.aug == "noaug" and self.augpipe:
            raise ValueError("method.augpipe does nothing under noaug. Add method.aug=ada, or leave it out")
        if self.augpipe and self.augpipe not in PIPELINES:
            raise ValueError(f"method.augpipe is one of {listing(PIPELINES, 20)}")
        return self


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
    share = -(-batch_size // processes)
    return {
        "model.channel_base": 32768 if side >= 512 else 16384,
        "model.mapping_layers": 2,
        "discriminator.mbstd_group": next(size for size in (4, 3, 2, 1) if share % size == 0),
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
        "train.batch_size": 16 + -16 % (4 * processes),
        "train.minutes": 10,
    }
