"""Choosing the conditions that a dataset is read with, besides its labels: captions, an image and numbers."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from hfgen.config.conditions import KINDS, Conditions
from hfgen.config.settings import DataSettings
from hfgen.data.companions import is_condition
from hfgen.data.dataset import Dataset
from hfgen.data.extras import DataConditions, ExtrasDecoder, read_captions, read_numbers
from hfgen.data.pairs import Partners, choose_partner_decoder
from hfgen.data.pixels import Decoder
from hfgen.data.probing import some_records
from hfgen.data.records import Broken, read_block
from hfgen.errors import UserError, listing

MAX_NUMBERS = 4096
_MEASURED_RECORDS, _MEASURED_BLOCKS, _MEASURED_REMOTE_BLOCKS = 20_000, 64, 8
_KEYS = {
    "captions": ("caption_column",),
    "image": ("task", "conditioning_column", "conditioning_source"),
    "numbers": ("numeric_columns",),
}


def asked_for(settings: DataSettings) -> dict[str, str]:
    """The conditions that the settings name, each with the key that does."""
    listed = {kind: "data.conditions" for kind in settings.conditions or () if kind in KINDS}
    return listed | {kind: f"data.{key}" for kind, keys in _KEYS.items() for key in keys if getattr(settings, key)}


def held_by(dataset: Dataset) -> list[str]:
    """Those that it would be read with by default."""
    source = dataset.source
    found = {
        "captions": source.caption_origin,
        "image": any(map(is_condition, source.companions)),
        "numbers": source.number_columns,
    }
    return [] if dataset.settings.conditional is False else [kind for kind in KINDS if found[kind]]


def with_conditions(dataset: Dataset, usable: Collection[str] = KINDS, before: Conditions | None = None) -> Dataset:
    """With the `usable` ones that its settings ask for or, by default, that it holds. The settings record them.

    `before` are the conditions of a trained model, whose scales the data then takes.
    """
    settings, source, before = dataset.settings, dataset.source, before or Conditions()
    assert isinstance(dataset.decoder, Decoder)
    asked, allowed = asked_for(settings), [] if settings.conditional is False else settings.conditions
    for kind in (kind for kind in asked if allowed is not None and kind not in allowed):
        other = "data.conditional=false" if settings.conditional is False else "data.conditions"
        raise UserError(
            f"{asked[kind]} asks for a condition that {other} leaves out. To use it without labels, set "
            f"data.conditions={kind} instead."
        )
    wanted = [kind for kind in usable if allowed is None or kind in allowed]
    captions = _some_captions(dataset, "captions" in asked) if "captions" in wanted else ()
    described, partners, partner_decoder = Conditions(), None, None
    if "image" in wanted and settings.task:
        described = _task(dataset, dataset.decoder)
    elif "image" in wanted and (partners := Partners.choose(source, settings)):
        partner_decoder = _partner_decoder(dataset, partners, before)
        described = _with_image("paired", partner_decoder)
    elif "image" in wanted and source.companions:
        source.notes.append(
            f"data.conditioning_column can name a companion to condition on: {listing(source.companions)}."
        )
    columns = _number_names(dataset, "numbers" in asked) if "numbers" in wanted else []
    if columns or (source.label_dim and "numbers" in usable):
        described = _with_numbers(described, dataset, columns, before)

    found = {
        "labels": source.classes or source.label_dim,
        "captions": captions,
        "image": described.task,
        "numbers": columns,
    }
    for kind in (kind for kind in asked if kind in usable and not found[kind]):
        raise UserError(f"{asked[kind]} asks for {kind}, but {settings.source} has none. Set data.{_KEYS[kind][0]}.")
    recorded: dict[str, Any] = {"conditions": [kind for kind in found if found[kind]]}
    if partner_decoder:
        recorded |= {
            "conditioning_channels": partner_decoder.channels,
            "conditioning_range": partner_decoder.value_range,
        }
    if described.number_names:
        recorded |= {"number_mean": list(described.number_mean), "number_std": list(described.number_std)}
    conditions = None
    if captions or described:
        decoder = ExtrasDecoder(dataset.decoder, partner_decoder, len(columns))
        conditions = DataConditions(described, captions, partners, decoder)
    validation = dataset.validation and replace(dataset.validation, conditions=conditions)
    return replace(dataset, settings=settings.model_copy(update=recorded), conditions=conditions, validation=validation)


def _some_captions(dataset: Dataset, is_asked: bool) -> tuple[str, ...]:
    source = dataset.source
    if not source.caption_origin:
        return ()
    captions: list[str] = []
    for record in some_records(source, remote=dataset.hub_id is not None).values():
        with suppress(ValueError, OSError):  # it is named when it is read for training
            captions += read_captions(record.caption)
    written = tuple(caption for caption in captions if caption)
    if not is_asked and 2 * sum(any(map(str.isalpha, caption)) for caption in written) <= len(written):
        source.notes.append(f"No captions are read from {source.caption_origin}, since there are few words in them.")
        return ()
    if missing := len(captions) - len(written):
        source.notes.append(
            f"{missing} of {len(captions)} samples that were tried have no caption, and get the empty one."
        )
    return written


def _task(dataset: Dataset, decoder: Decoder) -> Conditions:
    settings = dataset.settings
    if dataset.source.latents:
        raise UserError(
            f"data.task needs images, and {settings.source} holds latents. Train on the images with data.vae."
        )
    if settings.task == "colorize" and decoder.channels not in (3, 4):
        raise UserError(f"data.task=colorize needs colour images, and these have {decoder.channels} channel(s).")
    if settings.task != "upscale":
        return _with_image(str(settings.task), replace(decoder, channels=1) if settings.task == "colorize" else decoder)
    if decoder.height % settings.upscale or decoder.width % settings.upscale:
        raise UserError(
            f"data.upscale={settings.upscale} does not divide the images' {decoder.height}×{decoder.width}. "
            "Change it, or data.resolution."
        )
    return replace(_with_image("upscale", decoder), upscale=settings.upscale)


def _with_image(task: str, decoder: Decoder) -> Conditions:
    return Conditions(
        task=task,
        image_channels=decoder.channels,
        image_range=decoder.value_range,
        scales_bytes=decoder.scales_bytes,
        is_mask=decoder.nearest,
        background=decoder.background,
    )


def _partner_decoder(dataset: Dataset, partners: Partners, before: Conditions) -> Decoder:
    source, settings = dataset.source, dataset.settings
    if before.task == "paired" and before.image_range and not settings.conditioning_range:
        settings = settings.model_copy(update={"conditioning_range": tuple(before.image_range)})
    partners.find_missing(source)
    source.left_out = [entry for entry in source.left_out if not entry.endswith(f"({partners.companion})")]
    return choose_partner_decoder(source, partners, settings, remote=dataset.hub_id is not None)


def _number_names(dataset: Dataset, is_asked: bool) -> list[str]:
    """Of the numbers in its columns."""
    source = dataset.source
    if not source.number_columns:
        return []
    layouts: Counter[tuple[str, ...]] = Counter()
    problem = ""
    for record in some_records(source, remote=dataset.hub_id is not None).values():
        try:
            layouts[tuple(read_numbers(record.numbers))] += 1
        except ValueError as error:
            problem = f" For example, {record.name}: {error}."
    names, count = layouts.most_common(1)[0] if layouts else ((), 0)
    if names and 10 * count >= 9 * layouts.total():
        return list(source.number_names or names)
    reason = f"{listing(source.number_columns)} should hold equally many numbers for each sample.{problem}"
    if is_asked:
        raise UserError(f"data.numeric_columns: {reason}")
    source.notes.append(f"To be a condition, {reason}")
    return []


def _with_numbers(described: Conditions, dataset: Dataset, columns: list[str], before: Conditions) -> Conditions:
    """A label vector comes first, and then the numbers of the columns."""
    settings = dataset.settings
    names = [f"label[{index}]" for index in range(dataset.source.label_dim)] + columns
    if len(names) > MAX_NUMBERS:
        raise UserError(f"Each sample has {len(names):,} numbers; the limit is {MAX_NUMBERS:,}.")
    mean, std = settings.number_mean, settings.number_std
    if list(before.number_names) == names:
        mean, std = mean or list(before.number_mean), std or list(before.number_std)
    if mean is None or std is None:
        rows = np.array([row for row in _rows(dataset, bool(columns)) if len(row) == len(names)])
        if not len(rows):
            raise UserError(f"None of the samples to train on has the numbers {listing(names)}.")
        is_constant = np.ptp(rows, axis=0) == 0
        mean, std = mean or rows.mean(0).tolist(), std or np.where(is_constant, 1, rows.std(0)).tolist()
    if not len(mean) == len(std) == len(names):
        raise UserError(f"data.number_mean and data.number_std need a value for each of {listing(names)}.")
    stated = tuple(settings.numeric_columns or ())
    return replace(described, number_columns=stated, number_names=tuple(names), number_mean=mean, number_std=std)


def _rows(dataset: Dataset, with_columns: bool) -> Iterator[tuple[float, ...]]:
    """The numbers of samples from all over the training data."""
    source = dataset.source
    parts = [part for part in dataset.parts if not part.flipped]
    parts = parts[:: -(-len(parts) // (_MEASURED_REMOTE_BLOCKS if dataset.is_costly else _MEASURED_BLOCKS))]
    stride = 1 + sum(map(len, parts)) // _MEASURED_RECORDS
    for part in parts:
        records = read_block(source.blocks[part.block])
        if isinstance(records, Broken):
            continue
        for record in (records[row] for row in part.rows(len(records))[::stride].tolist()):
            with suppress(ValueError):
                label = record.label if source.label_dim and isinstance(record.label, tuple) else ()
                yield (*label, *(read_numbers(record.numbers).values() if with_columns else ()))
