"""From tensors in the models' range, [−1, 1], to images, grids and animations."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hfgen.errors import UserError
from hfgen.outputs import Outputs

_ANIMATED = {".gif": "gif", ".webp": "webp", ".png": "png"}


def from_bytes(images: Tensor) -> Tensor:
    """[N, H, W, C] from 0 to 255, bytes or floats, as [N, C, H, W] in the models' range."""
    return images.permute(0, 3, 1, 2).float() / 127.5 - 1


def to_bytes(samples: Tensor) -> np.ndarray:
    """[N, C, H, W] in the models' range as uint8 [N, H, W, C]."""
    return (samples.float() * 127.5 + 128).nan_to_num().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).cpu().numpy()


def to_image(pixels: np.ndarray) -> Image.Image:
    """uint8 [H, W, C]. Beyond four channels there is no image mode, so the channels are laid side by side."""
    if pixels.shape[2] in (2, 3, 4):
        return Image.fromarray(pixels)
    return Image.fromarray(np.concatenate(list(np.moveaxis(pixels, 2, 0)), axis=1))


def grid(images: np.ndarray, columns: int, min_side: int = 56) -> Image.Image:
    """uint8 [N, H, W, C] row by row. Images smaller than `min_side` are enlarged by repeating their pixels."""
    zoom = max(1, min_side // min(images.shape[1:3]))
    tiles = [to_image(image.repeat(zoom, axis=0).repeat(zoom, axis=1)) for image in images]
    width, height = tiles[0].size
    sheet = Image.new(tiles[0].mode, (width * columns, height * -(-len(tiles) // columns)))
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        sheet.paste(tile, (column * width, row * height))
    return sheet


def save_animation(images: Sequence[Image.Image], outputs: Outputs, name: str, fps: float) -> None:
    form = _ANIMATED.get(Path(name).suffix.lower())
    if form is None:
        raise UserError(f"Cannot save an animation as {name}. End its name in {', '.join(_ANIMATED)}.")
    with outputs.writing(name) as draft:
        images[0].save(draft, form, save_all=True, append_images=images[1:], duration=1000 / fps, loop=0)
