"""A dataset of fields. Its samples are float32 [C, H, W] in physical units, with NaN at masked nodes."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hfgen.config.settings import DataSettings
from hfgen.data import selection, splits
from hfgen.data.dataset import DataInfo, Dataset, whole
from hfgen.data.records import Source
from hfgen.data.selection import Part
from hfgen.data.sources import Listing, list_source
from hfgen.diffusionpde.data import probing, survey
from hfgen.diffusionpde.data.arrays import read_arrays
from hfgen.diffusionpde.data.channels import Channels, Found
from hfgen.diffusionpde.data.decoder import FieldDecoder
from hfgen.diffusionpde.data.probing import per_field
from hfgen.diffusionpde.data.regrid import Regrid, in_space, two_values
from hfgen.diffusionpde.data.settings import MAX_FIELDS, FieldDataSettings
from hfgen.diffusionpde.data.sources import BUILTIN_COUNTS, Solver, find_files, generate, read_tables
from hfgen.diffusionpde.data.survey import TOLERANCE, Statistics
from hfgen.diffusionpde.data.windows import WindowBlock, split_in_time
from hfgen.diffusionpde.geometry import Axis, Geometry, frame_names
from hfgen.diffusionpde.physics import EQUATIONS, Grid
from hfgen.errors import UserError, listing


@dataclass(frozen=True)
class FieldInfo(DataInfo):
    fields: tuple[str, ...]
    """The channels' names. Under `data.frames`, each frame of a field is a channel."""
    regrid: Regrid
    geometry: Geometry
    levels: tuple[tuple[float, float] | None, ...]
    """For each channel that takes only two values, those."""
    logged: tuple[bool, ...]
    by_node: tuple[bool, ...]
    mask: np.ndarray | None = field(compare=False)
    """[C, H, W]: the nodes that are left out, if any are."""


@dataclass
class FieldDataset(Dataset):
    noun = "samples"

    settings: FieldDataSettings
    decoder: FieldDecoder
    geometry: Geometry = field(kw_only=True)
    levels: tuple[tuple[float, float] | None, ...] = ()

    @cached_property
    def info(self) -> FieldInfo:
        decoder, settings, frames = self.decoder, self.settings, self.decoder.frames
        return FieldInfo(
            sum(map(len, self.parts)),
            decoder.shape,
            (),
            fields=tuple(frame_names(list(decoder.names), frames)),
            regrid=decoder.regrid,
            geometry=self.geometry,
            levels=self.levels * frames,
            logged=tuple(name in (settings.log_fields or ()) for name in decoder.names) * frames,
            by_node=tuple(name in (settings.node_fields or ()) for name in decoder.names) * frames,
            mask=None if decoder.mask is None else np.tile(decoder.mask, (frames, 1, 1)),
        )

    @property
    def is_costly(self) -> bool:
        return self.decoder.solver is not None or super().is_costly

    def _divide(self) -> tuple[list[Part], list[Part], DataSettings]:
        """Frames that are near in time are alike, so of data in time, the last samples are held out."""
        settings, total = self.settings, sum(map(len, self.parts))
        blocks = [block for block in self.source.blocks if isinstance(block, WindowBlock)]
        share = 0 if isinstance(settings.validation, str) else settings.validation or 0
        if not (blocks and share):
            return super()._divide()
        kept, held_out = split_in_time(blocks, max(1, round(share * total)) if share < 1 else int(share))
        if not kept.any():
            raise UserError(f"data.validation={settings.validation} leaves none of the {total} samples to train on.")
        kept[np.flatnonzero(kept)[selection.shuffled(int(kept.sum()), "subset")[settings.subset or total :]]] = False
        parts = selection.where(self.parts, kept), selection.where(self.parts, held_out)
        return *parts, settings.model_copy(update={"select_by": "position"})

    def facts(self) -> dict[str, Any]:
        settings, geometry, mask = self.settings, self.geometry, self.decoder.mask
        facts = {
            "units": any(geometry.units) and list(geometry.units),
            "mean": settings.field_mean,
            "std": settings.field_std,
            "grid": geometry.has_coordinates and geometry.describe(),
            "masked": mask is not None and mask.sum((1, 2)).tolist(),
            "frames": settings.frames,
            "log_fields": settings.log_fields,
            "node_fields": settings.node_fields,
            "equation": settings.equation,
        }
        return {"fields": list(self.decoder.names)} | {name: fact for name, fact in facts.items() if fact}

    def describe(self) -> str:
        _, height, width = self.info.shape
        units = (self.geometry.unit(index) for index in range(len(self.decoder.names)))
        names = (f"{name} ({unit})" if unit else name for name, unit in zip(self.decoder.names, units, strict=True))
        frames = f" in {self.decoder.frames} frames" if self.decoder.frames > 1 else ""
        is_cut = isinstance(self.source.blocks[0], WindowBlock) and not isinstance(self.settings.validation, str)
        last = " later" if is_cut else " more"
        held_out = f", {self.validation.info.count:,}{last} for validation" if self.validation else ""
        return f"{self.info.count:,} samples of the fields {listing(names)}{frames} on {height}×{width}{held_out}"


class _Split(NamedTuple):
    found: Found
    solver: Solver | None = None
    published: Statistics | None = None


def open_fields(settings: FieldDataSettings, model: Geometry | None = None) -> FieldDataset:
    """For testing a `model`, the default split is `test` or `validation`, and the data is brought to its grid."""
    listed = None if (settings.source or "builtin:").startswith("builtin:") else list_source(settings)
    if model and not (settings.split or settings.validation):
        known = find_files(listed, settings).splits if listed else BUILTIN_COUNTS
        settings = settings.model_copy(update={"split": next((n for n in ("test", "validation") if n in known), None)})
    (source, channels, stored, settings), solver, published = _open_split(listed, settings)
    names, notes = _names(settings, channels), source.notes
    equation = _equation(settings, names, solver)
    onto = model if model and Regrid.share_coordinates(stored, model) else None
    if equation and not stored.has_coordinates:
        stored = _on_unit_square(stored, equation, channels.grid)
    crop = in_space(settings.crop) or (model.crop if model and model.stored == channels.grid else ())
    regrid = Regrid.onto(stored, onto) if onto else Regrid.choose(stored, crop, settings.resolution)
    if regrid.grid != channels.grid:
        how = "interpolated" if regrid.interpolates else "taken"
        how += " from a crop of" if crop else " from"
        notes.append("{}×{} nodes are {} the stored {}×{}.".format(*regrid.grid, how, *channels.grid))

    records = probing.read_some(
        source, solver, len(names) * (settings.frames or 1) * math.prod(channels.grid), settings
    )
    fills = probing.fill_values(settings, list(records.values()), notes) if not solver else []
    decoder = FieldDecoder(tuple(names), regrid, settings.frames or 1, solver, tuple(fills))
    decoder, usable = probing.with_mask(
        decoder, {name: decoder.on_grid(x) for name, x in records.items()}, settings, source
    )
    probe = np.concatenate(list(usable.values()))
    decoder = probing.with_units(decoder, settings, Statistics.of(probe), published, notes)
    probe = decoder.physical(probe)
    if equation and not (solver or settings.is_recorded or model):
        as_stored = replace(decoder, regrid=Regrid.choose(stored, (), None))
        some = [as_stored.physical(as_stored.on_grid(records[name])) for name in list(usable)[:16]]
        notes.append(survey.check_equation(equation, np.concatenate(some)))
    measured = Statistics.of(probe)
    for name, mean, std in zip(names, *measured, strict=True):
        if std <= 1e-7 * abs(mean) and not (settings.field_std or model):
            raise UserError(f"The field {name} is constant, at {mean:g}. Leave it out of data.fields.")
    statistics = published if published and published.distance(measured) < TOLERANCE else measured

    found: dict[str, Any] = {
        "fields": list(channels.chosen),
        "resolution": regrid.grid,
        "equation": equation,
        "fill_values": fills,
        "scale": list(decoder.scale) if settings.scale or set(decoder.scale) != {1} else None,
        "offset": list(decoder.offset) if settings.offset or any(decoder.offset) else None,
        "field_mean": per_field(settings.field_mean or statistics.mean.tolist(), names, "data.field_mean"),
        "field_std": per_field(settings.field_std or statistics.std.tolist(), names, "data.field_std"),
    }
    found |= {} if model else probing.transforms(settings, names, probe, notes)
    repository = listed.repository if listed else None
    settings = settings.model_copy(update=found | ({"revision": repository.commit} if repository else {}))
    units = ("",) if settings.scale or settings.offset else stored.units
    geometry = replace(regrid.applied_to(stored), units=units, frames=settings.frames, stored=channels.grid, crop=crop)
    notes += [f"The grid is {geometry.describe()}."] if geometry.has_coordinates and not solver else []
    levels = tuple(two_values(probe[:, index]) for index in range(len(names)))
    hub_id = repository.id if repository else None
    dataset = FieldDataset(settings, source, whole(source.blocks), decoder, hub_id, geometry=geometry, levels=levels)

    def open_other(split: str) -> Source:
        other = _open_split(listed, settings.model_copy(update={"split": split})).found
        has_moved = other.geometry.has_coordinates and other.geometry.axes != stored.axes
        if other.channels.grid != channels.grid or has_moved:
            raise UserError(f"The split {split} lies on another grid than the training data. Hold out a fraction.")
        return other.source

    return dataset.select(open_other)


def _open_split(listed: Listing | None, settings: FieldDataSettings) -> _Split:
    if listed is None:
        source, solver = generate(settings)
        return _Split(Found(source, solver.channels, Geometry.of(solver.channels.grid), settings), solver)
    files = find_files(listed, settings)
    split = splits.choose(files.splits, settings.split)
    metadata = files.metadata(files.splits[split][0])
    read = read_tables if files.is_table else read_arrays
    found = read(files.splits[split], settings, ["metadata.json"] if metadata else [])
    found.source.notes += found.channels.notes
    if len(files.splits) > 1:
        found.source.split = split
        found.source.notes.append(f"Using the split {split}, of {listing(files.splits)}.")
    return _Split(found, None, survey.published_moments(metadata, found.channels) if metadata else None)


def _names(settings: FieldDataSettings, channels: Channels) -> list[str]:
    names = settings.field_names or list(channels.chosen)
    if len(set(names)) != len(channels.chosen) or len(names) != len(channels.chosen):
        raise UserError(f"data.field_names needs a different name for each of {listing(channels.chosen)}.")
    if len(names) * (settings.frames or 1) > MAX_FIELDS:
        raise UserError(f"{len(names)} fields in {settings.frames} frames are over {MAX_FIELDS} channels. Take fewer.")
    return names


def _equation(settings: FieldDataSettings, names: list[str], solver: Solver | None) -> str | None:
    if solver and tuple(solver.channels.chosen) == EQUATIONS[solver.equation].fields:
        return solver.equation
    names, is_single = frame_names(names, settings.frames), (settings.frames or 1) == 1
    if settings.equation and (solver or not is_single or len(names) != len(EQUATIONS[settings.equation].fields)):
        needed = listing(EQUATIONS[settings.equation].fields)
        raise UserError(f"data.equation={settings.equation} needs the fields {needed}, not {listing(names)}.")
    return settings.equation


def _on_unit_square(stored: Geometry, name: str, grid: Grid) -> Geometry:
    equation = EQUATIONS[name]
    rows, cols = (
        Axis(axis, tuple((step * np.arange(size)).tolist()), period=1.0 if wraps else None)
        for axis, step, size, wraps in zip(equation.axes, equation.spacing(grid), grid, equation.periodic, strict=True)
    )
    return replace(stored, rows=rows, cols=cols)
