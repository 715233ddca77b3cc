"""Choosing the size, the channels and the range of values in which a source's images are read."""

import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from hfgen.config.settings import DataSettings
from hfgen.data import pixels
from hfgen.data.depth import USUAL_RANGES, Extremes, Stored, ValueRange
from hfgen.data.formats.arrays import OTHER_KINDS
from hfgen.data.pixels import Decoder
from hfgen.data.records import Broken, Record, Source, fetch, read_block
from hfgen.errors import UserError, first_line, listing
from hfgen.runtime.threads import thread_map

MIXED_SIDE = 64
"""The largest default resolution for images of many sizes."""
RANGE_BYTES, REMOTE_RANGE_BYTES = 2**32, 2**28
"""About the most that is decoded to find the range of values. A larger set is sampled evenly."""


def choose_decoder(source: Source, settings: DataSettings, remote: bool) -> Decoder:
    """From records from all over the source. What is broken, and whether labels are vectors, is noted in `source`."""
    if source.latents:
        channels, height, width = source.latents.picture_shape
        return Decoder(channels, height, width, settings.background, source.latents)
    records = some_records(source, remote)
    if lengths := [len(record.label) for record in records.values() if isinstance(record.label, tuple)]:
        source.classes, source.label_dim = [], statistics.mode(lengths)
    results = thread_map(_look_at, list(records.values()), threads=16 if remote else 1)
    source.broken_rows |= {place for place, look in zip(records, results, strict=True) if isinstance(look, Broken)}
    found = [*source.broken, *(look for look in results if isinstance(look, Broken))]
    source.broken = list({entry.name: entry for entry in found}.values())
    looks = [look for look in results if not isinstance(look, Broken)]
    if not looks:
        raise UserError(f"None of the images tried in {settings.source} can be read. {examples(source.broken)}")
    decoder = Decoder(_channels(looks, source, settings), *_size(looks, source, settings), settings.background)
    deep = [look for look in looks if look.is_deep]
    if deep:
        value_range = settings.value_range or source.value_range or _find_range(source, deep, settings, remote)
        images = (_stored(look.record) for look in deep)
        is_deep = any(not image.fits_in_bytes(value_range) for image in images if image)
        return replace(decoder, value_range=value_range, is_deep=is_deep)
    if settings.value_range and _suits_bytes(settings.value_range, looks, decoder):
        return replace(decoder, value_range=settings.value_range, scales_bytes=True)
    return decoder


def examples(broken: list[Broken]) -> str:
    return listing((f"{entry.name}: {entry.reason}" for entry in broken), 3) + "." if broken else ""


class _Look(NamedTuple):
    record: Record
    """Fetched only if that took a request, since the files may be large."""
    shape: tuple[int, int, int]
    is_deep: bool
    """Whether its values are anything but bytes."""


def some_records(source: Source, remote: bool) -> dict[tuple[int, int], Record]:
    """By block and row."""
    indices = range(0, len(source.blocks), -(-len(source.blocks) // (2 if remote else 8)))
    each = 1 if source.generated else (32 if remote and not source.streamed else 256) // len(indices)
    records: dict[tuple[int, int], Record] = {}
    for index, block in zip(indices, thread_map(read_block, source.blocks[:: indices.step], threads=2), strict=True):
        if isinstance(block, Broken):
            source.broken.append(block)
        elif block:
            records |= {(index, row): block[row] for row in range(0, len(block), -(-len(block) // each))}
    return records


def _look_at(record: Record) -> _Look | Broken:
    fetched = fetch(record)
    content = fetched.content
    if isinstance(content, Broken):
        return content
    assert isinstance(content, bytes | np.ndarray)
    try:
        image = pixels.load(content)
        shape = pixels.natural_shape(image.values if isinstance(image, Stored) else content)
    except Exception as error:
        return Broken(record.name, first_line(error))
    is_deep = isinstance(image, Stored) and image.values.dtype != np.uint8
    return _Look(fetched if getattr(record.content, "remote", False) else record, shape, is_deep)


def _channels(looks: list[_Look], source: Source, settings: DataSettings) -> int:
    most = max(look.shape[0] for look in looks)
    channels = settings.channels or source.channels or (1 if most == 3 and all(map(_is_grey, looks)) else most)
    if channels != most and max(channels, most) > 4:
        raise UserError(f"data.channels={channels} cannot be made from {most} channels. Leave it out.")
    return channels


def _is_grey(look: _Look) -> bool:
    """An array keeps the channels that it has."""
    content = fetch(look.record).content
    with suppress(Exception):
        return look.shape[0] == 1 or (isinstance(content, bytes) and pixels.is_grey(content))
    return False


def _size(looks: list[_Look], source: Source, settings: DataSettings) -> tuple[int, int]:
    (size, times), *others = Counter(look.shape[1:] for look in looks).most_common()
    if others and not settings.resolution:
        if 2 * times <= len(looks):
            side = min(MIXED_SIDE, int(statistics.median(min(look.shape[1:]) for look in looks)))
            size = (side, side)
        source.notes.append(f"The images differ in size; using {size[0]}×{size[1]}. data.resolution sets another.")
    return settings.resolution or size


def _suits_bytes(value_range: ValueRange, looks: list[_Look], decoder: Decoder) -> bool:
    """Whether a range can be meant for these 8-bit images. It may be that of the deeper images of another source."""
    black, white = value_range
    if black < 0 or white > 255 or value_range == (0, 255):
        return False
    decoded = (replace(decoder, height=look.shape[1], width=look.shape[2])(fetch(look.record)) for look in looks)
    return white > 1 or all(image.max() <= 1 for image in decoded if not isinstance(image, Broken))


def _stored(record: Record) -> Stored | None:
    """None for an image that is broken or has 8 bits."""
    content = fetch(record).content
    if isinstance(content, bytes | np.ndarray):
        with suppress(Exception):
            image = pixels.load(content)
            return image if isinstance(image, Stored) and image.values.dtype != np.uint8 else None
    return None


def _find_range(source: Source, deep: list[_Look], settings: DataSettings, remote: bool) -> ValueRange:
    sample_bytes = 4 * int(np.prod(deep[0].shape))
    total = sample_bytes * sum(block.rows for block in source.blocks)
    stride = -(-total // (REMOTE_RANGE_BYTES if remote else RANGE_BYTES))
    if remote and not source.streamed:  # each image is a request
        stride = max(stride, sum(block.rows for block in source.blocks) // 256)
    extremes = Extremes()
    for record in chain((look.record for look in deep), _every(source, stride)):
        if image := _stored(record):
            extremes.add(image)
    value_range = extremes.value_range()
    if value_range is None:
        raise UserError(f"The images of {settings.source} have no finite values.")
    if extremes.has_outliers:
        source.notes.append(f"A few pixels reach from {extremes.least:g} to {extremes.most:g}, and are clipped.")
    if stride > 1:
        source.notes.append(f"The range of values is that of one image in {stride:,}. data.value_range sets another.")
    if source.decoded and value_range not in USUAL_RANGES and not extremes.are_integers:
        source.notes.append(f"These arrays are read as images. {OTHER_KINDS}.")
    return float(value_range[0]), float(value_range[1])


def _every(source: Source, stride: int) -> Iterator[Record]:
    """About one record in `stride`."""
    block_stride = min(stride, len(source.blocks))
    for records in map(read_block, source.blocks[::block_stride]):
        if not isinstance(records, Broken):
            yield from (records[row] for row in range(0, len(records), stride // block_stride))
