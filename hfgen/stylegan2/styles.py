"""What the pipelines of style-based generators share: labels, styles and noise."""

import contextlib
from pathlib import Path

import torch
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image
from torch import Tensor

from hfgen.errors import UserError, listing
from hfgen.outputs import Outputs
from hfgen.pipelines.drawing import save_animation
from hfgen.pipelines.image import Generators, ImagePipeline, Labels
from hfgen.pipelines.sampling import default_batch_size
from hfgen.stylegan2.search import loop_through

NOISE_MODES = ("const", "random", "none")


class StyledPipeline(ImagePipeline):
    """A subclass has the component `generator`, and can be called with `ws`."""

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
        return torch.where(is_fine, self.checked(fine), self.checked(coarse))

    def animate(
        self, ws: Tensor, path: str | Path | None = None, num_frames: int = 30, fps: float = 30, overwrite: bool = False
    ) -> list[Image.Image]:
        """A smooth loop through `ws`, with `num_frames` from each to the next. `path` ends in .gif, .webp or .png."""
        file = None if path is None else Path(path).expanduser()
        outputs = file and Outputs.beside([file], "animation", overwrite)
        route = loop_through(self.checked(ws), num_frames)
        images = [image for few in route.split(default_batch_size(self)) for image in self(ws=few).images]
        if file and outputs:
            save_animation(images, outputs, file.name, fps)
        return images

    def given_styles(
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
        return self.checked(ws)

    def noise(self, mode: str, count: int, generator: Generators | None) -> Tensor | None:
        if mode not in NOISE_MODES:
            raise UserError(f"Unknown noise_mode {mode!r}. Choose one of {listing(NOISE_MODES)}.")
        if mode == "random" and (size := self.generator.noise_size):
            return randn_tensor((count, size), generator, self.device, torch.float32)
        return self.generator.const_noise() if mode == "const" else None

    def checked(self, ws: Tensor) -> Tensor:
        if ws.shape[1:] != (shape := (self.generator.num_ws, self.generator.config.w_dim)):
            raise UserError(f"ws should be [N, {shape[0]}, {shape[1]}], not {list(ws.shape)}.")
        return ws.to(self.device, torch.float32)
