"""Reading some samples, and settling from them how all are decoded and normalised."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hfgen.data import selection
from hfgen.data.records import Broken, Source, read_block
from hfgen.diffusionpde.data import survey
from hfgen.diffusionpde.data.decoder import FieldDecoder
from hfgen.diffusionpde.data.settings import FieldDataSettings
from hfgen.diffusionpde.data.sources import Solver
from hfgen.diffusionpde.data.survey import STORED_STD, Statistics
from hfgen.diffusionpde.data.windows import WindowBlock
from hfgen.errors import UserError, counted, listing

_PROBE_VALUES, _PROBE_BYTES = 2**22, 2**28


def per_field(values: list[float], names: list[str], key: str) -> list[float]:
    if len(values) not in (1, len(names)):
        raise UserError(f"{key} has {len(values)} numbers. Give one for each of the fields {listing(names)}.")
    return values * (len(names) // len(values))


def read_some(source: Source, solver: Solver | None, values: int, settings: FieldDataSettings) -> dict[str, np.ndarray]:
    """Up to 1,024 stored samples of so many `values` from all over the source. Broken ones are noted there."""
    wanted = min(1024, max(16, _PROBE_VALUES // values))
    in_time = isinstance(source.blocks[0], WindowBlock)  # where even strides could keep meeting the same season
    most = min(64, wanted) if in_time else 8
    most = min(most, max(1, _PROBE_BYTES // max(1, source.blocks[0].size)))
    blocks = source.blocks[:: math.ceil(len(source.blocks) / most)]
    stride = math.ceil(sum(block.rows for block in blocks) / wanted)

    def contents() -> Iterator[tuple[str, Any]]:
        for number, block in enumerate(map(read_block, blocks)):
            if isinstance(block, Broken):
                yield block.name, block
            else:
                rows = selection.shuffled(len(block), "probe", number).tolist() if in_time else range(len(block))
                yield from (block[row][:2] for row in rows[::stride])

    samples = {}
    for name, content in contents():
        if isinstance(content, Broken):
            source.broken.append(content)
        else:
            samples[name] = solver(content) if solver else content.copy()  # a view would keep its block
    if not samples:
        raise _unusable(source, settings)
    return samples


def _unusable(source: Source, settings: FieldDataSettings) -> UserError:
    return UserError(f"None of the samples tried in {settings.source} can be used. {': '.join(source.broken[0][:2])}.")


def fill_values(settings: FieldDataSettings, samples: list[np.ndarray], notes: list[str]) -> list[float]:
    fills = settings.fill_values
    if fills is None:
        fills = [] if settings.is_recorded and settings.scale else survey.undeclared_fills(samples)
    notes += [f"Taking {listing(f'{fill:g}' for fill in fills)} to mean a missing value."] if fills else []
    return fills


def with_mask(
    decoder: FieldDecoder, samples: dict[str, np.ndarray], settings: FieldDataSettings, source: Source
) -> tuple[FieldDecoder, dict[str, np.ndarray]]:
    """Also gives the samples that have no other gaps. A field that is missing whole says nothing of the mask."""
    missing = np.isnan(np.concatenate(list(samples.values())))
    has_values = ~missing.all((2, 3), keepdims=True)
    always, ever = (mask & has_values.any(0) for mask in (missing.all(0), (missing & has_values).any(0)))
    mask = ever if settings.mask == "ever" else always
    if mask.all((1, 2)).any():
        raise UserError(f"Each node of {settings.source} is missing at some time, so data.mask=ever leaves none.")
    decoder = replace(decoder, mask=mask if mask.any() else None)
    faults = {name: decoder.fault(name, sample) for name, sample in samples.items()}
    usable = {name: decoder.masked(sample) for name, sample in samples.items() if not faults[name]}
    source.broken += filter(None, faults.values())
    gappy = int((missing & has_values & ~mask).any((1, 2, 3)).sum())
    if gappy > max(10, len(missing) / 20) or (gappy and not usable):
        raise UserError(
            f"{gappy:,} of {len(missing):,} frames tried in {settings.source} have gaps that others have not. Fill "
            f"them, or set data.mask=ever to leave out the {ever.any(0).sum():,} of {mask[0].size:,} nodes with any."
        )
    if not usable:
        raise _unusable(source, settings)
    for count in sorted(set(mask.sum((1, 2)).tolist()) - {0}):
        names = listing(name for name, own in zip(decoder.names, mask, strict=True) if own.sum() == count)
        source.notes.append(
            f"Masked in {names}, as {settings.mask} missing: {counted(count, 'node')} of {mask[0].size:,}."
        )
    return decoder, usable


def with_units(
    decoder: FieldDecoder,
    settings: FieldDataSettings,
    stored: Statistics,
    published: Statistics | None,
    notes: list[str],
) -> FieldDecoder:
    names, scale, offset = list(decoder.names), settings.scale, settings.offset
    if published and not (scale or offset) and survey.is_stored_normalised(stored, published, "metadata.json"):
        scale, offset = (published.std / STORED_STD).tolist(), published.mean.tolist()
        notes.append("The fields are stored normalised; metadata.json gives their physical units.")
    scale = per_field(scale or [1.0], names, "data.scale")
    offset = per_field(offset or [0.0], names, "data.offset")
    return replace(decoder, scale=tuple(scale), offset=tuple(offset))


def transforms(settings: FieldDataSettings, names: list[str], probe: np.ndarray, notes: list[str]) -> dict[str, Any]:
    """`data.log_fields` and `data.node_fields`. A stated normalisation, such as a saved run's, is left as it is."""
    fields, is_free = list(probe.swapaxes(0, 1)), not settings.field_std
    logged = survey.chosen_fields(
        settings.log_fields, names, "data.log_fields", lambda index: is_free and survey.is_skewed(fields[index])
    )
    for index in map(names.index, logged):
        if not survey.can_be_logged(fields[index]):
            raise UserError(
                f"data.log_fields: {names[index]} goes down to {np.nanmin(fields[index]):g}, and has no logarithm."
            )
        fields[index] = survey.logarithm(fields[index])
    by_node = survey.chosen_fields(
        settings.node_fields, names, "data.node_fields", lambda index: is_free and survey.has_pattern(fields[index])
    )
    notes += [f"Modelling the logarithm of {listing(logged)} (data.log_fields)."] if logged else []
    notes += [f"Normalising {listing(by_node)} node by node (data.node_fields)."] if by_node else []
    return {"log_fields": logged, "node_fields": by_node}
