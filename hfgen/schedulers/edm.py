"""Euler, Heun and stochastic sampling (EDM, algorithms 1 and 2) behind Diffusers' scheduler interface."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.configuration_utils import register_to_config
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from hfgen.errors import UserError
from hfgen.schedulers.preconditioning import EDM, Coefficients


def karras_levels(steps: int, sigma_min: float, sigma_max: float, rho: float) -> list[float]:
    """`steps` noise levels from `sigma_max` to `sigma_min` (equation 5), and a final 0."""
    roots = torch.linspace(sigma_max ** (1 / rho), sigma_min ** (1 / rho), steps, dtype=torch.float64)
    return [*(roots**rho).tolist(), 0.0]


class _Call(NamedTuple):
    """One network call: where it is made, and where the step that follows it ends."""

    sigma: float
    target: float
    corrects: bool


class EDMScheduler(SchedulerMixin, ConfigMixin):
    """The sampler of the EDM paper, with the contract of Diffusers' `EDMEulerScheduler`.

    `timesteps` has one entry, ln(σ)/4, for each network call: N for Euler, 2N − 1 for Heun. `step` takes the raw
    output of an EDM-preconditioned network. The noise that a stochastic step starts with is added by the step before
    it; that of the first is part of `init_noise_sigma`.

    Args:
        solver: `heun` or `euler`.
        s_churn: The total amount of fresh noise; 0 is deterministic.
        s_min, s_max: The noise levels between which it is added; `s_max=None` sets no upper limit.
        s_noise: A factor on the fresh noise.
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
    ) -> None:
        if solver not in ("heun", "euler"):
            raise UserError(f"Unknown solver {solver!r}. Choose heun or euler.")
        if not 0 < sigma_min <= sigma_max:
            raise UserError(f"The noise levels need 0 < sigma_min <= sigma_max, not {sigma_min} and {sigma_max}.")
        self.order = 2 if solver == "heun" else 1
        self.set_timesteps(18)

    def set_timesteps(self, num_inference_steps: int, device: str | torch.device | None = None) -> None:
        if num_inference_steps < 1:
            raise UserError(f"Sampling needs at least one step, not {num_inference_steps}.")
        config = self.config
        levels = karras_levels(num_inference_steps, config.sigma_min, config.sigma_max, config.rho)
        gamma = min(config.s_churn / num_inference_steps, math.sqrt(2) - 1)
        s_max = math.inf if config.s_max is None else config.s_max

        self._calls: list[_Call] = []
        for sigma, target in pairwise(levels):
            raised = sigma * (1 + gamma) if config.s_min <= sigma <= s_max else sigma
            self._calls.append(_Call(raised, target, corrects=False))
            if config.solver == "heun" and target > 0:
                self._calls.append(_Call(target, target, corrects=True))
        self._index = 0
        self.num_inference_steps = num_inference_steps
        self.sigmas = torch.tensor([*(call.sigma for call in self._calls), 0.0])
        self.timesteps = (self.sigmas[:-1].log() / 4).to(device)
        self.init_noise_sigma = math.hypot(levels[0], self._fresh_noise(levels[0]))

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
        slope = (sample - (c.c_skip * sample + c.c_out * model_output.float())) / call.sigma
        if call.corrects:
            start, first_slope, length = self._prediction
            sample = start + length * (first_slope + slope) / 2
        else:
            length = call.target - call.sigma
            self._prediction: tuple[Tensor, Tensor, float] = (sample, slope, length)
            sample = sample + length * slope

        self._index += 1
        if self._index < len(self._calls) and (amount := self._fresh_noise(call.target)) > 0:
            sample = sample + amount * randn_tensor(sample.shape, generator, sample.device, sample.dtype)
        return SchedulerOutput(prev_sample=sample) if return_dict else (sample,)

    def _coefficients(self) -> Coefficients:
        if self._index == len(self._calls):
            raise UserError("Every step has been taken. Call set_timesteps before sampling again.")
        return EDM(self.config.sigma_data).coefficients(self.sigmas[self._index])

    def _fresh_noise(self, sigma: float) -> float:
        """The standard deviation that lifts a sample from `sigma` to the level of the next call."""
        return self.config.s_noise * math.sqrt(self._calls[self._index].sigma ** 2 - sigma**2)
