"""One step of TBSM: three bodies for each sample, scattered in each space."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline
from torch import Tensor, nn

from hfgen.config.schema import dump
from hfgen.config.settings import DURATIONS, OptimSettings
from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.diffusion.flow import Flow, PathMethod
from hfgen.diffusion.networks.tracker import Tracker
from hfgen.diffusion.pipelines.denoiser import DenoiserPipeline
from hfgen.diffusion.pipelines.flow import PathPipeline
from hfgen.diffusion.pipelines.tbsm import TBSMPipeline
from hfgen.diffusion.scattering import FeatureNorm, scatter, unit
from hfgen.diffusion.schedulers.convention import PREDICTS_NOISE, Convention
from hfgen.diffusion.sizing import SHORT_RUN
from hfgen.diffusion.tbsm_settings import TBSMSettings
from hfgen.errors import UserError, with_article
from hfgen.evaluation.names import SAMPLE_METRICS
from hfgen.files import safe_name
from hfgen.method import Batch, Loss, Optimizer, Phase, Progress, Stage
from hfgen.models.autoencoder import LatentDecoder, LatentSpace
from hfgen.models.encoders import RANDOM, load_encoder


class TBSM(PathMethod):
    name = "tbsm"
    schema = TBSMSettings
    frozen = ("decoder", "encoders")
    metrics = SAMPLE_METRICS  # the loss has a floor, and is no measure of progress
    calibration_samples = 256
    last_stage = "tbsm"
    settings: TBSMSettings
    times: Tensor

    def __init__(self, settings: TBSMSettings, data: DataInfo) -> None:
        super().__init__(settings, data)
        method, source, shape = settings.method, settings.data, data.shape
        self.decoder: nn.Module = nn.Identity()
        if source.vae:
            space = LatentSpace(source.latent_mean or [], source.latent_std or [], bool(source.vae_unit_range))
            self.decoder = LatentDecoder(source.vae, space, settings.model.gradient_checkpointing)
            shape = self.decoder.image_shape(shape)
        self.encoders: Any = nn.ModuleList()
        self.norms: Any = nn.ModuleList()
        self.trackers: Any = nn.ModuleList()
        for name, side in method.sized_spaces():
            encoder, features = load_encoder(name, shape, side)
            self.encoders.append(encoder)
            self.norms.append(FeatureNorm(features[0], method.norms(name)))
            if method.tracking:
                sizes = settings.tracker.model_dump(exclude={"lr", "betas"})
                self.trackers.append(Tracker(features, data.num_classes, **sizes))
        self.weights = method.space_weights or [1.0] * len(method.spaces)
        self.space_names = [f"{index}-{safe_name(Path(name).name)}" for index, name in enumerate(method.spaces)]
        self.register_buffer("times", torch.tensor(method.t_sampling, dtype=torch.float32), persistent=False)

    def phases(self) -> list[Phase]:
        optim = OptimSettings(lr=self.settings.tracker.lr, betas=self.settings.tracker.betas)
        tracking = [Optimizer("trackers", list(self.trackers), optim)] if self.trackers else []
        return [self.phase("scatter", self.loss, *tracking)]

    def images(self, samples: Tensor) -> Tensor:
        return self.decoder(samples) / 2 + 0.5

    def calibrate(self, batches: Iterator[Batch]) -> None:
        for batch in batches:
            for samples in batch.samples.split(self.settings.train.micro_batch or len(batch.samples)):
                real = self.images(samples)
                for encoder, norm in zip(self.encoders, self.norms, strict=True):
                    norm.observe(encoder(real).float())
        for norm in self.norms:
            norm.update(decay=0)

    def before_step(self, progress: Progress) -> None:
        super().before_step(progress)
        for tracker in self.trackers:
            tracker.refine()

    def bodies(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """As images, the projectiles, and the real sources followed by the generated ones; and the times."""
        (real, labels, random), convention = batch, self.convention
        generate = partial(convention.clean, self.unet, labels=labels)
        t = self.times[(random.uniform() * len(self.times)).long()] if len(self.times) else random.uniform()
        projectile = self.images(generate(convention.mix(real, random.normal(*real.shape[1:]), t), t))
        with torch.no_grad():
            sources = [real]
            if self.settings.method.repulsion:
                noise = convention.noise_scale * random.normal(*real.shape[1:])
                self._switch_dropout(False)
                sources.append(generate(noise, torch.ones_like(t)))
                self._switch_dropout(self.training)
            return projectile, torch.cat([self.images(source) for source in sources]), t

    def loss(self, batch: Batch) -> Loss:
        method, (projectile, sources, t) = self.settings.method, self.bodies(batch)
        objective, logged, count = t.new_zeros(()), {"loss": t.new_zeros(())}, len(t)
        for index, (name, weight) in enumerate(zip(self.space_names, self.weights, strict=True)):
            encoder, norm = self.encoders[index], self.norms[index]
            here = norm(encoder(projectile).float())
            with torch.no_grad():
                features = encoder(sources).float()
                norm.observe(features[:count])
                real, *generated = norm(features).split(count)
            track = partial(self.trackers[index], labels=batch.labels, t=t) if self.trackers else None
            source, along = generated[0] if generated else None, batch.random.uniform()
            losses = scatter(here, real, source, method.repulsion, method.tracking, track, along)
            for kind, value in (("space", losses.generator), ("tracker", losses.tracker)):
                if value is not None:
                    objective, logged[f"{kind}/{name}"] = objective + weight * unit(value), value
            logged["loss"] = logged["loss"] + weight / sum(self.weights) * losses.generator
        return objective, logged

    def after_step(self, progress: Progress) -> None:
        for norm in self.norms:
            norm.update(self.settings.method.statistics_decay, self.mean_across_processes)

    def _switch_dropout(self, on: bool) -> None:
        if self.settings.model.dropout:
            self.unet.train(on)

    def pipeline(self, networks: dict[str, Any]) -> TBSMPipeline:
        return TBSMPipeline(networks["unet"], t_sampling=self.settings.method.t_sampling, **self.pipeline_options())

    @classmethod
    def check(cls, settings: TBSMSettings, data: DataInfo, micro_batch: int) -> None:
        """A space that cannot be used must not come to light only after the flow has been trained."""
        assert settings.data.channels and settings.data.resolution
        with torch.device("meta"):
            for name, side in settings.method.sized_spaces():
                load_encoder(name, (settings.data.channels, *settings.data.resolution), side)

    @classmethod
    def stages(cls, settings: TBSMSettings) -> list[Stage]:
        if not (ratio := settings.flow.duration):
            return []
        own, known = dump(settings), dict(Flow.schema.entries())
        values = {key: value for key, value in own.items() if key.startswith(("model.", "method.")) and key in known}
        values |= {f"method.{key}": value for key, value in settings.flow if f"method.{key}" in known}
        key = next(key for name in DURATIONS if own[key := f"train.{name}"] is not None)
        values[key] = math.ceil(ratio * own[key]) if key == "train.steps" else ratio * own[key]
        sampler = {"sampler.steps": 10, "sampler.solver": "euler", "method.label_dropout": 0}
        return [Stage("flow", Flow, values | SHORT_RUN | sampler | {"optim.lr": settings.flow.lr})]

    @classmethod
    def suggest(cls, data: DataInfo, gpu_memory: int | None, processes: int = 1) -> Values:
        known, flow = dict(cls.schema.entries()), Flow.suggest(data, gpu_memory, processes)
        values = {key: value for key, value in flow.items() if key in known}
        values |= {f"flow.{key}": flow[f"method.{key}"] for key in ("times", "p_mean", "t_min")}
        values |= {key: flow[key] / 4 for key in ("train.minutes", "train.kimg") if key in flow}
        values |= {"flow.duration": 4, "flow.lr": flow["optim.lr"], "model.dropout": 0}
        if gpu_memory is None or data.shape[0] > 4:
            return values | {
                "method.spaces": [RANDOM],
                "method.repulsion": 0.95,
                "method.tracking": 0,
                "optim.lr": 3e-4,
            }
        # The paper's spaces, but only the cheapest for small images. Its networks hold much memory for each image.
        spaces = {"method.spaces": ["resnet-18"]} if max(data.shape[1:]) <= 32 and data.shape[0] < 4 else {}
        return values | spaces | {"train.micro_batch": max(1, min(flow["train.micro_batch"], gpu_memory >> 31))}

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        if isinstance(pipeline, PathPipeline):
            convention = pipeline.convention
        elif not isinstance(pipeline, DenoiserPipeline):
            raise UserError(
                f"TBSM starts from a flow, EDM, EDM2 or TBSM model, not from {with_article(type(pipeline).__name__)}."
            )
        elif (name := pipeline.config.precond["name"]) != "edm":
            raise UserError(
                f"run.init_from has the preconditioning {name}, and {PREDICTS_NOISE}. Start from a flow, or from a "
                "model with the preconditioning edm."
            )
        else:
            convention = Convention("edm", sigma_data=pipeline.config.precond.get("sigma_data", 0.5))
        latents = {"data.latent_mean": space.mean} if (space := pipeline.latent_space) else {}
        return cls.inherit_path(pipeline.unet, convention) | latents
