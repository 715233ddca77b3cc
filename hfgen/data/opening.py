"""Opening a source of images, and telling which kind of data a source holds."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import create_model

from hfgen import registry
from hfgen.config.schema import validate
from hfgen.config.section import Section
from hfgen.config.settings import DataSettings
from hfgen.config.text import Values
from hfgen.data.dataset import Dataset, whole
from hfgen.data.labels import apply_classes, note_unused
from hfgen.data.pixels import Decoder, natural_shape
from hfgen.data.records import Broken, PackedLatents, Record, Source, fetch, read_block
from hfgen.data.scan import Scan
from hfgen.data.sources import list_source, open_source
from hfgen.errors import UserError, first_line, listing
from hfgen.runtime.threads import thread_map

MIXED_SIDE = 64
"""The largest default resolution for images of many sizes."""


def open_dataset(settings: DataSettings, leave_out: Sequence[str] = ()) -> Dataset:
    """`leave_out` names files at the source's root that are not part of it."""
    if settings.source in registry.IMAGE_SOURCES:
        found = None
        source, repository = registry.load(registry.IMAGE_SOURCES[settings.source])(settings), None
    else:
        found = list_source(settings, leave_out)
        source, repository = open_source(found, settings), found.repository
    if settings.classes and settings.conditional is not False:
        apply_classes(source, settings.classes)
    source.notes += note_unused(source)
    if source.latents:
        settings = _as_packed(settings, source.latents)
    elif settings.vae and not settings.channels:  # autoencoders are for colour, nearly always
        settings = settings.model_copy(update={"channels": 3})
    channels, resolution = _probe(source, settings, remote=repository is not None)
    if settings.conditional is False:
        source.classes, source.label_dim = [], 0
    elif (settings.conditional or settings.label_column) and not (source.classes or source.label_dim):
        raise UserError(
            f"{settings.source} has no labels, but data.conditional or data.label_column asks for them. Put the "
            "images in class folders, add a metadata.csv, name another data.label_column, or leave these keys out."
        )
    chosen = {"resolution": resolution, "channels": channels, "conditional": bool(source.classes or source.label_dim)}
    settings = settings.model_copy(update=chosen | ({"revision": repository.commit} if repository else {}))
    decoder = Decoder(channels, *resolution, settings.background, source.latents)
    hub_id = repository.id if repository else None
    dataset = Dataset(settings, source, whole(source.blocks), decoder, hub_id)
    return dataset.select(
        (lambda split: open_source(found, settings.model_copy(update={"split": split}))) if found else None
    )


def _as_packed(settings: DataSettings, latents: PackedLatents) -> DataSettings:
    """Latents cannot be resized or flipped, so such settings must be those that they were packed with."""
    channels, *resolution = latents.picture_shape
    packed = {"channels": channels, "resolution": tuple(resolution), "vae_unit_range": latents.unit_range}
    for key, value in (packed | {"mirror": False}).items():
        if getattr(settings, key) not in (None, value):
            raise UserError(f"{settings.source} holds latents, so data.{key} cannot change them. Set it when packing.")
    return settings.model_copy(update=packed | {"vae": settings.vae or latents.vae})


def _probe(source: Source, settings: DataSettings, remote: bool) -> tuple[int, tuple[int, int]]:
    """Look at records from all over the source, and return the channel count and the resolution to use.

    What it finds broken, and whether the labels are vectors, it notes in `source`.
    """
    if source.latents:
        channels, height, width = source.latents.picture_shape
        return channels, (height, width)
    blocks = source.blocks[:: -(-len(source.blocks) // (2 if remote else 8))]
    each = 1 if source.generated else (32 if remote and not source.streamed else 256) // len(blocks)
    records: list[Record] = []
    for block in thread_map(read_block, blocks, threads=2):
        if isinstance(block, Broken):
            source.broken.append(block)
        elif block:
            records += [block[row] for row in range(0, len(block), -(-len(block) // each))]
    if lengths := [len(record.label) for record in records if isinstance(record.label, tuple)]:
        source.classes, source.label_dim = [], statistics.mode(lengths)
    results = thread_map(_shape, records, threads=16 if remote else 1)
    found = [*source.broken, *(result for result in results if isinstance(result, Broken))]
    source.broken = list({entry.name: entry for entry in found}.values())
    shapes = [result for result in results if not isinstance(result, Broken)]
    if not shapes:
        examples = listing((f"{entry.name}: {entry.reason}" for entry in source.broken), 3)
        raise UserError(f"None of the images tried in {settings.source} can be read. {examples}.")

    most_channels = max(channels for channels, _, _ in shapes)
    channels = settings.channels or most_channels
    if channels != most_channels and max(channels, most_channels) > 4:
        raise UserError(f"data.channels={channels} cannot be made from {most_channels} channels. Leave it out.")
    (size, times), *others = Counter((height, width) for _, height, width in shapes).most_common()
    if others and not settings.resolution:
        if 2 * times <= len(shapes):
            side = min(MIXED_SIDE, int(statistics.median(min(height, width) for _, height, width in shapes)))
            size = (side, side)
        source.notes.append(f"The images differ in size; using {size[0]}×{size[1]}. data.resolution sets another.")
    return channels, settings.resolution or size


def _shape(record: Record) -> tuple[int, int, int] | Broken:
    content = fetch(record).content
    if isinstance(content, Broken):
        return content
    assert isinstance(content, bytes | np.ndarray)
    try:
        return natural_shape(content)
    except Exception as error:
        return Broken(record.name, first_line(error))


class Kind(NamedTuple):
    settings: type[DataSettings]
    recognises: Callable[[str], bool]
    """Whether a source is plainly of this kind, told cheaply and without the network. It never raises."""
    open: Callable[[Any], Dataset]
    pack: Callable[[Scan, Path], None]


def find_kind(stated: Values, name: str | None = None) -> Kind | None:
    """The kind that is named, or whose own keys are stated, or that knows the source. None stands for images."""
    kinds = {name: registry.load(kind) for name, kind in reversed(registry.DATA_KINDS.items())}
    if name:
        return kinds.get(name)
    shared = dict(DataSettings.entries()).keys()
    keys = {key.removeprefix("data.") for key in stated} - shared
    by_keys = [kind for kind in kinds.values() if keys & dict(kind.settings.entries()).keys()]
    by_source = [kind for kind in by_keys or kinds.values() if kind.recognises(stated["data.source"])]
    return next(iter(by_source or by_keys), None)


def data_settings(kind: type[DataSettings], *layers: Values) -> Any:
    """The `data.*` keys of `layers`, checked as `kind`."""
    return validate(create_model("DataOnly", __base__=Section, data=(kind, kind())), *layers).data  # type: ignore[attr-defined]
