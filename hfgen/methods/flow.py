"""Flow matching on the straight path, as in SiT (Ma et al. 2024, arXiv 2401.08740) and JiT (Li and He 2025)."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any, Literal

from diffusers import DiffusionPipeline
from pydantic import BeforeValidator, Field, field_validator

from hfgen.config.section import AnyCase, Count, Fraction, Listed, Positive, PositiveCount, Probability, Section
from hfgen.config.settings import EMASettings, OptimSettings, Settings, TrainSettings
from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.errors import UserError
from hfgen.methods.backbones import (
    AnyBackboneSettings,
    build_backbone,
    describe_backbone,
    is_static,
    suggest_transformer,
)
from hfgen.methods.base import Batch, Loss, Method, Optimizer, Phase, Progress
from hfgen.methods.denoising import Denoising
from hfgen.models.magnitude import force_weight_norm
from hfgen.pipelines.flow import FlowPipeline, PathPipeline
from hfgen.pipelines.image import names_by_id
from hfgen.schedulers.convention import PREDICTS_NOISE, Convention, column
from hfgen.schedulers.flow import FlowScheduler

SHORT_RUN: Values = {
    "optim.betas": [0.9, 0.99],
    "optim.warmup": 0.03,
    "optim.schedule": "cosine",
    "ema.halflife_kimg": 500,
}
"""A schedule and an average that suit a run of any length, as the papers' constant rate and fixed decay do not."""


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


class PathMethod(Method):
    """What flow matching and TBSM share: any backbone, and the convention by which it is called."""

    averaged = ("unet",)

    def __init__(self, settings: Any, data: DataInfo) -> None:
        super().__init__(settings, data)
        self.convention = Convention(**settings.method.model_dump(include=set(asdict(Convention()))))
        self.unet = build_backbone(settings.model, data)

    def phase(self, name: str, loss: Callable[[Batch], Loss], *others: Optimizer) -> Phase:
        optimizers = [Optimizer("unet", [self.unet], self.settings.optim), *others]
        return Phase(name, loss, optimizers, dense=True, static=is_static(self.unet))

    def before_step(self, progress: Progress) -> None:
        if self.settings.model.arch == "edm2":
            force_weight_norm(self.unet)

    def pipeline_options(self) -> dict[str, Any]:
        return {"convention": asdict(self.convention), "id2label": names_by_id(self.data.class_names)}

    @classmethod
    def inherit_path(cls, network: Any, convention: Convention) -> Values:
        known = cls.schema.sections()["method"].model_fields
        stated = {f"method.{key}": value for key, value in asdict(convention).items() if key in known}
        return describe_backbone(network, AnyBackboneSettings) | stated


class Flow(PathMethod):
    name = "flow"
    schema = FlowSettings
    settings: FlowSettings

    def phases(self) -> list[Phase]:
        return [self.phase("match", self.loss)]

    def loss(self, batch: Batch) -> Loss:
        """The squared error of the velocity. That of a clean sample becomes one when it is divided by t."""
        method, convention, clean, labels, random = self.settings.method, self.convention, *batch
        if labels is not None and method.label_dropout:
            labels = labels * random.chance(1 - method.label_dropout, 1)
        t = (
            random.uniform()
            if method.times == "uniform"
            else (method.p_mean + method.p_std * random.normal()).sigmoid()
        )
        noise = random.normal(*clean.shape[1:])
        x = convention.mix(clean, noise, t)
        if method.prediction_type == "velocity":
            error = convention.velocity(self.unet, x, t, labels) - (method.noise_scale * noise - clean)
        else:
            error = (convention.clean(self.unet, x, t, labels) - clean) / column(t).clamp(min=method.t_min)
        return error.square().mean()

    def pipeline(self, networks: dict[str, Any]) -> FlowPipeline:
        sampler, guidable = self.settings.sampler, self.settings.method.label_dropout > 0
        return FlowPipeline(
            networks["unet"],
            FlowScheduler(sampler.solver, sampler.shift),
            num_inference_steps=sampler.steps,
            guidance_scale=sampler.guidance_scale if guidable and self.data.num_classes else 1.0,
            guidance_interval=sampler.guidance_interval,
            guidable=guidable,
            **self.pipeline_options(),
        )

    @classmethod
    def suggest(cls, data: DataInfo, gpu_memory: int | None, processes: int = 1) -> Values:
        shared = {
            key: value
            for key, value in Denoising.suggest(data, gpu_memory, processes).items()
            if key != "method.p_mean"
        }
        own: Values = {"model.arch": "adm", "method.prediction_type": "sample", "method.time_scale": 10}
        own |= {"method.times": "logit_normal", "method.p_mean": 0.3, "method.t_min": 0.2}
        own |= {"optim.lr": 5e-4} if gpu_memory else {"optim.lr": 5e-3, "model.num_blocks": 0, "sampler.steps": 8}
        return shared | suggest_transformer(data, gpu_memory) | SHORT_RUN | own

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        if not isinstance(pipeline, PathPipeline) or pipeline.convention.prediction_type == "edm":
            raise UserError(f"run.init_from names a model that is no flow ({type(pipeline).__name__}). Name a flow's.")
        return cls.inherit_path(pipeline.unet, pipeline.convention)
