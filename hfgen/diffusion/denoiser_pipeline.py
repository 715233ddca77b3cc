"""What the pipelines of diffusion and flow models share: their conditions, guidance and edits."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from hfgen.config.conditions import MAX_CAPTION, Conditions
from hfgen.diffusion.denoiser import Denoiser
from hfgen.diffusion.guidance import Condition, Guidance
from hfgen.diffusion.inputs import Inputs, Prepared, prepare
from hfgen.diffusion.stock import networks as stock
from hfgen.errors import UserError
from hfgen.models.text_encoder import Text
from hfgen.pipelines.auto import AutoPipeline
from hfgen.pipelines.image import Generators, ImagePipeline, Labels, Slider
from hfgen.pipelines.lora import LoraPipeline


class DenoiserPipeline(LoraPipeline, ImagePipeline):
    """One network, which is called `unet` whatever its architecture, in pixels or in the latents of `vae`."""

    model_cpu_offload_seq = "text_encoder->unet->vae"
    _optional_components = ["vae", "text_encoder"]

    @property
    def denoiser(self) -> Denoiser:
        raise NotImplementedError

    @property
    def num_classes(self) -> int:
        return stock.count_classes(self.unet) if stock.is_stock(self.unet) else self.unet.config.num_classes

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return stock.sample_shape(self.unet) if stock.is_stock(self.unet) else self.unet.sample_shape

    def label_rows(self, labels: Labels) -> Tensor:
        rows = super().label_rows(labels)
        if stock.is_stock(self.unet):
            stock.check_labels(rows)
        return rows

    @property
    def has_null_class(self) -> bool:
        """Whether it was also trained without labels."""
        return bool(self.config.get("guidable")) or self.conditions.has_null

    @property
    def can_guide_itself(self) -> bool:
        """Whether it has classes or conditions, and was also trained without them."""
        return self.conditions.has_null if self.conditions else bool(self.num_classes) and self.has_null_class

    @property
    def takes_any_size(self) -> bool:
        return "patch_size" not in self.unet.config

    def arguments(self) -> list[str]:
        return [*super().arguments(), *Inputs.names()]

    @property
    def default_guidance(self) -> float:
        return self.config.get("guidance_scale", 1.0)

    def sliders(self) -> dict[str, Slider]:
        sliders = {"num_inference_steps": Slider("Steps", self.config.num_inference_steps, 1, 100, 1)}
        if self.can_guide_itself:
            sliders["guidance_scale"] = Slider("Guidance", self.default_guidance, 0, 10, 0.1)
        return sliders

    @property
    def can_edit(self) -> bool:
        return True

    def use_conditions(self, conditions: Conditions, text_encoder: Any) -> None:
        self.register_modules(text_encoder=text_encoder)
        self.register_to_config(conditions=asdict(conditions))

    def encode_prompt(self, prompt: str | Sequence[str]) -> Text:
        """`prompt_embeds` and `prompt_attention_mask`. The second is None where every place counts."""
        if not self.conditions.text_dim:
            raise UserError("This model was trained without captions, so it takes no prompt.")
        if self.text_encoder is None:
            raise UserError("This model has no text encoder. Pass a TextEncoder to from_pretrained as text_encoder=.")
        prompts = [prompt] if isinstance(prompt, str) else prompt
        if not (isinstance(prompts, Sequence) and prompts and all(isinstance(text, str) for text in prompts)):
            raise UserError("A prompt should be a string, or a list of strings.")
        length = self.text_encoder.config.length
        if max(self.text_encoder.count_tokens(prompts)) > length or max(map(len, prompts)) > MAX_CAPTION:
            warnings.warn(f"This model reads only the first {length} tokens of a prompt.", stacklevel=2)
        return self.text_encoder(prompts)

    def _condition(self, x: Tensor, labels: Labels | None, inputs: dict[str, Any]) -> Condition:
        """For `denoise`, where no class means the null class."""
        if not (inputs or self.conditions):
            rows = None if labels is None else self.label_rows(labels)
            return {"labels": rows.expand(len(x), -1) if rows is not None and len(rows) == 1 else rows}
        prepared = prepare(self, Inputs.of(inputs, Inputs.names()), None, labels, None, x.detach())
        if prepared.edit is not None and prepared.edit.guides:
            raise UserError("denoise takes conditions, but no image to edit.")
        return prepared.condition | ({"labels": None} if labels is None else {})

    def _prepare(
        self,
        first: Any,
        labels: Labels | None,
        generator: Generators | None,
        latents: Tensor | None,
        arguments: dict[str, Any],
    ) -> tuple[Inputs, Prepared]:
        """`first` is the batch size or, as in `pipe("a cat")`, the prompts; for a model without text, the classes."""
        if isinstance(first, str | list | tuple):
            is_prompt = self.conditions.text_dim or not self.num_classes
            if (arguments.get("prompt") if is_prompt else labels) is not None:
                raise UserError(f"The first argument gives the {'prompt' if is_prompt else 'classes'} a second time.")
            if is_prompt:
                arguments = arguments | {"prompt": first}
            else:
                labels = first
            first = None
        inputs, self._interrupt = Inputs.of(arguments, self.arguments()), False
        return inputs, prepare(self, inputs, first, labels, generator, latents)

    def _guidance(
        self, inputs: Inputs, prepared: Prepared, scale: float, interval: Sequence[float], guide: Any
    ) -> Guidance:
        """`guide` is what `_choose_guide` gave."""
        condition, negative = prepared.condition, prepared.negative
        image_scale = 1.0 if inputs.image_guidance_scale is None else inputs.image_guidance_scale
        if guide is None and negative is condition:  # only the image can guide
            scale, image_scale = 1.0, scale if inputs.image_guidance_scale is None else image_scale
        if image_scale != 1 and not self.conditions.has_null:
            warnings.warn("This model was trained without condition dropout, so guidance may do harm.", stacklevel=4)
        if inputs.given("negative_prompt", "negative_prompt_embeds") and (scale == 1 or guide is not None):
            raise UserError(
                "A negative prompt acts only through guidance. Set a guidance scale such as 3, and no guide."
            )
        guiding = None
        if guide is not None:
            labels = {"labels": condition["labels"] if guide.num_classes else None}
            guiding = guide.denoiser, (condition | labels if guide.conditions else labels)
        return Guidance(self.denoiser, condition, negative, scale, image_scale, (interval[0], interval[1]), guiding)

    def _choose_guide(self, guide: Any, scale: float, interval: Any, kind: Any, kind_name: str) -> Any:
        """`guide` is None, a pipeline or its name. It must be of the class `kind`, which users know as `kind_name`."""
        if len(interval) != 2 or not interval[0] < interval[1]:
            raise UserError(f"The guidance interval is two noise levels, the lower one first, not {interval}.")
        if guide is None:
            if scale != 1 and not (self.num_classes or self.conditions):
                raise UserError("This model is unconditional, so only another model can guide it. Give a guide.")
            if scale != 1 and not self.can_guide_itself:
                kind_of_dropout = "condition" if self.conditions else "label"
                warnings.warn(
                    f"This model was trained without {kind_of_dropout} dropout, so guidance may do harm.", stacklevel=4
                )
            return None
        if scale == 1:
            raise UserError("A guide does nothing at a guidance scale of 1. Set one such as 2.")
        if isinstance(guide, str | Path):
            guide = AutoPipeline.from_pretrained(guide).to(self.device)
        if not isinstance(guide, kind) or guide.latent_shape[0] != self.latent_shape[0]:
            raise UserError(f"The guide must be {kind_name} with the same channels as this one.")
        if guide.num_classes not in (0, self.num_classes):
            raise UserError(f"The guide has {guide.num_classes} classes; it needs none, or {self.num_classes}.")
        if guide.conditions and not self._shares_conditions_with(guide):
            raise UserError("The guide must take the same text encoder, image and numbers as this model, or none.")
        if not self.shares_space_with(guide):
            raise UserError("The guide must work in the same space: the same latents with the same scaling, or pixels.")
        return guide

    def _shares_conditions_with(self, other: "DenoiserPipeline") -> bool:
        def outline(pipeline: DenoiserPipeline) -> object:
            encoder = pipeline.text_encoder
            kept = {key: np.asarray(value).tolist() for key, value in asdict(pipeline.conditions).items()}
            return kept | {"has_null": None}, encoder and (encoder.config.revision, encoder.config.pooled)

        return outline(self) == outline(other)

    def _end_call(self, inputs: Inputs, x: Tensor, call: int, timesteps: Tensor, order: int = 1) -> Tensor:
        """Run the callback, if this call of the network ends a step. A step of Heun's has `order` calls."""
        self.num_timesteps = -(-len(timesteps) // order)
        if inputs.callback_on_step_end is None or ((call + 1) % order and call + 1 < len(timesteps)):
            return x
        return (inputs.callback_on_step_end(self, call // order, timesteps[call], {"latents": x}) or {}).get(
            "latents", x
        )

    def _finish(self, x: Tensor, prepared: Prepared, output_type: str, return_dict: bool) -> Any:
        x = x if prepared.edit is None else prepared.edit.keep_known(x)
        output = self.format_output(x, output_type, return_dict, prepared.finish)
        self.maybe_free_model_hooks()
        return output
