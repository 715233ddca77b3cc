"""From a call's prompts, images and numbers to its starting noise and the network's conditions."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from hfgen.config.conditions import Conditions
from hfgen.data.pixels import have_same_proportions
from hfgen.diffusion.editing import Edit
from hfgen.diffusion.guidance import Condition
from hfgen.errors import UserError, did_you_mean, listing
from hfgen.models.text_encoder import Text
from hfgen.pipelines import tasks
from hfgen.pipelines.image import Generators, ImagePipeline, Labels
from hfgen.pipelines.reading import GivenImages, Images

MAX_PIXELS = 2048**2
"""Of one image that a call makes, unless the model was trained on more."""
_DEFAULT_STRENGTH, _DEFAULT_NOISE_LEVEL = 0.8, 0.05


@dataclass(frozen=True)
class Inputs:
    """The keywords that every diffusion and flow pipeline takes. An input is one for all images, or one for each.

    Args:
        prompt, negative_prompt: For a model with text. Guidance leads away from the second, by default the empty one.
        prompt_embeds, prompt_attention_mask: What `encode_prompt` gives, in place of `prompt`; and so for the negative.
        numbers: For a model with numbers: rows of them in the data's units, or a dict by their names.
        image: The condition of a model that was trained with one. For any other model, the image to edit.
        control_image: The condition, so that `image` can be edited as well.
        mask_image: White is repainted, and black is kept.
        strength: The share of the steps that an edit takes; by default 0.8, or 1 with a mask.
        image_guidance_scale: Guidance on the conditioning image; 1 is none.
        noise_level: The noise on that image, up to the run's `method.condition_noise`; by default 0.05 if it had any.
        num_images_per_prompt: How many images to make for each prompt, image or class.
        height, width: For a U-Net, another size than it was trained at.
        callback_on_step_end: As in Diffusers, `callback(pipe, step, timestep, {"latents": x})`. It may return that
            dict with another x, or end the sampling with `pipe._interrupt = True`.
    """

    prompt: str | Sequence[str] | None = None
    negative_prompt: str | Sequence[str] | None = None
    prompt_embeds: Tensor | None = None
    prompt_attention_mask: Tensor | None = None
    negative_prompt_embeds: Tensor | None = None
    negative_prompt_attention_mask: Tensor | None = None
    numbers: Any = None
    image: Images | None = None
    control_image: Images | None = None
    mask_image: Images | None = None
    strength: float | None = None
    image_guidance_scale: float | None = None
    noise_level: float | None = None
    num_images_per_prompt: int | None = None
    height: int | None = None
    width: int | None = None
    callback_on_step_end: Callable[..., Any] | None = None
    callback_on_step_end_tensor_inputs: Sequence[str] | None = None

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    @classmethod
    def of(cls, arguments: Mapping[str, Any], known: Sequence[str]) -> Self:
        """`known` are all the arguments of the call."""
        if unknown := sorted(arguments.keys() - cls.names()):
            raise TypeError(f"This pipeline has no argument {unknown[0]}.{did_you_mean(unknown[0], known)}")
        return cls(**arguments)

    def given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]

    def check(self, pipeline: ImagePipeline) -> None:
        """Refuse what this model would ignore, and ask for what it cannot do without."""
        conditions, task = pipeline.conditions, pipeline.conditions.task
        of_text = [name for name in self.names() if name.startswith(("prompt", "negative_prompt"))]
        if not conditions.text_dim and (given := self.given(*of_text)):
            classes = " Give it a class instead." if pipeline.num_classes else ""
            raise UserError(f"This model was trained without captions, so it takes no {given[0]}.{classes}")
        if self.numbers is not None and not conditions.number_names:
            raise UserError("This model was trained without numbers, so it takes none.")
        if not task and (given := self.given("control_image", "image_guidance_scale", "noise_level")):
            raise UserError(f"This model was trained without a conditioning image, so it takes no {given[0]}.")
        if task and not self.given("image", "control_image"):
            raise UserError(f"This model needs {_NEEDS[task]}. Give image= or, to `hfgen sample`, --image.")
        if task == "inpaint" and (self.mask_image is None or self.control_image is not None):
            raise UserError("This model inpaints, so it takes an image and a mask: mask_image=, or --mask.")
        if self.edited_image(task) is None and (given := self.given("mask_image", "strength")):
            other = " This model's condition is then control_image." if task else ""
            raise UserError(f"{given[0]} needs an image to edit.{other}")
        if others := set(self.callback_on_step_end_tensor_inputs or ()) - {"latents"}:
            raise UserError(f"A callback is given only the latents, and not {listing(sorted(others))}.")
        if self.strength is not None and not 0 <= self.strength <= 1:
            raise UserError(f"The strength runs from 0 to 1, not {self.strength}.")
        if self.noise_level is not None and not 0 <= self.noise_level <= conditions.noise:
            raise UserError(f"noise_level runs from 0 to this model's method.condition_noise, {conditions.noise}.")
        if self.num_images_per_prompt is not None and self.num_images_per_prompt < 1:
            raise UserError(f"num_images_per_prompt should be at least 1, not {self.num_images_per_prompt}.")

    def edited_image(self, task: str | None) -> Images | None:
        return self.image if task in (None, "inpaint") or self.control_image is not None else None

    def conditioning_image(self, task: str | None) -> Images | None:
        return None if task is None else self.image if self.control_image is None else self.control_image


_NEEDS = {
    "paired": "its conditioning image",
    "upscale": "a small image to enlarge",
    "colorize": "an image to colour",
    "inpaint": "an image and a mask",
}


class Prepared(NamedTuple):
    noise: Tensor
    condition: Condition
    negative: Condition
    """What guidance leads away from. It is `condition` itself if the call gave nothing but a conditioning image."""
    edit: Edit | None
    small: Tensor | None
    """For an upscaler that trusts its input: the image that the result must shrink to."""

    def finish(self, pixels: Tensor) -> Tensor:
        if self.small is not None:
            pixels = tasks.match_small(pixels, self.small, pixels.shape[2] // self.small.shape[2])
        return pixels if self.edit is None else self.edit.paste(pixels)


def prepare(
    pipeline: Any,
    inputs: Inputs,
    batch_size: Any,
    labels: Labels | None,
    generator: Generators | None,
    latents: Tensor | None,
) -> Prepared:
    conditions, device = pipeline.conditions, pipeline.device
    inputs.check(pipeline)
    numbers = inputs.numbers
    if numbers is None and conditions.number_names and not pipeline.num_classes:  # as StyleGAN2 takes label vectors
        numbers, labels = labels, None
    size = _image_size(pipeline, inputs, latents)
    text, negative_text = _texts(pipeline, inputs)
    parts = _images(pipeline, inputs, size) | {
        "class_labels": None if labels is None else pipeline.label_rows(labels),
        "numbers": None if numbers is None else _standardised(pipeline, numbers),
        "prompt": text and text.states,
        "prompt_attention_mask": text and text.mask,
        "negative_prompt": negative_text and negative_text.states,
        "negative_prompt_attention_mask": negative_text and negative_text.mask,
    }
    given = {name: part.to(device) for name, part in parts.items() if part is not None}
    count = _count(given, inputs.num_images_per_prompt, batch_size, generator, latents)
    given = {name: part.repeat_interleave(count // len(part), dim=0) for name, part in given.items()}

    has_text = bool(inputs.given("prompt", "prompt_embeds"))
    is_steered = has_text or bool(given.keys() & {"numbers", "image", "control_image"})
    _check_nulls(pipeline, has_text, given, is_steered)
    rows = given.get("class_labels")
    if rows is None and is_steered and pipeline.num_classes and pipeline.has_null_class:
        rows = torch.zeros(count, pipeline.num_classes, device=device)  # a class at random might contradict the rest
    if latents is None and size is not None:
        stride = pipeline.image_shape[1] // pipeline.latent_shape[1]
        shape = (count, pipeline.latent_shape[0], size[0] // stride, size[1] // stride)
        latents = randn_tensor(shape, generator, device, torch.float32)
    noise, rows = pipeline.prepare_inputs(count, rows, generator, latents)

    condition: Condition = {"labels": rows}
    negative: Condition = {"labels": None}
    if text is not None:
        condition |= Text(given["prompt"], given.get("prompt_attention_mask")).condition
        negative |= Text(given["negative_prompt"], given.get("negative_prompt_attention_mask")).condition
    if "numbers" in given:
        condition["numbers"] = given["numbers"]
    if conditions.task:
        condition["condition_image"] = negative["condition_image"] = _network_image(pipeline, inputs, given, generator)
        others = inputs.given("negative_prompt", "negative_prompt_embeds") or given.keys() & {"class_labels", "numbers"}
        if not (has_text or others):
            negative = condition
    small = given["control_image"] if conditions.is_back_projected else None
    return Prepared(noise, condition, negative, _edit(pipeline, inputs, given), small)


def _count(
    given: Mapping[str, Tensor], each: int | None, batch_size: Any, generator: Generators | None, latents: Tensor | None
) -> int:
    """The number of images to make."""
    sizes = {} if batch_size is None else {"batch_size": batch_size}
    sizes |= {name: len(part) * (each or 1) for name, part in given.items() if len(part) > 1}
    if each is not None and all(len(part) == 1 for part in given.values()):
        sizes["num_images_per_prompt"] = each
    if isinstance(generator, list):
        sizes["generator"] = len(generator)
    if latents is not None:
        sizes["latents"] = len(latents)
    if len(set(sizes.values())) > 1 or min(sizes.values(), default=1) < 1:
        found = listing(f"{name} gives {size}" for name, size in sizes.items() if "attention" not in name)
        raise UserError(f"The batch needs one size of at least 1, but {found}.")
    return max(sizes.values(), default=1)


def _check_nulls(pipeline: Any, has_text: bool, given: Mapping[str, Tensor], is_steered: bool) -> None:
    conditions = pipeline.conditions
    if not conditions.has_null:
        if conditions.text_dim and not has_text:
            raise UserError("This model was trained with method.condition_dropout=0, so it needs a prompt.")
        if conditions.number_names and "numbers" not in given:
            raise UserError("This model was trained with method.condition_dropout=0, so it needs its numbers.")
    if is_steered and pipeline.num_classes and "class_labels" not in given and not pipeline.has_null_class:
        warnings.warn("This model always needs a class, so one is drawn at random. Give the right one.", stacklevel=6)


def _texts(pipeline: Any, inputs: Inputs) -> tuple[Text | None, Text | None]:
    """The prompt's, and the negative prompt's."""
    if not pipeline.conditions.text_dim:
        return None, None
    texts = []
    for name in ("prompt", "negative_prompt"):
        prompt, states, mask = (getattr(inputs, f"{name}{end}") for end in ("", "_embeds", "_attention_mask"))
        if states is None and mask is None:
            texts.append(pipeline.encode_prompt("" if prompt is None else prompt))
            continue
        width = pipeline.conditions.text_dim
        if prompt is not None:
            raise UserError(f"Give {name} or {name}_embeds, not both.")
        if not isinstance(states, Tensor) or states.ndim != 3 or states.shape[2] != width or not states.numel():
            raise UserError(f"{name}_embeds should be a tensor [N, tokens, {width}], as encode_prompt gives.")
        if mask is None:  # `encode_prompt` pads with zeros
            mask = None if states.any(2).all() else states.any(2) | ~states.any((1, 2))[:, None]
        elif mask.shape != states.shape[:2] or not mask.any(1).all():
            raise UserError(f"{name}_attention_mask should be {list(states.shape[:2])}, with a token in each row.")
        texts.append(Text(states.float(), None if mask is None else mask.bool()))
    return texts[0], texts[1]


def _standardised(pipeline: Any, numbers: Any) -> Tensor:
    """[N, numbers + 1]"""
    conditions = pipeline.conditions
    names = list(conditions.number_names)
    try:
        if isinstance(numbers, Mapping):
            if numbers.keys() != set(names):
                raise ValueError
            numbers = np.stack(np.broadcast_arrays(*(np.atleast_1d(numbers[name]) for name in names)), axis=1)
        values = numbers.detach().cpu() if isinstance(numbers, Tensor) else torch.tensor(np.asarray(numbers, float))
        values = values.reshape(-1, 1) if len(names) == 1 and values.ndim < 2 else torch.atleast_2d(values)
        if values.shape[1:] != (len(names),) or not len(values) or not values.isfinite().all():
            raise ValueError
    except (TypeError, ValueError):
        raise UserError(f"This model takes {len(names)} finite numbers for each image: {listing(names, 40)}.") from None
    return tasks.network_numbers(conditions, values.numpy())


def _image_size(pipeline: Any, inputs: Inputs, latents: Tensor | None) -> tuple[int, int] | None:
    """The height and width of the images to make; None if nothing needs to know them."""
    if not inputs.given("height", "width", "image", "control_image"):
        return None
    conditions, trained = pipeline.conditions, pipeline.image_shape[1:]
    stride, size = trained[0] // pipeline.latent_shape[1], trained
    if latents is not None:
        size = [side * stride for side in latents.shape[2:]]
    elif conditions.task == "upscale" and pipeline.takes_any_size and not inputs.given("height", "width"):
        sizes = set(GivenImages(inputs.conditioning_image("upscale"), "image").sizes)  # type: ignore[arg-type]
        if len(sizes) > 1:
            raise UserError("The images differ in size. Give them one at a time, or set height and width.")
        size = [side * conditions.upscale for side in sizes.pop()]
    height, width = (
        own if stated is None else stated for own, stated in zip(size, (inputs.height, inputs.width), strict=True)
    )
    multiple = int(np.lcm(stride, conditions.upscale))
    if (height, width) != tuple(trained) and not pipeline.takes_any_size:
        raise UserError(f"A transformer makes only the size that it was trained at, {trained[0]}×{trained[1]}.")
    if latents is not None and (height, width) != tuple(size):
        raise UserError(f"latents give a size of {size[0]}×{size[1]}, and height and width another.")
    if min(height, width) < 1 or height % multiple or width % multiple:
        raise UserError(f"This model makes images whose sides are multiples of {multiple}, not {height}×{width}.")
    if height * width > max(MAX_PIXELS, trained[0] * trained[1]):
        raise UserError(f"{height}×{width} is above the limit of {MAX_PIXELS:,} pixels. Make or give a smaller image.")
    return height, width


def _images(pipeline: Any, inputs: Inputs, size: tuple[int, int] | None) -> dict[str, Tensor | None]:
    """The one to edit, its mask, and the condition."""
    if size is None:
        return {}
    conditions, channels = pipeline.conditions, pipeline.image_shape[0]
    found: dict[str, Tensor | None] = {}
    if (edited := inputs.edited_image(conditions.task)) is not None:
        images = GivenImages(edited, "image")
        like = Conditions(image_range=conditions.sample_range) if conditions.task in (None, "paired") else conditions
        found["image"] = images.read(channels, *size, like)
        if inputs.mask_image is not None:
            masks = GivenImages(inputs.mask_image, "mask_image")
            _check_proportions(images.sizes, masks.sizes)
            found["mask_image"] = masks.read_masks(*size)
    control = inputs.conditioning_image(conditions.task)
    if control is not None and conditions.task != "inpaint":
        images = GivenImages(control, "image")
        if conditions.task == "colorize":
            found["control_image"] = tasks.luminance(images.read(3, *size, conditions))
        else:
            sides = size[0] // conditions.upscale, size[1] // conditions.upscale
            found["control_image"] = images.read(conditions.image_channels, *sides, conditions)
    return found


def _check_proportions(images: Sequence[tuple[int, int]], masks: Sequence[tuple[int, int]]) -> None:
    count = max(len(images), len(masks))
    for index in range(count):
        (height, width), (rows, columns) = images[index % len(images)], masks[index % len(masks)]
        if not have_same_proportions((height, width), (rows, columns)):
            raise UserError(f"The mask is {rows}×{columns}, which does not fit an image of {height}×{width}.")


def _network_image(pipeline: Any, inputs: Inputs, given: Mapping[str, Tensor], generator: Generators | None) -> Tensor:
    conditions = pipeline.conditions
    inpaints = conditions.task == "inpaint"
    image = given["image" if inpaints else "control_image"]
    level = min(_DEFAULT_NOISE_LEVEL, conditions.noise) if inputs.noise_level is None else inputs.noise_level
    return tasks.network_image(
        conditions,
        image,
        given["mask_image"] if inpaints else None,
        pipeline.to_latents if pipeline.latent_space else None,
        image.new_full((len(image),), level),
        lambda *shape: randn_tensor((len(image), *shape), generator, image.device, torch.float32),
    )


def _edit(pipeline: Any, inputs: Inputs, given: Mapping[str, Tensor]) -> Edit | None:
    if "image" not in given:
        return None
    image, mask, strength = given["image"], given.get("mask_image"), inputs.strength
    if strength is None:
        strength = _DEFAULT_STRENGTH if mask is None else 1.0
    clean = pipeline.to_latents(image) if pipeline.latent_space else image
    return Edit(image, clean, mask, strength, guides=pipeline.conditions.task != "inpaint")
