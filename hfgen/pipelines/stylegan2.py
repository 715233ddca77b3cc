"""Sampling from a StyleGAN2 generator, and moving about in its latent space."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image
from torch import Tensor

from hfgen.errors import UserError, listing
from hfgen.pipelines import latent_space
from hfgen.pipelines.image import Generators, ImagePipeline, Labels
from hfgen.pipelines.sampling import default_batch_size

NOISE_MODES = ("const", "random", "none")


class StyleGAN2Pipeline(ImagePipeline):
    """A generator, and the networks that it was trained with.

    Args:
        generator: The averaged generator, which makes the pictures.
        discriminator: For fine-tuning. The pipeline loads without it.
        live_generator: In a converted snapshot, the generator as it was being trained.
        id2label: Class names by id.
    """

    _optional_components = ["discriminator", "live_generator"]
    dispensable = ("discriminator", "live_generator")
    not_inherited = ("live_generator",)
    scoring_options = {"noise_mode": "random"}

    def __init__(
        self,
        generator: ModelMixin,
        discriminator: ModelMixin | None = None,
        live_generator: ModelMixin | None = None,
        id2label: dict[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.register_modules(generator=generator, discriminator=discriminator, live_generator=live_generator)
        self.register_to_config(id2label=id2label)

    @property
    def num_classes(self) -> int:
        return 0 if self.generator.config.label_pool else self.generator.config.label_dim

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return (self.generator.config.z_dim,)

    @property
    def image_shape(self) -> tuple[int, ...]:
        config = self.generator.config
        return config.out_channels, config.sample_size, config.sample_size

    def label_rows(self, labels: Labels) -> Tensor:
        if self.generator.labels is None:
            return super().label_rows(labels)
        width = self.generator.config.label_dim
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            rows = torch.atleast_2d(torch.as_tensor(labels, dtype=torch.float32, device=self.device))
            if rows.shape[1:] == (width,):
                return rows
        raise UserError(f"This model takes label vectors: class_labels should be rows of {width} numbers each.")

    def prepare_inputs(
        self, batch_size: int | None, labels: Labels | None, generator: Generators | None, latents: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """A model of label vectors that is given none draws from those that it kept of its training data."""
        z, rows = super().prepare_inputs(batch_size, labels, generator, latents)
        if rows is None and (pool := self.generator.labels) is not None:
            rows = pool[randn_tensor((len(z), len(pool)), generator, self.device).argmax(1)]
        return z, rows

    @torch.no_grad()
    def __call__(
        self,
        batch_size: int | None = None,
        class_labels: Labels | None = None,
        truncation_psi: float = 1.0,
        noise_mode: str = "const",
        generator: Generators | None = None,
        latents: Tensor | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
        truncation_cutoff: int | None = None,
        ws: Tensor | None = None,
    ) -> Any:
        """Generate images.

        Args:
            class_labels: Ids, names or float rows; by default, at random.
            truncation_psi: Below 1, pulls w towards its average: more typical pictures, and less varied ones.
            noise_mode: `const` (the model's own maps), `random` or `none`.
            generator: One for the batch, or one for each image.
            latents: z, [N, z_dim].
            output_type: `pil`; `uint8` or `np` ([N, H, W, C]); `pt` ([N, C, H, W]); or `raw`, unclamped.
            truncation_cutoff: Truncate only the rows of ws below this one.
            ws: Finished styles, [N, num_ws, w_dim], in place of latents, labels and truncation.
        """
        self.check_output_type(output_type)
        if noise_mode not in NOISE_MODES:
            raise UserError(f"Unknown noise_mode {noise_mode!r}. Choose one of {listing(NOISE_MODES)}.")
        if ws is None:
            ws = self.styles(batch_size, class_labels, truncation_psi, generator, latents, truncation_cutoff)
        elif latents is not None or class_labels is not None or truncation_psi != 1:
            raise UserError("ws are finished styles. Give latents, labels and truncation to pipe.styles instead.")
        ws, network = self._checked(ws), self.generator
        noise = network.const_noise() if noise_mode == "const" else None
        if noise_mode == "random" and network.noise_size:
            noise = randn_tensor((len(ws), network.noise_size), generator, self.device, torch.float32)
        return self.format_output(network(ws, noise), output_type, return_dict)

    @torch.no_grad()
    def styles(
        self,
        batch_size: int | None = None,
        class_labels: Labels | None = None,
        truncation_psi: float = 1.0,
        generator: Generators | None = None,
        latents: Tensor | None = None,
        truncation_cutoff: int | None = None,
    ) -> Tensor:
        """ws, [N, num_ws, w_dim]: a row for each layer, from coarse to fine. `pipe(ws=ws)` makes their pictures."""
        z, rows = self.prepare_inputs(batch_size, class_labels, generator, latents)
        return self.generator.styles(z, rows, truncation_psi, truncation_cutoff)

    def mix(self, coarse: Tensor, fine: Tensor, cutoff: int) -> Tensor:
        """Style mixing: the rows of `coarse` below `cutoff`, and those of `fine` from there on."""
        if not 0 <= cutoff <= self.generator.num_ws:
            raise UserError(f"The cutoff is a row of ws, from 0 to {self.generator.num_ws}, not {cutoff}.")
        is_fine = torch.arange(self.generator.num_ws, device=self.device)[:, None] >= cutoff
        return torch.where(is_fine, self._checked(fine), self._checked(coarse))

    def animate(
        self, ws: Tensor, path: str | Path | None = None, frames: int = 30, fps: float = 30
    ) -> list[Image.Image]:
        """A smooth loop through `ws`, with `frames` from each to the next. `path` may end in .gif, .webp or .png."""
        route = latent_space.loop_through(self._checked(ws), frames)
        pictures = [picture for few in route.split(default_batch_size(self)) for picture in self(ws=few).images]
        if path is not None:
            latent_space.save_animation(pictures, Path(path).expanduser(), fps)
        return pictures

    def project(
        self,
        image: Image.Image | str | Path,
        class_labels: Labels | None = None,
        steps: int = 500,
        features: str = "pixels",
        extended: bool = False,
        seed: int = 0,
    ) -> Tensor:
        """The ws, [1, num_ws, w_dim], whose picture is nearest to `image`, which is resized and cropped as data is.

        Args:
            features: Where distance is measured besides in pixels: a `transformers` vision model by id or folder.
            extended: Let every row move on its own (W+): a closer fit, which edits less well.
        """
        random = torch.Generator().manual_seed(seed)
        cloud = self.styles(1000, class_labels, generator=random)[:, 0]
        target = latent_space.read_target(image, self.image_shape).to(self.device)
        return latent_space.project(self.generator, target, cloud, steps, features, extended, random, self.progress_bar)

    def _checked(self, ws: Tensor) -> Tensor:
        if ws.shape[1:] != (shape := (self.generator.num_ws, self.generator.config.w_dim)):
            raise UserError(f"ws should be [N, {shape[0]}, {shape[1]}], not {list(ws.shape)}.")
        return ws.to(self.device, torch.float32)
