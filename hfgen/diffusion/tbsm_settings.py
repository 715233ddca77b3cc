"""The settings of TBSM."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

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
    Text,
)
from hfgen.config.settings import EMASettings, OptimSettings, Settings, TrainSettings
from hfgen.diffusion.backbones import AnyBackboneSettings
from hfgen.diffusion.flow_settings import ConventionSettings, MatchingSettings, NotNoise
from hfgen.models.encoders import PIXELS, RANDOM

Norm = Annotated[Literal["mu", "std", "rms"], AnyCase]


class ScatteringSettings(ConventionSettings):
    prediction_type: Annotated[Literal["velocity", "sample", "edm"], NotNoise, AnyCase] = "sample"  # type: ignore[assignment]
    """What the network returns: the velocity along its own time, the clean sample, or the raw output of an EDM
    denoiser. It is inherited from run.init_from, as are the keys for time and noise."""
    sigma_data: Positive = 0.5
    """For prediction_type=edm: the data's standard deviation."""
    sigma_max: Positive = 80
    """For prediction_type=edm: the noise level that stands for t = 1."""
    repulsion: Probability = 0.9
    """λ, the weight of the push from another generated sample. Below 1, samples are more typical and less varied."""
    tracking: Probability = 0.9
    """ρ, the tracker's share of the direction in which a sample is moved; 0 needs no tracker."""
    t_sampling: Annotated[list[Annotated[Probability, Field(gt=0)]], Listed] = [1]
    """The times to train at, where 1 is pure noise; [] for all. Each further one allows one more sampling step."""
    spaces: Annotated[list[Text], Listed, Field(min_length=1, max_length=32)] = [
        "resnet-18",
        "mae-base",
        "siglip2-base",
    ]
    """Where samples are compared: pixels, random-convnet, resnet-18, resnet-50, mae-base, siglip2-base, dinov2-small,
    dinov2-base, dinov2-large, or a `transformers` vision model by id or folder."""
    space_weights: Annotated[list[Positive], Listed] | None = None
    """A weight for each space; by default 1."""
    space_resolutions: Annotated[list[Annotated[Count, Field(le=4096)]], Listed] | None = None
    """For each space, the side to which images are resized; by default, or at 0, its own."""
    feature_norm: Annotated[list[Norm], Listed] | None = None
    """Any of mu and std, which standardise each channel, and rms, which gives each token the same length. By default
    all three, but only mu and std for pixels and random-convnet."""
    statistics_decay: Probability = 0.999
    """The decay, at each step, of the running moments behind mu and std."""

    @field_validator("t_sampling")
    @classmethod
    def _starts_from_noise(cls, times: list[float]) -> list[float]:
        if times and 1 not in times:
            raise ValueError("it needs a 1, since sampling starts from pure noise")
        return times

    @model_validator(mode="after")
    def _describes_each_space(self) -> Self:
        for key in ("space_weights", "space_resolutions"):
            if (values := getattr(self, key)) is not None and len(values) != len(self.spaces):
                raise ValueError(
                    f"{key} has {len(values)} values for {len(self.spaces)} spaces. Give one each, or null"
                )
        return self

    def sized_spaces(self) -> list[tuple[str, int]]:
        return list(zip(self.spaces, self.space_resolutions or [0] * len(self.spaces), strict=True))

    def norms(self, space: str) -> list[str]:
        default = ["mu", "std"] if space in (PIXELS, RANDOM) else ["mu", "std", "rms"]
        return default if self.feature_norm is None else list(self.feature_norm)


class TrackerSettings(Section):
    width: Annotated[PositiveCount, Field(le=16_384, multiple_of=4)] = 736
    """The width of each space's tracker."""
    depth: Annotated[Count, Field(le=256)] = 4
    """Its number of blocks."""
    heads: PositiveCount = 8
    """Its attention heads."""
    max_tokens: PositiveCount = 256
    """A larger feature map is cut into patches, so that the tracker attends over at most this many."""
    lr: Positive = 1e-3
    """Its learning rate, which is constant."""
    betas: Annotated[tuple[Fraction, Fraction], Listed] = (0.9, 0.999)
    """Its Adam's two decay rates."""

    @model_validator(mode="after")
    def _has_whole_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"a width of {self.width} does not divide among {self.heads} heads")
        return self


class FlowStageSettings(MatchingSettings):
    duration: NonNegative = 0
    """Without run.init_from, first train a flow for this multiple of the run's duration; 0 starts from scratch."""
    lr: Positive = 1e-3
    """That flow's peak learning rate, between a short warm-up and a cosine decay."""


class TBSMSettings(Settings):
    model: AnyBackboneSettings = AnyBackboneSettings()
    method: ScatteringSettings = ScatteringSettings()
    tracker: TrackerSettings = TrackerSettings()
    flow: FlowStageSettings = FlowStageSettings()
    optim: OptimSettings = OptimSettings(lr=1e-5, weight_decay=0.01)
    ema: EMASettings = EMASettings(decay=0.999)
    train: TrainSettings = TrainSettings(batch_size=256, micro_batch=32, steps=100_000)

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        method, data = self.method, self.data
        if data.channels == 1 and PIXELS in method.spaces and "rms" in method.norms(PIXELS):
            raise ValueError(
                "rms turns a pixel of one channel into its sign, which has no gradient. Take rms out of "
                "method.feature_norm, or pixels out of method.spaces"
            )
        if self.run.init_from and data.latent_mean and "vae" in data.model_fields_set and not data.vae:
            raise ValueError(
                "run.init_from works in latents, and TBSM compares images, so it needs the autoencoder. "
                "Leave data.vae out to use the model's own"
            )
        if self.flow.duration and not self.run.init_from and method.prediction_type == "edm":
            raise ValueError("a flow cannot train method.prediction_type=edm. Set flow.duration=0, or run.init_from")
        return self
