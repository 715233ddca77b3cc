"""The Gaussian random fields that the equations' inputs are drawn from."""

import numpy as np
from scipy import fft

Grid = tuple[int, int]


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
