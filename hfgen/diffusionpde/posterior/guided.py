"""Covariance guidance, and the Gaussian process that it starts from.

The guidance is that of `hfgen.diffusion.posterior`, with V(σ) = (C⁻¹ + σ⁻²)⁻¹ from the data's covariance C, so that S
is positive and the same for all samples.

The network's shift alone diverges: where the data hardly varies, as on a boundary, v is huge and J is only noise. So
the shift is that of the data's Gaussian, V·Aᵀ·v, plus a bounded share of how the network's differs from it. For a
Gaussian prior the two are equal, and the sampler stays exact.
"""

from functools import partial

import torch
from torch import Tensor

from hfgen.diffusion.posterior import bounded_departure, clip_factor, linearise
from hfgen.diffusion.schedulers import EDMScheduler
from hfgen.diffusionpde.covariance import precise
from hfgen.diffusionpde.posterior.problem import Problem

_NETWORK_ERROR = 0.01
"""The noise in σ²·J, as a share of the error of denoising white data. The network is asked for nothing finer."""


def gaussian_process(problem: Problem) -> Tensor:
    """Draws of the data's Gaussian, moved to its posterior by Matheron's rule where the observations are linear."""
    white = precise(problem.normal(len(problem.variances)))
    z = problem.as_samples(problem.mean + problem.basis.synthesise(problem.variances.sqrt() * white))
    if not problem.observations or problem.matrix is None:
        return z
    misfit = precise(problem.in_micro_batches(problem.misfit, z)) + problem.noise * precise(
        problem.normal(len(problem.noise))
    )
    gain = _Gain(problem, problem.basis.analyse(problem.matrix), problem.variances)
    return z + problem.as_samples(gain.shift(gain.weights(misfit)))


def covariance_guidance(problem: Problem, scheduler: EDMScheduler, steps: int) -> Tensor:
    """Each network call of the scheduler costs one backward pass as well. Without observations, it costs none."""
    scheduler.set_timesteps(steps, device=problem.device)
    denoise = _Guided(problem) if problem.observations else problem.denoise
    # Smooth fields have modes as strong as the highest noise level, so white noise alone would start too narrow.
    x = gaussian_process(problem) + scheduler.init_noise_sigma * problem.normal(*problem.shape)
    for sigma in problem.progress(scheduler.sigmas[:-1].tolist()):
        x = scheduler.step_denoised(problem.in_micro_batches(partial(denoise, sigma=sigma), x), x, problem.generator)
    return x


class _Gain:
    """V·Aᵀ·S⁻¹ for V = Tᵀ·diag(variances)·T, where `rows` is A·Tᵀ. A failure shows as NaN in the samples."""

    def __init__(self, problem: Problem, rows: Tensor, variances: Tensor, floor: Tensor | float = 0) -> None:
        """`floor` is a white variance that is added to V inside S."""
        self.basis, self.rows, self.variances = problem.basis, rows, variances
        system = (rows * (variances + floor)) @ rows.T + torch.diag(problem.noise**2)
        self.factor = torch.linalg.cholesky_ex(system).L

    def weights(self, misfit: Tensor) -> Tensor:
        return torch.cholesky_solve(misfit.T, self.factor).T

    def shift(self, weights: Tensor) -> Tensor:
        if len(weights) > len(self.rows):  # the cheaper order of the same product
            return weights @ self.basis.synthesise(self.rows * self.variances)
        return self.basis.synthesise(weights @ self.rows * self.variances)


class _Guided:
    """D_y: the denoiser, conditioned on the observations."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.rows = None if problem.matrix is None else problem.basis.analyse(problem.matrix)
        self.latest: tuple[float, _Gain, _Gain] | None = None

    def __call__(self, x: Tensor, sigma: float) -> Tensor:
        problem = self.problem
        denoised, transposed = linearise(lambda x: problem.denoise(x, sigma), x)
        parts, factors = [], []
        misfit = precise(problem.misfit(denoised))
        for some, matrix in problem.jacobians(denoised):
            exact, damped = self._gains(matrix, sigma)
            weights = damped.weights(misfit[some])
            parts.append((exact.shift(exact.weights(misfit[some])), weights @ matrix, damped.shift(weights)))
            factors.append((some, damped.factor))
        gaussian, pull, expected = map(torch.cat, zip(*parts, strict=True))
        shift = precise(transposed(problem.as_samples(sigma**2 * pull)).flatten(1))

        def whitened(values: Tensor) -> Tensor:
            return torch.cat([torch.linalg.solve_triangular(L, values[some].T, upper=False).T for some, L in factors])

        departure = bounded_departure(shift, pull, expected, within=gaussian, least_stretch=1)
        # At the sensors it may differ by no more than the misfit itself, which rules out an overshoot that grows.
        at_sensors = misfit - precise(problem.misfit(denoised + problem.as_samples(departure)))
        departure *= clip_factor(whitened(at_sensors), within=whitened(misfit))
        return denoised + problem.as_samples(gaussian + departure)

    def _gains(self, matrix: Tensor, sigma: float) -> tuple[_Gain, _Gain]:
        """The exact gain, and one that allows for the network's error. For linear observations they are cached by σ."""
        if self.rows is None or self.latest is None or self.latest[0] != sigma:
            problem = self.problem
            rows = problem.basis.analyse(matrix) if self.rows is None else self.rows
            remaining, white = (
                1 / (1 / variance + sigma**-2) for variance in (problem.variances, problem.variances.mean())
            )
            self.latest = (
                sigma,
                _Gain(problem, rows, remaining),
                _Gain(problem, rows, remaining, _NETWORK_ERROR * white),
            )
        return self.latest[1:]
