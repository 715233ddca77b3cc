"""TBSM: Sun et al., "Three-Body Scattering for Generative Modeling", arXiv 2607.18198.

The three bodies are a generated projectile x_p, a real source x_r and a generated source x_s. In each feature space,
the projectile is pulled towards x_r and pushed away from x_s.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers import DiffusionPipeline
from torch import Tensor, nn

from hfgen.config.schema import dump
from hfgen.config.settings import DURATIONS, OptimSettings
from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.diffusion.denoiser import FlowParameterisation
from hfgen.diffusion.flow import Flow, FlowBase
from hfgen.diffusion.flow_pipelines import FlowPipelineBase, TBSMPipeline
from hfgen.diffusion.networks.tracker import FeatureNorm, Tracker
from hfgen.diffusion.pipelines import EDMPipelineBase
from hfgen.diffusion.settings import PREDICTS_NOISE, TBSMSettings
from hfgen.diffusion.sizing import CPU_MUON, SHORT_RUN
from hfgen.errors import UserError, with_article
from hfgen.evaluation.names import SAMPLE_METRICS
from hfgen.files import safe_name
from hfgen.method import Batch, Loss, Optimizer, Phase, Progress, Stage
from hfgen.models.autoencoder import LatentDecoder, LatentSpace
from hfgen.models.encoders import RANDOM, load_encoder
from hfgen.runtime.randomness import SampleRandom

_DISTANCE_EPS, _LEAST_LOSS = 1e-6, 1e-8


def bearing(start: Tensor, goal: Tensor) -> Tensor:
    """The direction from each sample of `start` to that of `goal`, with unit RMS; zero where they coincide."""
    offset = (goal - start).flatten(1)
    length = torch.linalg.vector_norm(offset, dim=1, keepdim=True)
    return (offset * (math.sqrt(offset.shape[1]) / (length + _DISTANCE_EPS))).reshape(start.shape)


def scattering_vector(projectile: Tensor, real: Tensor, source: Tensor | None, repulsion: float) -> Tensor:
    """Y = b_r − λ·b_s. At λ = 1, its mean is √d times the velocity of the energy distance's gradient flow."""
    towards = bearing(projectile, real)
    return towards if source is None else towards - repulsion * bearing(projectile, source)


class Losses(NamedTuple):
    generator: Tensor
    tracker: Tensor | None


def scatter(
    projectile: Tensor,
    real: Tensor,
    source: Tensor | None,
    repulsion: float,
    tracking: float = 0,
    track: Callable[[Tensor], Tensor] | None = None,
    along: Tensor | None = None,
) -> Losses:
    """ℓ, whose gradient moves the projectile along m = (1 − ρ)·Y + ρ·u, and τ, which trains `track` to give u ≈ Y.

    The tracker is queried at the fraction α = (1 − λ)·`along` of the way from the projectile to the real source.
    """
    h_p = projectile.detach()
    m = y = scattering_vector(h_p, real, source, repulsion).detach()
    tracker_loss = None
    if track is not None:
        alpha = 0.0 if along is None else (1 - repulsion) * along.reshape(-1, *[1] * (h_p.ndim - 1))
        u = track(h_p + alpha * (real.detach() - h_p)).float()
        m, tracker_loss = y.lerp(u.detach(), tracking), F.mse_loss(u, y)
    # This is (h_p − sg(h_p + m))², in an order in which a large h_p cannot round a small m away.
    return Losses((projectile - h_p - m).square().mean(), tracker_loss)


def self_normalised(loss: Tensor) -> Tensor:
    """A loss divided by its own value, so that spaces count by their weights alone."""
    return loss / loss.detach().clamp(min=_LEAST_LOSS)


class TBSM(FlowBase):
    """A subclass may override `draw_time` or the whole `loss`."""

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
                self.trackers.append(Tracker(features, data.num_classes, **sizes, conditions=data.conditions))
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

    def draw_time(self, random: SampleRandom) -> Tensor:
        """[N]: the t from which each projectile is generated."""
        return self.times[(random.uniform() * len(self.times)).long()] if len(self.times) else random.uniform()

    def bodies(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The images x_p; the images x_r, followed by x_s if there is repulsion; and the times."""
        real, labels, random = batch
        generate: Callable[..., Tensor] = partial(self.denoiser, labels=labels, **batch.condition)
        t = self.draw_time(random)
        projectile = self.images(generate(self.parameterisation.add_noise(real, random.normal(*real.shape[1:]), t), t))
        with torch.no_grad():
            sources = [real]
            if self.settings.method.repulsion:
                noise = self.parameterisation.noise_scale * random.normal(*real.shape[1:])
                self._switch_dropout(False)
                sources.append(generate(noise, torch.ones_like(t)))
                self._switch_dropout(self.training)
            return projectile, torch.cat([self.images(source) for source in sources]), t

    def features(self, space: int, projectile: Tensor, sources: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """h_p, h_r and h_s in one space. The real features also go into its running moments."""
        encoder, norm = self.encoders[space], self.norms[space]
        h_p = norm(encoder(projectile).float())
        with torch.no_grad():
            features = encoder(sources).float()
            norm.observe(features[: len(projectile)])
            h_r, *h_s = norm(features).split(len(projectile))
        return h_p, h_r, h_s[0] if h_s else None

    def loss(self, batch: Batch) -> Loss:
        """Σ_k w_k·(ℓ_k / sg(ℓ_k) + τ_k / sg(τ_k)) over the spaces k, with the ℓ and τ of `scatter`."""
        method = self.settings.method
        projectile, sources, t = self.bodies(batch)
        objective, logged = t.new_zeros(()), {"loss": t.new_zeros(())}
        for k, (name, weight) in enumerate(zip(self.space_names, self.weights, strict=True)):
            h_p, h_r, h_s = self.features(k, projectile, sources)
            track = (
                partial(self.trackers[k], labels=batch.labels, t=t, others=batch.condition) if self.trackers else None
            )
            losses = scatter(h_p, h_r, h_s, method.repulsion, method.tracking, track, batch.random.uniform())
            for kind, value in (("space", losses.generator), ("tracker", losses.tracker)):
                if value is not None:
                    objective = objective + weight * self_normalised(value)
                    logged[f"{kind}/{name}"] = value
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
        """Refuse a space that cannot be loaded now, and not after the flow stage has been trained."""
        assert settings.data.channels and settings.data.resolution
        with torch.device("meta"):
            for name, side in settings.method.sized_spaces():
                load_encoder(name, (settings.data.channels, *settings.data.resolution), side)

    @classmethod
    def stages(cls, settings: TBSMSettings) -> list[Stage]:
        ratio = settings.flow.duration
        if not ratio:
            return []
        own, known = dump(settings), dict(Flow.schema.entries())
        values = {key: value for key, value in own.items() if key.startswith(("model.", "method.")) and key in known}
        values |= {f"method.{key}": value for key, value in settings.flow if f"method.{key}" in known}
        key = next(f"train.{name}" for name in DURATIONS if own[f"train.{name}"] is not None)
        values[key] = math.ceil(ratio * own[key]) if key == "train.steps" else ratio * own[key]
        sampler = {"sampler.steps": 10, "sampler.solver": "euler", "method.label_dropout": 0}
        optim = SHORT_RUN | (CPU_MUON if settings.flow.optim == "muon" else {}) | {"optim.lr": settings.flow.lr}
        return [Stage("flow", Flow, values | optim | sampler)]

    @classmethod
    def suggest(cls, data: DataInfo, gpu_memory: int | None, processes: int = 1) -> Values:
        known, flow = dict(cls.schema.entries()), Flow.suggest(data, gpu_memory, processes)
        values = {key: value for key, value in flow.items() if key in known and key not in CPU_MUON} | SHORT_RUN
        values |= {f"flow.{key}": flow[f"method.{key}"] for key in ("times", "p_mean", "t_min")}
        values |= {key: flow[key] / 4 for key in ("train.minutes", "train.kimg") if key in flow}
        values |= {"flow.duration": 4, "flow.lr": flow["optim.lr"], "model.dropout": 0}
        values |= {"flow.optim": flow["optim.name"]}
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
        if isinstance(pipeline, FlowPipelineBase):
            parameterisation = pipeline.parameterisation
        elif not isinstance(pipeline, EDMPipelineBase):
            raise UserError(
                f"TBSM starts from a flow, EDM, EDM2 or TBSM model, not from {with_article(type(pipeline).__name__)}."
            )
        elif (name := pipeline.config.precond["name"]) not in ("edm", "sample"):
            raise UserError(
                f"run.init_from has the preconditioning {name}, and {PREDICTS_NOISE}. Start from a flow, or from a "
                "model with the preconditioning edm or sample."
            )
        else:
            sigma_data = pipeline.config.precond.get("sigma_data", 0.5)
            parameterisation = FlowParameterisation("edm", sigma_data=sigma_data, precond=name)
        latents = {"data.latent_mean": pipeline.latent_space.mean} if pipeline.latent_space else {}
        return cls.inherit_network(pipeline.unet, parameterisation) | latents
