"""The published samplers, as baselines. Each has a weight or a temperature that must be tuned for each problem."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from hfgen.diffusion.samplers import heun, noise_levels, sample
from hfgen.diffusionpde.covariance import precise
from hfgen.diffusionpde.posterior.problem import Problem
from hfgen.errors import UserError, listing

_LATE = 0.8
"""After this share of its steps, DiffusionPDE weighs the observations a tenth as much, and adds the equation."""
_DAPS_RANGE, _DAPS_INNER_STEPS, _DAPS_INNER_END = (0.01, 10.0), 5, 0.001
_GAUSS_NEWTON_STEPS, _STEP_LENGTHS = 4, (0, 0.04, 0.2, 0.5, 1)


def diffusionpde(
    problem: Problem,
    levels: list[float],
    weight: float | Mapping[str, float] | None,
    pde_loss: Callable[[Tensor], Tensor] | None,
) -> Tensor:
    """Huang et al., arXiv 2406.17763: descend Σ ζ·‖misfit‖₂, with ζ and the misfit in physical units."""
    steps, weights = len(levels) - 1, []
    for observation, unit in zip(problem.observations, problem.units, strict=True):
        if isinstance(weight, Mapping) and observation.field not in weight:
            raise UserError(
                f"The guidance scale names {listing(weight)}, but not {observation.field or 'an operator'}."
            )
        stated = weight[str(observation.field)] if isinstance(weight, Mapping) else weight
        weights.append(600 / steps if stated is None else stated * unit)

    def loss(z: Tensor, step: int) -> Tensor:
        parts = problem.misfit(z).split(problem.sizes, dim=1)
        observed = torch.stack([zeta * part.norm(dim=1) for zeta, part in zip(weights, parts, strict=True)]).sum(0)
        return observed if step <= _LATE * steps else 0.1 * observed + (pde_loss(z) if pde_loss else 0)

    return _descend(problem, levels, loss)


def fundps(problem: Problem, levels: list[float], weight: float | None) -> Tensor:
    """Yao et al., arXiv 2505.17004: descend λ·min(σ, 1)·mean(misfit²) in normalised units, but not on the last step."""
    scale = 4 * len(problem.values) if weight is None else weight

    def loss(z: Tensor, step: int) -> Tensor:
        step_weight = scale * min(levels[step], 1) if levels[step + 1] > 0 else 0
        return step_weight * problem.misfit(z).square().mean(1)

    return _descend(problem, levels, loss)


def daps(problem: Problem, steps: int, sigma_range: tuple[float, float], temperature: float) -> Tensor:
    """Zhang et al., arXiv 2407.01521: denoise, draw from N(z; that, σ²)·p(y | z), and add noise again.

    The draw is exact for a linear observation. Otherwise it takes Gauss–Newton steps, which need no step size.
    """

    def solve_ode(x: Tensor, sigma: float) -> Tensor:
        return sample(problem.denoise, heun(x, noise_levels("edm", _DAPS_INNER_STEPS, _DAPS_INNER_END, sigma)))

    levels = noise_levels("edm", steps, max(_DAPS_RANGE[0], sigma_range[0]), min(_DAPS_RANGE[1], sigma_range[1]))
    x = levels[0] * problem.normal(*problem.shape)
    for sigma, following in problem.progress(list(pairwise(levels))):
        x = problem.in_micro_batches(partial(solve_ode, sigma=sigma), x)
        centre = x + temperature * sigma * problem.normal(*problem.shape)
        jitter = temperature * problem.noise * precise(problem.normal(len(problem.values)))
        x = _most_likely(problem, x, centre, sigma, jitter) + following * problem.normal(*problem.shape)
    return x


def _most_likely(problem: Problem, z: Tensor, centre: Tensor, sigma: float, jitter: Tensor) -> Tensor:
    """From z to the minimum of ‖z − centre‖²/σ² + ‖(misfit + jitter) / σ_y‖²."""

    def terms(z: Tensor) -> tuple[Tensor, Tensor]:
        return precise(problem.in_micro_batches(problem.misfit, z)) + jitter, precise(z - centre).flatten(1)

    def energy(z: Tensor) -> Tensor:
        misfit, moved = terms(z)
        return (misfit / problem.noise).square().sum(1) + (moved / sigma).square().sum(1)

    for _ in range(_GAUSS_NEWTON_STEPS):
        (misfit, moved), shifts = terms(z), []
        for some, a in problem.jacobians(z):
            system = a @ a.T + torch.diag((problem.noise / sigma) ** 2)
            shifts.append(torch.linalg.solve_ex(system, misfit[some] + moved[some] @ a.T, left=False).result @ a)
        target = centre + problem.as_samples(torch.cat(shifts))
        if problem.matrix is not None:
            return target
        trials = torch.stack([z.lerp(target, length) for length in _STEP_LENGTHS])
        best = torch.stack([energy(trial) for trial in trials]).nan_to_num(torch.inf).argmin(0).to(z.device)
        z = trials[best, torch.arange(len(z), device=z.device)]
    return z


def _descend(problem: Problem, levels: list[float], loss: Callable[[Tensor, int], Tensor]) -> Tensor:
    """After each Heun step, take a gradient step on each sample's own loss at the denoiser's latest output."""

    def advance(x: Tensor, step: int) -> Tensor:
        outputs = []

        def denoise(x: Tensor, sigma: float) -> Tensor:
            outputs.append(problem.denoise(x, sigma))
            return outputs[-1]

        with torch.enable_grad():
            x = x.detach().requires_grad_()
            following = sample(denoise, heun(x, levels[step : step + 2]))
            return following - torch.autograd.grad(loss(outputs[-1], step).sum(), x)[0]

    x = levels[0] * problem.normal(*problem.shape)
    for step in problem.progress(range(len(levels) - 1)):
        x = problem.in_micro_batches(partial(advance, step=step), x)
    return x
