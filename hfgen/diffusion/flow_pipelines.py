"""The pipelines of flow matching and of TBSM's one-step generators."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import ModelMixin, SchedulerMixin
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from hfgen.diffusion.denoiser import Denoiser, FlowParameterisation
from hfgen.diffusion.denoiser_pipeline import DenoiserPipeline
from hfgen.diffusion.schedulers import begin, choose_solver, for_a_flow
from hfgen.errors import UserError
from hfgen.pipelines.image import Generators, Labels, Slider

_OF_GUIDANCE = ("negative_prompt", "negative_prompt_embeds", "image_guidance_scale")


class FlowPipelineBase(DenoiserPipeline):
    """A network on the straight path from data at t = 0 to noise at t = 1."""

    @property
    def parameterisation(self) -> FlowParameterisation:
        return FlowParameterisation(**self.config.convention)

    @property
    def denoiser(self) -> Denoiser:
        return Denoiser(self.unet, self.parameterisation)

    def denoise(self, x: Tensor, t: Tensor | float, class_labels: Labels | None = None, **inputs: Any) -> Tensor:
        """The network's clean sample, given x = (1 − t)·clean + t·noise. Gradients flow through it."""
        return self.denoiser(x, t, **self._condition(x, class_labels, inputs))


class FlowPipeline(FlowPipelineBase):
    """A network, what its time and output mean, and a scheduler.

    Args:
        scheduler: A `FlowScheduler`, or Diffusers' flow-matching Euler, DPM-Solver or UniPC.
        convention: The parameterisation: `prediction_type`, `data_time`, `time_scale` and `noise_scale`.
        id2label: Class names by id.
        num_inference_steps, guidance_scale, guidance_interval: The defaults of a call.
        guidable: Whether the network was also trained without labels, as classifier-free guidance needs.
        vae, latent_space: For a latent model, its `AutoencoderKL` and the fields of a `LatentSpace`.
        text_encoder, conditions: For a model with text, an image or numbers: its `TextEncoder`, and what it takes.
    """

    def __init__(
        self,
        unet: ModelMixin,
        scheduler: SchedulerMixin,
        vae: ModelMixin | None = None,
        convention: dict[str, Any] | None = None,
        id2label: dict[str, str] | None = None,
        num_inference_steps: int = 25,
        guidance_scale: float = 1.0,
        guidance_interval: Sequence[float] = (0.0, 1.0),
        guidable: bool = True,
        latent_space: dict[str, Any] | None = None,
        text_encoder: ModelMixin | None = None,
        conditions: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler, vae=vae, text_encoder=text_encoder)
        self.register_to_config(
            convention=convention or {},
            id2label=id2label,
            num_inference_steps=num_inference_steps,
            guidance_scale=guidance_scale,
            guidance_interval=list(guidance_interval),
            guidable=guidable,
            latent_space=latent_space,
            conditions=conditions,
        )

    @torch.inference_mode(False)  # inpainting takes gradients
    @torch.no_grad()
    def __call__(
        self,
        batch_size: int | None = None,
        class_labels: Labels | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        generator: Generators | None = None,
        latents: Tensor | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
        guide: "FlowPipeline | str | Path | None" = None,
        guidance_interval: tuple[float, float] | None = None,
        solver: str | None = None,
        **inputs: Any,
    ) -> Any:
        """Generate images. The arguments are those of `EDMPipeline`, and the model's config fills in for None.

        Args:
            guidance_scale: s in v = v_guide + s·(v − v_guide); 1 is no guidance.
            guidance_interval: Guide only at times with low < t <= high, where t = 1 is pure noise.
        """
        self.check_output_type(output_type)
        config, noise_scale = self.config, self.parameterisation.noise_scale
        scheduler = choose_solver(for_a_flow(self.scheduler), solver)
        scale = config.guidance_scale if guidance_scale is None else guidance_scale
        interval = guidance_interval or config.guidance_interval
        guide = self._choose_guide(guide, scale, interval, FlowPipeline, "a flow model")
        if isinstance(guide, FlowPipeline) and guide.parameterisation.noise_scale != noise_scale:
            raise UserError(f"The guide must have this model's noise scale, {noise_scale}.")
        given, prepared = self._prepare(batch_size, class_labels, generator, latents, inputs)
        rounded = torch.tensor(interval, dtype=torch.float32).tolist()  # as the times are
        guidance, noise, edit = self._guidance(given, prepared, scale, rounded, guide), prepared.noise, prepared.edit
        if edit and not edit.strength:
            return self._finish(edit.clean, prepared, output_type, return_dict)
        steps = config.num_inference_steps if num_inference_steps is None else num_inference_steps
        skip = edit.skipped_steps(steps) if edit else 0
        timesteps, times = begin(scheduler, steps, skip, noise.device, guidance, bool(edit and edit.needs_guidance))
        levels, times = times.tolist(), times.to(noise.device)

        x = self.parameterisation.add_noise(edit.start(), noise, times[0]) if edit else noise_scale * noise
        for call, (timestep, t, level) in enumerate(zip(self.progress_bar(timesteps), times, levels, strict=False)):
            if edit and edit.needs_guidance:
                denoise = partial(guidance.denoise, sigma=t, level=level)
                velocity = (x - edit.posterior_mean(denoise, x, 1 - level, noise_scale * level)) / t
            else:
                velocity = guidance.velocity(x, t, level)
            x = scheduler.step(velocity, timestep, x).prev_sample
            x = self._end_call(given, x, call, timesteps, scheduler.order)
            if self._interrupt:
                break
        return self._finish(x, prepared, output_type, return_dict)


class TBSMPipeline(FlowPipelineBase):
    """A network that turns noise into a sample in one call. The arguments it shares with `FlowPipeline` mean the same.

    Args:
        t_sampling: The times at which it was trained, 1 among them; None if it was trained at all times.
    """

    def __init__(
        self,
        unet: ModelMixin,
        vae: ModelMixin | None = None,
        convention: dict[str, Any] | None = None,
        id2label: dict[str, str] | None = None,
        t_sampling: Sequence[float] | None = (1.0,),
        latent_space: dict[str, Any] | None = None,
        text_encoder: ModelMixin | None = None,
        conditions: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.register_modules(unet=unet, vae=vae, text_encoder=text_encoder)
        times = list(t_sampling) if t_sampling else None  # Diffusers' loader fails on an empty list
        self.register_to_config(
            convention=convention or {},
            id2label=id2label,
            t_sampling=times,
            latent_space=latent_space,
            conditions=conditions,
        )

    def sliders(self) -> dict[str, Slider]:
        most = len(set(self.config.t_sampling or ())) or 8
        return {"num_inference_steps": Slider("Steps", 1, 1, most, 1)} if most > 1 else {}

    @property
    def can_edit(self) -> bool:
        return False

    def times(self, steps: int) -> list[float]:
        """The time of each network call: from 1 down, spread evenly over those that the model was trained at."""
        known = sorted(set(self.config.t_sampling or ()), reverse=True)
        if steps < 1:
            raise UserError(f"Sampling needs at least one step, not {steps}.")
        if known and steps > len(known):
            raise UserError(
                f"This model was trained at t = {', '.join(f'{t:g}' for t in known)}, so it takes at most "
                f"{len(known)} of the {steps} steps asked for. To allow more, train with more method.t_sampling."
            )
        return [known[step * len(known) // steps] if known else 1 - step / steps for step in range(steps)]

    @torch.no_grad()
    def __call__(
        self,
        batch_size: int | None = None,
        class_labels: Labels | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float = 1.0,
        generator: Generators | None = None,
        latents: Tensor | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
        **inputs: Any,
    ) -> Any:
        """Generate images. The arguments are those of `EDMPipeline`, but guidance and editing are refused.

        Args:
            num_inference_steps: Network calls; by default one. Each further one adds fresh noise to the last result,
                up to a lower t, and denoises it again.
        """
        self.check_output_type(output_type)
        if guidance_scale != 1 or any(inputs.get(name) is not None for name in _OF_GUIDANCE):
            raise UserError(
                "A TBSM model takes no guidance. To trade variety for typical samples, train with a lower "
                "method.repulsion."
            )
        denoiser, parameterisation = self.denoiser, self.parameterisation
        times = torch.tensor(self.times(1 if num_inference_steps is None else num_inference_steps), device=self.device)
        given, prepared = self._prepare(batch_size, class_labels, generator, latents, inputs)
        noise, condition, edit = prepared.noise, prepared.condition, prepared.edit
        if edit and (edit.guides or edit.strength < 1):
            raise UserError("A one-step model cannot edit an image. Use the flow or diffusion model that it came from.")
        x = self._end_call(given, denoiser(parameterisation.noise_scale * noise, times[0], **condition), 0, times)
        for call, t in enumerate(times[1:], 1):
            if self._interrupt:
                break
            noise = randn_tensor(x.shape, generator, x.device, x.dtype)
            x = self._end_call(given, denoiser(parameterisation.add_noise(x, noise, t), t, **condition), call, times)
        return self._finish(x, prepared, output_type, return_dict)
