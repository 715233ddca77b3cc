"""The stages before diffusion, and their base class: the behaviour space, its refinement, the observation's encoder."""

import io
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hfgen.belfusion.animation import animate
from hfgen.belfusion.data.dataset import MotionDataset, MotionInfo, open_motion
from hfgen.belfusion.data.space import PoseSpace
from hfgen.belfusion.metrics import displacement_errors
from hfgen.belfusion.networks import BehaviourModel, ObservationDecoder, ObservationEncoder, Unroller
from hfgen.belfusion.pipeline import BeLFusionPipeline
from hfgen.belfusion.settings import (
    BehaviourSettings,
    BeLFusionSettings,
    ObservationSettings,
    SharedSettings,
    StageSettings,
)
from hfgen.config.schema import dump
from hfgen.config.settings import OptimSettings
from hfgen.config.text import Values
from hfgen.method import Batch, Loss, Method, Optimizer, Phase, Stage
from hfgen.runtime.randomness import SampleRandom


class MotionMethod(Method):
    metrics: ClassVar[tuple[str, ...]] = ("loss",)
    previews_show_data = True
    settings: SharedSettings
    data: MotionInfo

    def __init__(self, settings: SharedSettings, data: MotionInfo) -> None:
        super().__init__(settings, data)
        self.format = data.format
        self.space = PoseSpace(data.format, settings.model.align_heading)

    @classmethod
    def open_data(cls, settings: Any) -> MotionDataset:
        return open_motion(settings)

    def behaviour_model(self) -> BehaviourModel:
        sizes = self.settings.model.model_dump(include={"context_frames", "latent_size", "hidden_size"})
        return BehaviourModel(3 * self.format.joints, self.format.future_frames, **sizes)

    def flat(self, batch: Batch, augmented: bool, last_observed: int | None = None) -> Tensor:
        """The batch as the networks see it: [N, frames, D]."""
        poses, data = batch.samples, self.settings.data
        if augmented:
            poses = self.space.augment(poses, batch.random, data.mirror, data.swap_sides, data.rotate)
        return self.space.encode(poses, last_observed or self.format.observed_frames - 1)[0]

    def pipeline(self, networks: dict[str, Any], **options: Any) -> BeLFusionPipeline:
        return BeLFusionPipeline(
            behaviour=networks.get("behaviour"),
            observation=networks.get("observation"),
            denoiser=networks.get("denoiser"),
            motion_format=asdict(self.format),
            align_heading=self.settings.model.align_heading,
            **options,
        )

    def beside_the_truth(self, futures: np.ndarray, titles: list[str]) -> Image.Image:
        """A row for each of the data's examples: what really followed, then its [futures, frames, joints, 3]."""
        observed, true = np.split(self.data.examples, [self.format.observed_frames], axis=1)
        panels, titles = np.concatenate([true[:, None], futures], axis=1), ["true", *titles]
        pasts = observed.repeat(len(titles), axis=0)
        gif = animate(pasts, np.concatenate(list(panels)), self.format, titles * len(panels), len(titles))
        return Image.open(io.BytesIO(gif))


def draw_codes(behaviour: BehaviourModel, motion: Tensor, random: SampleRandom) -> tuple[Tensor, Tensor]:
    """Codes of [N, ..., frames, D], and their KL term. As in the paper's code, that term takes log σ for log σ²."""
    mean, log_std = (moment.unflatten(0, motion.shape[:-2]) for moment in behaviour.encode(motion.flatten(0, -3)))
    divergence = (mean.square() + log_std.exp() - 1 - log_std).sum(-1) / 2
    return mean + log_std.exp() * random.normal(*mean.shape[1:]), divergence


def _squared_error(motion: Tensor, target: Tensor) -> Tensor:
    return (motion - target).square().sum((1, 2)).mean()


class Behaviour(MotionMethod):
    """Its windows observe only the context, so that it also learns from the start of each clip."""

    name = "belfusion-behaviour"
    schema = BehaviourSettings
    next_command = "hfgen predict {} CLIP --behaviour OTHER_CLIP --out transfer.npz"
    settings: BehaviourSettings

    def __init__(self, settings: BehaviourSettings, data: MotionInfo) -> None:
        super().__init__(settings, data)
        self.behaviour, model = self.behaviour_model(), settings.model
        if settings.method.adversary_weight:
            self.adversary = Unroller(model.latent_size, model.hidden_size, 3 * self.format.joints)

    def phases(self) -> list[Phase]:
        optim, method, model = self.settings.optim, self.settings.method, self.behaviour
        optimizer = Optimizer("behaviour", [model.encoder, model.coupler], optim)
        phases = [Phase("behaviour", self.loss, [optimizer], static=True)]
        if method.adversary_weight:
            constant = OptimSettings(lr=method.adversary_lr, **optim.model_dump(include={"betas", "eps", "amsgrad"}))
            optimizer = Optimizer("adversary", [self.adversary], constant)
            phases += [Phase("adversary", self.adversary_loss, [optimizer], static=True)]
        return phases

    def loss(self, batch: Batch) -> Loss:
        motion, method = self.flat(batch, self.training), self.settings.method
        context, future = motion.tensor_split([self.format.observed_frames], dim=1)
        codes, divergence = draw_codes(self.behaviour, motion, batch.random)
        rebuilt = self.behaviour.decode(codes[:, None], context)
        loss = _squared_error(rebuilt[:, 0], future) + method.kl_weight * divergence.mean()
        ade, _ = displacement_errors(self.space.decode(rebuilt.detach()), self.space.decode(future))
        logged = {"loss": loss, "reconstruction_ade": ade.mean(), "kl": divergence.mean()}
        if method.adversary_weight:  # left out of the logged loss, which would otherwise rise as the adversary learns
            loss = loss - method.adversary_weight * _squared_error(self.adversary(codes, motion.shape[1]), motion)
        return loss, logged

    def adversary_loss(self, batch: Batch) -> Loss:
        motion = self.flat(batch, self.training)
        with torch.no_grad():
            codes, _ = draw_codes(self.behaviour, motion, batch.random)
        return _squared_error(self.adversary(codes, motion.shape[1]), motion)

    def preview(self, pipeline: BeLFusionPipeline, max_batch: int) -> Image.Image:
        """Each example from its own code, and then from those of the others."""
        examples = self.data.examples
        starts, sources = examples[:, : self.format.observed_frames], range(len(examples))
        futures = [pipeline.transfer(examples[source], starts, up_axis="y").futures for source in sources]
        return self.beside_the_truth(np.concatenate(futures, axis=1), [f"code of row {row + 1}" for row in sources])


class Refinement(Behaviour):
    name = "belfusion-refinement"

    def __init__(self, settings: BehaviourSettings, data: MotionInfo) -> None:
        super().__init__(settings, data)
        self.behaviour.encoder.requires_grad_(False)

    def phases(self) -> list[Phase]:
        optimizer = Optimizer("coupler", [self.behaviour.coupler], self.settings.optim)
        return [Phase("coupler", self.loss, [optimizer], static=True)]


class Autoencoding(MotionMethod):
    """Its windows are the observed frames and one before them."""

    name = "belfusion-observation"
    schema = ObservationSettings
    next_command = "the same command without run.stage"
    settings: ObservationSettings

    def __init__(self, settings: ObservationSettings, data: MotionInfo) -> None:
        super().__init__(settings, data)
        sizes = 3 * self.format.joints, settings.model.observation_size
        self.observation = ObservationEncoder(*sizes)
        self.decoder = ObservationDecoder(*sizes, settings.method.accumulate)

    def phases(self) -> list[Phase]:
        optimizer = Optimizer("observation", [self.observation, self.decoder], self.settings.optim)
        return [Phase("observation", self.loss, [optimizer], dense=True, static=True)]

    def loss(self, batch: Batch) -> Loss:
        motion = self.flat(batch, self.training, last_observed=-1)
        first, observed = motion[:, 0], motion[:, 1:]
        rebuilt = self.decoder(self.observation(observed), first, observed.shape[1])
        return (rebuilt - observed).square().sum() / motion.numel()


def earlier_stages(settings: BeLFusionSettings) -> list[Stage]:
    """Each gets only the settings that it uses, so that a run which differs in the others can take a copy of it."""
    everything = dump(settings)

    def stage(name: str, method: type[Method], model_keys: str, values: Values, *needs: str) -> Stage:
        shared = [key for key in everything if key.startswith(("optim.", "eval."))]
        shared += [f"model.{key}" for key in ("align_heading", *model_keys.split())]
        own = {}
        for key, value in getattr(settings, name).model_dump(exclude_none=True).items():
            section = "optim" if key in OptimSettings.model_fields else "train"
            own[f"{section if key in StageSettings.model_fields else 'method'}.{key}"] = value
        any_size = {"model.arch": "mlp"}  # no denoiser is built here, and an MLP fits any code
        plain = any_size | {"eval.metrics": ["loss"], "data.multimodal_futures": 0}
        return Stage(name, method, {key: everything[key] for key in shared} | plain | values | own, needs)

    sizes, window = "latent_size hidden_size context_frames", {"data.observed_frames": settings.model.context_frames}
    stages = [stage("behaviour", Behaviour, sizes, window)]
    if settings.refinement.has_duration:
        losses = {"method.kl_weight": 0, "method.adversary_weight": 0}
        stages += [stage("refinement", Refinement, sizes, window | losses, "behaviour")]
    return [*stages, stage("observation", Autoencoding, "observation_size", {"data.future_frames": 1})]
