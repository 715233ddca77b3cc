"""Sampling from a StyleGAN2 generator, and moving about in its latent space."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import ModelMixin
from PIL import Image
from torch import Tensor

from hfgen.pipelines.image import Generators, Labels
from hfgen.stylegan2.search import Search, read_target
from hfgen.stylegan2.styles import StyledPipeline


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
        ws = self.given_styles(ws, batch_size, class_labels, truncation_psi, generator, latents, truncation_cutoff)
        return self.format_output(
            self.generator(ws, self.noise(noise_mode, len(ws), generator)), output_type, return_dict
        )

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
        cloud = self.styles(1000, class_labels, generator=random)[:, 0]
        target = read_target(image, self.image_shape).to(self.device)
        search = Search(cloud.mean(0), cloud, self.generator.num_ws, extended, random)
        draw = partial(self.generator, noise=self.generator.const_noise())
        return search.run(draw, target, features, self.progress_bar(range(steps)), steps)
