"""PosteriorBench's test cases: the true fields, what is observed of them, and a weighted reference posterior."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hfgen.data import splits
from hfgen.data.formats.tables import TableBlock, survey
from hfgen.data.sources import list_source
from hfgen.diffusionpde.data import tables
from hfgen.diffusionpde.data.containers import reading
from hfgen.diffusionpde.data.finding import find
from hfgen.diffusionpde.data.settings import FieldDataSettings
from hfgen.errors import UserError

_COLUMNS = ["a_ref", "u_ref", "posterior_samples_a", "posterior_weights", "metadata"]


class Reference(NamedTuple):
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
    """Those of `data.split`, or else of `validation` and then `test`. None, where the source holds plain fields."""
    if str(settings.source).startswith("builtin:"):
        return []
    found = find(list_source(settings), settings, cases=True)
    if found.format is not tables:
        return []
    usual: list[str] = [name for name in ("validation", "test") if name in found.splits and not settings.split]
    files = [file for name in usual or [splits.choose(found.splits, settings.split)] for file in found.splits[name]]
    source, surveys = survey(files, tables.grids_of)
    if not set(_COLUMNS[:3]) <= set(surveys[0].schema.names):
        return []
    for name, reason, _ in source.broken:  # the cases after it would get other numbers
        raise UserError(f"Cannot read {name}: {reason}.")
    columns = tables.Grids([name for name in _COLUMNS if name in surveys[0].schema.names])
    return [replace(block, columns=columns) for found_in_file in surveys for block in found_in_file.blocks]


def read_cases(blocks: list[TableBlock]) -> Iterator[Reference]:
    def of(block: TableBlock) -> Iterator[Reference]:
        with reading(block.name):
            table = block.table(block.columns.names)
        for row in range(len(table)):
            with reading(name := f"{block.file.name}, row {block.first_row + row}"):
                case = _case(name, table, row)
            yield case

    return chain.from_iterable(map(of, blocks))


def _case(name: str, table: pa.Table | pa.RecordBatch, row: int) -> Reference:
    arrays = {column: tables.cell(table, column, row) for column in _COLUMNS[:4] if column in table.schema.names}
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
