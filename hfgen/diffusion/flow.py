"""Flow matching, as in SiT (Ma et al., arXiv 2401.08740) and JiT (Li and He, 2025). Here t = 1 is pure noise."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from diffusers import DiffusionPipeline
from torch import Tensor

from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.diffusion.alignment import Aligned
from hfgen.diffusion.denoiser import Denoiser, FlowParameterisation
from hfgen.diffusion.flow_pipelines import FlowPipeline, FlowPipelineBase
from hfgen.diffusion.network_settings import AnyBackboneSettings
from hfgen.diffusion.networks import build_backbone, describe_backbone, is_static, usable_conditions
from hfgen.diffusion.networks.mp_unet import force_weight_norm
from hfgen.diffusion.schedulers import FlowScheduler
from hfgen.diffusion.settings import FlowSettings
from hfgen.diffusion.sizing import SHORT_RUN, suggest_optimizer, suggest_small_adm, suggest_transformer, suggest_unet
from hfgen.errors import UserError
from hfgen.method import Batch, Loss, Method, Optimizer, Phase, Progress
from hfgen.pipelines.image import names_by_id
from hfgen.runtime.randomness import SampleRandom


class FlowBase(Method):
    """What flow matching and TBSM share: any backbone, and its parameterisation."""

    averaged = ("unet",)

    def __init__(self, settings: Any, data: DataInfo) -> None:
        super().__init__(settings, data)
        stated = settings.method.model_dump(include=set(asdict(FlowParameterisation())))
        self.parameterisation = FlowParameterisation(**stated)
        self.unet = build_backbone(settings.model, data.shape, data.num_classes, conditions=data.conditions)

    @property
    def denoiser(self) -> Denoiser:
        return Denoiser(self.unet, self.parameterisation)

    def phase(self, name: str, loss: Callable[[Batch], Loss], *others: Optimizer) -> Phase:
        optimizers = [Optimizer("unet", [self.unet], self.settings.optim), *others]
        return Phase(name, loss, optimizers, dense=True, static=is_static(self.unet))

    def before_step(self, progress: Progress) -> None:
        if self.settings.model.arch == "edm2":
            force_weight_norm(self.unet)

    def pipeline_options(self) -> dict[str, Any]:
        return {"convention": asdict(self.parameterisation), "id2label": names_by_id(self.data.class_names)}

    @classmethod
    def usable_conditions(cls, settings: Any) -> tuple[str, ...]:
        return usable_conditions(settings.model)

    @classmethod
    def inherit_network(cls, network: Any, parameterisation: FlowParameterisation) -> Values:
        """The settings under which this network is built again and called in the same way."""
        known = cls.schema.sections()["method"].model_fields
        stated = {f"method.{key}": value for key, value in asdict(parameterisation).items() if key in known}
        return describe_backbone(network, AnyBackboneSettings) | stated


class Flow(Aligned, FlowBase):
    """A subclass may override `draw_time` or the whole `loss`."""

    name = "flow"
    schema = FlowSettings
    lora_bases = (FlowPipeline,)
    settings: FlowSettings

    def __init__(self, settings: FlowSettings, data: DataInfo) -> None:
        super().__init__(settings, data)
        self.add_alignment()

    def phases(self) -> list[Phase]:
        return [self.with_alignment(self.phase("match", self.loss))]

    def draw_time(self, random: SampleRandom) -> Tensor:
        """[N]: each sample's t in training."""
        method = self.settings.method
        if method.times == "uniform":
            return random.uniform()
        return (method.p_mean + method.p_std * random.normal()).sigmoid()

    def loss(self, batch: Batch) -> Loss:
        """‖v(x_t, t) − (ε − x₀)‖² with x_t = (1 − t)·x₀ + t·ε. For a predicted x₀, that is its error over t."""
        method = self.settings.method
        x0, labels, random = batch.with_label_dropout(method.label_dropout)
        t = self.draw_time(random).reshape(-1, 1, 1, 1)
        noise = random.normal(*x0.shape[1:])
        x_t = self.parameterisation.add_noise(x0, noise, t)
        if method.prediction_type == "velocity":
            error = self.denoiser.velocity(x_t, t, labels=labels, **batch.condition) - (method.noise_scale * noise - x0)
        else:
            error = (self.denoiser(x_t, t, labels=labels, **batch.condition) - x0) / t.clamp(min=method.t_min)
        return error.square().mean()

    def pipeline(self, networks: dict[str, Any]) -> FlowPipeline:
        sampler, guidable = self.settings.sampler, self.settings.method.label_dropout > 0
        has_null = self.data.conditions.has_null or (guidable and self.data.num_classes)
        return FlowPipeline(
            networks["unet"],
            FlowScheduler(sampler.solver, sampler.shift),
            num_inference_steps=sampler.steps,
            guidance_scale=sampler.guidance_scale if has_null else 1.0,
            guidance_interval=sampler.guidance_interval,
            guidable=guidable,
            **self.pipeline_options(),
        )

    @classmethod
    def unshardable(cls, settings: Any) -> str | None:
        return "model.arch=edm2" if settings.model.arch == "edm2" else None  # it normalises its weights in place

    @classmethod
    def suggest(cls, data: DataInfo, gpu_memory: int | None, processes: int = 1) -> Values:
        own: Values = {"model.arch": "adm", "method.prediction_type": "sample", "method.time_scale": 10}
        own |= {"method.times": "logit_normal", "method.p_mean": 0.3, "method.t_min": 0.2}
        own |= {"sampler.solver": "multistep", "sampler.steps": 20 if gpu_memory else 10}
        if data.conditions.task and not gpu_memory:  # given an image, these are as good, and nearer to the truth
            own |= {"sampler.solver": "euler", "sampler.steps": 12}
        values = suggest_unet(data, gpu_memory) | suggest_transformer(data, gpu_memory)
        values |= {} if gpu_memory else suggest_small_adm(data, values)
        return values | SHORT_RUN | suggest_optimizer(gpu_memory) | own

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        if not isinstance(pipeline, FlowPipelineBase) or pipeline.parameterisation.prediction_type == "edm":
            raise UserError(f"run.init_from names a model that is no flow ({type(pipeline).__name__}). Name a flow's.")
        return cls.inherit_network(pipeline.unet, pipeline.parameterisation)
