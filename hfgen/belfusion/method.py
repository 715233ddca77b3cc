"""The last stage: diffusion among behaviour codes, given the observation's code."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from diffusers import DiffusionPipeline
from PIL import Image
from torch import Tensor

from hfgen.belfusion.data.dataset import MotionInfo
from hfgen.belfusion.metrics import displacement_errors
from hfgen.belfusion.networks import BehaviourDenoiser, ObservationEncoder
from hfgen.belfusion.pipeline import BeLFusionPipeline, sqrt_scheduler
from hfgen.belfusion.settings import BeLFusionSettings
from hfgen.belfusion.stages import MotionMethod, draw_codes, earlier_stages
from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.method import Batch, Loss, Optimizer, Phase, Stage, require_kind

log = logging.getLogger(__name__)

_DENOISER_KEYS = {"latent_size", "observation_size", "arch", "channels", "channel_mult", "num_blocks"}


class BeLFusion(MotionMethod):
    name = "belfusion"
    schema = BeLFusionSettings
    averaged = ("denoiser",)
    metrics = ("loss", "ade", "fde")
    calibration_samples = 10_000
    last_stage = "diffusion"
    next_command = "hfgen predict {} CLIP --out futures.npz"
    settings: BeLFusionSettings
    alphas: Tensor

    def __init__(self, settings: BeLFusionSettings, data: MotionInfo) -> None:
        super().__init__(settings, data)
        # Not listed as frozen: checkpoints should hold them, and cuDNN has no backward pass in eval mode.
        self.behaviour = self.behaviour_model().requires_grad_(False)
        self.observation = ObservationEncoder(3 * self.format.joints, settings.model.observation_size)
        self.observation.requires_grad_(False)
        self.denoiser = BehaviourDenoiser(**settings.model.model_dump(include=_DENOISER_KEYS))
        self.register_buffer("alphas", sqrt_scheduler(settings.method.timesteps).alphas_cumprod, persistent=False)

    def phases(self) -> list[Phase]:
        optimizer = Optimizer("denoiser", [self.denoiser], self.settings.optim)
        return [Phase("denoise", self.loss, [optimizer], dense=True, static=True)]

    def loss(self, batch: Batch) -> Loss:
        """The best of k guesses. They are compared without gradients, and only the winners are computed again."""
        method, random, denoiser = self.settings.method, batch.random, self.denoiser
        with torch.no_grad():
            observed, clean = self._targets(batch)
            condition = denoiser.observations(self.observation(observed))
            if method.observation_dropout and self.training:
                condition = condition * random.chance(1 - method.observation_dropout, 1)
            turns = torch.arange(method.guesses, device=clean.device) % clean.shape[1]
            timesteps = (method.timesteps * random.uniform()).long().clamp(max=method.timesteps - 1)
            alphas = self.alphas[timesteps, None, None]
            noisy = alphas.sqrt() * clean[:, turns] + (1 - alphas).sqrt() * random.normal(
                method.guesses, clean.shape[2]
            )
            guesses = denoiser(noisy, timesteps, condition)
            winners = [(guesses - clean[:, turns]).abs().sum(2).argmin(1)]
            motions = self._decode(clean, observed) if method.motion_weight else None
            if motions is not None and method.choose_by == "each":
                targets = motions if clean.shape[1] == 1 else motions[:, turns]
                winners.append((self._decode(guesses, observed) - targets).norm(dim=2).argmin(1))
        torch.clear_autocast_cache()  # it may hold weights that were cast without gradients
        rows, best = torch.arange(len(noisy), device=noisy.device), torch.stack(winners, dim=1)
        guesses = denoiser(noisy[rows[:, None], best], timesteps, condition)
        code_error = (guesses[:, 0] - clean[rows, turns[best[:, 0]]]).abs().sum(1).mean()
        if motions is None:
            return code_error
        errors = self._decode(guesses[:, -1:], observed)[:, 0] - motions[rows, turns[best[:, -1]]]
        motion_error = errors.norm(dim=1).mean()
        return code_error + method.motion_weight * motion_error, {
            "code_error": code_error,
            "motion_error": motion_error,
        }

    def _targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The observed poses, and the scaled codes of the futures that are to be guessed: [N, targets, latent]."""
        form, context = self.format, self.settings.model.context_frames
        observed, futures = self.flat(batch, self.training).tensor_split([form.observed_frames], dim=1)
        futures = futures.unflatten(1, (-1, form.future_frames))
        if similar := futures.shape[1] - 1:  # these follow the window's own; held-out windows have none
            if self.settings.method.multimodal == "sample":
                chosen = 1 + (similar * batch.random.uniform(1, 1, 1)).long().clamp(max=similar - 1)
                futures = futures.take_along_dim(chosen, dim=1)
            else:
                futures = futures[:, 1 : 1 + self.settings.method.guesses]
        pasts = observed[:, None, -context:].expand(-1, futures.shape[1], -1, -1)
        codes, _ = draw_codes(self.behaviour, torch.cat([pasts, futures], dim=2), batch.random)
        return observed, self.denoiser.behaviours(codes)

    def _decode(self, scaled: Tensor, observed: Tensor) -> Tensor:
        return self.behaviour.decode(self.denoiser.behaviours.undo(scaled), observed).flatten(2)

    def calibrate(self, batches: Iterator[Batch]) -> None:
        """The range of both codes. A model that is fine-tuned keeps the ranges that its denoiser knows."""
        if self.settings.run.init_from:
            return
        form, context = self.format, self.settings.model.context_frames
        behaviours, observations = [], []
        errors: list[Tensor] = []
        for batch in batches:
            motion = self.flat(batch, augmented=True)[:, : form.frames]
            observed, future = motion.tensor_split([form.observed_frames], dim=1)
            behaviours.append(draw_codes(self.behaviour, motion[:, -context - form.future_frames :], batch.random)[0])
            observations.append(self.observation(observed))
            if len(errors) < 20:
                rebuilt, true = self.behaviour.decode(behaviours[-1][:, None], observed), self.space.decode(future)
                pair = (self.space.decode(poses) for poses in (rebuilt, observed[:, None, -1:]))
                errors.append(torch.stack([displacement_errors(poses, true)[0].mean() for poses in pair]))
        self.denoiser.behaviours.fit(torch.cat(behaviours))
        self.denoiser.observations.fit(torch.cat(observations))
        rebuilt_ade, still_ade = torch.stack(errors).mean(0).tolist()
        log.info(
            f"The behaviour space rebuilds training futures with an ADE of {rebuilt_ade:.3f}, and predictions will not "
            f"be much better. Holding the last pose scores {still_ade:.3f}."
        )

    def pipeline(self, networks: dict[str, Any], **options: Any) -> BeLFusionPipeline:
        settings = self.settings
        protocol = {f"eval.{key}": getattr(settings.eval, key) for key in ("futures", "stride", "first_frame")}
        return super().pipeline(
            networks,
            scheduler=sqrt_scheduler(settings.method.timesteps),
            num_inference_steps=settings.sampler.steps,
            solver=settings.sampler.solver,
            evaluation=protocol | {"data.multimodal_threshold": settings.data.multimodal_threshold},
        )

    def preview(self, pipeline: BeLFusionPipeline, max_batch: int) -> Image.Image:
        count, generator = self.settings.log.preview_futures, torch.Generator().manual_seed(self.settings.run.seed)
        observed = self.data.examples[:, : self.format.observed_frames]
        futures = pipeline(observed, count, generator=generator, up_axis="y").futures
        return self.beside_the_truth(futures, [f"future {index}" for index in range(count)])

    def score(self, pipeline: BeLFusionPipeline, batch: Batch) -> dict[str, Tensor]:
        observed, true = batch.samples.tensor_split([self.format.observed_frames], dim=1)
        latents = batch.random.normal(self.settings.eval.futures, self.settings.model.latent_size)
        generators = [torch.Generator().manual_seed(key) for key, _ in batch.random.keys.tolist()]
        futures = pipeline(observed, latents=latents, generator=generators, up_axis="y", output_type="pt").futures
        ade, fde = displacement_errors(futures, true)
        return {"ade": ade.mean(), "fde": fde.mean()}

    @classmethod
    def stages(cls, settings: BeLFusionSettings) -> list[Stage]:
        return earlier_stages(settings)

    @classmethod
    def suggest(cls, data: DataInfo, gpu_memory: int | None, processes: int = 1) -> Values:
        """Small networks, unless there is both a GPU and more than about two hours of motion."""
        assert isinstance(data, MotionInfo)
        shared = {
            "model.align_heading": bool(data.format.skeleton.sides),
            "optim.schedule": "cosine",
            "optim.warmup": 0.03,
            "optim.betas": [0.9, 0.99],
            "optim.amsgrad": False,
            "optim.clip_norm": 100,
        }
        if gpu_memory and data.count > 200_000:
            return shared | {"train.steps": 50_000, "behaviour.lr": 2e-3, "method.choose_by": "code"}
        return shared | {
            "model.arch": "mlp",
            "model.latent_size": 24,
            "model.hidden_size": 96,
            "model.observation_size": 32,
            "behaviour.lr": 1e-2,
            "behaviour.kl_weight": 0.02,
            "behaviour.adversary_weight": 0,
            "observation.lr": 3e-3,
            "observation.accumulate": False,
            "method.guesses": 16,
            "method.motion_weight": 0,
            "optim.lr": 2e-3,
            "train.batch_size": 128 if gpu_memory else 32,
            "train.steps": 10_000 if gpu_memory else 3000,
        }

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        require_kind(pipeline, BeLFusionPipeline)
        pipeline.require("behaviour", "observation", "denoiser")
        form = pipeline.format
        model = {key: pipeline.denoiser.config[key] for key in _DENOISER_KEYS}
        model |= {key: pipeline.behaviour.config[key] for key in ("hidden_size", "context_frames")}
        data = {
            key: getattr(form, key) for key in ("fps", "observed_frames", "future_frames", "pose_offset", "pose_scale")
        }
        data |= {"joints": form.joint_names, "normalize": "standard" if form.pose_scale else "off"}
        return {
            **{f"model.{key}": value for key, value in model.items()},
            **{f"data.{key}": value for key, value in data.items()},
            "model.align_heading": pipeline.config.align_heading,
            "method.timesteps": pipeline.scheduler.config.num_train_timesteps,
        }
