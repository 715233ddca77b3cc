"""The settings of EDM, EDM2, flow matching and TBSM. They import no PyTorch, so that `--help` is quick."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from hfgen.config.conditions import ConditionSettings
from hfgen.config.section import (
    AnyCase,
    Arguments,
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
from hfgen.diffusion.network_settings import (
    STOCK_NETWORKS,
    TRANSFORMERS,
    AnyBackboneSettings,
    BackboneSettings,
    MPUNetSettings,
)
from hfgen.errors import listing

PREDICTS_NOISE = (
    "a network that predicts the noise says nothing of the clean sample when its input is pure noise, "
    "which is where flows and one-step generators begin"
)

Solver = Annotated[Literal["heun", "euler", "multistep"], AnyCase]


class NoiseSettings(ConditionSettings):
    sigma_data: Positive = 0.5
    """The data's standard deviation. A run without a config measures it."""
    p_mean: float = -1.2
    """The mean of ln σ in training."""
    p_mean_fall: Annotated[NonNegative, Field(le=2)] = 0
    """Lower that mean by this for each tenfold of samples seen, from 20,000 to 200 million."""
    p_std: Positive = 1.2
    """The standard deviation of ln σ in training."""
    label_dropout: Fraction = 0
    """How often a sample's label is dropped. Classifier-free guidance needs some, such as 0.1."""


class AlignmentSettings(Section):
    repa_weight: NonNegative = 0
    """For a transformer: the weight of representation alignment, such as 0.5; 0 is off."""
    repa_encoder: Text = "dinov2-base"
    """Whose features it learns: dinov2-small, dinov2-base, or a `transformers` vision model by id or folder."""
    repa_block: PositiveCount | None = None
    """After how many blocks; by default a third."""
    repa_width: Annotated[PositiveCount, Field(le=16_384)] = 2048
    """The width of the projector, which is not exported."""
    repa_steps: Count = 200_000
    """The step at which alignment ends, since it holds a trained model back; 0 is never."""

    def ignored_keys(self) -> dict[str, str]:
        keys = () if self.repa_weight else ("repa_encoder", "repa_block", "repa_width", "repa_steps")
        return super().ignored_keys() | dict.fromkeys(keys, "method.repa_weight is 0")

    def check_backbone(self, model: BackboneSettings) -> None:
        if self.repa_weight and model.arch not in TRANSFORMERS:
            raise ValueError(f"method.repa_weight needs a model.arch of {listing(TRANSFORMERS)}, not {model.arch}")


class SamplerSettings(Section):
    steps: PositiveCount | None = None
    """Sampling steps, in previews and as the exported pipeline's default; by default 18 for EDM and 32 for EDM2."""
    solver: Solver = "heun"
    """heun (two network calls a step), or euler or multistep (one)."""
    sigma_min: Positive | None = None
    """The lowest noise level at which the network is called; by default 0.002."""
    sigma_max: Positive | None = None
    """The noise level at which sampling starts; by default 80."""
    s_churn: NonNegative = 0
    """The total amount of fresh noise added while sampling; 0 is deterministic."""
    s_min: NonNegative = 0
    """The lowest noise level at which it is added."""
    s_max: Positive | None = None
    """The highest noise level at which it is added."""
    s_noise: NonNegative = 1
    """A factor on the fresh noise."""


class EDMNoiseSettings(AlignmentSettings, NoiseSettings):
    precond: Annotated[Literal["vp", "ve", "edm", "sample", "discrete"], AnyCase] = "edm"
    """The preconditioning and its loss: vp, ve or edm; sample, which suits small networks; or discrete, which is
    that of Diffusers' DDPM, DiT and Stable Diffusion. Only edm and sample use sigma_data, p_mean and p_std."""
    scheduler: Text = "DDPMScheduler"
    """For discrete: the class of Diffusers that has the noise levels."""
    scheduler_config: Arguments = None
    """Its arguments: a scheduler_config.json, or keys such as method.scheduler_config.prediction_type."""
    pipeline: Literal["DDPMPipeline", "DDIMPipeline", "DiTPipeline", "StableDiffusionPipeline"] | None = None
    """For discrete: the pipeline of Diffusers that the model is saved as; by default the usual one for its network."""
    snr_gamma: Positive | None = None
    """For discrete: Min-SNR's limit on the weight of low noise levels, such as 5."""
    augment: Probability = 0.12
    """The probability of each transform of the non-leaking augmentation; 0 is off. Diffusers' networks have none."""

    def ignored_keys(self) -> dict[str, str]:
        if self.precond == "discrete":
            keys, reason = ("sigma_data", "p_mean", "p_mean_fall", "p_std"), "method.precond is discrete"
        else:
            keys, reason = ("scheduler", "scheduler_config", "pipeline", "snr_gamma"), "method.precond is not discrete"
        return super().ignored_keys() | dict.fromkeys(keys, reason)


class EDMSettings(Settings):
    model: BackboneSettings = BackboneSettings()
    method: EDMNoiseSettings = EDMNoiseSettings()
    sampler: SamplerSettings = SamplerSettings()
    optim: OptimSettings = OptimSettings(warmup_kimg=10_000)

    @model_validator(mode="before")
    @classmethod
    def _no_augmentation_where_it_cannot_work(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        arch, method = values.get("model", {}).get("arch"), values.get("method", {})
        aligns = str(method.get("repa_weight", 0)).strip("0.") != ""
        if aligns or str(arch).lower() in map(str.lower, STOCK_NETWORKS):
            return values | {"method": {"augment": 0} | method}
        return values

    @model_validator(mode="after")
    def _can_align(self) -> Self:
        self.method.check_backbone(self.model)
        if self.method.repa_weight and self.method.augment:
            raise ValueError("method.repa_weight needs method.augment=0, since its encoder sees the images unchanged")
        return self


class EDM2Settings(Settings):
    model: MPUNetSettings = MPUNetSettings()
    method: NoiseSettings = NoiseSettings(p_mean=-0.4, p_std=1.0)
    sampler: SamplerSettings = SamplerSettings()
    optim: OptimSettings = OptimSettings(lr=0.01, betas=(0.9, 0.99), warmup_kimg=10_000, schedule="inverse_sqrt")
    ema: EMASettings = EMASettings(std=0.1, snapshot_stds=[0.05, 0.1])
    train: TrainSettings = TrainSettings(batch_size=2048)


def _not_noise(value: Any) -> Any:
    if value in ("noise", "epsilon"):
        raise ValueError(PREDICTS_NOISE)
    return value


NotNoise = BeforeValidator(_not_noise)


class ParameterisationSettings(Section):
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


class FlowMatchingSettings(AlignmentSettings, ConditionSettings, MatchingSettings, ParameterisationSettings):
    label_dropout: Fraction = 0.1
    """How often a sample's label is dropped. Classifier-free guidance needs some."""


class FlowSamplerSettings(Section):
    steps: PositiveCount = 25
    """Sampling steps. Like the keys below, it serves previews and is the exported pipeline's default."""
    solver: Solver = "heun"
    """heun (two network calls a step), or euler or multistep (one)."""
    shift: Positive = 1
    """Above 1, more of the steps are spent near the noise."""
    guidance_scale: float = 1
    """Classifier-free guidance, if the run has classes or conditions, and their dropout; 1 is none."""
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

    @model_validator(mode="after")
    def _can_align(self) -> Self:
        self.method.check_backbone(self.model)
        return self


Norm = Annotated[Literal["mu", "std", "rms"], AnyCase]


class ScatteringSettings(ConditionSettings, ParameterisationSettings):
    prediction_type: Annotated[Literal["velocity", "sample", "edm"], NotNoise, AnyCase] = "sample"  # type: ignore[assignment]
    """What the network returns: the velocity along its own time, the clean sample, or the raw output of an EDM
    denoiser. It is inherited from run.init_from, as are the keys for time and noise."""
    sigma_data: Positive = 0.5
    """For prediction_type=edm: the data's standard deviation."""
    sigma_max: Positive = 80
    """For prediction_type=edm: the noise level that stands for t = 1."""
    precond: Annotated[Literal["edm", "sample"], AnyCase] = "edm"
    """For prediction_type=edm: that denoiser's preconditioning, edm or sample."""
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
            values = getattr(self, key)
            if values is not None and len(values) != len(self.spaces):
                raise ValueError(
                    f"{key} has {len(values)} values for {len(self.spaces)} spaces. Give one each, or null"
                )
        return self

    def sized_spaces(self) -> list[tuple[str, int]]:
        return list(zip(self.spaces, self.space_resolutions or [0] * len(self.spaces), strict=True))

    def norms(self, space: str) -> list[str]:
        default = ["mu", "std"] if space in ("pixels", "random-convnet") else ["mu", "std", "rms"]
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
    optim: Annotated[Literal["adam", "muon"], AnyCase] = "adam"
    """That flow's optimiser: adam or muon."""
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
        if data.channels == 1 and "pixels" in method.spaces and "rms" in method.norms("pixels"):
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
