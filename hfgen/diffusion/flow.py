"""The loss of flow matching, and what TBSM shares with it."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from diffusers import DiffusionPipeline

from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.diffusion.backbones import AnyBackboneSettings, build_backbone, describe_backbone, is_static
from hfgen.diffusion.flow_settings import FlowSettings
from hfgen.diffusion.networks.magnitude import force_weight_norm
from hfgen.diffusion.pipelines.flow import FlowPipeline, PathPipeline
from hfgen.diffusion.schedulers.convention import Convention, column
from hfgen.diffusion.schedulers.flow import FlowScheduler
from hfgen.diffusion.sizing import SHORT_RUN, suggest_transformer, suggest_unet
from hfgen.errors import UserError
from hfgen.method import Batch, Loss, Method, Optimizer, Phase, Progress
from hfgen.pipelines.image import names_by_id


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
        method, convention = self.settings.method, self.convention
        clean, labels, random = batch.with_label_dropout(method.label_dropout)
        if method.times == "uniform":
            t = random.uniform()
        else:
            t = (method.p_mean + method.p_std * random.normal()).sigmoid()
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
        own: Values = {"model.arch": "adm", "method.prediction_type": "sample", "method.time_scale": 10}
        own |= {"method.times": "logit_normal", "method.p_mean": 0.3, "method.t_min": 0.2}
        own |= {"optim.lr": 5e-4} if gpu_memory else {"optim.lr": 5e-3, "model.num_blocks": 0, "sampler.steps": 8}
        return suggest_unet(data, gpu_memory) | suggest_transformer(data, gpu_memory) | SHORT_RUN | own

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        if not isinstance(pipeline, PathPipeline) or pipeline.convention.prediction_type == "edm":
            raise UserError(f"run.init_from names a model that is no flow ({type(pipeline).__name__}). Name a flow's.")
        return cls.inherit_path(pipeline.unet, pipeline.convention)
