"""Numbered samples from any image pipeline, and writing them to disk."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from hfgen.data.writing import write_images
from hfgen.errors import UserError
from hfgen.files import safe_name
from hfgen.outputs import Outputs
from hfgen.pipelines.auto import AutoPipeline
from hfgen.pipelines.drawing import grid, to_image
from hfgen.pipelines.image import ImagePipeline
from hfgen.pipelines.turns import GRID, Turns
from hfgen.runtime.randomness import numbered_generators
from hfgen.runtime.world import World

GRID_SIDE = 10


class Samples(NamedTuple):
    start: int
    """The number of the first."""
    images: np.ndarray
    """uint8 [N, H, W, C]"""
    labels: list[int] | None


def default_batch_size(pipeline: ImagePipeline) -> int:
    pixels = math.prod(pipeline.latent_shape[1:] or pipeline.image_shape[1:])
    return min(256, max(1, (2**14 if pipeline.device.type == "cpu" else 2**18) // pixels))


def generate(
    pipeline: ImagePipeline,
    count: int,
    seed: int,
    classes: Sequence[int],
    batch_size: int,
    share: tuple[int, int] = (0, 1),
    progress: bool = False,
    inputs: Callable[[Sequence[int]], dict[str, Any]] = lambda numbers: {},
    **options: Any,
) -> Iterator[Samples]:
    """Samples 0 to `count` − 1, in batches. Sample i has its own generator and takes `classes` in turn.

    With a `share` of (r, n), only every n-th batch from the r-th on. `inputs` gives the prompts, images or numbers
    of the samples with some numbers.
    """
    if unknown := [name for name in inputs([0]) | options if name not in pipeline.arguments()]:
        raise UserError(f"This {type(pipeline).__name__} has no {unknown[0]}. Leave that option out.")
    pipeline.set_progress_bar_config(disable=True)
    if isinstance(options.get("guide"), str | Path):  # load it once, and not for every batch
        options["guide"] = AutoPipeline.from_pretrained(options["guide"]).to(pipeline.device)
    starts = range(0, count, batch_size)[share[0] :: share[1]]
    hidden = None if progress and share[0] == 0 else True
    for start in tqdm(starts, unit=" images", unit_scale=batch_size * share[1], disable=hidden, leave=False):
        indices = range(start, min(count, start + batch_size))
        labels = [classes[index % len(classes)] for index in indices] if classes else None
        images = pipeline.pixels(labels, numbered_generators(indices, seed), **inputs(indices) | options)
        yield Samples(start, images, labels)


def is_slow(pipeline: ImagePipeline) -> bool:
    """Whether a full grid would keep a run waiting for minutes."""
    unet = getattr(pipeline, "unet", None)  # a GAN has none, and takes one call
    return pipeline.device.type == "cpu" and unet is not None and sum(p.numel() for p in unet.parameters()) > 10**7


def preview_side(pipeline: ImagePipeline) -> int:
    return 2 if is_slow(pipeline) else min(8, max(2, 512 // max(pipeline.image_shape[1:])))


def preview(pipeline: ImagePipeline, seed: int, max_batch: int) -> Image.Image:
    """A grid with a class in each row, always from the same noise."""
    side = preview_side(pipeline)
    rows = min(pipeline.num_classes, side if is_slow(pipeline) else GRID_SIDE) or side
    shown = [row * pipeline.num_classes // rows for row in range(rows)] if pipeline.num_classes else []
    count = rows * side
    batch_size = max(size for size in range(1, max_batch + 1) if count % size == 0)
    batches = generate(pipeline, count, seed, [label for label in shown for _ in range(side)], batch_size)
    return grid(np.concatenate([batch.images for batch in batches]), columns=side)


def sample_to(
    out: Path,
    pipeline: ImagePipeline,
    count: int,
    seed: int,
    classes: Sequence[int],
    world: World,
    batch_size: int | None = None,
    overwrite: bool = False,
    turns: Turns | None = None,
    **options: Any,
) -> None:
    """Write `count` samples to a `.npz` file or a folder. All processes generate; the main one writes."""
    is_archive = out.suffix.lower() == ".npz"
    if out.exists() and out.is_dir() == is_archive:
        raise UserError(f"{out} exists and is not a {'file' if is_archive else 'folder'}. Choose another name.")
    turns = turns or Turns()
    sizes = turns.sizes()
    if pipeline.conditions.task == "upscale" and "height" not in options and sizes:  # each sets its sample's size
        if is_archive and len(sizes) > 1:
            raise UserError("The images differ in size, so their samples need a folder, and not a .npz file.")
        pixels = max(height * width for height, width in sizes) * pipeline.conditions.upscale**2
        fitting = default_batch_size(pipeline) * math.prod(pipeline.image_shape[1:]) // pixels
        batch_size = 1 if len(sizes) > 1 else batch_size or max(1, fitting)
    names = [] if is_archive else _file_names(count, classes, pipeline.class_names, turns)
    claimed = (out.parent, [out.name], "samples in a file") if is_archive else (out, [*names, GRID], "samples")
    outputs = world.on_main(lambda: Outputs(*claimed, overwrite))
    batch_size = batch_size or default_batch_size(pipeline)
    share = world.rank, world.size
    mine = generate(pipeline, count, seed, classes, batch_size, share, True, turns.arguments, **options)
    rounds = (world.collect(next(mine, None)) for _ in range(0, count, batch_size * world.size))
    batches = (batch for gathered in rounds for batch in gathered if batch)
    if not world.is_main:
        list(batches)  # it takes part in every round, and receives nothing
    elif is_archive:
        write_images((batch[1:] for batch in batches), out, pipeline.class_names)
        outputs.note(out.name)
    else:
        _write_folder(batches, outputs, names, len(turns) or len(classes))


def _file_names(count: int, classes: Sequence[int], class_names: Sequence[str], turns: Turns) -> list[str]:
    """In `<id>-<name>/` when there are classes."""
    homes = [f"{label}-{safe_name(class_names[label])}/" for label in classes] or [""]
    return [f"{homes[index % len(homes)]}{turns.file_name(index)}" for index in range(count)]


def _write_folder(batches: Iterable[Samples], outputs: Outputs, names: Sequence[str], turn: int) -> None:
    """PNG files and a grid, in place of the samples that were there. Classes or inputs repeat after `turn` samples."""
    shown: list[np.ndarray] = []
    for name, image in zip(names, (image for batch in batches for image in batch.images), strict=True):
        with outputs.writing(name, durable=False) as draft:
            to_image(image).save(draft, "png")
        if len(shown) < GRID_SIDE**2 and (not shown or image.shape == shown[0].shape):
            shown.append(image)
    if 1 < turn <= GRID_SIDE and len(shown) >= 2 * turn:  # one to a row
        columns = min(len(shown) // turn, GRID_SIDE)
        shown = [shown[column * turn + row] for row in range(turn) for column in range(columns)]
    else:
        columns = math.ceil(math.sqrt(len(shown)))
    with outputs.writing(GRID) as draft:
        grid(np.stack(shown), columns).save(draft, "png")
    outputs.remove_earlier()
