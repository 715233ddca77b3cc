"""The pipelines of EDM and EDM2."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from diffusers import EDMDPMSolverMultistepScheduler, EDMEulerScheduler, ModelMixin, SchedulerMixin
from torch import Tensor

from hfgen.diffusion.denoiser import Denoiser
from hfgen.diffusion.denoiser_pipeline import DenoiserPipeline
from hfgen.diffusion.preconditioning import EDMPrecond, IDDPMPrecond, Preconditioning, preconditioning
from hfgen.diffusion.samplers import DEFAULT_RANGES
from hfgen.diffusion.schedulers import EDMScheduler, begin, choose_solver
from hfgen.errors import UserError
from hfgen.pipelines.image import Generators, Labels, names_by_id


class EDMPipelineBase(DenoiserPipeline):
    """A network, its preconditioning and a scheduler.

    Args:
        scheduler: An `EDMScheduler`, or Diffusers' `EDMEulerScheduler` or `EDMDPMSolverMultistepScheduler`.
        vae: The `AutoencoderKL` of a latent model.
        precond: The preconditioning's `name` and its constants.
        id2label: Class names by id.
        num_inference_steps: The default number of steps.
        guidable: Whether the network was also trained without labels, as classifier-free guidance needs.
        latent_space: For a latent model, the fields of a `LatentSpace`.
        text_encoder, conditions: For a model with text, an image or numbers: its `TextEncoder`, and what it takes.
    """

    default_steps: ClassVar[int] = 18

    def __init__(
        self,
        unet: ModelMixin,
        scheduler: SchedulerMixin,
        vae: ModelMixin | None = None,
        precond: dict[str, Any] | None = None,
        id2label: dict[str, str] | None = None,
        num_inference_steps: int | None = None,
        guidable: bool = True,
        latent_space: dict[str, Any] | None = None,
        text_encoder: ModelMixin | None = None,
        conditions: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler, vae=vae, text_encoder=text_encoder)
        self.register_to_config(
            precond=precond or {"name": "edm"},
            id2label=id2label,
            num_inference_steps=num_inference_steps or self.default_steps,
            guidable=guidable,
            latent_space=latent_space,
            conditions=conditions,
        )

    @classmethod
    def assemble(
        cls,
        unet: ModelMixin,
        precond: Preconditioning,
        class_names: Sequence[str] = (),
        sampler: dict[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """A pipeline around a network. `sampler` holds the arguments of `use_sampler`."""
        id2label = names_by_id(class_names)
        constants = {"name": precond.name, **asdict(precond)}
        return cls(unet, EDMScheduler(), precond=constants, id2label=id2label, **options).use_sampler(**sampler or {})

    def use_sampler(self, **options: Any) -> Self:
        """Switch to an `EDMScheduler` with these options, on the noise levels that both it and the model support."""
        precond = self.preconditioning
        low, high = DEFAULT_RANGES.get(options.get("discretization", "edm"), DEFAULT_RANGES["edm"])
        self.scheduler = EDMScheduler(
            sigma_min=max(options.pop("sigma_min", low), precond.sigma_range[0]),
            sigma_max=min(options.pop("sigma_max", high), precond.sigma_range[1]),
            sigma_data=precond.sigma_data if isinstance(precond, EDMPrecond) else 0.5,
            snap=list(asdict(precond).values()) if isinstance(precond, IDDPMPrecond) else None,
            **options,
        )
        return self

    @property
    def preconditioning(self) -> Preconditioning:
        return preconditioning(**self.config.precond)

    @property
    def denoiser(self) -> Denoiser:
        return Denoiser(self.unet, self.preconditioning)

    def denoise(
        self,
        x: Tensor,
        sigma: Tensor | float,
        class_labels: Labels | None = None,
        augment_labels: Tensor | None = None,
        **inputs: Any,
    ) -> Tensor:
        """D(x; σ): the expected clean sample, given x = clean + σ·noise. Gradients flow through it."""
        condition = self._condition(x, class_labels, inputs)
        if augment_labels is not None:
            if not self.unet.config.get("augment_dim"):
                raise UserError("This model was trained without augmentation, so it takes no augment_labels.")
            condition["augment_labels"] = augment_labels
        return self.denoiser(x, sigma, **condition)

    @torch.inference_mode(False)  # inpainting takes gradients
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
        guide: "EDMPipelineBase | str | Path | None" = None,
        guidance_interval: tuple[float, float] = (0.0, math.inf),
        solver: str | None = None,
        **inputs: Any,
    ) -> Any:
        """Generate images.

        Args:
            class_labels: Ids, names or float rows; by default, classes at random.
            guidance_scale: w in D = D_guide + w·(D − D_guide); 1 is no guidance.
            generator: One for the batch, or one for each image.
            latents: Unit-variance starting noise, [N, C, H, W].
            output_type: `pil`; `uint8` or `np` ([N, H, W, C]); `pt` ([N, C, H, W]); or `raw`, the sampler's own result.
            guide: A weaker model of the same data (autoguidance) or an unconditional one, loaded or by name. By
                default, this model without the labels, prompt and numbers.
            guidance_interval: Guide only at noise levels σ with low < σ <= high.
            solver: `heun`, `euler` or `multistep`, for this call. The last two call the network once in each step.
            inputs: `prompt`, `negative_prompt`, `image`, `mask_image`, `strength`, `numbers` and the rest of `Inputs`.
        """
        self.check_output_type(output_type)
        self._check_scheduler()
        guide = self._choose_guide(guide, guidance_scale, guidance_interval, EDMPipelineBase, "an EDM or EDM2 model")
        given, prepared = self._prepare(batch_size, class_labels, generator, latents, inputs)
        guidance = self._guidance(given, prepared, guidance_scale, guidance_interval, guide)
        scheduler, noise, edit = choose_solver(self.scheduler, solver), prepared.noise, prepared.edit
        if edit and not edit.strength:
            return self._finish(edit.clean, prepared, output_type, return_dict)
        steps = self.config.num_inference_steps if num_inference_steps is None else num_inference_steps
        skip = edit.skipped_steps(steps) if edit else 0
        timesteps, sigmas = begin(scheduler, steps, skip, noise.device, guidance, bool(edit and edit.needs_guidance))
        levels, sigmas = sigmas.tolist(), sigmas.to(noise.device)

        # The stock schedulers would start from √(σ² + 1)·noise, where the paper has σ·noise.
        x = noise * (scheduler.init_noise_sigma if isinstance(scheduler, EDMScheduler) else levels[0])
        if edit:
            x = x + edit.start()
        for call, (timestep, sigma, level) in enumerate(
            zip(self.progress_bar(timesteps), sigmas, levels, strict=False)
        ):
            denoise = partial(guidance.denoise, sigma=sigma, level=level)
            denoised = edit.posterior_mean(denoise, x, 1, level) if edit and edit.needs_guidance else denoise(x)
            # A scheduler takes the raw output of an EDM-preconditioned network: give it the one that yields this D.
            c = EDMPrecond(scheduler.config.sigma_data).coefficients(sigma)
            scheduler.scale_model_input(x, timestep)
            x = scheduler.step((denoised - c.c_skip * x) / c.c_out, timestep, x, generator=generator).prev_sample
            x = self._end_call(given, x, call, timesteps, scheduler.order)
            if self._interrupt:
                break
        return self._finish(x, prepared, output_type, return_dict)

    def _check_scheduler(self) -> None:
        known = isinstance(self.scheduler, EDMScheduler | EDMEulerScheduler | EDMDPMSolverMultistepScheduler)
        if not known or self.scheduler.config.get("prediction_type", "epsilon") != "epsilon":
            raise UserError(
                f"This {type(self.scheduler).__name__} cannot sample an EDM model. Use EDMScheduler, or Diffusers' "
                "EDMEulerScheduler or EDMDPMSolverMultistepScheduler with prediction_type='epsilon'."
            )


class EDMPipeline(EDMPipelineBase):
    """An `EDMUNet` under any preconditioning."""


class EDM2Pipeline(EDMPipelineBase):
    """An `EDM2UNet`."""

    default_steps = 32

    def logvar(self, sigma: Tensor | float) -> Tensor:
        """u(σ): the model's estimate of the logarithm of its own loss at each noise level."""
        sigma = torch.as_tensor(sigma, dtype=torch.float32, device=self.device).reshape(-1)
        return self.unet.logvar(self.preconditioning.coefficients(sigma).c_noise)
