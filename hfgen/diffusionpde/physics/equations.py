"""The equations that hfgen knows: how their data is drawn, their residuals and their symmetries."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from hfgen.diffusionpde.physics import elliptic, flows
from hfgen.diffusionpde.physics.random_fields import Grid, cosine_field, periodic_field, periodic_line
from hfgen.diffusionpde.physics.symmetries import NEED_A_SQUARE

_OF_THE_SQUARE = ("flip_rows", "flip_columns", "transpose")
_RESOLVED = 384
"""Burgers' fronts need this many points, so coarser data is solved on a finer grid."""


@dataclass(frozen=True)
class Equation:
    fields: tuple[str, ...]
    """Unknowns first, the solution last."""
    draw: Callable[[np.random.Generator, Grid], np.ndarray]
    """One sample, [fields, H, W]."""
    residual: Callable[..., Tensor] | None
    """Of each field and the spacing."""
    symmetries: tuple[str, ...]
    periodic: tuple[bool, bool] = (False, False)
    """Along rows and along columns. An axis that is not periodic has a node at each end."""

    def spacing(self, stored: Grid, grid: Grid) -> elliptic.Spacing:
        """Between the nodes of `grid`, which takes every so-many of the `stored` ones."""
        rows, columns = (
            whole // side / (whole if wraps else whole - 1)
            for whole, side, wraps in zip(stored, grid, self.periodic, strict=True)
        )
        return rows, columns

    def symmetries_on(self, stored: Grid, grid: Grid) -> tuple[str, ...]:
        """Striding drops the far edge, and with it the flip along that axis."""
        lost = {name for name, *sides in zip(_OF_THE_SQUARE, stored, grid, strict=False) if sides[0] != sides[1]}
        if stored[0] != stored[1] or grid[0] != grid[1]:
            lost.update(NEED_A_SQUARE)
        return tuple(name for name in self.symmetries if name not in lost)


def _darcy(random: np.random.Generator, grid: Grid) -> np.ndarray:
    a = np.where(cosine_field(random, grid) >= 0, 12.0, 3.0)
    return np.stack([a, elliptic.solve_darcy(a)])


def _poisson(random: np.random.Generator, grid: Grid) -> np.ndarray:
    f = cosine_field(random, grid)
    return np.stack([f, elliptic.solve_helmholtz(f, k=0)])


def _helmholtz(random: np.random.Generator, grid: Grid) -> np.ndarray:
    f = np.pad(cosine_field(random, grid)[1:-1, 1:-1], 1)
    return np.stack([f, elliptic.solve_helmholtz(f)])


def _burgers(random: np.random.Generator, grid: Grid) -> np.ndarray:
    stride = math.ceil(_RESOLVED / grid[1])
    return flows.solve_burgers(periodic_line(random, stride * grid[1]), grid[0])[None, :, ::stride]


def _navier_stokes(random: np.random.Generator, grid: Grid) -> np.ndarray:
    start = periodic_field(random, grid)
    return np.stack([start, flows.solve_navier_stokes(start)])


EQUATIONS = {
    "darcy": Equation(("a", "u"), _darcy, elliptic.darcy_residual, _OF_THE_SQUARE),
    "poisson": Equation(("f", "u"), _poisson, partial(elliptic.helmholtz_residual, k=0), (*_OF_THE_SQUARE, "negate")),
    "helmholtz": Equation(("f", "u"), _helmholtz, elliptic.helmholtz_residual, (*_OF_THE_SQUARE, "negate")),
    "burgers": Equation(("u",), _burgers, flows.burgers_residual, ("reflect", "roll_columns"), (False, True)),
    # Two frames that lie far apart in time obey no local equation.
    "navier-stokes": Equation(("w0", "w1"), _navier_stokes, None, ("roll_diagonal",), (True, True)),
}
