"""`builtin:darcy` and the like. Sample i of a split is a function of the split and i, solved when it is needed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hfgen.data import splits
from hfgen.data.records import LazyRecords, Record, Source
from hfgen.diffusionpde.data.channels import Channels
from hfgen.diffusionpde.data.settings import FieldDataSettings
from hfgen.diffusionpde.physics.equations import EQUATIONS
from hfgen.diffusionpde.physics.random_fields import Grid
from hfgen.errors import UserError, listing
from hfgen.runtime.randomness import derive_seed

SOURCES = {f"builtin:{name}": name for name in EQUATIONS}
COUNTS = {"train": 50_000, "validation": 1000, "test": 1000}
DEFAULT_SIDE, SIDES = 128, range(4, 513)


@dataclass(frozen=True)
class Seeds:
    """Its records hold only a seed, which leaves the solving to the workers."""

    name: str
    rows: int

    size = 0

    def read(self) -> Sequence[Record]:
        return LazyRecords(self.rows, lambda i: Record(f"{self.name}, row {i}", np.array(derive_seed(self.name, i))))


@dataclass(frozen=True)
class Solver:
    equation: str
    channels: Channels

    def __call__(self, seed: np.ndarray) -> np.ndarray:
        equation = EQUATIONS[self.equation]
        fields = equation.draw(np.random.default_rng(seed.item()), self.channels.grid)
        return fields[[equation.fields.index(channel.variable) for channel in self.channels.chosen.values()]]


def read(settings: FieldDataSettings) -> tuple[Source, Solver]:
    if settings.source not in SOURCES:
        raise UserError(f"data.source={settings.source} names no fields. The built-in ones are {listing(SOURCES)}.")
    name = SOURCES[settings.source]
    grid: Grid = settings.resolution or (DEFAULT_SIDE, DEFAULT_SIDE)
    if not set(grid) <= set(SIDES):
        raise UserError(f"{settings.source} is made at a data.resolution from {SIDES[0]} to {SIDES[-1]}.")
    if settings.equation not in (None, name):
        raise UserError(f"{settings.source} does not obey data.equation={settings.equation}. Leave that key out.")
    split = splits.choose({split: [] for split in COUNTS}, settings.split)
    plain = settings.model_copy(update={"axes": None})
    channels = Channels.choose(dict.fromkeys(EQUATIONS[name].fields, grid), plain, settings.source)
    return Source([Seeds(f"{name}/{split}", COUNTS[split])], split=split), Solver(name, channels)
