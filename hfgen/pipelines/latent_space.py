"""Paths through a generator's styles, and the search for the styles of a given picture."""

import io
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hfgen.data.pixels import Decoder
from hfgen.data.records import Broken, Record
from hfgen.errors import UserError
from hfgen.files import replacing
from hfgen.pipelines.pictures import from_bytes

_ANIMATED = {".gif": "gif", ".webp": "webp", ".png": "png"}


def loop_through(keys: Tensor, frames: int) -> Tensor:
    """The closed cubic spline through `keys`, at `frames` points from each to the next."""
    from scipy.interpolate import CubicSpline

    if len(keys) < 2 or frames < 1:
        raise UserError("An animation needs at least two ws, and at least one frame between them.")
    spline = CubicSpline(range(len(keys) + 1), torch.cat([keys, keys[:1]]).cpu().numpy(), bc_type="periodic")
    return torch.from_numpy(spline(np.arange(len(keys) * frames) / frames)).to(keys)


def save_animation(pictures: Sequence[Image.Image], path: Path, fps: float) -> None:
    if path.suffix.lower() not in _ANIMATED:
        raise UserError(f"Cannot save an animation as {path.name}. End its name in {', '.join(_ANIMATED)}.")
    with replacing(path) as draft:
        options = {"save_all": True, "append_images": pictures[1:], "duration": 1000 / fps, "loop": 0}
        pictures[0].save(draft, _ANIMATED[path.suffix.lower()], **options)


def read_target(image: Image.Image | str | Path, shape: Sequence[int]) -> Tensor:
    if isinstance(image, Image.Image):
        image.save(buffer := io.BytesIO(), "tiff", exif=image.getexif())
        name, content = "the picture", buffer.getvalue()
    else:
        name, content = str(image), Path(image).expanduser().read_bytes()
    channels, height, width = shape
    pixels = Decoder(channels, height, width)(Record(name, content))
    if isinstance(pixels, Broken):
        raise UserError(f"Cannot read {name}: {pixels.reason}.")
    return from_bytes(torch.tensor(pixels)[None])


def project(
    network: Any,
    target: Tensor,
    cloud: Tensor,
    steps: int,
    features: str,
    extended: bool,
    random: torch.Generator,
    progress: Callable[[Iterable[int]], Iterable[int]],
) -> Tensor:
    """Descend from the centre of `cloud`, a sample of w. Noise that fades out keeps the search from early minima."""
    from hfgen.models.perceptual import Perceptual

    perceive = Perceptual(features, target.shape[1:]).to(target.device)
    centre, spread, noise = cloud.mean(0), cloud.var(0).mean().sqrt(), network.const_noise()
    offset = torch.zeros(1, network.num_ws if extended else 1, len(centre), device=target.device, requires_grad=True)
    adam, wanted = torch.optim.Adam([offset]), perceive(target)

    def styles(offset: Tensor) -> Tensor:
        return (centre + spread * offset).expand(-1, network.num_ws, -1)

    for step in progress(range(steps)):
        done = step / steps
        adam.param_groups[0]["lr"] = 0.1 * min(1, 20 * done) * (1 + math.cos(math.pi * done)) / 2
        jitter = 0.3 * max(0, 1 - done / 0.75) ** 2 * torch.randn(offset.shape, generator=random).to(offset.device)
        with torch.enable_grad():
            picture = network(styles(offset + jitter), noise)
            loss = F.mse_loss(picture, target) + (perceive(picture) - wanted).square().sum()
            loss.backward(inputs=[offset])
        adam.step()
        adam.zero_grad()
    return styles(offset.detach()).contiguous()
