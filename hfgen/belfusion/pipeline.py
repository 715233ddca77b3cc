"""Motion prediction with BeLFusion: many futures of one observation, longer roll-outs, and behaviour transfer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler, DDPMScheduler
from diffusers.utils import BaseOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from hfgen.belfusion import bones, rollout
from hfgen.belfusion.data.conversion import POSSIBLE
from hfgen.belfusion.data.skeleton import AXES, MotionFormat, upright
from hfgen.belfusion.data.space import PoseSpace, with_root
from hfgen.belfusion.networks import BehaviourDenoiser, BehaviourModel, ObservationEncoder
from hfgen.belfusion.root_motion import RootMotion
from hfgen.errors import UserError, listing
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.image import Generators


def sqrt_scheduler(timesteps: int) -> DDIMScheduler:
    """ᾱ(u) = 1 − √(u + 0.0001), for a network that predicts clean samples in [−1, 1]."""
    levels = [max(0.0, 1 - math.sqrt(step / timesteps + 1e-4)) for step in range(timesteps + 1)]
    return DDIMScheduler(
        num_train_timesteps=timesteps,
        trained_betas=[min(1 - after / before, 0.999) for before, after in pairwise(levels)],
        prediction_type="sample",
        clip_sample=True,
        set_alpha_to_one=True,
        timestep_spacing="trailing",  # so that a single step starts from pure noise
    )


Poses = Tensor | np.ndarray

_USUAL_SIZE = 1.15
"""With rigid bones, the networks see a figure within this factor of the model's size."""
_STAGES = {"behaviour": "behaviour", "observation": "observation", "denoiser": "diffusion", "scheduler": "diffusion"}


@dataclass
class MotionOutput(BaseOutput):
    futures: Poses
    """[futures, frames, joints, 3] in metres, relative to the root and without it; for a batch, an axis more."""
    trajectory: Poses | None = None
    """[futures, frames, 3]: where the root is. It goes on from the observed root, or else from the origin."""

    @property
    def positions(self) -> Poses:
        """[futures, frames, 1 + joints, 3]: all joints in the room, the root first."""
        positions = with_root(torch.as_tensor(self.futures), torch.as_tensor(self.trajectory))
        return positions if isinstance(self.futures, Tensor) else positions.numpy()


class _Past(NamedTuple):
    """With y up, and divided by `scale`."""

    poses: Tensor
    """[N, frames, joints, 3]"""
    root: Tensor
    """[N, frames, 3]"""
    scale: Tensor
    """[N, 1, 1]"""


class BeLFusionPipeline(Pipeline):
    """Predicts futures of observed motion. An earlier stage of training exports only the components that it has.

    Args:
        motion_format: The fields of a `MotionFormat`: skeleton, frame rate, window and normalisation.
        align_heading: Whether the networks were trained on windows that all face one way.
        num_inference_steps: The default number of steps; by default all of the scheduler's.
        solver: The default solver: `ddim`, or `ddpm` for ancestral sampling.
        evaluation: The settings that `hfgen eval` uses for this model, unless it is given others.
        root_motion: What makes futures travel. Without it they stay in place.
        rigid: The default of that argument of a call.
    """

    _optional_components = [*_STAGES, "root_motion"]

    def __init__(
        self,
        behaviour: BehaviourModel | None = None,
        observation: ObservationEncoder | None = None,
        denoiser: BehaviourDenoiser | None = None,
        scheduler: DDIMScheduler | None = None,
        motion_format: dict[str, Any] | None = None,
        align_heading: bool = False,
        num_inference_steps: int | None = None,
        solver: str = "ddim",
        evaluation: dict[str, Any] | None = None,
        root_motion: RootMotion | None = None,
        rigid: bool = False,
    ) -> None:
        super().__init__()
        self.register_modules(behaviour=behaviour, observation=observation, denoiser=denoiser, scheduler=scheduler)
        self.register_modules(root_motion=root_motion)
        self.register_to_config(
            motion_format=motion_format,
            align_heading=align_heading,
            num_inference_steps=num_inference_steps,
            solver=solver,
            evaluation=evaluation,
            rigid=rigid,
        )

    @cached_property
    def format(self) -> MotionFormat:
        try:
            return MotionFormat(**self.config.motion_format)
        except TypeError:
            raise UserError("This pipeline's motion_format is missing or damaged. Save or download it again.") from None

    def require(self, *components: str) -> None:
        if missing := {_STAGES[name]: None for name in components if getattr(self, name) is None}:
            raise UserError(f"This model lacks the stages {listing(missing)}. Use the run's own folder, once it ends.")

    @torch.no_grad()
    def __call__(
        self,
        observed: Poses,
        num_futures: int = 50,
        num_frames: int | None = None,
        num_inference_steps: int | None = None,
        solver: str | None = None,
        generator: Generators | None = None,
        latents: Tensor | None = None,
        up_axis: str | None = None,
        output_type: str = "np",
        return_dict: bool = True,
        rigid: bool | None = None,
    ) -> Any:
        """Continue the end of `observed`.

        Args:
            observed: [frames, joints, 3] or a batch of them, in metres at the model's frame rate: positions with the
                root first, or poses relative to the root and without it.
            num_frames: By default, those of training. Beyond them, each future is continued piece by piece.
            num_inference_steps: A divisor of the scheduler's timesteps. With 1, this is BeLFusion_D.
            generator: One for the batch, or one for each observation.
            latents: Unit-variance starting noise, [futures, latent] or a batch of them.
            up_axis: That of `observed` and of the result; by default that of the training data.
            output_type: `np` or `pt`.
            rigid: Keep the observed bone lengths, join on smoothly, and keep a roll-out moving. With False, futures
                are the networks' own output, as in the paper.
        """
        self.require(*_STAGES)
        space, num_observed = self._space(), self.format.observed_frames
        rigid = self.config.rigid if rigid is None else rigid
        past = self._read(observed, num_observed, up_axis, "observed", rigid)
        poses = past.poses
        frames, size = self._frames(num_frames), self.behaviour.config.latent_size
        if latents is not None:
            fits_batch = latents.ndim == 2 or (latents.ndim == 3 and len(latents) == len(poses))
            if latents.shape[-1] != size or not fits_batch:
                raise UserError(f"latents should be [futures, {size}] or [{len(poses)}, futures, {size}].")
            latents = latents.to(self.device, torch.float32).expand(len(poses), -1, -1)
        elif num_futures < 1:
            raise UserError("num_futures should be at least 1.")
        shape = (len(poses), num_futures, size) if latents is None else latents.shape

        def draw(seen: Tensor, count: int, noise: Tensor | None = None) -> Tensor:
            """`count` pieces for each future. `seen` has the last poses of each, or those that all of them share."""
            noise = randn_tensor((shape[0], shape[1] * count, size), generator, self.device) if noise is None else noise
            flat, angles = space.encode(seen, -1)
            *_, codes = self.denoising(noise, self.observation(flat), num_inference_steps, solver, generator)
            codes = self.denoiser.behaviours.inverse(codes).reshape(len(flat), -1, size)
            pieces = space.decode(self.behaviour.decode(codes, flat).float(), angles)
            return pieces.reshape(-1, count, *pieces.shape[2:])

        is_sustained = rigid and frames > self.behaviour.config.future_frames
        first = draw(poses, rollout.CANDIDATES if is_sustained and latents is None else 1, latents)
        poses = poses.repeat_interleave(shape[1], dim=0)
        if is_sustained:
            futures = rollout.sustained(draw, poses, first, frames, self.format.fps)
        else:
            futures = rollout.chained(draw, poses, first[:, 0], frames)
            futures = bones.joined(poses, futures, self.format.fps) if rigid else futures
        futures = futures.unflatten(0, shape[:2])
        return self._output(past, futures, rigid, np.ndim(observed) == 4, up_axis, output_type, return_dict)

    def denoising(
        self,
        noise: Tensor,
        observation: Tensor,
        steps: int | None = None,
        solver: str | None = None,
        generator: Generators | None = None,
    ) -> Iterator[Tensor]:
        """The scaled codes after each step. Consecutive rows of `noise` share a row of `observation`."""
        scheduler, options = self._scheduler(steps, solver or self.config.solver)
        condition, codes = self.denoiser.observations(observation), noise
        for timestep in scheduler.timesteps.tolist():
            timesteps = torch.full((len(condition),), timestep, device=noise.device)
            clean = self.denoiser(codes.reshape(len(condition), -1, codes.shape[-1]), timesteps, condition)
            codes = scheduler.step(clean.view_as(codes), timestep, codes, generator=generator, **options).prev_sample
            yield codes

    @torch.no_grad()
    def transfer(
        self,
        source: Poses,
        target: Poses,
        num_frames: int | None = None,
        up_axis: str | None = None,
        output_type: str = "np",
        return_dict: bool = True,
        rigid: bool | None = None,
    ) -> Any:
        """One future, in which `target` goes on from its last pose and heading to do what `source` does from its start.

        It needs only the behaviour model, and draws no noise.
        """
        rigid = self.config.rigid if rigid is None else rigid
        source_poses = self._read(source, self.source_frames(num_frames), up_axis, "source", rigid, at_end=False).poses
        space, frames = self._space(), self._frames(num_frames)
        context, length = self.behaviour.config.context_frames, self.behaviour.config.future_frames
        past = self._read(target, context, up_axis, "target", rigid)
        poses = past.poses
        if len(source_poses) not in (1, len(poses)):
            raise UserError(
                f"There are {len(source_poses)} sources for {len(poses)} targets. Give one, or one for each."
            )
        for start in range(0, frames, length):
            codes, _ = self.behaviour.encode(
                space.encode(source_poses[:, start : start + context + length], context - 1)[0]
            )
            flat, angles = space.encode(poses[:, -context:], -1)
            piece = self.behaviour.decode(codes[:, None].expand(len(poses), -1, -1), flat)[:, 0]
            piece = space.decode(piece.float(), angles)
            piece = bones.joined(poses, piece, self.format.fps) if rigid else piece
            poses = torch.cat([poses, piece], dim=1)
        futures = poses[:, None, context : context + frames]
        return self._output(past, futures, rigid, np.ndim(target) == 4, up_axis, output_type, return_dict)

    def source_frames(self, num_frames: int | None = None) -> int:
        """How much of its source `transfer` reads."""
        self.require("behaviour")
        frames, config = self._frames(num_frames), self.behaviour.config
        return config.context_frames + math.ceil(frames / config.future_frames) * config.future_frames

    def usage(self) -> str:
        form = self.format
        poses = f"[frames, {form.joints + 1}, 3] in metres at {form.fps:g} fps with {form.up_axis} up"
        if self.denoiser is None:
            return f"futures = pipe.transfer(source, target).futures  # both {poses}" if self.behaviour else ""
        return f"futures = pipe(observed, num_futures=50).futures  # observed: {poses}"

    def save_samples(
        self, out: Path, count: int, seed: int, batch_size: int | None, overwrite: bool = False, **sampling: Any
    ) -> None:
        raise UserError("This model continues motion, so it needs a clip: hfgen predict MODEL CLIP --out futures.npz")

    def _space(self) -> PoseSpace:
        return PoseSpace(self.format, self.config.align_heading).to(self.device)

    def _frames(self, wanted: int | None) -> int:
        if wanted is not None and wanted < 1:
            raise UserError("num_frames should be at least 1.")
        return wanted or self.behaviour.config.future_frames

    def _scheduler(self, steps: int | None, solver: str) -> tuple[Any, dict[str, Any]]:
        """A scheduler of its own for each call, and the options of its `step`."""
        total = self.scheduler.config.num_train_timesteps
        steps = steps or self.config.num_inference_steps or total
        divisors = [count for count in range(1, total + 1) if total % count == 0]
        if steps not in divisors:
            raise UserError(f"This model has {total} timesteps, so the steps must be one of {listing(divisors)}.")
        if solver not in ("ddim", "ddpm"):
            raise UserError(f"The solver should be ddim or ddpm, not {solver}.")
        if solver == "ddim":
            scheduler, options = DDIMScheduler.from_config(self.scheduler.config), {"use_clipped_model_output": True}
        else:
            scheduler, options = DDPMScheduler.from_config(self.scheduler.config, variance_type="fixed_large"), {}
        scheduler.set_timesteps(steps)
        return scheduler, options

    def _rotation(self, up_axis: str | None) -> Tensor:
        up_axis = up_axis or self.format.up_axis
        if up_axis not in AXES:
            raise UserError(f"up_axis should be one of {listing(AXES)}, not {up_axis}.")
        return torch.from_numpy(upright(up_axis)).to(self.device)

    def _read(
        self, given: Poses, frames: int, up_axis: str | None, name: str, rigid: bool, at_end: bool = True
    ) -> _Past:
        """The last or the first `frames`."""
        form = self.format
        if isinstance(given, str | Path):
            raise UserError(f"{name} should be an array. `hfgen predict` reads files.")
        poses = given if isinstance(given, Tensor) else torch.from_numpy(np.array(given, np.float32))
        if poses.ndim not in (3, 4) or poses.shape[-2:] not in ((form.joints, 3), (form.joints + 1, 3)):
            raise UserError(
                f"{name} is {list(poses.shape)}, and should be [frames, {form.joints + 1}, 3], or the same relative to "
                f"the root and without it. The joints are {listing(form.joint_names, 100)}."
            )
        if poses.shape[-3] < frames:
            raise UserError(f"{name} is too short: {poses.shape[-3]} frames, of {frames} needed at {form.fps:g} fps.")
        poses = poses.reshape(-1, *poses.shape[-3:]).to(self.device, torch.float32)
        poses = poses[:, -frames:] if at_end else poses[:, :frames]
        lost = ~poses.isfinite().all(3).flatten(0, 1).all(0)
        if lost.any():
            names = np.array(form.joint_names[-len(lost) :])[lost.cpu().numpy()]
            raise UserError(f"In {name}, the joints {listing(names)} have gaps. Fill them, or use other frames.")
        with torch.autocast(self.device.type, enabled=False):
            poses = F.pad(poses, (0, 0, form.joints + 1 - poses.shape[2], 0)) @ self._rotation(up_axis)
        sizes = [form.skeleton.reach(form.skeleton.bone_lengths(own)) / form.reach for own in poses.cpu().numpy()]
        if odd := [size for size in sizes if not 1 / POSSIBLE < size < POSSIBLE]:
            raise UserError(
                f"The figure in {name} has {odd[0]:.3g} times the size of the model's. Give positions in metres: "
                "divide centimetres by 100, and millimetres by 1000."
            )
        size = poses.new_tensor(sizes)[:, None, None]
        scale = size / size.clamp(1 / _USUAL_SIZE, _USUAL_SIZE) if rigid else torch.ones_like(size)
        poses = poses / scale[..., None]
        return _Past(poses[:, :, 1:] - poses[:, :, :1], poses[:, :, 0], scale)

    def _output(
        self,
        past: _Past,
        futures: Tensor,
        rigid: bool,
        is_batch: bool,
        up_axis: str | None,
        output_type: str,
        return_dict: bool,
    ) -> Any:
        """Put `futures`, [N, futures, frames, joints, 3], on the observed figure and on their way through the room."""
        if output_type not in ("np", "pt"):
            raise UserError(f"output_type should be np or pt, not {output_type}.")
        shape, futures = futures.shape[:2], futures.flatten(0, 1)
        poses, root, scale = (part.repeat_interleave(shape[1], dim=0) for part in past)
        with torch.autocast(self.device.type, enabled=False):
            futures = bones.rigid(futures, poses[:, -1:], self.format.skeleton) if rigid else futures
            trajectory = root[:, -1:].expand(-1, futures.shape[1], -1)
            if self.root_motion is not None:
                trajectory = self.root_motion.trajectory(torch.cat([poses, futures], dim=1), root)
            futures, trajectory = scale[..., None] * futures, scale * trajectory
            results = [(part @ self._rotation(up_axis).T).unflatten(0, shape) for part in (futures, trajectory)]
        results = [part if is_batch else part[0] for part in results]
        output = MotionOutput(*(part.cpu().numpy() if output_type == "np" else part for part in results))
        return output if return_dict else (output.futures,)
