"""The problems that a prior over fields is scored on: PosteriorBench's, or held-out fields under random sensors."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from hfgen.config.section import AnyCase, Names, NonNegative, PositiveCount, Section, Text
from hfgen.data import splits
from hfgen.data.dataset import Dataset
from hfgen.data.formats.tables import TableBlock, survey
from hfgen.data.records import Broken, read_block
from hfgen.data.sources import list_source
from hfgen.diffusionpde.data.channels import UnknownField
from hfgen.diffusionpde.data.containers import reading
from hfgen.diffusionpde.data.dataset import open_fields
from hfgen.diffusionpde.data.probing import per_field
from hfgen.diffusionpde.data.settings import FieldDataSettings, Positives
from hfgen.diffusionpde.data.sources import GridColumns, find_files, grid_columns, read_cell
from hfgen.diffusionpde.pipeline import DiffusionPDEPipeline
from hfgen.diffusionpde.posterior.observations import Boxes, Observation
from hfgen.diffusionpde.units import are_same
from hfgen.errors import UserError, listing
from hfgen.runtime.randomness import derive_seed

_COLUMNS = ["a_ref", "u_ref", "posterior_samples_a", "posterior_weights", "metadata"]


class Reference(NamedTuple):
    """A case of PosteriorBench: the true fields, what is observed of them, and a weighted reference posterior."""

    name: str
    unknown: np.ndarray
    """[C, H, W], as is the solution."""
    solution: np.ndarray
    samples: np.ndarray
    """[M, C, H, W] of the unknown."""
    weights: np.ndarray
    sensors: np.ndarray | None
    """[m, 2]: rows and columns."""
    coarse: np.ndarray | None
    """Block means."""


def find_cases(settings: FieldDataSettings) -> list[TableBlock]:
    """The published cases of `data.split`, or else of `validation` and `test`. Empty for a source of plain fields."""
    if str(settings.source).startswith("builtin:"):
        return []
    found = find_files(list_source(settings), settings, cases=True)
    if not found.is_table:
        return []
    default: list[str] = [name for name in ("validation", "test") if name in found.splits and not settings.split]
    files = [file for name in default or [splits.choose(found.splits, settings.split)] for file in found.splits[name]]
    source, surveys = survey(files, grid_columns)
    if not set(_COLUMNS[:3]) <= set(surveys[0].schema.names):
        return []
    if source.broken:  # skipping a file would renumber the cases after it
        name, reason, _ = source.broken[0]
        raise UserError(f"Cannot read {name}: {reason}.")
    columns = GridColumns([name for name in _COLUMNS if name in surveys[0].schema.names])
    return [replace(block, columns=columns) for found_in_file in surveys for block in found_in_file.blocks]


def read_cases(blocks: list[TableBlock]) -> Iterator[Reference]:
    for block in blocks:
        with reading(block.name):
            table = block.table(block.columns.names)
        for row in range(len(table)):
            name = f"{block.file.name}, row {block.first_row + row}"
            with reading(name):
                case = _read_reference(name, table, row)
            yield case


def _read_reference(name: str, table: pa.Table | pa.RecordBatch, row: int) -> Reference:
    arrays = {column: read_cell(table, column, row) for column in _COLUMNS[:4] if column in table.schema.names}
    for column, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(f"{column} holds NaN or infinity")
    unknown, solution = (arrays[column].reshape(-1, *arrays[column].shape[-2:]) for column in _COLUMNS[:2])
    samples = arrays["posterior_samples_a"]
    weights = arrays.get("posterior_weights", np.ones(len(samples)))
    if weights.shape != samples.shape[:1] or weights.min() < 0 or not weights.any():
        raise ValueError("posterior_weights needs a weight of 0 or more for each reference sample")
    metadata: Any = table.column("metadata")[row].as_py() if "metadata" in table.schema.names else None
    metadata = (json.loads(metadata) if isinstance(metadata, str | bytes) else metadata) or {}
    sensors, coarse = (
        np.array(metadata[key]) if metadata.get(key) else None for key in ("sensor_coords", "obs_u_channel0")
    )
    samples = samples.reshape(len(samples), *unknown.shape)
    return Reference(
        name, unknown, solution, samples, weights, None if sensors is None else sensors.reshape(-1, 2), coarse
    )


_WELLS = [0, 50]
"""The columns that a case of PosteriorBench observes when it names no sensors."""


class CaseSettings(Section):
    alternatives = (("sensors", "columns", "block"),)

    cases: PositiveCount = 50
    """Score the first so many cases."""
    observed: Names | None = None
    """The fields that have sensors; by default the last, which makes it an inverse problem."""
    sensors: PositiveCount | None = None
    """Random point sensors in each observed field; by default on 3 % of the nodes, and at least 16."""
    columns: PositiveCount | None = None
    """Observe this many random columns instead."""
    block: PositiveCount | None = None
    """Observe the means of square blocks of this side instead."""
    noise: Positives | None = None
    """The noise in physical units, one or one for each observed field; by default 5 % of the field's spread."""
    sampler: Annotated[Text, AnyCase] = "covariance"
    """covariance, diffusionpde, fundps, daps or gaussian."""
    pde_weight: NonNegative | None = None
    """DiffusionPDE's ζ_pde."""
    temperature: NonNegative | None = None
    """DAPS's η."""


class Case(NamedTuple):
    truth: np.ndarray
    """[C, H, W]"""
    observations: list[Observation]
    reference: Reference | None = None


def open_cases(
    pipeline: DiffusionPDEPipeline, data: FieldDataSettings, settings: CaseSettings, seed: int
) -> tuple[Iterator[Case], Dataset | None]:
    """The cases and, unless they are published ones, the dataset that they are from."""
    config = pipeline.config
    observed = settings.observed or pipeline.fields[-1:]
    if unknown := [name for name in observed if name not in pipeline.fields]:
        raise UserError(f"eval.observed: the model has no field {unknown[0]}. It has {listing(pipeline.fields)}.")
    default = [config.field_std[pipeline.fields.index(name)] / 20 for name in observed]
    noise = dict(zip(observed, per_field(settings.noise or default, observed, "eval.noise"), strict=True))

    def observe(truth: np.ndarray, number: int) -> Case:
        truth = truth if pipeline.mask is None else np.where(pipeline.mask, np.nan, truth)
        fields = dict(zip(pipeline.fields, truth, strict=True))
        sensors = [_random_sensors(fields[name], name, level, settings, seed, number) for name, level in noise.items()]
        return Case(truth, sensors)

    dataset = None
    if blocks := find_cases(data):
        if settings.observed or settings.sensors or settings.columns or settings.block:
            raise UserError("These cases bring their own sensors. Leave eval.observed, sensors, columns and block out.")
        cases = (_published_case(reference, pipeline, noise[observed[0]]) for reference in read_cases(blocks))
    else:
        dataset = _open_test_data(pipeline, data)
        truths = _samples(dataset.validation or dataset)
        cases = (observe(truth, number) for number, truth in enumerate(truths))
    return islice(cases, settings.cases), dataset


def _published_case(reference: Reference, pipeline: DiffusionPDEPipeline, noise: float) -> Case:
    """The first channel of the solution is observed, and no noise is added."""
    (channels, *grid), field = pipeline.sample_shape, pipeline.fields[-1]
    shapes = [list(part.shape) for part in (reference.unknown, reference.solution[:1])]
    if shapes != [[channels - 1, *grid], [1, *grid]]:
        raise UserError(
            f"{reference.name} has an unknown of {shapes[0]} and a solution of {shapes[1]}, but the model's samples "
            f"are {[channels, *grid]}. Train it on the task's own fields, at their resolution."
        )
    solution = reference.solution[0]
    if reference.coarse is not None:
        coarse = np.reshape(reference.coarse, (-1, reference.coarse.shape[-1]))
        observation = Observation.block_means(field, (grid[0] // len(coarse), grid[1] // len(coarse[0])), coarse, noise)
    else:
        rows, cols = (np.arange(grid[0])[:, None], _WELLS) if reference.sensors is None else reference.sensors.T
        boxes = Boxes(field, rows, cols)
        observation = Observation(boxes, _measure(boxes, solution), noise)
    return Case(np.concatenate([reference.unknown, solution[None]]), [observation], reference)


def _random_sensors(
    field: np.ndarray, name: str, noise: float, settings: CaseSettings, seed: int, case: int
) -> Observation:
    random, (height, width) = np.random.default_rng(derive_seed(seed, "sensors", case, name)), field.shape
    mask = np.isnan(field)
    nodes, columns = np.flatnonzero(~mask), np.flatnonzero(~mask.all(0))
    count = settings.sensors or min(len(nodes), max(16, round(0.03 * len(nodes))))
    if count > len(nodes) or (settings.columns or 0) > len(columns) or (settings.block or 0) > min(height, width):
        raise UserError(f"eval.sensors, eval.columns or eval.block asks for more than a {height}×{width} grid has.")
    side = settings.block or 1
    if settings.block:
        rows, cols = side * np.indices((height // side, width // side))
    elif settings.columns:
        rows, cols = np.broadcast_arrays(
            np.arange(height)[:, None], random.choice(columns, settings.columns, replace=False)
        )
    else:
        rows, cols = np.divmod(random.choice(nodes, count, replace=False), width)
    kept = ~np.lib.stride_tricks.sliding_window_view(mask, (side, side))[rows, cols].all((-2, -1))
    boxes = Boxes(name, rows[kept], cols[kept], side, side).on(mask, (False, False))
    values = _measure(boxes, field)
    return Observation(boxes, values + noise * random.standard_normal(len(values)), noise)


def _measure(boxes: Boxes, field: np.ndarray) -> np.ndarray:
    return boxes({boxes.field: torch.tensor(field[None], dtype=torch.float64)})[0].numpy()


def _open_test_data(pipeline: DiffusionPDEPipeline, data: FieldDataSettings) -> Dataset:
    """The test data at the model's resolution. Fields are matched by name if possible, and else by position."""
    (_, *grid), names, model = pipeline.sample_shape, pipeline.frame_fields, pipeline.geometry
    data = data.model_copy(update={"resolution": data.resolution or tuple(grid), "frames": data.frames or model.frames})
    try:
        dataset = open_fields(data.model_copy(update={"fields": data.fields or names}), model)
    except UnknownField:
        dataset = open_fields(data, model)
    own, regrid = dataset.geometry, dataset.info.regrid
    if min(map(abs, regrid.strides)) < 0.99 and own.stored != model.stored:
        raise UserError(
            f"{data.source} is coarser than the model's {grid[0]}×{grid[1]} nodes, and cannot be their truth."
        )
    for index, name in enumerate(names):
        if own.unit(index) and model.unit(index) and not are_same(own.unit(index), model.unit(index)):
            raise UserError(
                f"The model has {name} in {model.unit(index)}, but {data.source} is in {own.unit(index)}. Convert it "
                "with data.scale and data.offset."
            )
    if dataset.info.shape != pipeline.sample_shape:
        raise UserError(
            f"The model has the fields {listing(names)} on {grid[0]}×{grid[1]}, but the data is {dataset.describe()}. "
            "Choose the matching ones with data.fields, and leave data.resolution out."
        )
    return dataset


def _samples(dataset: Dataset) -> Iterator[np.ndarray]:
    """The samples in source order. A broken one is an error, since skipping it would change the test set."""
    for part in dataset.parts:
        block = read_block(dataset.source.blocks[part.block])
        samples = (
            [block]
            if isinstance(block, Broken)
            else (dataset.decoder(block[row]) for row in part.rows(len(block)).tolist())
        )
        for sample in samples:
            if isinstance(sample, Broken):
                raise UserError(f"Cannot score on {sample.name}: {sample.reason}. `hfgen data pack` leaves such out.")
            yield sample
