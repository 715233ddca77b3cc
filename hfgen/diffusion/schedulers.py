"""The samplers behind Diffusers' scheduler interface."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import torch
from diffusers import (
    ConfigMixin,
    DPMSolverMultistepScheduler,
    FlowMatchEulerDiscreteScheduler,
    SchedulerMixin,
    UniPCMultistepScheduler,
)
from diffusers.configuration_utils import register_to_config
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from hfgen.diffusion import samplers
from hfgen.diffusion.guidance import Guidance
from hfgen.diffusion.preconditioning import Coefficients, EDMPrecond, iddpm_levels
from hfgen.errors import UserError, listing

Generators = torch.Generator | list[torch.Generator]

_CHOICES = {
    "solver": ("heun", "euler", "multistep"),
    "discretization": tuple(samplers.DEFAULT_RANGES),
    "schedule": ("linear", "vp", "ve"),
    "scaling": ("none", "vp"),
}


class _SamplerScheduler(SchedulerMixin, ConfigMixin):
    """Runs a sampler one network call at a time. A subclass states `_noise_levels` and `_sampler`."""

    order = 1
    edges: Sequence[float] = ()
    """The noise levels at which the model's output jumps. A multistep solver starts anew below each."""
    slopes = 4
    """The most that a multistep solver combines."""

    def _noise_levels(self, steps: int) -> list[float]:
        """Where each step starts, and a final 0."""
        raise NotImplementedError

    def _sampler(self, x: Tensor, noise: Callable[[Tensor], Tensor]) -> samplers.Sampler:
        raise NotImplementedError

    def with_solver(self, solver: str) -> Self:
        """A copy that differs in nothing else."""
        return self.from_config(self.config, solver=solver)

    def set_timesteps(self, num_inference_steps: int, device: str | torch.device | None = None, skip: int = 0) -> None:
        """With `skip`, sampling starts after so many of the steps, as an edit does."""
        if num_inference_steps < 1:
            raise UserError(f"Sampling needs at least one step, not {num_inference_steps}.")
        self.num_inference_steps = num_inference_steps
        self._levels = self._noise_levels(num_inference_steps)[skip:]
        self._index = 0
        self._running: samplers.Sampler | None = None
        # A dry run on a single zero finds the noise level of each network call.
        self._call_levels: list[float] = []
        zero = torch.zeros((), device="cpu")
        dry_run = self._sampler(zero, torch.zeros_like)
        _, sigma = samplers.advance(dry_run)
        while sigma is not None:
            self._call_levels.append(sigma)
            _, sigma = samplers.advance(dry_run, (zero, zero))
        self.sigmas = torch.tensor([*self._call_levels, 0.0])
        self.timesteps = self._timesteps(self.sigmas[:-1]).to(device)

    def _solver(self, edges: Sequence[float]) -> samplers.Solver:
        if self.config.solver == "multistep":
            return partial(samplers.multistep, edges=edges, order=self.slopes)
        if self.config.solver == "heun":
            return partial(samplers.heun, alpha=self.config.get("alpha", 1.0))
        return samplers.euler

    def _edges_among_levels(self) -> list[float]:
        """For each edge, the highest level at or below it. The pipelines compare the two in float32."""
        rounded = torch.tensor(self._levels, device="cpu").tolist()
        below = ([own for own, seen in zip(self._levels, rounded, strict=True) if seen <= edge] for edge in self.edges)
        return [max(levels) for levels in below if levels]

    def _timesteps(self, sigmas: Tensor) -> Tensor:
        return sigmas

    def _current_call(self) -> int:
        if self._index == len(self._call_levels):
            raise UserError("Every step has been taken. Call set_timesteps before sampling again.")
        return self._index

    def _advance(self, x: Tensor, slope: Tensor, generator: Generators | None = None) -> Tensor:
        self._index, self._generator = self._current_call() + 1, generator
        if self._running is None:
            self._running = self._sampler(x, lambda x: randn_tensor(x.shape, self._generator, x.device, x.dtype))
            samplers.advance(self._running)
        x, sigma = samplers.advance(self._running, (x, slope))
        if sigma is None:  # a Python generator would keep the scheduler from being copied
            self._running = self._generator = None
        return x


def choose_solver(scheduler: SchedulerMixin, solver: str | None) -> SchedulerMixin:
    if solver is None:
        return scheduler
    if not isinstance(scheduler, _SamplerScheduler):
        raise UserError(f"A {type(scheduler).__name__} is a solver itself. Leave solver out.")
    return scheduler.with_solver(solver)


def begin(
    scheduler: SchedulerMixin, steps: int, skip: int, device: torch.device, guidance: Guidance, has_mask: bool
) -> tuple[Tensor, Tensor]:
    """Set one of these schedulers, or one of Diffusers', to take all but the first `skip` of its steps.

    Returns the timesteps and the noise levels that are left.
    """
    if isinstance(scheduler, _SamplerScheduler):
        scheduler.edges = guidance.edges
        scheduler.slopes = samplers.stable_order(max(guidance.scale, guidance.image_scale), has_mask)
        scheduler.set_timesteps(steps, device, skip)
        return scheduler.timesteps, scheduler.sigmas
    scheduler.set_timesteps(steps, device=device)
    calls = skip * scheduler.order
    if calls:
        scheduler.set_begin_index(calls)
    return scheduler.timesteps[calls:], scheduler.sigmas[calls:]


class EDMScheduler(_SamplerScheduler):
    """The sampler of the EDM paper, with the contract of Diffusers' `EDMEulerScheduler`.

    `timesteps` has one entry, ln(σ)/4, for each network call: 2N − 1 for Heun, else N. `step` takes the raw
    output of an EDM-preconditioned network. Samples are always data + σ·noise; a `scaling` applies only inside `step`.
    The noise that a stochastic step starts with is added by the step before it; that of the first is part of
    `init_noise_sigma`.

    Args:
        solver: `heun`, `euler` or `multistep`.
        s_churn: The total amount of fresh noise; 0 is deterministic.
        s_min, s_max: The noise levels between which it is added; `s_max=None` sets no upper limit.
        s_noise: A factor on the fresh noise.
        discretization: How the noise levels are spaced: `edm` (by `rho`), `vp`, `ve` or `iddpm`.
        schedule, scaling: σ(t) and s(t) of the equation that is solved: `linear`, `vp` or `ve`; `none` or `vp`.
        alpha: The fraction of a step at which Heun takes its second slope.
        snap: The three constants of iDDPM's noise levels, for a network that knows no others.
    """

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

    @property
    def init_noise_sigma(self) -> float:
        sigma, sigma_hat = self._levels[0], self._churned(self._levels[0])
        return math.sqrt(sigma**2 + self.config.s_noise**2 * max(0.0, sigma_hat**2 - sigma**2))

    def scale_model_input(self, sample: Tensor, timestep: Tensor | float | None = None) -> Tensor:
        return self._coefficients().c_in * sample

    def step(
        self,
        model_output: Tensor,
        timestep: Tensor | float,
        sample: Tensor,
        generator: Generators | None = None,
        return_dict: bool = True,
    ) -> SchedulerOutput | tuple[Tensor]:
        """The input of the next network call or, after the last call, the result."""
        c, sample = self._coefficients(), sample.float()
        sample = self.step_denoised(c.c_skip * sample + c.c_out * model_output.float(), sample, generator)
        return SchedulerOutput(prev_sample=sample) if return_dict else (sample,)

    def step_denoised(self, denoised: Tensor, x: Tensor, generator: Generators | None = None) -> Tensor:
        """`step`, given D(x; σ) in place of the network's raw output."""
        return self._advance(x, (x - denoised) / self._call_levels[self._current_call()], generator)

    def _noise_levels(self, steps: int) -> list[float]:
        config = self.config
        levels = samplers.noise_levels(config.discretization, steps, config.sigma_min, config.sigma_max, config.rho)
        return [self._snapped(sigma) for sigma in levels]

    def _sampler(self, x: Tensor, noise: Callable[[Tensor], Tensor]) -> samplers.Sampler:
        config = self.config
        solver = self._solver(self._edges_among_levels())
        if (config.schedule, config.scaling) != ("linear", "none"):
            curve = samplers.schedule(config.schedule, config.sigma_min, config.sigma_max)
            solver = self._solver([curve.time(edge) for edge in self._edges_among_levels()])
            solver = partial(samplers.rescheduled, solver, curve, config.scaling == "vp")
        if not config.s_churn:
            return solver(x, self._levels)
        sigma_hats = [self._churned(sigma) for sigma in self._levels[:-1]]
        return samplers.stochastic(solver, x, self._levels, sigma_hats, noise, config.s_noise)

    def _timesteps(self, sigmas: Tensor) -> Tensor:
        return sigmas.log() / 4

    def _churned(self, sigma: float) -> float:
        """σ̂ = (1 + γ)·σ."""
        config = self.config
        if sigma < config.s_min or (config.s_max is not None and sigma > config.s_max):
            return sigma
        gamma = min(config.s_churn / self.num_inference_steps, math.sqrt(2) - 1)
        return self._snapped((1 + gamma) * sigma)

    def _snapped(self, sigma: float) -> float:
        if not self.config.snap:
            return sigma
        known = iddpm_levels(*self.config.snap)
        return known[(known - sigma).abs().argmin()].item()

    def _coefficients(self) -> Coefficients:
        return EDMPrecond(self.config.sigma_data).coefficients(self.sigmas[self._current_call()])


class FlowScheduler(_SamplerScheduler):
    """Integrates dx/dt from the noise at t = 1 to the data at t = 0. `step` takes the velocity, noise − data.

    `timesteps` has one t for each network call: 2N − 1 for Heun, whose last step is Euler's, and else N. `sigmas`
    is the same with a closing 0, as in Diffusers' `FlowMatchEulerDiscreteScheduler`.

    Args:
        solver: `heun`, `euler` or `multistep`.
        shift: Moves even times u to shift·u / (1 + (shift − 1)·u). Above 1, more steps are spent near the noise.
    """

    @register_to_config
    def __init__(self, solver: str = "heun", shift: float = 1.0) -> None:
        if solver not in _CHOICES["solver"] or not shift > 0:
            raise UserError(
                f"A flow's solver is heun, euler or multistep and its shift is positive, not {solver!r} and {shift}."
            )
        self.order = 2 if solver == "heun" else 1
        self.set_timesteps(1)

    def step(
        self, model_output: Tensor, timestep: Tensor | float, sample: Tensor, return_dict: bool = True
    ) -> SchedulerOutput | tuple[Tensor]:
        """The input of the next network call or, after the last call, the result."""
        sample = self._advance(sample, model_output.float())
        return SchedulerOutput(prev_sample=sample) if return_dict else (sample,)

    def _noise_levels(self, steps: int) -> list[float]:
        even, shift = [1 - step / steps for step in range(steps + 1)], self.config.shift
        return [shift * u / (1 + (shift - 1) * u) for u in even]

    def _sampler(self, x: Tensor, noise: Callable[[Tensor], Tensor]) -> samplers.Sampler:
        return self._solver(self._edges_among_levels())(x, self._levels)


def for_a_flow(scheduler: SchedulerMixin) -> SchedulerMixin:
    """DPM-Solver and UniPC are set up for a flow, which `from_config(pipe.scheduler.config)` alone does not do."""
    if isinstance(scheduler, FlowScheduler | FlowMatchEulerDiscreteScheduler):
        return scheduler
    if not isinstance(scheduler, DPMSolverMultistepScheduler | UniPCMultistepScheduler):
        raise UserError(
            f"This {type(scheduler).__name__} cannot sample a flow. Use FlowScheduler, or Diffusers' "
            "FlowMatchEulerDiscreteScheduler, DPMSolverMultistepScheduler or UniPCMultistepScheduler."
        )
    config = scheduler.config
    if any(config.get(f"use_{kind}_sigmas") for kind in ("karras", "exponential", "beta")) or config.get(
        "use_lu_lambdas"
    ):
        raise UserError(f"On a flow, a {type(scheduler).__name__} takes no other spacing than flow_shift.")
    shift = config.get("shift", 1.0) if config.flow_shift == 1 else config.flow_shift
    return scheduler.from_config(config, use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=shift)
