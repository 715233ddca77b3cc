"""Sampling from an EDM model."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self

import torch
from diffusers import EDMDPMSolverMultistepScheduler, EDMEulerScheduler, SchedulerMixin
from torch import Tensor

from hfgen.errors import UserError
from hfgen.models.unet import EDMUNet
from hfgen.pipelines.image import Generators, ImagePipeline, Labels
from hfgen.schedulers.edm import EDMScheduler
from hfgen.schedulers.preconditioning import EDM, Preconditioning, preconditioning


class EDMPipeline(ImagePipeline):
    """A U-Net, its preconditioning and a scheduler.

    Args:
        scheduler: An `EDMScheduler`, or Diffusers' `EDMEulerScheduler` or `EDMDPMSolverMultistepScheduler`.
        precond: The preconditioning's `name` (`vp`, `ve` or `edm`) and its constants.
        id2label: Class names by id.
        num_inference_steps: The default number of steps.
        guidable: Whether the network was also trained without labels, as classifier-free guidance needs.
    """

    model_cpu_offload_seq = "unet"

    def __init__(
        self,
        unet: EDMUNet,
        scheduler: SchedulerMixin,
        precond: dict[str, Any] | None = None,
        id2label: dict[str, str] | None = None,
        num_inference_steps: int = 18,
        guidable: bool = True,
    ) -> None:
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler)
        self.register_to_config(
            precond=precond or {"name": "edm"},
            id2label=id2label,
            num_inference_steps=num_inference_steps,
            guidable=guidable,
        )

    @classmethod
    def assemble(
        cls,
        unet: EDMUNet,
        precond: Preconditioning,
        class_names: Sequence[str] = (),
        sampler: dict[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """A pipeline whose scheduler, made from `sampler`, keeps to the noise levels that `precond` supports."""
        low, high = precond.sigma_range
        sigma_data = precond.sigma_data if isinstance(precond, EDM) else 0.5
        scheduler = EDMScheduler(max(0.002, low), min(80.0, high), sigma_data, **sampler or {})
        id2label = {str(index): name for index, name in enumerate(class_names)} or None
        return cls(unet, scheduler, {"name": precond.name, **asdict(precond)}, id2label, **options)

    @property
    def num_classes(self) -> int:
        return self.unet.config.num_classes

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return self.unet.sample_shape

    @property
    def preconditioning(self) -> Preconditioning:
        return preconditioning(**self.config.precond)

    def denoise(
        self, x: Tensor, sigma: Tensor | float, class_labels: Labels | None = None, augment_labels: Tensor | None = None
    ) -> Tensor:
        """D(x; σ): the expected clean image, given x = clean + σ·noise. Gradients flow through it."""
        rows = None if class_labels is None else self.label_rows(class_labels)
        sigma = torch.as_tensor(sigma, dtype=torch.float32, device=x.device)
        return self.preconditioning.denoise(self.unet, x, sigma, rows, augment_labels)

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
        """Generate images.

        Args:
            class_labels: Ids, names or float rows; by default, classes at random.
            guidance_scale: w in D = D_unconditional + w·(D_conditional − D_unconditional); 1 is no guidance.
            generator: One for the batch, or one for each image.
            latents: Unit-variance starting noise, [N, C, H, W].
            output_type: `pil`; `np` ([N, H, W, C]) or `pt` ([N, C, H, W]), in [0, 1]; or `raw`, unclamped in [−1, 1].
        """
        self.check_output_type(output_type)
        self._check_sampler(guidance_scale)
        noise, rows = self.prepare_inputs(batch_size, class_labels, generator, latents)
        scheduler, precond = self.scheduler, self.preconditioning
        steps = self.config.num_inference_steps if num_inference_steps is None else num_inference_steps
        scheduler.set_timesteps(steps, device=noise.device)
        sigmas = scheduler.sigmas.to(noise.device)

        # The stock schedulers would start from √(σ² + 1)·noise, where the paper has σ·noise.
        x = noise * (scheduler.init_noise_sigma if isinstance(scheduler, EDMScheduler) else sigmas[0])
        for timestep, sigma in zip(self.progress_bar(scheduler.timesteps), sigmas, strict=False):
            denoised = precond.denoise(self.unet, x, sigma, rows)
            if guidance_scale != 1:
                denoised = precond.denoise(self.unet, x, sigma).lerp(denoised, guidance_scale)
            # A scheduler takes the raw output of an EDM-preconditioned network: give it the one that yields this D.
            c = EDM(scheduler.config.sigma_data).coefficients(sigma)
            scheduler.scale_model_input(x, timestep)
            x = scheduler.step((denoised - c.c_skip * x) / c.c_out, timestep, x, generator=generator).prev_sample
        self.maybe_free_model_hooks()
        return self.format_output(x, output_type, return_dict)

    def _check_sampler(self, guidance_scale: float) -> None:
        known = isinstance(self.scheduler, EDMScheduler | EDMEulerScheduler | EDMDPMSolverMultistepScheduler)
        if not known or self.scheduler.config.get("prediction_type", "epsilon") != "epsilon":
            raise UserError(
                f"This {type(self.scheduler).__name__} cannot sample an EDM model. Use EDMScheduler, or Diffusers' "
                "EDMEulerScheduler or EDMDPMSolverMultistepScheduler with prediction_type='epsilon'."
            )
        if guidance_scale != 1 and not self.num_classes:
            raise UserError("This model is unconditional, so it cannot be guided. Leave guidance_scale at 1.")
        if guidance_scale != 1 and not self.config.guidable:
            warnings.warn("This model was trained without label dropout, so guidance may do harm.", stacklevel=4)
