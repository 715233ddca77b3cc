"""Sampling from a style-based generator: styles, mixing, interpolation, and the projection of an image."""

import contextlib
import io
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import ModelMixin
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image
from torch import Tensor

from hfgen.data.pixels import Decoder
from hfgen.data.records import Broken, Record
from hfgen.errors import UserError, listing
from hfgen.models.encoders import Perceptual
from hfgen.outputs import Outputs
from hfgen.pipelines.drawing import from_bytes, save_animation
from hfgen.pipelines.image import Generators, ImagePipeline, Labels, Slider
from hfgen.pipelines.sampling import default_batch_size

NOISE_MODES = ("const", "random", "none")


class StyledPipeline(ImagePipeline):
    """Labels, styles and noise for any style-based generator. A subclass has `generator`, and is called with `ws`."""

    scoring_options = {"noise_mode": "random"}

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

    def sliders(self) -> dict[str, Slider]:
        return {"truncation_psi": Slider("Truncation", 1, 0, 1.5, 0.05)}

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
        """Without labels, a model of label vectors draws from the ones that it kept from its training data."""
        z, rows = super().prepare_inputs(batch_size, labels, generator, latents)
        pool = self.generator.labels
        if rows is None and pool is not None:
            rows = pool[randn_tensor((len(z), len(pool)), generator, self.device).argmax(1)]
        return z, rows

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
        """ws, [N, num_ws, w_dim]: a row for each layer, from coarse to fine. `pipe(ws=ws)` makes their images."""
        z, rows = self.prepare_inputs(batch_size, class_labels, generator, latents)
        return self.generator.styles(z, rows, truncation_psi, truncation_cutoff)

    def mix(self, coarse: Tensor, fine: Tensor, cutoff: int) -> Tensor:
        """Style mixing: the rows of `coarse` below `cutoff`, and those of `fine` from there on."""
        if not 0 <= cutoff <= self.generator.num_ws:
            raise UserError(f"The cutoff is a row of ws, from 0 to {self.generator.num_ws}, not {cutoff}.")
        is_fine = torch.arange(self.generator.num_ws, device=self.device)[:, None] >= cutoff
        return torch.where(is_fine, self.check_styles(fine), self.check_styles(coarse))

    def animate(
        self, ws: Tensor, path: str | Path | None = None, num_frames: int = 30, fps: float = 30, overwrite: bool = False
    ) -> list[Image.Image]:
        """A smooth loop through `ws`, with `num_frames` from each to the next. `path` ends in .gif, .webp or .png."""
        file = None if path is None else Path(path).expanduser()
        outputs = file and Outputs.beside([file], "animation", overwrite)
        path_ws = spline_loop(self.check_styles(ws), num_frames)
        images = [image for batch in path_ws.split(default_batch_size(self)) for image in self(ws=batch).images]
        if file and outputs:
            save_animation(images, outputs, file.name, fps)
        return images

    def search_styles(
        self,
        synthesise: Callable[[Tensor], Tensor],
        target: Tensor,
        start: Tensor,
        w_samples: Tensor,
        steps: int,
        features: str,
        extended: bool,
        random: torch.Generator,
        extra: Sequence[Tensor] = (),
    ) -> Tensor:
        """The ws for which `synthesise` comes nearest to `target`, by Adam from the w `start`.

        The spread of `w_samples` sets the step size, and noise that fades out avoids early minima. The tensors in
        `extra`, on which `synthesise` also depends, are optimised in place at a lower rate.
        """
        perceptual = Perceptual(features, target.shape[1:]).to(target.device)
        target_features, w_std = perceptual(target), w_samples.var(0).mean().sqrt()
        offset = start.new_zeros(1, self.generator.num_ws if extended else 1, len(start)).requires_grad_()
        adam = torch.optim.Adam([{"params": [tensor]} for tensor in (offset, *extra)])

        def styles(offset: Tensor) -> Tensor:
            return (start + w_std * offset).expand(-1, self.generator.num_ws, -1)

        for step in self.progress_bar(range(steps)):
            done = step / steps
            for index, group in enumerate(adam.param_groups):
                group["lr"] = (0.02 if index else 0.1) * min(1, 20 * done) * (1 + math.cos(math.pi * done)) / 2
            jitter = 0.3 * max(0, 1 - done / 0.75) ** 2 * torch.randn(offset.shape, generator=random)
            with torch.enable_grad():
                image = synthesise(styles(offset + jitter.to(offset.device)))
                loss = F.mse_loss(image, target) + (perceptual(image) - target_features).square().sum()
                loss.backward(inputs=[offset, *extra])
            adam.step()
            adam.zero_grad()
        return styles(offset.detach()).contiguous()

    def resolve_styles(
        self,
        ws: Tensor | None,
        batch_size: int | None,
        labels: Labels | None,
        psi: float,
        generator: Generators | None,
        latents: Tensor | None,
        cutoff: int | None,
    ) -> Tensor:
        if ws is None:
            return self.styles(batch_size, labels, psi, generator, latents, cutoff)
        if latents is not None or labels is not None or psi != 1:
            raise UserError("ws are finished styles. Give latents, labels and truncation to pipe.styles instead.")
        return self.check_styles(ws)

    def noise(self, mode: str, count: int, generator: Generators | None) -> Tensor | None:
        if mode not in NOISE_MODES:
            raise UserError(f"Unknown noise_mode {mode!r}. Choose one of {listing(NOISE_MODES)}.")
        if mode == "random" and self.generator.noise_size:
            return randn_tensor((count, self.generator.noise_size), generator, self.device, torch.float32)
        return self.generator.const_noise() if mode == "const" else None

    def check_styles(self, ws: Tensor) -> Tensor:
        shape = (self.generator.num_ws, self.generator.config.w_dim)
        if ws.shape[1:] != shape:
            raise UserError(f"ws should be [N, {shape[0]}, {shape[1]}], not {list(ws.shape)}.")
        return ws.to(self.device, torch.float32)


class StyleGAN2Pipeline(StyledPipeline):
    """A generator, and the networks that it was trained with.

    Args:
        generator: The averaged generator, which makes the images.
        discriminator: For fine-tuning. The pipeline loads without it.
        live_generator: In a converted snapshot, the generator as it was being trained.
        id2label: Class names by id.
    """

    _optional_components = ["discriminator", "live_generator"]
    dispensable = ("discriminator", "live_generator")
    not_inherited = ("live_generator",)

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
            truncation_psi: Below 1, pulls w towards its average: more typical images, and less varied ones.
            noise_mode: `const` (the model's own maps), `random` or `none`.
            generator: One for the batch, or one for each image.
            latents: z, [N, z_dim].
            output_type: `pil`; `uint8` or `np` ([N, H, W, C]); `pt` ([N, C, H, W]); or `raw`, unclamped.
            truncation_cutoff: Truncate only the rows of ws below this one.
            ws: Finished styles, [N, num_ws, w_dim], in place of latents, labels and truncation.
        """
        self.check_output_type(output_type)
        ws = self.resolve_styles(ws, batch_size, class_labels, truncation_psi, generator, latents, truncation_cutoff)
        images = self.generator(ws, self.noise(noise_mode, len(ws), generator))
        return self.format_output(images, output_type, return_dict)

    def project(
        self,
        image: Image.Image | str | Path,
        class_labels: Labels | None = None,
        steps: int = 500,
        features: str = "pixels",
        extended: bool = False,
        seed: int = 0,
    ) -> Tensor:
        """The ws, [1, num_ws, w_dim], whose image is nearest to `image`, which is resized and cropped as data is.

        Args:
            features: Where distance is measured besides in pixels: a `transformers` vision model by id or folder.
            extended: Let every row move on its own (W+): a closer fit, which edits less well.
        """
        random = torch.Generator().manual_seed(seed)
        w_samples = self.styles(1000, class_labels, generator=random)[:, 0]
        target = read_target(image, self.image_shape).to(self.device)
        synthesise = partial(self.generator, noise=self.generator.const_noise())
        return self.search_styles(synthesise, target, w_samples.mean(0), w_samples, steps, features, extended, random)


def spline_loop(keys: Tensor, frames: int) -> Tensor:
    """The closed cubic spline through `keys`, at `frames` points from each to the next."""
    from scipy.interpolate import CubicSpline

    if len(keys) < 2 or frames < 1:
        raise UserError("An animation needs at least two ws, and at least one frame between them.")
    spline = CubicSpline(range(len(keys) + 1), torch.cat([keys, keys[:1]]).cpu().numpy(), bc_type="periodic")
    return torch.from_numpy(spline(np.arange(len(keys) * frames) / frames)).to(keys)


def read_target(image: Image.Image | str | Path, shape: Sequence[int]) -> Tensor:
    """The image to project, [1, C, H, W], decoded as training data is."""
    if isinstance(image, Image.Image):
        buffer = io.BytesIO()
        image.save(buffer, "tiff", exif=image.getexif())
        name, content = "the image", buffer.getvalue()
    else:
        name, content = str(image), Path(image).expanduser().read_bytes()
    channels, height, width = shape
    pixels = Decoder(channels, height, width)(Record(name, content))
    if isinstance(pixels, Broken):
        raise UserError(f"Cannot read {name}: {pixels.reason}.")
    return from_bytes(torch.tensor(pixels)[None])
