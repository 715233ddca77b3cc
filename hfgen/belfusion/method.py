"""BeLFusion's last stage: latent diffusion of behaviour codes, conditioned on the observation's code."""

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
from hfgen.belfusion.settings import BeLFusionSettings, WindowSettings
from hfgen.belfusion.stages import MotionMethod, draw_codes, earlier_stages
from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.errors import UserError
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
    next_command = "hfgen predict {} CLIP --out future.bvh"
    settings: BeLFusionSettings
    alphas: Tensor

    def __init__(self, settings: BeLFusionSettings, data: MotionInfo) -> None:
        super().__init__(settings, data)
        # Not listed as frozen: checkpoints should hold them, and cuDNN has no backward pass in eval mode.
        self.behaviour = self.behaviour_model().requires_grad_(False)
        self.observation = ObservationEncoder(3 * self.format.joints, settings.model.observation_size)
        self.observation.requires_grad_(False)
        self.denoiser = BehaviourDenoiser(**settings.model.model_dump(include=_DENOISER_KEYS))
        if settings.model.root_motion:
            self.root_motion = self.root_motion_model().requires_grad_(False)
        self.register_buffer("alphas", sqrt_scheduler(settings.method.timesteps).alphas_cumprod, persistent=False)

    def phases(self) -> list[Phase]:
        optimizer = Optimizer("denoiser", [self.denoiser], self.settings.optim)
        return [Phase("denoise", self.loss, [optimizer], dense=True, static=True)]

    def loss(self, batch: Batch) -> Loss:
        """L = min_j ‖ẑ_j − z_0‖₁ + λ·min_j ‖G(ẑ_j) − G(z_0)‖₂, over k guesses ẑ_j = f(z_t^j, t, c).

        z_0 is the future's behaviour code, c the observation's code, f the denoiser and G the coupler. The guesses are
        compared without gradients, and only the best are computed again with them.
        """
        method, random, f = self.settings.method, batch.random, self.denoiser
        with torch.no_grad():
            observed, targets = self._targets(batch)
            c = f.observations(self.observation(observed))
            if method.observation_dropout and self.training:
                c = c * random.chance(1 - method.observation_dropout, 1)
            target_of_guess = torch.arange(method.guesses, device=targets.device) % targets.shape[1]
            z_0 = targets[:, target_of_guess]
            t = (method.timesteps * random.uniform()).long().clamp(max=method.timesteps - 1)
            alpha_bar = self.alphas[t, None, None]
            z_t = alpha_bar.sqrt() * z_0 + (1 - alpha_bar).sqrt() * random.normal(*z_0.shape[1:])
            z_hat = f(z_t, t, c)
            minima = [(z_hat - z_0).abs().sum(2).argmin(1)]
            motions = self._decode(targets, observed) if method.motion_weight else None
            if motions is not None and method.choose_by == "each":
                wanted = motions if targets.shape[1] == 1 else motions[:, target_of_guess]
                minima.append((self._decode(z_hat, observed) - wanted).norm(dim=2).argmin(1))
        torch.clear_autocast_cache()  # it may hold weights that were cast without gradients

        # The first column of `best` is the best j for the code, and the last the best j for the motion.
        rows, best = torch.arange(len(z_t), device=z_t.device), torch.stack(minima, dim=1)
        z_hat = f(z_t[rows[:, None], best], t, c)
        code_error = (z_hat[:, 0] - z_0[rows, best[:, 0]]).abs().sum(1).mean()
        if motions is None:
            return code_error
        errors = self._decode(z_hat[:, -1:], observed)[:, 0] - motions[rows, target_of_guess[best[:, -1]]]
        motion_error = errors.norm(dim=1).mean()
        logged = {"code_error": code_error, "motion_error": motion_error}
        return code_error + method.motion_weight * motion_error, logged

    def _targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The observed poses, and the scaled codes of the futures that are to be guessed: [N, targets, latent]."""
        form, context = self.format, self.settings.model.context_frames
        observed, futures = self.network_input(batch, self.training).tensor_split([form.observed_frames], dim=1)
        futures = futures.unflatten(1, (-1, form.future_frames))
        similar = futures.shape[1] - 1  # the futures of similar windows; a held-out window has none
        if similar:
            if self.settings.method.multimodal == "sample":
                chosen = 1 + (similar * batch.random.uniform(1, 1, 1)).long().clamp(max=similar - 1)
                futures = futures.take_along_dim(chosen, dim=1)
            else:
                futures = futures[:, 1 : 1 + self.settings.method.guesses]
        pasts = observed[:, None, -context:].expand(-1, futures.shape[1], -1, -1)
        codes, _ = draw_codes(self.behaviour, torch.cat([pasts, futures], dim=2), batch.random)
        return observed, self.denoiser.behaviours(codes)

    def _decode(self, scaled: Tensor, observed: Tensor) -> Tensor:
        return self.behaviour.decode(self.denoiser.behaviours.inverse(scaled), observed).flatten(2)

    def calibrate(self, batches: Iterator[Batch]) -> None:
        """Measure the range of both codes. A model that is fine-tuned keeps the ranges that its denoiser knows."""
        if self.settings.run.init_from:
            if self.settings.model.root_motion and not self.root_motion.head.weight.any():
                raise UserError(
                    "run.init_from has no root motion, and fine-tuning adds none. Leave model.root_motion out."
                )
            return
        form, context = self.format, self.settings.model.context_frames
        behaviours, observations = [], []
        errors: list[Tensor] = []
        for batch in batches:
            motion = self.network_input(batch, augmented=True)[:, : form.frames]
            observed, future = motion.tensor_split([form.observed_frames], dim=1)
            behaviours.append(draw_codes(self.behaviour, motion[:, -context - form.future_frames :], batch.random)[0])
            observations.append(self.observation(observed))
            if len(errors) < 20:
                decoded, true = self.behaviour.decode(behaviours[-1][:, None], observed), self.space.decode(future)
                pair = (self.space.decode(poses) for poses in (decoded, observed[:, None, -1:]))
                errors.append(torch.stack([displacement_errors(poses, true)[0].mean() for poses in pair]))
        self.denoiser.behaviours.fit(torch.cat(behaviours))
        self.denoiser.observations.fit(torch.cat(observations))
        decoded_ade, still_ade = torch.stack(errors).mean(0).tolist()
        log.info(
            f"The behaviour space reconstructs training futures with an ADE of {decoded_ade:.3f}. Predictions will not "
            f"be much better. Holding the last pose scores {still_ade:.3f}."
        )

    def pipeline(self, networks: dict[str, Any], **options: Any) -> BeLFusionPipeline:
        settings = self.settings
        protocol = {f"eval.{key}": getattr(settings.eval, key) for key in WindowSettings.model_fields}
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
        return self.preview_grid(futures, [f"future {index}" for index in range(count)])

    def score(self, pipeline: BeLFusionPipeline, batch: Batch) -> dict[str, Tensor]:
        observed, true = batch.samples.tensor_split([self.format.observed_frames], dim=1)
        latents = batch.random.normal(self.settings.eval.futures, self.settings.model.latent_size)
        generators = [torch.Generator().manual_seed(key) for key, _ in batch.random.keys.tolist()]
        options: dict[str, Any] = {"up_axis": "y", "output_type": "pt", "rigid": self.settings.eval.rigid}
        futures = pipeline(observed, latents=latents, generator=generators, **options).futures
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
        data |= {"joint_names": form.joint_names, "parents": form.parents}
        return {
            **{f"model.{key}": value for key, value in model.items()},
            **{f"data.{key}": value for key, value in data.items()},
            "model.align_heading": pipeline.config.align_heading,
            "model.root_motion": pipeline.root_motion is not None,
            "method.timesteps": pipeline.scheduler.config.num_train_timesteps,
        }
