"""Poisson, Helmholtz and Darcy on the unit square, with u = 0 on its edges.

The grid's nodes include the edges. Solvers and residuals share one five-point stencil, so a residual vanishes on its
solver's output. Residuals take [..., H, W] and give the interior nodes.
"""

import numpy as np
from scipy import fft, linalg
from torch import Tensor

Spacing = tuple[float, float]
"""The distance between rows, and that between columns."""


def solve_helmholtz(f: np.ndarray, k: float = 1) -> np.ndarray:
    """Δu + k²u = f, exactly, by a sine transform. With k = 0 it is Poisson's equation."""
    rows, columns = (-((2 * (n - 1) * np.sin(np.pi * np.arange(1, n - 1) / (2 * n - 2))) ** 2) for n in f.shape)
    return np.pad(fft.idstn(fft.dstn(f[1:-1, 1:-1], type=1) / (np.add.outer(rows, columns) + k**2), type=1), 1)


def solve_darcy(a: np.ndarray, source: np.ndarray | float = 1) -> np.ndarray:
    """−∇·(a∇u) = source, by a banded Cholesky factorisation. `a` must be positive."""
    height, width = a.shape
    down = (a[1:, 1:-1] + a[:-1, 1:-1]) / 2 * (height - 1) ** 2
    across = (a[1:-1, 1:] + a[1:-1, :-1]) / 2 * (width - 1) ** 2
    bands = np.zeros((width - 1, height - 2, width - 2))
    bands[0] = down[1:] + down[:-1] + across[:, 1:] + across[:, :-1]
    bands[1, :, :-1] -= across[:, 1:-1]
    bands[-1, :-1] -= down[1:-1]
    inside = np.broadcast_to(source, a.shape)[1:-1, 1:-1].astype(float)
    return np.pad(
        linalg.solveh_banded(bands.reshape(width - 1, -1), inside.ravel(), lower=True).reshape(inside.shape), 1
    )


def helmholtz_residual(f: Tensor, u: Tensor, spacing: Spacing, k: float = 1) -> Tensor:
    """Δu + k²u − f."""
    return _divergence(u.diff(dim=-2), u.diff(dim=-1), spacing) + (k**2 * u - f)[..., 1:-1, 1:-1]


def darcy_residual(a: Tensor, u: Tensor, spacing: Spacing) -> Tensor:
    """∇·(a∇u) + 1, in flux form: between two nodes, a is their mean."""
    down = (a[..., 1:, :] + a[..., :-1, :]) / 2 * u.diff(dim=-2)
    across = (a[..., 1:] + a[..., :-1]) / 2 * u.diff(dim=-1)
    return _divergence(down, across, spacing) + 1


def _divergence(down: Tensor, across: Tensor, spacing: Spacing) -> Tensor:
    return down.diff(dim=-2)[..., 1:-1] / spacing[0] ** 2 + across.diff(dim=-1)[..., 1:-1, :] / spacing[1] ** 2
