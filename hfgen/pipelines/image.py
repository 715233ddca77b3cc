"""What all image pipelines share: class names, batch size, starting noise and output formats."""

import inspect
import json
import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import ImagePipelineOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from hfgen.config.conditions import Conditions
from hfgen.data.labels import folded
from hfgen.errors import UserError, did_you_mean, listing
from hfgen.models.autoencoder import LatentSpace, downscale, load_vae
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.card import Use
from hfgen.pipelines.drawing import to_bytes, to_image

Labels = int | str | Sequence[int | str] | Sequence[Sequence[float]] | Tensor | np.ndarray
Generators = torch.Generator | list[torch.Generator]

OUTPUT_TYPES = ("pil", "np", "pt", "raw", "latent", "uint8")


class ClassId(int):
    """A class's position in `class_names`. Unlike a plain number, it is never taken for a class's name."""


class Slider(NamedTuple):
    """How `hfgen demo` offers an argument of a call. The type of `step` is the argument's."""

    label: str
    default: float
    low: float
    high: float
    step: float


def names_by_id(names: Sequence[str]) -> dict[str, str] | None:
    """As a pipeline's config holds them."""
    return {str(index): name for index, name in enumerate(names)} or None


class ImagePipeline(Pipeline):
    """A subclass keeps its class names in `config.id2label`, and states `num_classes` and `latent_shape`.

    One that can work in an autoencoder's latents has the component `vae` and the option `latent_space`.
    """

    @property
    def num_classes(self) -> int:
        raise NotImplementedError

    @property
    def latent_shape(self) -> tuple[int, ...]:
        """The shape of one sample's starting noise."""
        raise NotImplementedError

    @property
    def image_shape(self) -> tuple[int, ...]:
        """Channels, height and width of a finished image."""
        if self.latent_space is None:
            return self.latent_shape
        vae = self.autoencoder()
        return vae.config.out_channels, *(side * downscale(vae) for side in self.latent_shape[1:])

    @property
    def latent_space(self) -> LatentSpace | None:
        fields = self.config.get("latent_space")
        return LatentSpace(**fields) if fields else None

    @property
    def conditions(self) -> Conditions:
        """What it was trained on besides classes."""
        return Conditions(**self.config.get("conditions") or {})

    def use_conditions(self, conditions: Conditions, text_encoder: Any) -> None:
        """The trainer calls this on the pipeline of a run that has such conditions."""

    def arguments(self) -> list[str]:
        """The keywords that a call takes."""
        return list(inspect.signature(self.__call__).parameters)

    def sliders(self) -> dict[str, Slider]:
        """Those of `arguments` that are numbers, and that have an effect on this model."""
        return {}

    @property
    def can_edit(self) -> bool:
        """Whether a call takes an image with a `strength` or a mask."""
        return False

    def use_latents(self, space: LatentSpace, vae: Any) -> None:
        if "vae" not in self.components:
            raise UserError(f"{type(self).__name__} cannot work in latents. Leave data.vae out.")
        self.register_modules(vae=vae)
        self.register_to_config(latent_space=asdict(replace(space, vae=None)))

    def autoencoder(self) -> Any:
        """A converted model only names its autoencoder, which is then loaded at first use."""
        if self.vae is None and self.latent_space and self.latent_space.vae:
            self.register_modules(vae=load_vae(self.latent_space.vae).to(self.device))
        if self.vae is None:
            raise UserError("This model works in latents, but has no autoencoder. Pass one to from_pretrained as vae=.")
        return self.vae

    def to_latents(self, pixels: Tensor) -> Tensor:
        space = self.latent_space
        assert space is not None
        return torch.cat([space.encode(self.autoencoder(), few) for few in pixels.split(8)])

    def shares_space_with(self, other: "ImagePipeline") -> bool:
        ours, theirs = self.latent_space, other.latent_space
        if ours is None or theirs is None:
            return ours is theirs
        return np.allclose(ours.mean + ours.std, theirs.mean + theirs.std, rtol=0.01, atol=0.01)

    @property
    def class_names(self) -> list[str]:
        names = {int(index): name for index, name in (self.config.get("id2label") or {}).items()}
        return [names.get(index, str(index)) for index in range(self.num_classes)]

    def usage(self) -> str:
        arguments = f"class_labels={json.dumps(self.class_names[:2])}" if self.num_classes else "batch_size=2"
        if conditions := self.conditions:
            given = ['prompt="what to draw"'] if conditions.text_dim else []
            given += ['image="input.png"'] if conditions.task else []
            given += ['mask_image="mask.png"'] if conditions.task == "inpaint" else []
            given += (
                [f"numbers={[[float(f'{x:.4g}') for x in conditions.number_mean]]}"] if conditions.number_names else []
            )
            arguments = ", ".join(given)
        return f'pipe({arguments}).images[0].save("sample.png")'

    def use(self) -> Use:
        task = "text-to-image" if self.conditions.text_dim else "unconditional-image-generation"
        return super().use()._replace(task="image-to-image" if self.conditions.task else task)

    def pixels(self, labels: list[int] | None, generators: list[torch.Generator], **options: Any) -> np.ndarray:
        """uint8 [N, H, W, C], an image for each generator. Previews, scores and `hfgen sample` all sample by this."""
        ids = labels and list(map(ClassId, labels))
        return self(class_labels=ids, generator=generators, output_type="uint8", **options).images

    def class_id(self, label: int | str) -> int:
        """The id of a class given by id or by name. Letter case counts only where names differ by nothing else.

        1 and "1" mean the same: the class of that name if there is one, and else the class with that id.
        """
        names = self.class_names
        if not names:
            raise UserError("This model is unconditional, so it takes no classes.")
        if isinstance(label, str):
            for candidates, wanted in ((names, label), (list(map(folded, names)), folded(label))):
                if wanted in candidates:
                    return ClassId(candidates.index(wanted))
            if not label.isdecimal():
                raise UserError(f"Unknown class {label!r}.{did_you_mean(label, names)} Known: {listing(names, 12)}.")
            label = int(label)
        if not isinstance(label, ClassId):
            numbers = {int(name): index for index, name in enumerate(names) if name.isdecimal()}
            if label in numbers:
                return ClassId(numbers[label])
            if any(index != number < len(names) for number, index in numbers.items()):  # ids and names would mix
                raise UserError(f"There is no class {label}. Give this model's classes by name: {listing(names, 12)}.")
        if not 0 <= operator.index(label) < len(names):
            raise UserError(f"There is no class {label}; the ids run from 0 to {len(names) - 1}.")
        return ClassId(label)

    def parse_classes(self, text: str) -> list[int]:
        """The ids that `all`, a class's name, or a comma-separated list of ids and names stands for."""
        if text == "all":
            return list(map(ClassId, range(self.num_classes)))
        return [self.class_id(item.strip()) for item in ([text] if text in self.class_names else text.split(","))]

    def label_rows(self, labels: Labels) -> Tensor:
        """Ids, names or float rows as [N, classes] on the pipeline's device."""
        items: Any = labels.tolist() if isinstance(labels, Tensor | np.ndarray) else labels
        items = items if isinstance(items, Sequence) and not isinstance(items, str) else [items]
        if len(items) and all(isinstance(item, int | str | np.integer) for item in items):
            rows = F.one_hot(torch.tensor([self.class_id(item) for item in items]), self.num_classes)
        else:
            rows = torch.tensor(np.asarray(items, dtype=np.float32))
            if rows.ndim != 2 or rows.shape[1] != self.num_classes:
                raise UserError(f"class_labels should be ids, names, or rows of {self.num_classes} numbers each.")
        return rows.float().to(self.device)

    def prepare_inputs(
        self, batch_size: int | None, labels: Labels | None, generator: Generators | None, latents: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The starting noise and the label rows. One label serves the whole batch; with none, classes are drawn."""
        rows = None if labels is None else self.label_rows(labels)
        sizes = {
            "batch_size": batch_size,
            "class_labels": len(rows) if rows is not None and len(rows) > 1 else None,
            "generator": len(generator) if isinstance(generator, list) else None,
            "latents": None if latents is None else len(latents),
        }
        stated = {name: size for name, size in sizes.items() if size is not None}
        count = max(stated.values(), default=1)
        if count < 1 or len(set(stated.values())) > 1:
            given = listing(f"{name} gives {size}" for name, size in stated.items())
            raise UserError(f"The batch needs one size of at least 1, but {given}.")

        if latents is None:
            latents = randn_tensor((count, *self.latent_shape), generator, self.device, torch.float32)
        elif latents.ndim != 1 + len(self.latent_shape) or latents.shape[1] != self.latent_shape[0]:
            raise UserError(f"latents should be {[count, *self.latent_shape]}, not {list(latents.shape)}.")
        if rows is None and self.num_classes:
            drawn = randn_tensor((count, self.num_classes), generator, self.device).argmax(1)
            rows = self.label_rows(list(map(ClassId, drawn.tolist())))
        return latents.to(self.device, torch.float32), None if rows is None else rows.expand(count, -1)

    @staticmethod
    def check_output_type(output_type: str) -> None:
        if output_type not in OUTPUT_TYPES:
            raise UserError(f"Unknown output_type {output_type!r}. Choose one of {listing(OUTPUT_TYPES)}.")

    def format_output(
        self, samples: Tensor, output_type: str, return_dict: bool, finish: Callable[[Tensor], Tensor] | None = None
    ) -> Any:
        """`finish` changes the images, in [−1, 1], once they are decoded."""
        output_type = "raw" if output_type == "latent" else output_type
        if output_type != "raw" and (space := self.latent_space):
            samples = torch.cat([space.decode(self.autoencoder(), few) for few in samples.split(8)])
        if output_type != "raw" and not samples.isfinite().all():
            warnings.warn("The model's output is not finite, so its training has probably diverged.", stacklevel=4)
        if output_type != "raw" and finish is not None:
            samples = finish(samples)
        images: Any = samples
        if output_type in ("pil", "uint8"):
            images = to_bytes(samples) if output_type == "uint8" else list(map(to_image, to_bytes(samples)))
        elif output_type != "raw":
            images = (samples / 2 + 0.5).clamp(0, 1)
            images = images.permute(0, 2, 3, 1).cpu().numpy() if output_type == "np" else images
        return ImagePipelineOutput(images=images) if return_dict else (images,)
