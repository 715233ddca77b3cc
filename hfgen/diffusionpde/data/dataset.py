"""A dataset of fields, and their units and statistics. Its samples are float32 [C, H, W] in physical units."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hfgen.data import splits
from hfgen.data.dataset import DataInfo, Dataset, whole
from hfgen.data.records import Broken, Record, Source, read_block
from hfgen.data.sources import Listing, list_source
from hfgen.data.storage.files import File
from hfgen.diffusionpde.data.arrays import read_arrays
from hfgen.diffusionpde.data.channels import Channels
from hfgen.diffusionpde.data.settings import FieldDataSettings
from hfgen.diffusionpde.data.sources import BUILTIN_COUNTS, Solver, find_files, generate, read_tables
from hfgen.diffusionpde.physics import EQUATIONS, Grid
from hfgen.errors import UserError, first_line, listing
from hfgen.files import decode_text

_PROBE_VALUES, _PROBE_BYTES = 2**22, 2**28
STORED_STD = 0.5
"""The spread of the published datasets that are normalised on disk."""
TOLERANCE = 1.5
"""The largest `Statistics.distance` at which measured statistics agree with published ones."""


class Statistics(NamedTuple):
    """One number for each field."""

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def of(cls, samples: np.ndarray) -> "Statistics":
        return cls(samples.mean((0, 2, 3), np.float64), samples.std((0, 2, 3), np.float64))

    def distance(self, other: "Statistics") -> float:
        """The error of the mean in standard deviations, plus the error of the standard deviation's logarithm."""
        ratio = np.maximum(other.std / self.std, 1e-9)
        return float(np.mean(np.abs(other.mean - self.mean) / self.std + np.abs(np.log(ratio))))


def published_moments(metadata: File, channels: Channels) -> Statistics | None:
    """What the `stats` of a `metadata.json` say of the chosen channels."""
    try:
        content = json.loads(decode_text(metadata.read(), metadata.name))
        if not isinstance(content, dict) or "stats" not in content:
            return None
        mean, std = np.array([content["stats"]["mean"], content["stats"]["std"]], float).reshape(2, -1)
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(
            f"Cannot read the mean and std under `stats` in {metadata.name}: {first_line(error)}."
        ) from None
    if len(mean) < len(channels.default) or not set(channels.chosen.values()) <= set(channels.default):
        return None
    order = [channels.default.index(channel) for channel in channels.chosen.values()]
    for name, index in zip(channels.chosen, order, strict=True):
        if not (np.isfinite(mean[index]) and 0 < std[index] < np.inf):
            raise UserError(f"{metadata.name} gives the field {name} a std of {std[index]:g} about {mean[index]:g}.")
    return Statistics(mean[order], std[order])


def is_stored_normalised(stored: Statistics, published: Statistics, where: str) -> bool:
    """Decided from the values, since the files do not say."""
    normalised = Statistics(np.zeros_like(stored.mean), np.full_like(stored.std, STORED_STD))
    as_physical, as_normalised = published.distance(stored), normalised.distance(stored)
    if min(as_physical, as_normalised) > TOLERANCE:
        measured, stated = (listing(f"{m:.3g} ± {s:.3g}" for m, s in zip(*x, strict=True)) for x in (stored, published))
        raise UserError(
            f"The fields are {measured}: neither the {stated} that {where} states, nor normalised. Set data.scale=1 "
            "if they are in physical units, or else the data.scale and data.offset that lead there."
        )
    return as_normalised < as_physical


def per_field(values: list[float], names: list[str], key: str) -> list[float]:
    if len(values) not in (1, len(names)):
        raise UserError(f"{key} has {len(values)} numbers. Give one for each of the fields {listing(names)}.")
    return values * (len(names) // len(values))


def two_values(field: np.ndarray) -> tuple[float, float] | None:
    """The values of a field that takes only two, such as the permeability of two materials."""
    low, high = field.min(), field.max()
    return (float(low), float(high)) if low < high and ((field == low) | (field == high)).all() else None


@dataclass(frozen=True)
class FieldInfo(DataInfo):
    fields: tuple[str, ...]
    stored: Grid
    """The grid before striding."""
    levels: tuple[tuple[float, float] | None, ...]
    """For each field that takes only two values, those."""


@dataclass(frozen=True)
class FieldDecoder:
    names: tuple[str, ...]
    shape: tuple[int, int, int]
    solver: Solver | None = None
    scale: tuple[float, ...] = (1.0,)
    offset: tuple[float, ...] = (0.0,)

    def __call__(self, record: Record) -> np.ndarray | Broken:
        if isinstance(record.content, Broken):
            return record.content
        assert isinstance(record.content, np.ndarray)
        stored = self.solver(record.content) if self.solver else record.content
        down, across = (size // side for size, side in zip(stored.shape[1:], self.shape[1:], strict=True))
        with np.errstate(over="ignore", invalid="ignore"):
            fields = self.physical(stored[:, ::down, ::across])
        for name, field in zip(self.names, fields, strict=True):
            if not np.isfinite(field).all():
                return Broken(record.name, f"the field {name} holds {'NaN' if np.isnan(field).any() else 'infinity'}")
        return fields

    def physical(self, stored: np.ndarray) -> np.ndarray:
        return (stored * np.reshape(self.scale, (-1, 1, 1)) + np.reshape(self.offset, (-1, 1, 1))).astype(np.float32)


@dataclass
class FieldDataset(Dataset):
    noun = "samples"

    settings: FieldDataSettings
    decoder: FieldDecoder
    stored: Grid = (0, 0)
    levels: tuple[tuple[float, float] | None, ...] = ()

    @cached_property
    def info(self) -> FieldInfo:
        count = sum(map(len, self.parts))
        return FieldInfo(count, self.decoder.shape, (), self.decoder.names, self.stored, self.levels)

    @property
    def is_costly(self) -> bool:
        return self.decoder.solver is not None or super().is_costly

    def facts(self) -> dict[str, Any]:
        facts = {"mean": self.settings.field_mean, "std": self.settings.field_std, "equation": self.settings.equation}
        return {"fields": list(self.decoder.names)} | {name: fact for name, fact in facts.items() if fact}

    def describe(self) -> str:
        _, height, width = self.info.shape
        held_out = f", {self.validation.info.count:,} more for validation" if self.validation else ""
        return f"{self.info.count:,} samples of the fields {listing(self.info.fields)} on {height}×{width}{held_out}"


class _Split(NamedTuple):
    source: Source
    channels: Channels
    solver: Solver | None = None
    published: Statistics | None = None


def open_fields(settings: FieldDataSettings, for_testing: bool = False) -> FieldDataset:
    """`for_testing` makes `test` or `validation` the default split, and accepts a constant field."""
    listed = None if (settings.source or "builtin:").startswith("builtin:") else list_source(settings)
    if for_testing and not (settings.split or settings.validation):
        known = find_files(listed, settings).splits if listed else BUILTIN_COUNTS
        settings = settings.model_copy(update={"split": next((n for n in ("test", "validation") if n in known), None)})
    source, channels, solver, published = _open_split(listed, settings)
    names = _names(settings, channels)
    decoder = FieldDecoder(tuple(names), (len(names), *_resolution(channels.grid, settings)), solver)
    probe = _probe(source, decoder, channels.grid, str(settings.source))
    decoder = _with_units(decoder, settings, Statistics.of(probe), published, source.notes)
    probe = decoder.physical(probe)
    measured = Statistics.of(probe)
    for name, mean, std in zip(names, *measured, strict=True):
        if std <= 1e-7 * abs(mean) and not (settings.field_std or for_testing):
            raise UserError(f"The field {name} is constant, at {mean:g}. Leave it out of data.fields.")
    statistics = published if published and published.distance(measured) < TOLERANCE else measured

    found: dict[str, Any] = {
        "fields": list(channels.chosen),
        "resolution": decoder.shape[1:],
        "equation": _equation(settings, names, solver),
        "scale": list(decoder.scale),
        "offset": list(decoder.offset),
        "field_mean": per_field(settings.field_mean or statistics.mean.tolist(), names, "data.field_mean"),
        "field_std": per_field(settings.field_std or statistics.std.tolist(), names, "data.field_std"),
    }
    repository = listed.repository if listed else None
    settings = settings.model_copy(update=found | ({"revision": repository.commit} if repository else {}))
    hub_id = repository.id if repository else None
    levels = tuple(two_values(probe[:, index]) for index in range(len(names)))
    dataset = FieldDataset(settings, source, whole(source.blocks), decoder, hub_id, None, channels.grid, levels)

    def open_other(split: str) -> Source:
        other = _open_split(listed, settings.model_copy(update={"split": split}))
        if other.channels.grid != channels.grid:
            raise UserError(f"The split {split} lies on another grid than the training data. Hold out a fraction.")
        return other.source

    return dataset.select(open_other)


def _open_split(listed: Listing | None, settings: FieldDataSettings) -> _Split:
    if listed is None:
        source, solver = generate(settings)
        return _Split(source, solver.channels, solver)
    found = find_files(listed, settings)
    split = splits.choose(found.splits, settings.split)
    files = found.splits[split]
    metadata = found.metadata(files[0])
    read = read_tables if found.is_table else read_arrays
    source, channels = read(files, settings, ["metadata.json"] if metadata else [])
    source.notes += channels.notes
    if len(found.splits) > 1:
        source.split = split
        source.notes.append(f"Using the split {split}, of {listing(found.splits)}.")
    return _Split(source, channels, None, published_moments(metadata, channels) if metadata else None)


def _names(settings: FieldDataSettings, channels: Channels) -> list[str]:
    names = settings.field_names or list(channels.chosen)
    if len(set(names)) != len(channels.chosen) or len(names) != len(channels.chosen):
        raise UserError(f"data.field_names needs a different name for each of {listing(channels.chosen)}.")
    return names


def _resolution(stored: Grid, settings: FieldDataSettings) -> Grid:
    height, width = settings.resolution or stored
    if stored[0] % height or stored[1] % width:
        half = f", such as [{stored[0] // 2},{stored[1] // 2}]" if stored[0] % 2 == stored[1] % 2 == 0 else ""
        raise UserError(
            f"The fields of {settings.source} are {stored[0]}×{stored[1]}, and striding cannot make that "
            f"{height}×{width}. Set data.resolution to their size or to one that divides it{half}."
        )
    return height, width


def _equation(settings: FieldDataSettings, names: list[str], solver: Solver | None) -> str | None:
    if solver and tuple(solver.channels.chosen) == EQUATIONS[solver.equation].fields:
        return solver.equation
    if settings.equation and (solver or len(names) != len(EQUATIONS[settings.equation].fields)):
        needed = listing(EQUATIONS[settings.equation].fields)
        raise UserError(f"data.equation={settings.equation} needs the fields {needed}, not {listing(names)}.")
    return settings.equation


def _with_units(
    decoder: FieldDecoder,
    settings: FieldDataSettings,
    stored: Statistics,
    published: Statistics | None,
    notes: list[str],
) -> FieldDecoder:
    names, scale, offset = list(decoder.names), settings.scale, settings.offset
    if published and not (scale or offset) and is_stored_normalised(stored, published, "metadata.json"):
        scale, offset = (published.std / STORED_STD).tolist(), published.mean.tolist()
        notes.append("The fields are stored normalised; metadata.json gives their physical units.")
    scale = per_field(scale or [1.0], names, "data.scale")
    offset = per_field(offset or [0.0], names, "data.offset")
    return replace(decoder, scale=tuple(scale), offset=tuple(offset))


def _probe(source: Source, decoder: FieldDecoder, grid: Grid, where: str) -> np.ndarray:
    """Up to 1,024 samples from all over the source. Broken ones are added to `source.broken`."""
    wanted = min(1024, max(16, _PROBE_VALUES // (len(decoder.names) * math.prod(grid))))
    most = min(8, max(1, _PROBE_BYTES // max(1, source.blocks[0].size)))
    blocks = source.blocks[:: math.ceil(len(source.blocks) / most)]

    def decoded() -> Iterator[np.ndarray | Broken]:
        for block in map(read_block, blocks):
            if isinstance(block, Broken):
                yield block
            else:
                rows = range(0, len(block), math.ceil(len(block) * len(blocks) / wanted))
                yield from (decoder(block[row]) for row in rows)

    results = list(decoded())
    source.broken += [result for result in results if isinstance(result, Broken)]
    samples = [result for result in results if not isinstance(result, Broken)]
    if not samples:
        raise UserError(f"None of the samples tried in {where} can be used. {': '.join(source.broken[0][:2])}.")
    return np.stack(samples)
