"""Tar files as a source: whether they are WebDataset shards, and their splits, columns and labels."""

import posixpath
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice
from typing import Any, NamedTuple

from hfgen.config.settings import DataSettings
from hfgen.data import splits
from hfgen.data.companions import main_of, role_of
from hfgen.data.formats.tar_blocks import HEADER_BYTES, TarBlock, is_image, json_fields, label_fields, sample_key
from hfgen.data.labels import (
    NumericLabelError,
    choose_caption_column,
    choose_label_column,
    choose_number_columns,
    find_column,
    set_classes,
)
from hfgen.data.records import Broken, Label, Source, keep_rows, read_block
from hfgen.data.storage.archives import (
    Damaged,
    first_names,
    is_compressed_tar,
    is_tar,
    members,
)
from hfgen.data.storage.files import File, suffix_of
from hfgen.errors import HfgenError, UserError, first_line, listing
from hfgen.runtime.threads import thread_map

SMALL_DOWNLOAD, SMALL_ON_DISK = 2**28, 2**30
"""Up to these sizes, reading tar files through at the start is quick enough."""


def accepts(file: File) -> bool:
    return is_tar(file)


def are_archives(files: list[File], nested: bool) -> bool:
    """Whether these are better read as archives of a folder than as WebDataset shards, judging by the first."""
    total = sum(file.size for file in files)
    is_small = total <= (SMALL_DOWNLOAD if files[0].remote else SMALL_ON_DISK)
    is_costly = not is_small and (files[0].remote or (len(files) > 1 and is_compressed_tar(files[0])))
    patterns = {re.sub(r"\d", "", file.name.rpartition("/")[2]) for file in files}
    if is_costly and len(patterns) < len(files):
        return False
    names: list[str] = []
    with suppress(Damaged):
        found = first_names(files[0]) if is_costly else (member.name for member in members(files[0]))
        names += islice(found, None if is_small else 200)
    images = Counter(sample_key(name) for name in names if is_image(name))
    described = {sample_key(name) for name in names if suffix_of(name) in ("cls", "json")} & images.keys()
    if described and len({*map(sample_key, names)}) < len(list(groupby(map(sample_key, names)))):
        raise UserError(
            f"The members of a sample in {files[0].name} do not lie together. Make it with tar --sort=name."
        )
    has_folders = len({posixpath.dirname(name) for name in names if is_image(name)}) > 1
    if described or (len(images) > 1 and min(images.values()) > 1 and not has_folders):
        return False
    if is_costly:  # the names of several tars may be classes
        are_splits = any(splits.parse(name).split for name in patterns)
        return any("/" in name for name in names) or (len(files) > 1 and not are_splits)
    return nested or len(patterns) > 1 or any("/" in name or sample_key(name) not in images for name in names)


def read(files: list[File], nearby: list[File], settings: DataSettings) -> Source:
    total = sum(file.size for file in files)
    length = min(2**23, max(2**18, total // 64 // HEADER_BYTES * HEADER_BYTES))
    blocks = [
        TarBlock(file, start, min(start + step, file.size))
        for file in files
        for step in [max(file.size, 1) if is_compressed_tar(file) else length]
        for start in range(0, max(file.size, 1), step)
    ]
    chosen = _choose_columns(blocks, settings)
    blocks = [replace(chosen, file=block.file, start=block.start, stop=block.stop) for block in blocks]

    needs_classes = chosen.label is not None and not settings.classes
    counted = (needs_classes and total <= SMALL_DOWNLOAD) if files[0].remote else total <= SMALL_ON_DISK
    if needs_classes and not counted:
        raise UserError(
            "Tar files do not say how many classes they hold, and these are too large to read through first. "
            "Give the number or the names as data.classes, or set data.conditional=false."
        )
    probed = blocks if counted else blocks[:: -(-len(blocks) // 4)]
    surveys = thread_map(_survey, probed, threads=4)
    whole = [(block, found) for block, found in zip(probed, surveys, strict=True) if isinstance(found, _Survey)]
    rows, size = sum(len(found.labels) for _, found in whole), sum(block.size for block, _ in whole)
    source = Source([], streamed=True, exact=counted, companions=list(chosen.companions))
    source.number_columns = list(chosen.numbers)
    source.label_origin = chosen.label and f"each sample's {chosen.label}"
    source.caption_origin = chosen.caption and f"each sample's {chosen.caption}"
    source.broken += [entry for _, found in whole for entry in found.broken]
    source.broken += [x._replace(samples=rows // max(1, len(whole))) for x in surveys if isinstance(x, Broken)]
    whole = [(block, found) for block, found in whole if found.labels]
    in_split = _splits([found for _, found in whole], settings)
    if not counted:
        if len(set(in_split)) > 1:
            raise UserError(
                f"{files[0].name} mixes the splits {listing(sorted(set(in_split)))}, and is too large to sort. "
                "Write each split to shards of its own, or unpack it."
            )
        source.labels = {label for _, found in whole for label in found.labels}
        source.blocks += [replace(block, rows=max(1, round(block.size * rows / max(1, size)))) for block in blocks]
        return source
    source.blocks += [replace(block, rows=len(found.labels)) for block, found in whole]
    source.row_labels = [found.labels for _, found in whole]
    if splits.choose_inside(source, in_split, settings.split):
        kept = (split == source.split for split in in_split)
        keep_rows(source, [list(islice(kept, block.rows)) for block in source.blocks])
    set_classes(source, (label for labels in source.row_labels for label in labels))
    return source


class _Survey(NamedTuple):
    paths: list[str]
    labels: list[Label]
    splits: list[Any]
    broken: list[Broken]


def _survey(block: TarBlock) -> _Survey | Broken:
    found = _Survey([], [], [], [])
    try:
        for record, split in block.records_and_splits():
            found.paths.append(record.name.removeprefix(f"{block.file.name}/"))
            found.labels.append(record.label)
            found.splits.append(split)
            if isinstance(record.content, Broken):
                found.broken.append(record.content)
    except (HfgenError, MemoryError):
        raise
    except Exception as error:
        return Broken(block.name, first_line(error))
    return found


def _splits(surveys: list[_Survey], settings: DataSettings) -> list[str]:
    """Of each sample, by its JSON member or else by its folders."""
    stated = [split for found in surveys for split in found.splits]
    if any(split is not None for split in stated):
        return splits.in_column("split", stated) or []
    paths = [path for found in surveys for path in found.paths]
    return [place.split for place in splits.places(paths, settings.split, settings.classes or ())]


def _choose_columns(blocks: list[TarBlock], settings: DataSettings) -> TarBlock:
    """A block with the image's extension, where there is a choice, and the names of what goes with it."""
    block = next((block for block in blocks[:8] if _has_images(block)), None)
    if block is None:
        first = read_block(blocks[0])
        reason = first.reason if isinstance(first, Broken) else "it holds no images"
        raise UserError(f"Cannot use {blocks[0].file.name}: {reason}.")
    samples = [sample for sample in block.samples() if any(map(is_image, sample))]
    everywhere = [name for name in samples[0] if is_image(name) and all(name in sample for sample in samples)]
    where, image, main = block.file.name, None, main_of(everywhere, settings.conditioning_column)
    if settings.column:
        image = find_column(list(samples[0]), settings.column, "data.column", where)
    elif len(main) > 1 and len(samples) > 1:
        raise UserError(f"Each sample of {where} has several images. Set data.column to one of {listing(main)}.")
    elif len(main) == 1 and (
        settings.conditioning_column
        or any(role_of(name) < role_of(main[0]) for sample in samples for name in sample if is_image(name))
    ):
        image = main[0]
    fields = list(label_fields(samples[0]))
    everything = list(json_fields(samples[0]) | label_fields(samples[0]))
    label = choose_label_column(everything if settings.label_column else fields, settings, where)
    if label and label not in fields:
        raise NumericLabelError(f"The {label} of each sample of {where} is a fraction or a list, and not a class.")
    if settings.conditional is False:
        return replace(block, image=image)
    companions = tuple(name for name in everywhere if image and name != image)
    caption = choose_caption_column([name for name in everything if name != label], settings, where)
    numbers = choose_number_columns(everything, settings, where)
    return replace(block, image=image, label=label, caption=caption, companions=companions, numbers=numbers)


def _has_images(block: TarBlock) -> bool:
    records = read_block(block)
    return not isinstance(records, Broken) and any(isinstance(record.content, bytes) for record in records)
