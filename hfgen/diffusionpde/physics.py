"""The equations that hfgen knows: the random inputs, solvers, residuals and symmetries of each.

Poisson, Helmholtz and Darcy are on the unit square, with nodes on its edges and u = 0 there. Their solvers and
residuals share one five-point stencil, so a residual vanishes on its solver's output. Those residuals take [..., H, W]
and give the interior nodes. Burgers and Navier–Stokes are periodic on unit sides, and run from t = 0 to t = 1.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy import fft, linalg
from torch import Tensor

Grid = tuple[int, int]


# Gaussian random fields


def cosine_amplitudes(grid: Grid, alpha: float = 2, tau: float = 3) -> np.ndarray:
    """The spread of each DCT-II coefficient of GRF(α, τ): √(HW)·τ^(α−1)·(π²|k|² + τ²)^(−α/2), 0 at k = 0."""
    squares = np.add.outer(np.arange(grid[0]) ** 2, np.arange(grid[1]) ** 2)
    amplitudes = np.sqrt(grid[0] * grid[1]) * tau ** (alpha - 1) * (np.pi**2 * squares + tau**2) ** (-alpha / 2)
    amplitudes[0, 0] = 0
    return amplitudes


def cosine_field(random: np.random.Generator, grid: Grid, alpha: float = 2, tau: float = 3) -> np.ndarray:
    """One draw of GRF(α, τ), which has no flux through the edges."""
    return fft.idctn(cosine_amplitudes(grid, alpha, tau) * random.standard_normal(grid), norm="ortho")


def periodic_line(random: np.random.Generator, size: int, modes: int = 64) -> np.ndarray:
    """Σ_k √2·49·(4π²k² + 49)^(−5/4)·(ξ_k·cos 2πkx + ξ′_k·sin 2πkx), over k from 1 to `modes`."""
    k = np.arange(1, modes + 1)
    cosines, sines = np.sqrt(2) * 49 * (4 * np.pi**2 * k**2 + 49) ** -1.25 * random.standard_normal((2, modes))
    phases = 2 * np.pi * np.outer(k, np.arange(size) / size)
    return cosines @ np.cos(phases) + sines @ np.sin(phases)


def periodic_field(random: np.random.Generator, grid: Grid) -> np.ndarray:
    """Re Σ_k √2·7^(3/2)·(4π²|k|² + 49)^(−5/4)·(ξ_k + iξ′_k)·exp(2πi·k·x), over k ≠ 0."""
    squares = np.add.outer(*(fft.fftfreq(side, 1 / side) ** 2 for side in grid))
    amplitudes = np.sqrt(2) * 7**1.5 * (4 * np.pi**2 * squares + 49) ** -1.25 * (squares > 0)
    real, imaginary = random.standard_normal((2, *grid))
    return fft.ifft2(amplitudes * (real + 1j * imaginary), norm="forward").real


# Poisson, Helmholtz and Darcy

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


# Burgers and Navier–Stokes

BURGERS_VISCOSITY = 0.01
FLOW_VISCOSITY = 1e-3

_COURANT = 1.0
"""Speed × largest wave number × time step. RK4 is stable up to 2.8."""


def solve_burgers(start: np.ndarray, frames: int, viscosity: float = BURGERS_VISCOSITY) -> np.ndarray:
    """u_t + (u²/2)_x = ν·u_xx as [frames, X]. The first frame is `start`, and the last is at t = 1."""
    size = len(start)
    k = 2 * np.pi * fft.rfftfreq(size, 1 / size)
    kept = k < 2 * np.pi * size / 3  # the 2/3 rule against aliasing

    def advection(spectrum: np.ndarray) -> np.ndarray:
        return -0.5j * k * kept * fft.rfft(fft.irfft(spectrum, size) ** 2)

    between = math.ceil(max(1, np.abs(start).max()) * k[kept].max() / _COURANT / (frames - 1))
    states = _integrate(fft.rfft(start), viscosity * k**2, advection, between * (frames - 1))
    return fft.irfft(np.array(list(states)[::between]), size)


def burgers_residual(u: Tensor, spacing: Spacing, viscosity: float = BURGERS_VISCOSITY) -> Tensor:
    """u_t + (u²/2)_x − ν·u_xx halfway between the frames of [..., T, X]. It is of second order, so never quite 0."""
    step, width = spacing
    ahead, behind = u.roll(-1, -1), u.roll(1, -1)
    tendency = (ahead**2 - behind**2) / (4 * width) - viscosity * (ahead - 2 * u + behind) / width**2
    return u.diff(dim=-2) / step + (tendency[..., 1:, :] + tendency[..., :-1, :]) / 2


def solve_navier_stokes(
    start: np.ndarray, forcing: np.ndarray | None = None, viscosity: float = FLOW_VISCOSITY
) -> np.ndarray:
    """w_t + v·∇w = ν·Δw + forcing at t = 1, with −Δψ = w and v = (ψ_y, −ψ_x). x runs along the first axis.

    The default forcing is 0.1·(sin 2π(x + y) + cos 2π(x + y)).
    """
    grid = height, width = start.shape
    if forcing is None:
        phase = 2 * np.pi * np.add.outer(np.arange(height) / height, np.arange(width) / width)
        forcing = 0.1 * (np.sin(phase) + np.cos(phase))
    kx, ky = 2 * np.pi * fft.fftfreq(height, 1 / height)[:, None], 2 * np.pi * fft.rfftfreq(width, 1 / width)
    squares, force = kx**2 + ky**2, fft.rfft2(forcing)
    kept = (np.abs(kx) < 2 * np.pi * height / 3) & (ky < 2 * np.pi * width / 3)
    stream = np.divide(1, squares, out=np.zeros_like(squares), where=squares > 0)
    derivatives = 1j * kept * np.array(np.broadcast_arrays(ky * stream, -kx * stream, kx, ky))

    def advection(spectrum: np.ndarray) -> np.ndarray:
        vx, vy, wx, wy = fft.irfft2(derivatives * spectrum, grid)
        return force - kept * fft.rfft2(vx * wx + vy * wy)

    first = fft.rfft2(start)
    speed = sum(np.abs(fft.irfft2(derivatives[:2] * part, grid)).sum(0).max() for part in (first, force))
    steps = max(16, math.ceil(speed * 2 * np.pi * max(grid) / 3 / _COURANT))
    *_, last = _integrate(first, viscosity * squares, advection, steps)
    return fft.irfft2(last, grid)


def _integrate(
    state: np.ndarray, damping: np.ndarray, rate: Callable[[np.ndarray], np.ndarray], steps: int
) -> Iterator[np.ndarray]:
    """s′ = −damping·s + rate(s) from t = 0 to 1: RK4 under an integrating factor, which takes the damping exactly."""
    dt = 1 / steps
    half = np.exp(-damping * dt / 2)
    yield state
    for _ in range(steps):
        a = rate(state)
        b = rate(half * (state + dt / 2 * a))
        c = rate(half * state + dt / 2 * b)
        d = rate(half * (half * state + dt * c))
        state = half * (half * (state + dt / 6 * a) + dt / 3 * (b + c)) + dt / 6 * d
        yield state


# Symmetries

Symmetry = Callable[[Tensor, Tensor], Tensor]
"""A map from solutions to solutions. It takes fields [N, C, H, W] and a number in (0, 1) for each sample."""


def _half_the_time(change: Callable[[Tensor], Tensor]) -> Symmetry:
    return lambda x, draw: torch.where(draw[:, None, None, None] < 0.5, change(x), x)


def _rolled(x: Tensor, draw: Tensor, dim: int, direction: int = 1) -> Tensor:
    size = x.shape[dim]
    index = (torch.arange(size, device=x.device) + direction * (draw[:, None] * size).long()) % size
    return x.gather(dim, (index[:, None, :, None] if dim == 2 else index[:, None, None, :]).expand_as(x))


SYMMETRIES: dict[str, Symmetry] = {
    "flip_rows": _half_the_time(lambda x: x.flip(2)),
    "flip_columns": _half_the_time(lambda x: x.flip(3)),
    "transpose": _half_the_time(lambda x: x.transpose(2, 3)),
    "negate": _half_the_time(lambda x: -x),
    "reflect": _half_the_time(lambda x: -x.flip(3)),
    "roll_rows": lambda x, draw: _rolled(x, draw, 2),
    "roll_columns": lambda x, draw: _rolled(x, draw, 3),
    "roll_diagonal": lambda x, draw: _rolled(_rolled(x, draw, 2), draw, 3, -1),
}

NEED_A_SQUARE = ("transpose", "roll_diagonal")


# The table of equations

_SQUARE_SYMMETRIES = ("flip_rows", "flip_columns", "transpose")
_BURGERS_POINTS = 384
"""Burgers' fronts need this many points, so coarser data is solved on a finer grid."""


@dataclass(frozen=True)
class Equation:
    fields: tuple[str, ...]
    """Unknowns first, the solution last."""
    draw: Callable[[np.random.Generator, Grid], np.ndarray]
    """One sample, [fields, H, W]."""
    residual: Callable[..., Tensor] | None
    """A function of each field and the spacing."""
    symmetries: tuple[str, ...]
    periodic: tuple[bool, bool] = (False, False)
    """Along rows and along columns. An axis that is not periodic has a node at each end."""
    axes: tuple[str, str] = ("y", "x")

    def spacing(self, stored: Grid, strides: Sequence[float] = (1, 1)) -> Spacing:
        """Between nodes that lie `strides` of the `stored` ones apart."""
        sides = zip(stored, strides, self.periodic, strict=True)
        rows, columns = (stride / (whole if wraps else whole - 1) for whole, stride, wraps in sides)
        return rows, columns

    def symmetries_on(self, stored: Grid, rows: Sequence[float], cols: Sequence[float]) -> tuple[str, ...]:
        """On those of the stored nodes. Striding drops the far edge, and with it the flip along that axis."""
        lost = set() if stored[0] == stored[1] and list(rows) == list(cols) else set(NEED_A_SQUARE)
        for flip, size, nodes, wraps in zip(_SQUARE_SYMMETRIES, stored, (rows, cols), self.periodic, strict=False):
            if not math.isclose(nodes[0] + nodes[-1], size - 1):
                lost.add(flip)
            if wraps and not math.isclose(len(nodes) * (nodes[1] - nodes[0]), size):
                return ()
        return tuple(name for name in self.symmetries if name not in lost)


def _darcy(random: np.random.Generator, grid: Grid) -> np.ndarray:
    a = np.where(cosine_field(random, grid) >= 0, 12.0, 3.0)
    return np.stack([a, solve_darcy(a)])


def _poisson(random: np.random.Generator, grid: Grid) -> np.ndarray:
    f = cosine_field(random, grid)
    return np.stack([f, solve_helmholtz(f, k=0)])


def _helmholtz(random: np.random.Generator, grid: Grid) -> np.ndarray:
    f = np.pad(cosine_field(random, grid)[1:-1, 1:-1], 1)
    return np.stack([f, solve_helmholtz(f)])


def _burgers(random: np.random.Generator, grid: Grid) -> np.ndarray:
    stride = math.ceil(_BURGERS_POINTS / grid[1])
    return solve_burgers(periodic_line(random, stride * grid[1]), grid[0])[None, :, ::stride]


def _navier_stokes(random: np.random.Generator, grid: Grid) -> np.ndarray:
    start = periodic_field(random, grid)
    return np.stack([start, solve_navier_stokes(start)])


EQUATIONS = {
    "darcy": Equation(("a", "u"), _darcy, darcy_residual, _SQUARE_SYMMETRIES),
    "poisson": Equation(("f", "u"), _poisson, partial(helmholtz_residual, k=0), (*_SQUARE_SYMMETRIES, "negate")),
    "helmholtz": Equation(("f", "u"), _helmholtz, helmholtz_residual, (*_SQUARE_SYMMETRIES, "negate")),
    "burgers": Equation(("u",), _burgers, burgers_residual, ("reflect", "roll_columns"), (False, True), ("t", "x")),
    # Two frames that lie far apart in time obey no local equation.
    "navier-stokes": Equation(("w0", "w1"), _navier_stokes, None, ("roll_diagonal",), (True, True), ("x", "y")),
}
