"""From a stored record to a sample: fill values, the model's grid, physical units and the mask."""

from dataclasses import dataclass

import numpy as np

from hfgen.data.records import Broken, Record
from hfgen.diffusionpde.data.regrid import Regrid
from hfgen.diffusionpde.data.sources import Solver


@dataclass(frozen=True, eq=False)
class FieldDecoder:
    names: tuple[str, ...]
    """The fields of one frame."""
    regrid: Regrid
    frames: int = 1
    solver: Solver | None = None
    fills: tuple[float, ...] = ()
    scale: tuple[float, ...] = (1.0,)
    offset: tuple[float, ...] = (0.0,)
    mask: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.frames * len(self.names), *self.regrid.grid

    def __call__(self, record: Record) -> np.ndarray | Broken:
        if isinstance(record.content, Broken):
            return record.content
        assert isinstance(record.content, np.ndarray)
        fields = self.physical(self.on_grid(self.solver(record.content) if self.solver else record.content))
        return self.fault(record.name, fields) or self.masked(fields).reshape(self.shape)

    def on_grid(self, stored: np.ndarray) -> np.ndarray:
        """[frames, C, H, W], with NaN for fill values."""
        for fill in self.fills:
            stored = np.where(np.isclose(stored, np.float64(fill), rtol=1e-6, atol=0), np.nan, stored)
        return self.regrid(stored).reshape(self.frames, len(self.names), *self.regrid.grid)

    def physical(self, stored: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return (stored * np.reshape(self.scale, (-1, 1, 1)) + np.reshape(self.offset, (-1, 1, 1))).astype(
                np.float32
            )

    def masked(self, fields: np.ndarray) -> np.ndarray:
        return fields if self.mask is None else np.where(self.mask, np.nan, fields)

    def fault(self, name: str, fields: np.ndarray) -> Broken | None:
        is_bad = ~np.isfinite(fields) if self.mask is None else ~np.isfinite(fields) & ~self.mask
        for index in np.flatnonzero(is_bad.any((0, 2, 3))):
            what = "NaN or a fill value" if np.isnan(fields[:, index][is_bad[:, index]]).any() else "infinity"
            return Broken(name, f"the field {self.names[index]} holds {what}")
        return None
