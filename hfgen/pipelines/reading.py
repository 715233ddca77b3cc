"""The images that a call is given, in any form that Diffusers takes, read as training data is."""

import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from hfgen.config.conditions import Conditions
from hfgen.data.pixels import Decoder, natural_shape
from hfgen.data.records import Broken, Record
from hfgen.errors import UserError, first_line
from hfgen.pipelines.drawing import from_bytes, to_bytes

Images = Image.Image | str | Path | np.ndarray | Tensor | Sequence[Any]
"""Files, Pillow images, arrays [H, W, C] or tensors [C, H, W], alone or several. Floats run from 0 to 1."""
Content = bytes | np.ndarray | Tensor


class GivenImages:
    def __init__(self, images: Images, argument: str) -> None:
        self.items = [_content(item, argument) for item in _separate(images)]
        """Each with its name: a file's bytes, an array of integers, or [C, H, W] in [−1, 1]."""
        if not self.items:
            raise UserError(f"{argument} holds no image.")

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """Each one's own height and width."""
        return [_size(name, content) for name, content in self.items]

    def read(self, channels: int, height: int, width: int, like: Conditions | None = None) -> Tensor:
        """[N, C, H, W] in [−1, 1]. An image of another size is resized, and cropped at its centre.

        `like` says how the conditioning images of training were read.
        """
        like = Conditions() if like is None else like
        decoder = Decoder(
            channels, height, width, like.background, scales_bytes=like.scales_bytes, nearest=like.is_mask
        )
        if like.image_range:
            decoder = replace(decoder, value_range=(like.image_range[0], like.image_range[1]), is_deep=True)
        return torch.stack([_decode(decoder, name, content) for name, content in self.items])

    def read_masks(self, height: int, width: int) -> Tensor:
        """[N, 1, H, W]: 1 where it is white. A mask of the values 0 and 1 counts as black and white."""
        grey = self.read(1, height, width, Conditions(background=0)) / 2 + 0.5
        holds_ones = grey.amax((1, 2, 3), keepdim=True) < 1.5 / 255
        return (grey >= torch.where(holds_ones, 0.5 / 255, 0.5)).float()


def _separate(images: Images) -> list[Any]:
    if isinstance(images, Sequence) and not isinstance(images, str | bytes):
        return [item for part in images for item in _separate(part)]
    return list(images) if isinstance(images, np.ndarray | Tensor) and images.ndim == 4 else [images]


def _content(item: Any, argument: str) -> tuple[str, Content]:
    if isinstance(item, str | Path):
        try:
            return str(item), Path(item).expanduser().read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {item}: {error.strerror}. {argument} takes image files.") from None
    if isinstance(item, Image.Image):
        buffer, form = io.BytesIO(), "png" if item.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "tiff"
        ImageOps.exif_transpose(item).save(buffer, form, compress_level=0)
        return argument, buffer.getvalue()
    if not isinstance(item, np.ndarray | Tensor) or item.ndim not in (2, 3) or 0 in item.shape:
        raise UserError(f"{argument} should be files, Pillow images, arrays [H, W, C] or tensors [C, H, W].")
    if isinstance(item, np.ndarray) and item.dtype in (np.uint8, np.uint16, np.int16):
        return argument, np.atleast_3d(item)
    values = item.detach().cpu() if isinstance(item, Tensor) else torch.from_numpy(item.copy())
    if values.ndim == 2:
        values = values[None]
    elif isinstance(item, np.ndarray):
        values = values.permute(2, 0, 1)
    white = 1 if values.is_floating_point() or values.dtype == torch.bool else 255
    values = values.float()
    if not ((values >= -1e-3) & (values <= white + 1e-3)).all():
        raise UserError(f"The values of {argument} should run from 0 to {white}, not {values.min()} to {values.max()}.")
    return argument, values / (white / 2) - 1


def _size(name: str, content: Content) -> tuple[int, int]:
    if isinstance(content, Tensor):
        return content.shape[1], content.shape[2]
    try:
        return natural_shape(content)[1:]
    except Exception as error:  # decoders fail on damaged files in every way there is
        raise UserError(f"Cannot read {name}: {first_line(error)}.") from None


def _decode(decoder: Decoder, name: str, content: Content) -> Tensor:
    if isinstance(content, Tensor) and content.shape == decoder.shape:
        return content
    if isinstance(content, Tensor):
        decoder, content = replace(decoder, value_range=None, scales_bytes=False), to_bytes(content[None])[0]
    pixels = decoder(Record(name, content))
    if isinstance(pixels, Broken):
        raise UserError(f"Cannot read {name}: {pixels.reason}.")
    return from_bytes(torch.from_numpy(pixels.copy())[None])[0]
