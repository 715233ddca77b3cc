"""Paths through a generator's styles, and the search for the styles of a given image."""

import io
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hfgen.data.pixels import Decoder
from hfgen.data.records import Broken, Record
from hfgen.errors import UserError
from hfgen.models.perceptual import Perceptual
from hfgen.pipelines.drawing import from_bytes


def loop_through(keys: Tensor, frames: int) -> Tensor:
    """The closed cubic spline through `keys`, at `frames` points from each to the next."""
    from scipy.interpolate import CubicSpline

    if len(keys) < 2 or frames < 1:
        raise UserError("An animation needs at least two ws, and at least one frame between them.")
    spline = CubicSpline(range(len(keys) + 1), torch.cat([keys, keys[:1]]).cpu().numpy(), bc_type="periodic")
    return torch.from_numpy(spline(np.arange(len(keys) * frames) / frames)).to(keys)


def read_target(image: Image.Image | str | Path, shape: Sequence[int]) -> Tensor:
    if isinstance(image, Image.Image):
        image.save(buffer := io.BytesIO(), "tiff", exif=image.getexif())
        name, content = "the image", buffer.getvalue()
    else:
        name, content = str(image), Path(image).expanduser().read_bytes()
    channels, height, width = shape
    pixels = Decoder(channels, height, width)(Record(name, content))
    if isinstance(pixels, Broken):
        raise UserError(f"Cannot read {name}: {pixels.reason}.")
    return from_bytes(torch.tensor(pixels)[None])


class Search(NamedTuple):
    """For the ws of an image, from the w `start`. `cloud` is a sample of w, whose spread sets the stride."""

    start: Tensor
    cloud: Tensor
    rows: int
    extended: bool
    random: torch.Generator

    def run(
        self,
        draw: Callable[[Tensor], Tensor],
        target: Tensor,
        features: str,
        steps: Iterable[int],
        count: int,
        others: Sequence[Tensor] = (),
    ) -> Tensor:
        """Noise that fades out keeps it from early minima. `others`, on which `draw` depends too, move more slowly."""
        perceive, spread = Perceptual(features, target.shape[1:]).to(target.device), self.cloud.var(0).mean().sqrt()
        offset = self.start.new_zeros(1, self.rows if self.extended else 1, len(self.start)).requires_grad_()
        adam, wanted = torch.optim.Adam([{"params": [tensor]} for tensor in (offset, *others)]), perceive(target)

        def styles(offset: Tensor) -> Tensor:
            return (self.start + spread * offset).expand(-1, self.rows, -1)

        for done in (step / count for step in steps):
            for index, group in enumerate(adam.param_groups):
                group["lr"] = (0.02 if index else 0.1) * min(1, 20 * done) * (1 + math.cos(math.pi * done)) / 2
            jitter = 0.3 * max(0, 1 - done / 0.75) ** 2 * torch.randn(offset.shape, generator=self.random)
            with torch.enable_grad():
                image = draw(styles(offset + jitter.to(offset.device)))
                loss = F.mse_loss(image, target) + (perceive(image) - wanted).square().sum()
                loss.backward(inputs=[offset, *others])
            adam.step()
            adam.zero_grad()
        return styles(offset.detach()).contiguous()
