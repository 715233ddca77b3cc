"""Sampling from a flow-matching model, in pixels or in an autoencoder's latents."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, ModelMixin, SchedulerMixin
from torch import Tensor

from hfgen.diffusion.pipelines.backbone import BackbonePipeline
from hfgen.diffusion.pipelines.guidance import choose_guide
from hfgen.diffusion.schedulers.convention import Convention
from hfgen.diffusion.schedulers.flow import FlowScheduler
from hfgen.errors import UserError
from hfgen.pipelines.image import Generators, Labels


class PathPipeline(BackbonePipeline):
    """A network on the straight path from data at t = 0 to noise at t = 1."""

    @property
    def convention(self) -> Convention:
        return Convention(**self.config.convention)

    def denoise(self, x: Tensor, t: Tensor | float, class_labels: Labels | None = None) -> Tensor:
        """The network's clean sample, given x = (1 − t)·clean + t·noise. Gradients flow through it."""
        rows = None if class_labels is None else self.label_rows(class_labels)
        return self.convention.clean(self.unet, x, torch.as_tensor(t, dtype=torch.float32, device=x.device), rows)


class FlowPipeline(PathPipeline):
    """A network, what its time and output mean, and a scheduler.

    Args:
        scheduler: A `FlowScheduler`, or Diffusers' `FlowMatchEulerDiscreteScheduler`.
        convention: The fields of a `Convention`: prediction type, time direction, time scale and noise scale.
        id2label: Class names by id.
        num_inference_steps, guidance_scale, guidance_interval: The defaults of a call.
        guidable: Whether the network was also trained without labels, as classifier-free guidance needs.
        vae, latent_space: For a latent model, its `AutoencoderKL` and the fields of a `LatentSpace`.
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
    ) -> None:
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler, vae=vae)
        self.register_to_config(
            convention=convention or {},
            id2label=id2label,
            num_inference_steps=num_inference_steps,
            guidance_scale=guidance_scale,
            guidance_interval=list(guidance_interval),
            guidable=guidable,
            latent_space=latent_space,
        )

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
    ) -> Any:
        """Generate images. The arguments are those of `EDMPipeline`, and the model's config fills in for None.

        Args:
            guidance_scale: s in v = v_guide + s·(v − v_guide); 1 is no guidance.
            guidance_interval: Guide only at times with low < t <= high, where t = 1 is pure noise.
        """
        self.check_output_type(output_type)
        if not isinstance(scheduler := self.scheduler, FlowScheduler | FlowMatchEulerDiscreteScheduler):
            raise UserError(
                f"This {type(scheduler).__name__} cannot sample a flow. Use FlowScheduler, or Diffusers' "
                "FlowMatchEulerDiscreteScheduler."
            )
        config, convention = self.config, self.convention
        scale = config.guidance_scale if guidance_scale is None else guidance_scale
        interval = guidance_interval or config.guidance_interval
        guiding = choose_guide(self, guide, scale, interval, FlowPipeline, "a flow model")
        if guiding.convention.noise_scale != convention.noise_scale:
            raise UserError(f"The guide must have this model's noise scale, {convention.noise_scale}.")
        noise, rows = self.prepare_inputs(batch_size, class_labels, generator, latents)
        guide_rows = rows if guide is not None and guiding.num_classes else None
        steps = config.num_inference_steps if num_inference_steps is None else num_inference_steps
        scheduler.set_timesteps(steps, device=noise.device)
        low, high = torch.tensor(interval, dtype=torch.float32).tolist()  # rounded as the times are
        levels, times = scheduler.sigmas.tolist(), scheduler.sigmas.to(noise.device)

        x = convention.noise_scale * noise
        for timestep, t, level in zip(self.progress_bar(scheduler.timesteps), times, levels, strict=False):
            velocity = convention.velocity(self.unet, x, t, rows)
            if scale != 1 and low < level <= high:
                velocity = guiding.convention.velocity(guiding.unet, x, t, guide_rows).lerp(velocity, scale)
            x = scheduler.step(velocity, timestep, x).prev_sample
        output = self.format_output(x, output_type, return_dict)
        self.maybe_free_model_hooks()
        return output
