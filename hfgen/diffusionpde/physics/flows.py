"""Burgers' equation and Navier–Stokes in vorticity form: periodic on unit sides, from t = 0 to t = 1."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from scipy import fft
from torch import Tensor

from hfgen.diffusionpde.physics.elliptic import Spacing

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
