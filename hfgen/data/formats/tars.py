"""Tar files as a source: whether they are WebDataset shards, their columns, and how many samples they hold."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice

from hfgen.config.settings import DataSettings
from hfgen.data.formats.tar_blocks import HEADER_BYTES, TarBlock, extension_of, is_image, label_fields, sample_key
from hfgen.data.labels import choose_label_column, classes_of, find_column
from hfgen.data.records import Broken, Label, Source, read_block
from hfgen.data.storage.archives import Damaged, is_compressed_tar, is_tar, members
from hfgen.data.storage.files import File
from hfgen.errors import UserError, listing
from hfgen.runtime.threads import thread_map

SMALL_DOWNLOAD, SMALL_ON_DISK = 2**28, 2**30
"""Up to these sizes, reading tar files through at the start is quick enough."""


def accepts(file: File) -> bool:
    return is_tar(file)


def are_archives(files: list[File], nested: bool) -> bool:
    """Whether these are better read as archives of a folder than as WebDataset shards, judging by the first."""
    total = sum(file.size for file in files)
    is_small = total <= (SMALL_DOWNLOAD if files[0].remote else SMALL_ON_DISK)
    if not is_small and (files[0].remote or (len(files) > 1 and is_compressed_tar(files[0]))):
        return False
    names: list[str] = []
    with suppress(Damaged):
        names += (member.name for member in islice(members(files[0]), None if is_small else 200))
    images = Counter(sample_key(name) for name in names if is_image(name))
    described = {sample_key(name) for name in names if extension_of(name) in ("cls", "json")} & images.keys()
    if described and len({*map(sample_key, names)}) < len(list(groupby(map(sample_key, names)))):
        raise UserError(
            f"The members of a sample in {files[0].name} do not lie together. Make it with tar --sort=name."
        )
    if described or (len(images) > 1 and min(images.values()) > 1):
        return False
    are_numbered = len({re.sub(r"\d", "", file.name.rpartition("/")[2]) for file in files}) == 1  # and not classes
    return nested or not are_numbered or any("/" in name or sample_key(name) not in images for name in names)


def read(files: list[File], companions: list[File], settings: DataSettings) -> Source:
    total = sum(file.size for file in files)
    length = min(2**23, max(2**18, total // 64 // HEADER_BYTES * HEADER_BYTES))
    blocks = [
        TarBlock(file, start, min(start + step, file.size))
        for file in files
        for step in [max(file.size, 1) if is_compressed_tar(file) else length]
        for start in range(0, max(file.size, 1), step)
    ]
    image, label = _choose_columns(blocks, settings)
    blocks = [replace(block, image=image, label=label) for block in blocks]

    needs_classes = label is not None and not settings.classes
    counted = (needs_classes and total <= SMALL_DOWNLOAD) if files[0].remote else total <= SMALL_ON_DISK
    if needs_classes and not counted:
        raise UserError(
            "Tar files do not say how many classes they hold, and these are too large to read through first. "
            "Give the number or the names as data.classes, or set data.conditional=false."
        )
    probed = blocks if counted else blocks[:: -(-len(blocks) // 4)]
    surveys = list(zip(probed, thread_map(_survey, probed, threads=4), strict=True))
    whole = [(block, found) for block, found in surveys if not isinstance(found, Broken)]
    rows, size = sum(len(found[0]) for _, found in whole), sum(block.size for block, _ in whole)
    source = Source([], streamed=True, exact=counted)
    source.broken += [entry for _, (_, broken) in whole for entry in broken]
    source.broken += [x._replace(samples=rows // max(1, len(whole))) for _, x in surveys if isinstance(x, Broken)]
    source.labels = {label for _, (labels, _) in whole for label in labels}
    if counted:
        source.blocks += [replace(block, rows=len(labels)) for block, (labels, _) in whole if labels]
        source.classes = classes_of(label for _, (labels, _) in whole for label in labels)
    else:
        source.blocks += [replace(block, rows=max(1, round(block.size * rows / max(1, size)))) for block in blocks]
    return source


def _survey(block: TarBlock) -> tuple[list[Label], list[Broken]] | Broken:
    records = read_block(block)
    if isinstance(records, Broken):
        return records
    return [record.label for record in records], [r.content for r in records if isinstance(r.content, Broken)]


def _choose_columns(blocks: list[TarBlock], settings: DataSettings) -> tuple[str | None, str | None]:
    """The image's extension, where there is a choice, and the label's extension or its key in the JSON member."""
    block = next((block for block in blocks[:8] if _has_images(block)), None)
    if block is None:
        first = read_block(blocks[0])
        reason = first.reason if isinstance(first, Broken) else "it holds no images"
        raise UserError(f"Cannot use {blocks[0].file.name}: {reason}.")
    samples = [sample for sample in block.samples() if any(map(is_image, sample))]
    everywhere = [name for name in samples[0] if is_image(name) and all(name in sample for sample in samples)]
    where, image = block.file.name, None
    if settings.column:
        image = find_column(list(samples[0]), settings.column, "data.column", where)
    elif len(everywhere) > 1 and len(samples) > 1:
        raise UserError(f"Each sample of {where} has several images. Set data.column to one of {listing(everywhere)}.")
    return image, choose_label_column(list(label_fields(samples[0])), settings, where)


def _has_images(block: TarBlock) -> bool:
    records = read_block(block)
    return not isinstance(records, Broken) and any(isinstance(record.content, bytes) for record in records)
