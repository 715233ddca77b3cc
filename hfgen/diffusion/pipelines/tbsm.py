"""Sampling from a one-step generator."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from hfgen.diffusion.pipelines.flow import PathPipeline
from hfgen.errors import UserError
from hfgen.pipelines.image import Generators, Labels


class TBSMPipeline(PathPipeline):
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
    ) -> None:
        super().__init__()
        self.register_modules(unet=unet, vae=vae)
        times = list(t_sampling) if t_sampling else None  # Diffusers' loader fails on an empty list
        self.register_to_config(
            convention=convention or {}, id2label=id2label, t_sampling=times, latent_space=latent_space
        )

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
    ) -> Any:
        """Generate images. The arguments are those of `EDMPipeline`, but guidance is refused.

        Args:
            num_inference_steps: Network calls; by default one. Each further one adds fresh noise to the last result,
                as at an earlier time, and takes it away again.
        """
        self.check_output_type(output_type)
        if guidance_scale != 1:
            raise UserError(
                "A TBSM model takes no guidance. To trade variety for typical samples, train with a lower "
                "method.repulsion."
            )
        convention = self.convention
        times = torch.tensor(self.times(1 if num_inference_steps is None else num_inference_steps), device=self.device)
        noise, rows = self.prepare_inputs(batch_size, class_labels, generator, latents)
        x = convention.clean(self.unet, convention.noise_scale * noise, times[0], rows)
        for t in times[1:]:
            noise = randn_tensor(x.shape, generator, x.device, x.dtype)
            x = convention.clean(self.unet, convention.mix(x, noise, t), t, rows)
        output = self.format_output(x, output_type, return_dict)
        self.maybe_free_model_hooks()
        return output
