"""The stages before diffusion, and their base class: the behaviour space, the observation's encoder, root motion."""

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
from hfgen.belfusion.networks import BehaviourModel, ConstantInputGRU, ObservationDecoder, ObservationEncoder
from hfgen.belfusion.pipeline import BeLFusionPipeline
from hfgen.belfusion.root_motion import RootMotion
from hfgen.belfusion.settings import (
    BehaviourSettings,
    BeLFusionSettings,
    ObservationSettings,
    SharedSettings,
    StageSettings,
)
from hfgen.config.schema import dump
from hfgen.config.settings import DURATIONS, OptimSettings
from hfgen.config.text import Values
from hfgen.method import Batch, Loss, Method, Optimizer, Phase, Stage
from hfgen.runtime.randomness import SampleRandom


class MotionMethod(Method):
    """What all stages share: the data, its augmentation, the exported pipeline and the previews."""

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

    def root_motion_model(self) -> RootMotion:
        hips = [joint - 1 for pair in self.format.skeleton.sides[:1] for joint in pair]
        return RootMotion(self.format.joints, self.format.fps, hips or None)

    def network_input(self, batch: Batch, augmented: bool, last_observed: int | None = None) -> Tensor:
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
            root_motion=networks.get("root_motion"),
            rigid=self.settings.model.rigid,
            motion_format=asdict(self.format),
            align_heading=self.settings.model.align_heading,
            **options,
        )

    def preview_grid(self, futures: np.ndarray, titles: list[str]) -> Image.Image:
        """A GIF with a row for each of the data's examples: the true future, then its [futures, frames, joints, 3]."""
        observed, true = np.split(self.data.examples, [self.format.observed_frames], axis=1)
        panels, titles = np.concatenate([true[:, None], futures], axis=1), ["true", *titles]
        pasts = observed.repeat(len(titles), axis=0)
        motion = np.concatenate([pasts, np.concatenate(list(panels))], axis=1)
        gif = animate(motion, self.format.observed_frames, self.format, titles * len(panels), len(titles))
        return Image.open(io.BytesIO(gif))


def draw_codes(behaviour: BehaviourModel, motion: Tensor, random: SampleRandom) -> tuple[Tensor, Tensor]:
    """Codes of [N, ..., frames, D], and their KL term. As in the paper's code, that term takes log σ for log σ²."""
    mean, log_std = (moment.unflatten(0, motion.shape[:-2]) for moment in behaviour.encode(motion.flatten(0, -3)))
    divergence = (mean.square() + log_std.exp() - 1 - log_std).sum(-1) / 2
    return mean + log_std.exp() * random.normal(*mean.shape[1:]), divergence


def _squared_error(motion: Tensor, target: Tensor) -> Tensor:
    return (motion - target).square().sum((1, 2)).mean()


class Behaviour(MotionMethod):
    """Trains the behaviour space. A window is only the context and the future, so the start of each clip is used."""

    name = "belfusion-behaviour"
    schema = BehaviourSettings
    next_command = "hfgen predict {} CLIP --behaviour OTHER_CLIP --out transfer.npz"
    settings: BehaviourSettings

    def __init__(self, settings: BehaviourSettings, data: MotionInfo) -> None:
        super().__init__(settings, data)
        self.behaviour, model = self.behaviour_model(), settings.model
        if settings.method.adversary_weight:
            self.adversary = ConstantInputGRU(model.latent_size, model.hidden_size, 3 * self.format.joints)

    def phases(self) -> list[Phase]:
        optim, method, model = self.settings.optim, self.settings.method, self.behaviour
        optimizer = Optimizer("behaviour", [model.encoder, model.coupler], optim)
        phases = [Phase("behaviour", self.loss, [optimizer], static=True)]
        if method.adversary_weight:
            constant = OptimSettings(lr=method.adversary_lr, **optim.model_dump(include={"betas", "eps", "amsgrad"}))
            optimizer = Optimizer("adversary", [self.adversary], constant)
            phases.append(Phase("adversary", self.adversary_loss, [optimizer], static=True))
        return phases

    def loss(self, batch: Batch) -> Loss:
        """L_rec + β·L_KL − δ·L_aux. The encoder works against the adversary, so that the code holds no pose."""
        beta, delta = self.settings.method.kl_weight, self.settings.method.adversary_weight
        motion = self.network_input(batch, self.training)
        context, future = motion.tensor_split([self.format.observed_frames], dim=1)
        z, kl = draw_codes(self.behaviour, motion, batch.random)
        decoded = self.behaviour.decode(z[:, None], context)
        loss = _squared_error(decoded[:, 0], future) + beta * kl.mean()
        ade, _ = displacement_errors(self.space.decode(decoded.detach()), self.space.decode(future))
        logged = {"loss": loss, "reconstruction_ade": ade.mean(), "kl": kl.mean()}
        if delta:  # left out of the logged loss, which would otherwise rise as the adversary learns
            loss = loss - delta * _squared_error(self.adversary(z, motion.shape[1]), motion)
        return loss, logged

    def adversary_loss(self, batch: Batch) -> Loss:
        """L_aux: the squared error of the motion that the adversary decodes from the code alone."""
        motion = self.network_input(batch, self.training)
        with torch.no_grad():
            codes, _ = draw_codes(self.behaviour, motion, batch.random)
        return _squared_error(self.adversary(codes, motion.shape[1]), motion)

    def preview(self, pipeline: BeLFusionPipeline, max_batch: int) -> Image.Image:
        """Each example continued with the behaviour code of every example, its own included."""
        examples = self.data.examples
        starts, sources = examples[:, : self.format.observed_frames], range(len(examples))
        futures = [pipeline.transfer(examples[source], starts, up_axis="y").futures for source in sources]
        return self.preview_grid(np.concatenate(futures, axis=1), [f"code of row {row + 1}" for row in sources])


class Refinement(Behaviour):
    """Trains the coupler alone, on L_rec."""

    name = "belfusion-refinement"

    def __init__(self, settings: BehaviourSettings, data: MotionInfo) -> None:
        super().__init__(settings, data)
        self.behaviour.encoder.requires_grad_(False)

    def phases(self) -> list[Phase]:
        optimizer = Optimizer("coupler", [self.behaviour.coupler], self.settings.optim)
        return [Phase("coupler", self.loss, [optimizer], static=True)]


class ObservationAutoencoder(MotionMethod):
    """Trains the observation's encoder. A window is the observed frames and one frame before them."""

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
        """The mean squared error of the autoencoder, which is given the first frame."""
        motion = self.network_input(batch, self.training, last_observed=-1)
        first, observed = motion[:, 0], motion[:, 1:]
        decoded = self.decoder(self.observation(observed), first, observed.shape[1])
        return (decoded - observed).square().sum() / motion.numel()


class Travel(MotionMethod):
    """Trains root motion, on real poses and their root's velocity v*."""

    name = "belfusion-root-motion"
    schema = SharedSettings
    next_command = "the same command without run.stage"

    def __init__(self, settings: SharedSettings, data: MotionInfo) -> None:
        super().__init__(settings, data)
        self.root_motion = self.root_motion_model()

    @classmethod
    def open_data(cls, settings: Any) -> MotionDataset:
        return open_motion(settings, with_root=True)

    def phases(self) -> list[Phase]:
        optimizer = Optimizer("root_motion", [self.root_motion], self.settings.optim)
        return [Phase("root_motion", self.loss, [optimizer], dense=True, static=True)]

    def loss(self, batch: Batch) -> Loss:
        """‖Σ_k w_k v_k − v*‖ + ‖v_free − v*‖ + 0.1·H(w*, w), over the footings k with weights w.

        The true footing w* is the slowest joint, or none if all are faster than 0.4 m/s.
        """
        motion, data = batch.samples, self.settings.data
        if self.training:
            motion = self.space.augment(motion, batch.random, data.mirror, data.swap_sides, data.rotate)
        logits, velocities = self.root_motion(motion[:, :, :-1])
        true = self.format.fps * motion[:, :, -1].diff(dim=1)
        speeds, free_error = (velocities - true[:, :, None]).norm(dim=3).tensor_split([-1], dim=2)
        footing = (-torch.cat([speeds.detach(), torch.full_like(free_error, 0.4)], dim=2) / 0.05).softmax(2)
        cross_entropy = -(footing * logits.log_softmax(2)).sum(2).mean()
        error = ((logits.softmax(2)[..., None] * velocities).sum(2) - true).norm(dim=2).mean()
        return error + free_error.mean() + 0.1 * cross_entropy, {"velocity_error": error}


def earlier_stages(settings: BeLFusionSettings) -> list[Stage]:
    """Each stage gets only the settings that it uses, so a run that differs in other settings can reuse a copy."""
    everything = dump(settings)

    def stage(name: str, method: type[Method], model_keys: list[str], values: Values, *needs: str) -> Stage:
        shared = [key for key in everything if key.startswith(("optim.", "eval."))]
        shared += [f"model.{key}" for key in ("align_heading", "rigid", *model_keys)]
        own = {}
        for key, value in getattr(settings, name).model_dump(exclude_none=True).items():
            if key not in StageSettings.model_fields:
                own[f"method.{key}"] = value
            elif key in OptimSettings.model_fields:
                own[f"optim.{key}"] = value
            else:
                own[f"train.{key}"] = value
        # These stages build no denoiser. Naming the MLP only lifts the U-Net's constraint on the code's size.
        fixed = {"model.arch": "mlp", "eval.metrics": ["loss"], "data.multimodal_futures": 0}
        return Stage(name, method, {key: everything[key] for key in shared} | fixed | values | own, needs)

    sizes = ["latent_size", "hidden_size", "context_frames"]
    window = {"data.observed_frames": settings.model.context_frames}
    stages = [stage("behaviour", Behaviour, sizes, window)]
    if settings.refinement.has_duration:
        losses = {"method.kl_weight": 0, "method.adversary_weight": 0}
        stages.append(stage("refinement", Refinement, sizes, window | losses, "behaviour"))
    stages.append(stage("observation", ObservationAutoencoder, ["observation_size"], {"data.future_frames": 1}))
    if settings.model.root_motion:
        unit = next(unit for unit in DURATIONS if getattr(settings.train, unit))
        quarter = getattr(settings.train, unit) / 4
        duration = {f"train.{unit}": max(1, int(quarter)) if unit == "steps" else quarter}
        stages.append(
            stage("root_motion", Travel, [], window | ({} if settings.root_motion.has_duration else duration))
        )
    return stages
