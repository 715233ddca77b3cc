"""Previews of a model with conditions: each sample beside its condition and the truth, or beside its prompt."""

import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from hfgen.config.conditions import Conditions
from hfgen.pipelines.drawing import grid, to_bytes
from hfgen.pipelines.examples import Examples
from hfgen.pipelines.image import ImagePipeline
from hfgen.pipelines.sampling import generate, preview_side

EXAMPLES = 32
"""The most that a preview uses."""
_MARGIN, _LINE_HEIGHT, _LINE_LENGTH = 192, 13, 32


def preview(
    pipeline: ImagePipeline, examples: Examples, prompts: Sequence[str], seed: int, max_batch: int
) -> Image.Image:
    """Always from the same noise. `prompts` take the place of the examples' captions."""
    conditions, side = pipeline.conditions, preview_side(pipeline)
    rows = len(prompts) or min(side, len(examples))
    columns = (1 if conditions.text_dim else max(1, side // 3)) if conditions.task else side
    count = rows * columns
    # Without an image, a row shows several samples of one example.
    shown = list(range(count)) if conditions.task else [row for row in range(rows) for _ in range(columns)]

    def inputs(numbers: Sequence[int]) -> dict[str, Any]:
        stated = {"prompt": [prompts[number // columns] for number in numbers]} if prompts else {}
        return examples.arguments(pipeline, [shown[number] for number in numbers]) | stated

    known = [] if prompts and not conditions.task else examples.classes(pipeline)
    classes = [known[row % len(known)] for row in shown] if known else []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This model")  # they are for callers, who can change their arguments
        batches = generate(pipeline, count, seed, classes, min(count, max_batch), inputs=inputs)
        samples = np.concatenate([batch.images for batch in batches])
    if conditions.task:
        tiles = [_shown(*examples.images(pipeline, shown), samples.shape), samples]
        tiles.append(to_bytes(examples.truth(pipeline, shown)))
        sheet = grid(
            np.stack([_in_colour(tile) for tile in tiles], axis=1).reshape(-1, *samples.shape[1:3], 3), 3 * columns
        )
    else:
        sheet = grid(samples, columns)
    return with_captions(sheet, inputs(range(0, count, columns))["prompt"]) if conditions.text_dim else sheet


def with_captions(sheet: Image.Image, captions: Sequence[str]) -> Image.Image:
    """With a margin on the left, in which each of the rows has its caption."""
    page = Image.new("RGB", (_MARGIN + sheet.width, sheet.height), "white")
    height, draw = sheet.height // len(captions), ImageDraw.Draw(page)
    for row, caption in enumerate(captions):
        lines = textwrap.wrap(caption, _LINE_LENGTH, max_lines=max(1, height // _LINE_HEIGHT), placeholder=" ...")
        for index, line in enumerate(lines):
            top = row * height + (height - len(lines) * _LINE_HEIGHT) // 2 + index * _LINE_HEIGHT
            draw.text((6, top), line, fill="black", font_size=11)
    page.paste(sheet.convert("RGB"), (_MARGIN, 0))
    return page


def for_others(preview: Image.Image, conditions: Conditions) -> Image.Image | None:
    """What of a preview shows nothing of the data, and so may go on a model card."""
    if conditions.task:
        return None
    return preview.crop((_MARGIN, 0, preview.width, preview.height)) if conditions.text_dim else preview


def _shown(image: Tensor, mask: Tensor | None, shape: Sequence[int]) -> np.ndarray:
    """A conditioning image at the samples' size, and grey where it is masked."""
    image = F.interpolate(image, (shape[1], shape[2]))
    return to_bytes(image if mask is None else torch.where(mask == 0, image, 0))


def _in_colour(images: np.ndarray) -> np.ndarray:
    """Of the first three channels, or else the first."""
    return images[..., :3] if images.shape[3] >= 3 else images[..., :1].repeat(3, axis=3)
