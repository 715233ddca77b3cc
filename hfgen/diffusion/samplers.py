"""The samplers: EDM's algorithms 1 to 3, a multistep one, and the noise levels that they visit (EDM's table 1).

They solve dx/dσ = (x − D(x; σ)) / σ from the first noise level to the last. That is EDM's probability flow and, with
t for σ, also a flow's velocity. A sampler is a generator: where its algorithm calls the denoiser, it yields (x, σ) and
is sent (x, dx/dσ). `sample` runs one with a denoiser, and a scheduler runs one a call at a time, for a caller who
may change x in between.
"""

import math
from collections.abc import Callable, Generator, Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from hfgen.diffusion.preconditioning import iddpm_levels

Sampler = Generator[tuple[Tensor, float], tuple[Tensor, Tensor], Tensor]
Solver = Callable[[Tensor, Sequence[float]], Sampler]

DEFAULT_RANGES = {
    "edm": (0.002, 80.0),
    "vp": (math.sqrt(math.expm1(19.9e-6 / 2 + 0.1e-3)), math.sqrt(math.expm1(19.9 / 2 + 0.1))),
    "ve": (0.02, 100.0),
    "iddpm": (0.002, 81.0),
}
_VP_END = 1e-3
"""The `vp` time at the lowest noise level."""
ADAMS_BASHFORTH = ((1.0,), (3 / 2, -1 / 2), (23 / 12, -16 / 12, 5 / 12), (55 / 24, -59 / 24, 37 / 24, -9 / 24))
"""The weights of one to four slopes, the newest first."""
STABLE_ORDERS = ((1.0, 4), (4.0, 2), (math.inf, 1))
"""Up to each guidance scale, the most slopes to combine. Guidance makes the equation stiff, and more then oscillate."""


def euler(x: Tensor, sigmas: Sequence[float]) -> Sampler:
    for sigma, sigma_next in pairwise(sigmas):
        x, d = yield x, sigma
        x = x + (sigma_next - sigma) * d
    return x


def heun(x: Tensor, sigmas: Sequence[float], alpha: float = 1.0) -> Sampler:
    """Algorithm 1. With an `alpha` below 1, algorithm 3: the second slope is taken at that fraction of the step."""
    for sigma, sigma_next in pairwise(sigmas):
        h = sigma_next - sigma
        x, d = yield x, sigma
        if sigma_next > 0:  # there is no slope at 0, so the last step is Euler's
            _, d_prime = yield x + alpha * h * d, (1 - alpha) * sigma + alpha * sigma_next
            d = d.lerp(d_prime, 1 / (2 * alpha))
        x = x + h * d
    return x


def multistep(x: Tensor, sigmas: Sequence[float], edges: Sequence[float] = (), order: int = 4) -> Sampler:
    """iPNDM (Zhang and Chen, arXiv 2204.13902). It keeps the weights of even steps on uneven ones, which scores better.

    The denoiser jumps at `edges`, as where guidance begins or ends, so the slopes from above one are dropped.
    """
    slopes: list[Tensor] = []
    for sigma, sigma_next in pairwise(sigmas):
        x, d = yield x, sigma
        slopes = [d, *slopes][:order]
        x = x + (sigma_next - sigma) * sum(c * d for c, d in zip(ADAMS_BASHFORTH[len(slopes) - 1], slopes, strict=True))
        if any(sigma_next <= edge < sigma for edge in edges):
            slopes = []
    return x


def stable_order(guidance_scale: float, has_mask: bool) -> int:
    """For `multistep`. The pull towards the known part of an image is like mild guidance."""
    order = next(order for limit, order in STABLE_ORDERS if not guidance_scale > limit)
    return min(order, 2) if has_mask else order


def stochastic(
    solver: Solver,
    x: Tensor,
    sigmas: Sequence[float],
    sigma_hats: Sequence[float],
    noise: Callable[[Tensor], Tensor],
    s_noise: float,
) -> Sampler:
    """Algorithm 2: fresh noise raises each step's level from σ to σ̂. The given x already has that of the first."""
    starts = [step for step, sigma_hat in enumerate(sigma_hats) if step == 0 or sigma_hat > sigmas[step]]
    for start, end in pairwise([*starts, len(sigma_hats)]):  # the solver starts anew after each addition of noise
        if start > 0:
            x = x + s_noise * math.sqrt(sigma_hats[start] ** 2 - sigmas[start] ** 2) * noise(x)
        x = yield from solver(x, [sigma_hats[start], *sigmas[start + 1 : end + 1]])
    return x


def rescheduled(solver: Solver, curve: "Schedule", scaled: bool, x: Tensor, sigmas: Sequence[float]) -> Sampler:
    """Equation 4: solve for s·x over a time t, where σ = σ(t), and s is 1 or, if `scaled`, 1/√(1 + σ²)."""

    def s(sigma: float) -> float:
        return 1 / math.hypot(1, sigma) if scaled else 1.0

    inner = solver(s(sigmas[0]) * x, [curve.time(sigma) for sigma in sigmas])
    scaled_x, t = advance(inner)
    while t is not None:
        sigma = curve.sigma(t)
        x, d = yield scaled_x / s(sigma), sigma
        slope = curve.rate(t) * s(sigma) * d  # d(s·x)/dt = σ′·(s·dx/dσ + x·ds/dσ)
        if scaled:
            slope = slope - curve.rate(t) * sigma * s(sigma) ** 3 * x
        scaled_x, t = advance(inner, (s(sigma) * x, slope))
    return scaled_x / s(sigmas[-1])


def sample(denoiser: Callable[[Tensor, float], Tensor], sampler: Sampler) -> Tensor:
    """Run a sampler to its end, as in `sample(denoiser, heun(x, sigmas))`."""
    x, sigma = advance(sampler)
    while sigma is not None:
        x, sigma = advance(sampler, (x, (x - denoiser(x, sigma)) / sigma))
    return x


def advance(sampler: Sampler, answer: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, float | None]:
    """The x and σ at which the sampler next needs a slope or, at its end, its result and None."""
    try:
        return next(sampler) if answer is None else sampler.send(answer)
    except StopIteration as end:
        return end.value, None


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
