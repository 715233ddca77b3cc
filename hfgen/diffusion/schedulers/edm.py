"""Euler, Heun and stochastic sampling (EDM, algorithms 1 to 3) behind Diffusers' scheduler interface."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.configuration_utils import register_to_config
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from hfgen.diffusion.schedulers import levels
from hfgen.diffusion.schedulers.preconditioning import EDM, Coefficients
from hfgen.errors import UserError, listing

_CHOICES = {
    "solver": ("heun", "euler"),
    "discretization": tuple(levels.DEFAULT_RANGES),
    "schedule": ("linear", "vp", "ve"),
    "scaling": ("none", "vp"),
}


class _Call(NamedTuple):
    """One network call, and the move that follows it."""

    sigma: float
    length: float
    """How far that move goes in time, from the start of the step."""
    target: float
    """The noise level at which it ends."""
    corrects: bool


class EDMScheduler(SchedulerMixin, ConfigMixin):
    """The sampler of the EDM paper, with the contract of Diffusers' `EDMEulerScheduler`.

    `timesteps` has one entry, ln(σ)/4, for each network call: N for Euler, 2N − 1 for Heun. `step` takes the raw
    output of an EDM-preconditioned network. Samples are always data + σ·noise; a `scaling` applies only inside `step`.
    The noise that a stochastic step starts with is added by the step before it; that of the first is part of
    `init_noise_sigma`.

    Args:
        solver: `heun` or `euler`.
        s_churn: The total amount of fresh noise; 0 is deterministic.
        s_min, s_max: The noise levels between which it is added; `s_max=None` sets no upper limit.
        s_noise: A factor on the fresh noise.
        discretization: How the noise levels are spaced: `edm` (by `rho`), `vp`, `ve` or `iddpm`.
        schedule, scaling: σ(t) and s(t) of the equation that is solved: `linear`, `vp` or `ve`; `none` or `vp`.
        alpha: The fraction of a step at which Heun takes its second slope.
        snap: The three constants of iDDPM's noise levels, for a network that knows no others.
    """

    order = 1

    @register_to_config
    def __init__(
        self,
        sigma_min: float = 0.002,
        sigma_max: float = 80.0,
        sigma_data: float = 0.5,
        rho: float = 7.0,
        solver: str = "heun",
        s_churn: float = 0.0,
        s_min: float = 0.0,
        s_max: float | None = None,
        s_noise: float = 1.0,
        discretization: str = "edm",
        schedule: str = "linear",
        scaling: str = "none",
        alpha: float = 1.0,
        snap: Sequence[float] | None = None,
    ) -> None:
        for name, choices in _CHOICES.items():
            if self.config[name] not in choices:
                raise UserError(f"Unknown {name} {self.config[name]!r}. Choose one of {listing(choices)}.")
        if not (0 < sigma_min < sigma_max and 0 < alpha <= 1):
            raise UserError("The sampler needs 0 < sigma_min < sigma_max, and 0 < alpha <= 1.")
        self.order = 2 if solver == "heun" else 1
        self.set_timesteps(18)

    def set_timesteps(self, num_inference_steps: int, device: str | torch.device | None = None) -> None:
        if num_inference_steps < 1:
            raise UserError(f"Sampling needs at least one step, not {num_inference_steps}.")
        config = self.config
        span = config.sigma_min, config.sigma_max
        sigmas = [
            *map(self._snapped, levels.noise_levels(config.discretization, num_inference_steps, *span, config.rho))
        ]
        curve = self._curve()
        gamma = min(config.s_churn / num_inference_steps, math.sqrt(2) - 1)
        s_max = math.inf if config.s_max is None else config.s_max

        self._calls: list[_Call] = []
        for sigma, target in pairwise(sigmas):
            raised = self._snapped(sigma * (1 + gamma)) if config.s_min <= sigma <= s_max else sigma
            length = curve.time(target) - curve.time(raised)
            if config.solver == "euler" or target == 0:
                self._calls.append(_Call(raised, length, target, corrects=False))
                continue
            probe = target if config.alpha == 1 else curve.sigma(curve.time(raised) + config.alpha * length)
            self._calls += [_Call(raised, config.alpha * length, probe, False), _Call(probe, length, target, True)]
        self._index = 0
        self.num_inference_steps = num_inference_steps
        self.sigmas = torch.tensor([*(call.sigma for call in self._calls), 0.0])
        self.timesteps = (self.sigmas[:-1].log() / 4).to(device)
        self.init_noise_sigma = math.hypot(sigmas[0], self._fresh_noise(sigmas[0]))

    def scale_model_input(self, sample: Tensor, timestep: Tensor | float | None = None) -> Tensor:
        return self._coefficients().c_in * sample

    def step(
        self,
        model_output: Tensor,
        timestep: Tensor | float,
        sample: Tensor,
        generator: torch.Generator | list[torch.Generator] | None = None,
        return_dict: bool = True,
    ) -> SchedulerOutput | tuple[Tensor]:
        """The input of the next network call or, after the last call, the result."""
        c = self._coefficients()
        call = self._calls[self._index]
        sample = sample.float()
        slope = self._slope(sample, c.c_skip * sample + c.c_out * model_output.float(), call.sigma)
        if call.corrects:
            start, first_slope = self._prediction
            slope = first_slope.lerp(slope, 1 / (2 * self.config.alpha))
        else:
            start = self._scale(call.sigma) * sample
            self._prediction: tuple[Tensor, Tensor] = (start, slope)
        sample = (start + call.length * slope) / self._scale(call.target)

        self._index += 1
        if self._index < len(self._calls) and (amount := self._fresh_noise(call.target)) > 0:
            sample = sample + amount * randn_tensor(sample.shape, generator, sample.device, sample.dtype)
        return SchedulerOutput(prev_sample=sample) if return_dict else (sample,)

    def _slope(self, x: Tensor, denoised: Tensor, sigma: float) -> Tensor:
        """d(s·x)/dt = σ′·(s·(x − D)/σ + x·ds/dσ), which is equation 4."""
        curve, scale = self._curve(), self._scale(sigma)
        slope = scale * (x - denoised) / sigma
        if self.config.scaling == "vp":
            slope = slope - sigma * scale**3 * x
        return curve.rate(curve.time(sigma)) * slope

    def _curve(self) -> levels.Schedule:
        return levels.schedule(self.config.schedule, self.config.sigma_min, self.config.sigma_max)

    def _scale(self, sigma: float) -> float:
        return 1 / math.hypot(1, sigma) if self.config.scaling == "vp" else 1.0

    def _snapped(self, sigma: float) -> float:
        if not self.config.snap:
            return sigma
        known = levels.iddpm_levels(*self.config.snap)
        return known[(known - sigma).abs().argmin()].item()

    def _coefficients(self) -> Coefficients:
        if self._index == len(self._calls):
            raise UserError("Every step has been taken. Call set_timesteps before sampling again.")
        return EDM(self.config.sigma_data).coefficients(self.sigmas[self._index])

    def _fresh_noise(self, sigma: float) -> float:
        """The standard deviation that lifts a sample from `sigma` to the level of the next call."""
        return self.config.s_noise * math.sqrt(max(0.0, self._calls[self._index].sigma ** 2 - sigma**2))
