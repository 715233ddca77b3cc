"""The settings of flow matching, some of which TBSM shares."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from hfgen.config.section import AnyCase, Count, Fraction, Listed, Positive, PositiveCount, Probability, Section
from hfgen.config.settings import EMASettings, OptimSettings, Settings, TrainSettings
from hfgen.diffusion.backbones import AnyBackboneSettings
from hfgen.diffusion.schedulers.convention import PREDICTS_NOISE


def _not_noise(value: Any) -> Any:
    if value in ("noise", "epsilon"):
        raise ValueError(PREDICTS_NOISE)
    return value


NotNoise = BeforeValidator(_not_noise)


class ConventionSettings(Section):
    prediction_type: Annotated[Literal["velocity", "sample"], NotNoise, AnyCase] = "velocity"
    """What the network returns: the velocity along its own time, or the clean sample."""
    data_time: Annotated[Count, Field(le=1)] = 0
    """Where the data lies on the network's own time axis: 0, or 1 as in SiT and JiT. In all other keys, it is at 0."""
    time_scale: Positive = 1
    """A factor on the time, before the network sees it."""
    noise_scale: Positive = 1
    """The standard deviation of the noise."""


class MatchingSettings(Section):
    times: Annotated[Literal["uniform", "logit_normal"], AnyCase] = "uniform"
    """How flow matching draws t, where 1 is pure noise: uniform or logit_normal."""
    p_mean: float = 0
    """The mean of logit t under logit_normal."""
    p_std: Positive = 1
    """The standard deviation of logit t under logit_normal."""
    t_min: Annotated[Probability, Field(gt=0)] = 0.05
    """A clean sample's error is divided by t, but by no less than this."""


class FlowMatchingSettings(MatchingSettings, ConventionSettings):
    label_dropout: Fraction = 0.1
    """How often a sample's class is withheld. Classifier-free guidance needs some."""


class FlowSamplerSettings(Section):
    steps: PositiveCount = 25
    """Sampling steps. Like the keys below, it serves previews and is the exported pipeline's default."""
    solver: Annotated[Literal["heun", "euler"], AnyCase] = "heun"
    """heun (two network calls a step) or euler (one)."""
    shift: Positive = 1
    """Above 1, more of the steps are spent near the noise."""
    guidance_scale: float = 1
    """Classifier-free guidance, if the run has labels and label dropout; 1 is none."""
    guidance_interval: Annotated[tuple[Probability, Probability], Listed] = (0, 1)
    """Guide only at times with low < t <= high."""

    @field_validator("guidance_interval")
    @classmethod
    def _rises(cls, interval: tuple[float, float]) -> tuple[float, float]:
        if interval[0] >= interval[1]:
            raise ValueError("the lower time comes first")
        return interval


class FlowSettings(Settings):
    model: AnyBackboneSettings = AnyBackboneSettings()
    method: FlowMatchingSettings = FlowMatchingSettings()
    sampler: FlowSamplerSettings = FlowSamplerSettings()
    optim: OptimSettings = OptimSettings(lr=1e-4)
    ema: EMASettings = EMASettings(decay=0.9999)
    train: TrainSettings = TrainSettings(batch_size=256, steps=400_000)
