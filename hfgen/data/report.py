"""What was read from a source: for the summary that a run starts with, and for `hfgen data inspect`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from hfgen.config.conditions import MAX_CAPTION
from hfgen.data.dataset import Dataset
from hfgen.data.loader import Loader
from hfgen.data.pixels import Decoder
from hfgen.data.scan import Scan
from hfgen.data.storage.cache import DiskCache
from hfgen.errors import UserError, listing

_SHEET_ROWS, _SHEET_COLUMNS, _TILE, _MARGIN = 16, 10, 64, 128


def summary(dataset: Dataset) -> list[str]:
    """Lines that say what training will see, as far as that is known without reading every sample."""
    rows, source = found(dataset, dataset.class_counts()), dataset.source
    if source.broken and dataset.holds_pixels:
        rows["broken"] = f"{len(source.broken):,} so far, such as {source.broken[0].name}: {source.broken[0].reason}"
    if dataset.hub_id:
        size = sum(block.size for block in source.blocks)
        rows["download"] = DiskCache.of(dataset.hub_id, dataset.settings.download).describe(size)
    lines = [f"{name}: {text}" for name, text in rows.items() if not (name == "classes" and not source.classes)]
    return [f"{dataset.settings.source}: {dataset.describe()}", *lines, *source.notes]


def found(dataset: Dataset, counts: Sequence[int] | None, most_classes: int = 8) -> dict[str, str]:
    """What the reader made of the source, by heading."""
    source, names = dataset.source, dataset.info.class_names
    rows = {"split": f"{source.split}, of {listing(source.splits)}" if source.split and source.splits else ""}
    classes = [f"{name} ({count:,})" for name, count in zip(names, counts, strict=True)] if counts else names
    rows["classes"] = listing(classes, most_classes) or "none"
    if (names or source.label_dim) and source.label_origin:
        rows["labels"] = f"{f'vectors of {source.label_dim}, ' if source.label_dim else ''}from {source.label_origin}"
    conditions = dataset.conditions
    rows["captions"] = f"in {source.caption_origin}" if conditions and conditions.captions else ""
    rows["pairs"] = f"with {conditions.partners.origin}" if conditions and conditions.partners else ""
    rows["numbers"] = listing(dataset.info.conditions.number_names[source.label_dim :])
    rows["companions"] = listing(source.companions)
    if value_range := _value_range(dataset):
        rows["values"] = f"{value_range[0]:g} (black) to {value_range[1]:g} (white)"
    rows["left out"] = "; ".join(source.left_out)
    return {name: text for name, text in rows.items() if text}


def _value_range(dataset: Dataset) -> tuple[float, float] | None:
    decoder = dataset.decoder
    return decoder.value_range or (0, 255) if isinstance(decoder, Decoder) and dataset.holds_pixels else None


def inspect(scan: Scan, everything: bool) -> dict[str, Any]:
    """What training will see. A large Hub dataset is described from its index, unless `everything` is asked for."""
    dataset, source = scan.dataset, scan.dataset.source
    reads = everything or not dataset.is_costly
    counts: Counter[int] = Counter()
    lengths: Counter[int] = Counter()
    for _, samples in scan.samples() if reads else ():
        counts.update(sample.label for sample in samples if isinstance(sample.label, int))
        lengths.update(max(map(len, sample.extras.captions)) for sample in samples if sample.extras)
    counts_captions = reads and dataset.conditions is not None and bool(dataset.conditions.captions)
    return {
        "count": scan.count if reads else dataset.info.count,
        "exact": reads or source.exact,
        "read_all": reads,
        "shape": list(dataset.info.shape),
        "split": source.split,
        "splits": source.splits,
        "classes": list(dataset.info.class_names),
        "class_counts": [counts[index] for index in range(dataset.info.num_classes)] if reads else None,
        "label_dim": dataset.info.label_dim,
        "labels_from": source.label_origin if source.classes or source.label_dim else None,
        "captions_from": source.caption_origin,
        "captions_missing": lengths[0] if counts_captions else None,
        "captions_cut": lengths[MAX_CAPTION] if counts_captions else None,
        "conditions": dataset.settings.conditions,
        "numbers": list(dataset.info.conditions.number_names),
        "companions": source.companions,
        "value_range": _value_range(dataset),
        **dataset.facts(),
        "validation": dataset.validation.info.count if dataset.validation else 0,
        "left_out": source.left_out,
        "skipped": [{"file": entry.name, "reason": entry.reason} for entry in scan.broken.values()],
    }


def contact_sheet(dataset: Dataset) -> Image.Image:
    """Some of the first images that training would see, with a row for each of the first classes."""
    if not dataset.holds_pixels:
        raise UserError("A contact sheet shows images, and this source holds none. Leave --sheet out.")
    names = dataset.info.class_names
    by_row: dict[int, list[Image.Image]] = defaultdict(list)
    count = min(dataset.info.count, 1024 if names and not dataset.is_costly else _SHEET_COLUMNS**2)
    with Loader(dataset, 0, 1) as loader:
        for number, batch in enumerate(islice(loader, count)):
            tiles = by_row[int(batch.labels[0]) if names else number // _SHEET_COLUMNS]
            if len(tiles) < _SHEET_COLUMNS:
                tiles.append(_tile(batch.samples[0]))
    rows, margin, pitch = sorted(by_row)[:_SHEET_ROWS], _MARGIN if names else 0, _TILE + 2
    sheet = Image.new("RGB", (margin + pitch * max(len(by_row[row]) for row in rows), pitch * len(rows)), "white")
    for place, row in enumerate(rows):
        if names:
            ImageDraw.Draw(sheet).text((4, place * pitch + _TILE // 2 - 6), names[row][:20], fill="black")
        for column, tile in enumerate(by_row[row]):
            sheet.paste(tile, (margin + column * pitch, place * pitch))
    return sheet


def _tile(pixels: np.ndarray) -> Image.Image:
    """Of the first channel, or the first three."""
    values = pixels.round().astype(np.uint8)
    image = Image.fromarray(values[..., :3] if values.shape[2] >= 3 else values[..., 0])
    is_small = max(image.size) <= _TILE
    return ImageOps.contain(image, (_TILE, _TILE), Image.Resampling.NEAREST if is_small else Image.Resampling.LANCZOS)
