"""What the pipelines of diffusion and flow models share, and those of EDM and EDM2."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from diffusers import EDMDPMSolverMultistepScheduler, EDMEulerScheduler, ModelMixin, SchedulerMixin
from torch import Tensor

from hfgen.diffusion.denoiser import Denoiser
from hfgen.diffusion.preconditioning import EDMPrecond, IDDPMPrecond, Preconditioning, preconditioning
from hfgen.diffusion.samplers import DEFAULT_RANGES
from hfgen.diffusion.schedulers import EDMScheduler
from hfgen.errors import UserError
from hfgen.pipelines.auto import AutoPipeline
from hfgen.pipelines.image import Generators, ImagePipeline, Labels, names_by_id


class DenoiserPipeline(ImagePipeline):
    """One network, which is called `unet` whatever its architecture, in pixels or in the latents of `vae`."""

    model_cpu_offload_seq = "unet->vae"
    _optional_components = ["vae"]

    @property
    def denoiser(self) -> Denoiser:
        raise NotImplementedError

    @property
    def num_classes(self) -> int:
        return self.unet.config.num_classes

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return self.unet.sample_shape

    def _choose_guide(self, guide: Any, scale: float, interval: Any, kind: Any, kind_name: str) -> Any:
        """`guide` is None, a pipeline or its name. It must be of the class `kind`, which users know as `kind_name`."""
        if len(interval) != 2 or not interval[0] < interval[1]:
            raise UserError(f"The guidance interval is two noise levels, the lower one first, not {interval}.")
        if guide is None:
            if scale != 1 and not self.num_classes:
                raise UserError("This model is unconditional, so only another model can guide it. Give a guide.")
            if scale != 1 and not self.config.guidable:
                warnings.warn("This model was trained without label dropout, so guidance may do harm.", stacklevel=4)
            return self
        if scale == 1:
            raise UserError("A guide does nothing at a guidance scale of 1. Set one such as 2.")
        if isinstance(guide, str | Path):
            guide = AutoPipeline.from_pretrained(guide).to(self.device)
        if not isinstance(guide, kind) or guide.latent_shape[0] != self.latent_shape[0]:
            raise UserError(f"The guide must be {kind_name} with the same channels as this one.")
        if guide.num_classes not in (0, self.num_classes):
            raise UserError(f"The guide has {guide.num_classes} classes; it needs none, or {self.num_classes}.")
        if not self.shares_space_with(guide):
            raise UserError("The guide must work in the same space: the same latents with the same scaling, or pixels.")
        return guide

    def _condition_as_guide(self, condition: dict[str, Any], guides_itself: bool) -> dict[str, Any]:
        """Classifier-free guidance takes the null condition. Autoguidance keeps the condition as it is."""
        if guides_itself or not self.num_classes:
            return {**condition, **self.denoiser.null_condition}
        return condition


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
    ) -> None:
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler, vae=vae)
        self.register_to_config(
            precond=precond or {"name": "edm"},
            id2label=id2label,
            num_inference_steps=num_inference_steps or self.default_steps,
            guidable=guidable,
            latent_space=latent_space,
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
        self, x: Tensor, sigma: Tensor | float, class_labels: Labels | None = None, augment_labels: Tensor | None = None
    ) -> Tensor:
        """D(x; σ): the expected clean sample, given x = clean + σ·noise. Gradients flow through it."""
        condition = {"labels": None if class_labels is None else self.label_rows(class_labels)}
        if augment_labels is not None:
            if not self.unet.config.get("augment_dim"):
                raise UserError("This model was trained without augmentation, so it takes no augment_labels.")
            condition["augment_labels"] = augment_labels
        return self.denoiser(x, sigma, **condition)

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
    ) -> Any:
        """Generate images.

        Args:
            class_labels: Ids, names or float rows; by default, classes at random.
            guidance_scale: w in D = D_guide + w·(D − D_guide); 1 is no guidance.
            generator: One for the batch, or one for each image.
            latents: Unit-variance starting noise, [N, C, H, W].
            output_type: `pil`; `uint8` or `np` ([N, H, W, C]); `pt` ([N, C, H, W]); or `raw`, the sampler's own result.
            guide: A weaker model of the same data (autoguidance) or an unconditional one, loaded or by name. By
                default, this model without the labels.
            guidance_interval: Guide only at noise levels σ with low < σ <= high.
        """
        self.check_output_type(output_type)
        self._check_scheduler()
        guiding = self._choose_guide(guide, guidance_scale, guidance_interval, EDMPipelineBase, "an EDM or EDM2 model")
        noise, rows = self.prepare_inputs(batch_size, class_labels, generator, latents)
        denoiser, condition = self.denoiser, {"labels": rows}
        guide_denoiser, guide_condition = guiding.denoiser, guiding._condition_as_guide(condition, guide is None)
        scheduler = self.scheduler
        steps = self.config.num_inference_steps if num_inference_steps is None else num_inference_steps
        scheduler.set_timesteps(steps, device=noise.device)
        levels, sigmas = scheduler.sigmas.tolist(), scheduler.sigmas.to(noise.device)

        # The stock schedulers would start from √(σ² + 1)·noise, where the paper has σ·noise.
        x = noise * (scheduler.init_noise_sigma if isinstance(scheduler, EDMScheduler) else levels[0])
        for timestep, sigma, level in zip(self.progress_bar(scheduler.timesteps), sigmas, levels, strict=False):
            denoised = denoiser(x, sigma, **condition)
            if guidance_scale != 1 and guidance_interval[0] < level <= guidance_interval[1]:
                denoised = guide_denoiser(x, sigma, **guide_condition).lerp(denoised, guidance_scale)
            # A scheduler takes the raw output of an EDM-preconditioned network: give it the one that yields this D.
            c = EDMPrecond(scheduler.config.sigma_data).coefficients(sigma)
            scheduler.scale_model_input(x, timestep)
            x = scheduler.step((denoised - c.c_skip * x) / c.c_out, timestep, x, generator=generator).prev_sample
        output = self.format_output(x, output_type, return_dict)
        self.maybe_free_model_hooks()
        return output

    def _check_scheduler(self) -> None:
        known = isinstance(self.scheduler, EDMScheduler | EDMEulerScheduler | EDMDPMSolverMultistepScheduler)
        if not known or self.scheduler.config.get("prediction_type", "epsilon") != "epsilon":
            raise UserError(
                f"This {type(self.scheduler).__name__} cannot sample an EDM model. Use EDMScheduler, or Diffusers' "
                "EDMEulerScheduler or EDMDPMSolverMultistepScheduler with prediction_type='epsilon'."
            )


class EDMPipeline(EDMPipelineBase):
    """An `EDMUNet` under any preconditioning, sampled by default with 18 deterministic Heun steps."""


class EDM2Pipeline(EDMPipelineBase):
    """An `EDM2UNet`, sampled by default with 32 deterministic Heun steps."""

    default_steps = 32

    def logvar(self, sigma: Tensor | float) -> Tensor:
        """u(σ): the model's estimate of the logarithm of its own loss at each noise level."""
        sigma = torch.as_tensor(sigma, dtype=torch.float32, device=self.device).reshape(-1)
        return self.unet.logvar(self.preconditioning.coefficients(sigma).c_noise)
