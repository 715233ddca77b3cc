"""Euler and Heun steps along a flow, behind Diffusers' scheduler interface."""

from itertools import pairwise

import torch
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.configuration_utils import register_to_config
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor

from hfgen.errors import UserError


class FlowScheduler(SchedulerMixin, ConfigMixin):
    """Integrates dx/dt from the noise at t = 1 to the data at t = 0. `step` takes the velocity, noise − data.

    `timesteps` has one t for each network call: N for Euler, and 2N − 1 for Heun, whose last step is Euler's. `sigmas`
    is the same with a closing 0, as in Diffusers' `FlowMatchEulerDiscreteScheduler`.

    Args:
        solver: `heun` or `euler`.
        shift: Moves even times u to shift·u / (1 + (shift − 1)·u). Above 1, more steps are spent near the noise.
    """

    order = 1
    _first_slope: Tensor

    @register_to_config
    def __init__(self, solver: str = "heun", shift: float = 1.0) -> None:
        if solver not in ("heun", "euler") or not shift > 0:
            raise UserError(f"A flow's solver is heun or euler and its shift is positive, not {solver!r} and {shift}.")
        self.order = 2 if solver == "heun" else 1
        self.set_timesteps(1)

    def set_timesteps(self, num_inference_steps: int, device: str | torch.device | None = None) -> None:
        if num_inference_steps < 1:
            raise UserError(f"Sampling needs at least one step, not {num_inference_steps}.")
        even, shift = [1 - step / num_inference_steps for step in range(num_inference_steps + 1)], self.config.shift
        self._calls: list[tuple[float, float, bool]] = []  # its time, the step's length, and whether it corrects
        for start, end in pairwise(shift * u / (1 + (shift - 1) * u) for u in even):
            self._calls.append((start, end - start, False))
            if self.order == 2 and end > 0:
                self._calls.append((end, end - start, True))
        self._index, self.num_inference_steps = 0, num_inference_steps
        self.sigmas = torch.tensor([*(call[0] for call in self._calls), 0.0])
        self.timesteps = self.sigmas[:-1].to(device)

    def step(
        self, model_output: Tensor, timestep: Tensor | float, sample: Tensor, return_dict: bool = True
    ) -> SchedulerOutput | tuple[Tensor]:
        """The input of the next network call or, after the last call, the result."""
        if self._index == len(self._calls):
            raise UserError("All steps have been taken. Call set_timesteps to sample again.")
        _, length, corrects = self._calls[self._index]
        self._index += 1
        slope = model_output.float()
        if corrects:  # `sample` is Euler's guess, which went the whole way on the first slope
            sample = sample + length * (slope - self._first_slope) / 2
        else:
            sample, self._first_slope = sample + length * slope, slope
        return SchedulerOutput(prev_sample=sample) if return_dict else (sample,)
