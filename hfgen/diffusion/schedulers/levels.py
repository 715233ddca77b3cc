"""The noise levels that a sampler visits, and the curves along which it moves between them (EDM, table 1)."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

DEFAULT_RANGES = {
    "edm": (0.002, 80.0),
    "vp": (math.sqrt(math.expm1(19.9e-6 / 2 + 0.1e-3)), math.sqrt(math.expm1(19.9 / 2 + 0.1))),
    "ve": (0.02, 100.0),
    "iddpm": (0.002, 81.0),
}
_VP_END = 1e-3
"""The `vp` time at the lowest noise level."""


class Schedule(NamedTuple):
    """σ(t), its derivative and its inverse."""

    sigma: Callable[[float], float]
    rate: Callable[[float], float]
    time: Callable[[float], float]


def schedule(name: str, sigma_min: float, sigma_max: float) -> Schedule:
    if name == "linear":
        return Schedule(lambda t: t, lambda t: 1.0, lambda sigma: sigma)
    if name == "ve":
        return Schedule(math.sqrt, lambda t: 0.5 / math.sqrt(t), lambda sigma: sigma**2)
    # `vp`, with its two rates fitted so that t from 0.001 to 1 spans the range.
    low, high = math.log1p(sigma_min**2), math.log1p(sigma_max**2)
    beta_d = 2 * (low / _VP_END - high) / (_VP_END - 1)
    beta_min = high - beta_d / 2

    def sigma(t: float) -> float:
        return math.sqrt(max(0.0, math.expm1(beta_d * t**2 / 2 + beta_min * t)))

    return Schedule(
        sigma,
        lambda t: (beta_min + beta_d * t) * (sigma(t) + 1 / sigma(t)) / 2,
        lambda level: level and (math.sqrt(beta_min**2 + 2 * beta_d * math.log1p(level**2)) - beta_min) / beta_d,
    )


def noise_levels(name: str, steps: int, sigma_min: float, sigma_max: float, rho: float = 7.0) -> list[float]:
    """`steps` levels from `sigma_max` to `sigma_min`, and a final 0."""
    ramp = [index / max(1, steps - 1) for index in range(steps)]
    if name == "edm":  # equation 5
        levels = [(sigma_max ** (1 / rho) * (1 - r) + sigma_min ** (1 / rho) * r) ** rho for r in ramp]
    elif name == "ve":
        levels = [sigma_max * (sigma_min / sigma_max) ** r for r in ramp]
    elif name == "vp":
        levels = [schedule("vp", sigma_min, sigma_max).sigma(1 + r * (_VP_END - 1)) for r in ramp]
    else:
        inside = [level for level in iddpm_levels().tolist() if sigma_min <= level <= sigma_max]
        levels = [inside[round(r * (len(inside) - 1))] for r in ramp]
    return [*levels, 0.0]


@cache
def iddpm_levels(timesteps: int = 1000, floor: float = 0.001, offset: float = 0.008) -> Tensor:
    """u_0 … u_M: the noise levels of iDDPM's cosine schedule, falling to 0."""
    signal = [math.sin(math.pi * j / (2 * timesteps * (1 + offset))) ** 2 for j in range(timesteps + 1)]
    levels = [0.0]
    for j in range(timesteps, 0, -1):
        levels.append(math.sqrt((levels[-1] ** 2 + 1) / max(signal[j - 1] / signal[j], floor) - 1))
    return torch.tensor(levels[::-1], dtype=torch.float32, device="cpu")
