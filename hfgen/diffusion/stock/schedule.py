"""The discrete noise levels of a DDPM, as a preconditioning and as a scheduler."""

import json
import math
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

import diffusers
import torch
from diffusers import DDIMScheduler
from torch import Tensor

from hfgen.diffusion.preconditioning import Coefficients, Preconditioning, table_index
from hfgen.diffusion.schedulers import EDMScheduler, Generators
from hfgen.errors import UserError, first_line, listing
from hfgen.runtime.randomness import SampleRandom

_PREDICTIONS = ("epsilon", "v_prediction", "sample")
_LEAST_SIGNAL = 2.0**-24
"""In place of the ᾱ = 0 at which a schedule with zero terminal SNR ends."""


@dataclass(frozen=True)
class DiscretePrecond(Preconditioning):
    """F takes x/√(1 + σ²) and a timestep, where σᵢ² = (1 − ᾱᵢ)/ᾱᵢ in the table of a Diffusers scheduler."""

    name = "discrete"
    scheduler: str = "DDPMScheduler"
    scheduler_config: dict[str, Any] = field(default_factory=dict)
    pipeline: str | None = None
    """The pipeline of Diffusers that the model is saved as; by default the usual one for its network."""
    snr_gamma: float | None = None

    def __post_init__(self) -> None:
        if self.prediction_type not in _PREDICTIONS:
            raise UserError(f"The scheduler predicts {self.prediction_type}; hfgen knows {listing(_PREDICTIONS)}.")
        self.sigmas()

    @classmethod
    def from_settings(cls, method: Any) -> "DiscretePrecond":
        config = {key: value for key, value in (method.scheduler_config or {}).items() if not key.startswith("_")}
        return cls(method.scheduler, config, method.pipeline, method.snr_gamma)

    @property
    def prediction_type(self) -> str:
        return self.scheduler_config.get("prediction_type", "epsilon")

    def stock_scheduler(self) -> Any:
        return _scheduler(self.scheduler, self.scheduler_config)

    def sigmas(self, device: torch.device | str = "cpu") -> Tensor:
        """The noise level of each timestep, rising."""
        return _sigmas(self.scheduler, json.dumps(self.scheduler_config), torch.device(device))

    def timestep(self, sigma: Tensor) -> Tensor:
        """τ(σ)"""
        return table_index(self.sigmas(sigma.device), sigma)

    def coefficients(self, sigma: Tensor) -> Coefficients:
        c_in, one = (1 + sigma**2).rsqrt(), torch.ones_like(sigma)
        if self.prediction_type == "epsilon":
            return Coefficients(one, -sigma, c_in, self.timestep(sigma))
        if self.prediction_type == "v_prediction":
            return Coefficients(c_in**2, -sigma * c_in, c_in, self.timestep(sigma))
        return Coefficients(0 * one, one, c_in, self.timestep(sigma))

    def draw_sigma(self, random: SampleRandom) -> Tensor:
        """Every timestep is as likely."""
        uniform = random.uniform()
        table = self.sigmas(uniform.device)
        return table[(len(table) * uniform).long().clamp(max=len(table) - 1)]

    def loss_weight(self, sigma: Tensor) -> Tensor:
        """Min-SNR (Hang et al., arXiv 2303.09556) weighs the clean sample's error by min(1/σ², γ)."""
        return super().loss_weight(sigma) if self.snr_gamma is None else (sigma**-2).clamp(max=self.snr_gamma)

    @property
    def sigma_range(self) -> tuple[float, float]:
        return self.sigmas()[0].item(), self.sigmas()[-1].item()


class DiscreteScheduler(EDMScheduler):
    """hfgen's samplers on the timesteps that DDIM takes. Euler's is then DDIM.

    Its config holds the stock scheduler's too, so `DDIMScheduler.from_config(pipe.scheduler.config)` works.
    """

    def __init__(self, precond: DiscretePrecond, clip_sample: bool | None = None, **options: Any) -> None:
        stock = {key: value for key, value in precond.stock_scheduler().config.items() if not key.startswith("_")}
        stock["clip_sample"] = stock.get("clip_sample", False) if clip_sample is None else clip_sample
        self._precond = precond
        self._ddim, self._table = DDIMScheduler.from_config(stock), precond.sigmas()
        self.limit = stock.get("clip_sample_range", 1.0) if stock["clip_sample"] else None
        self.options = options | {"clip_sample": stock["clip_sample"]}
        """The arguments that make it again."""
        super().__init__(**{"solver": "euler"} | options)
        self.register_to_config(**{key: value for key, value in stock.items() if key not in self.config})

    def with_solver(self, solver: str) -> Self:
        options: dict[str, Any] = self.options | {"solver": solver}
        return type(self)(self._precond, **options)

    @property
    def init_noise_sigma(self) -> float:
        """A DDPM starts from noise of unit variance after its scaling by 1/√(1 + σ²). An edit starts from an image."""
        return super().init_noise_sigma if self._skips else math.hypot(1, super().init_noise_sigma)

    def set_timesteps(self, num_inference_steps: int, device: str | torch.device | None = None, skip: int = 0) -> None:
        steps, self._skips = min(num_inference_steps, len(self._table)), skip > 0
        super().set_timesteps(steps, device, skip * steps // max(1, num_inference_steps))

    def step_denoised(self, denoised: Tensor, x: Tensor, generator: Generators | None = None) -> Tensor:
        if self.limit is not None:
            denoised = denoised.clamp(-self.limit, self.limit)
        return super().step_denoised(denoised, x, generator)

    def _noise_levels(self, steps: int) -> list[float]:
        self._ddim.set_timesteps(steps)
        timesteps = self._ddim.timesteps.clamp(0, len(self._table) - 1).unique_consecutive()
        return [*self._table[timesteps].tolist(), 0.0]

    def _churned(self, sigma: float) -> float:
        return min(super()._churned(sigma), self._table[-1].item())


def _scheduler(name: str, config: dict[str, Any]) -> Any:
    kind = getattr(diffusers, name, None) if name.endswith("Scheduler") else None
    if not (isinstance(kind, type) and issubclass(kind, diffusers.SchedulerMixin)):
        raise UserError(f"{name} is not one of Diffusers' schedulers.")
    try:
        with torch.device("cpu"):
            return kind(**config)
    except (TypeError, ValueError, NotImplementedError, RuntimeError) as error:
        raise UserError(f"Cannot build the {name} from its config: {first_line(error)}.") from None


@cache
def _sigmas(name: str, config: str, device: torch.device) -> Tensor:
    """Cached, since a copy to the device would make a training step wait."""
    scheduler = _scheduler(name, json.loads(config))
    if not hasattr(scheduler, "alphas_cumprod") or scheduler.config.get("use_flow_sigmas"):
        raise UserError(f"This {name} does not have a DDPM's table of noise levels, as DDPMScheduler has.")
    signal = scheduler.alphas_cumprod.double()
    signal = torch.where(signal > 0, signal, min(_LEAST_SIGNAL, signal[-2].item() / 2))
    return ((1 - signal) / signal).sqrt().float().to(device)
