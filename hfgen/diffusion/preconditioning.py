"""How a raw network F becomes a denoiser D of x = data + σ·noise, and the noise levels it trains at (EDM, table 1)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from hfgen.errors import UserError
from hfgen.runtime.randomness import SampleRandom

RawNetwork = Callable[[Tensor, Tensor], Tensor]
"""F(input, time) in float32, with its conditions already given."""


class Coefficients(NamedTuple):
    c_skip: Tensor
    c_out: Tensor
    c_in: Tensor
    c_noise: Tensor


@dataclass(frozen=True)
class Preconditioning(ABC):
    name: ClassVar[str]

    @abstractmethod
    def coefficients(self, sigma: Tensor) -> Coefficients: ...

    @abstractmethod
    def draw_sigma(self, random: SampleRandom) -> Tensor:
        """One training noise level for each sample."""

    @property
    @abstractmethod
    def sigma_range(self) -> tuple[float, float]:
        """The noise levels at which the trained denoiser can be used."""

    def predict_x0(self, network: RawNetwork, x: Tensor, sigma: Tensor) -> Tensor:
        """D(x; σ) = c_skip·x + c_out·F(c_in·x; c_noise) (equation 7)."""
        x, c = x.float(), self.coefficients(sigma)
        return c.c_skip * x + c.c_out * network(c.c_in * x, c.c_noise)

    def loss_weight(self, sigma: Tensor) -> Tensor:
        """λ(σ) = 1 / c_out², which weighs the error of F equally at every noise level (equation 8)."""
        return self.coefficients(sigma).c_out ** -2


@dataclass(frozen=True)
class VPPrecond(Preconditioning):
    """Variance preserving: F predicts the noise, as in DDPM."""

    name = "vp"
    beta_d: float = 19.9
    beta_min: float = 0.1
    timesteps: int = 1000
    t_min: float = 1e-5

    def sigma(self, t: Tensor) -> Tensor:
        return torch.expm1(self.beta_d * t**2 / 2 + self.beta_min * t).sqrt()

    def time(self, sigma: Tensor) -> Tensor:
        """The inverse of `sigma`, with the root moved to the denominator so that small σ keep their digits."""
        area = torch.log1p(sigma**2)
        return 2 * area / ((self.beta_min**2 + 2 * self.beta_d * area).sqrt() + self.beta_min)

    def coefficients(self, sigma: Tensor) -> Coefficients:
        c_noise = (self.timesteps - 1) * self.time(sigma)
        return Coefficients(torch.ones_like(sigma), -sigma, (sigma**2 + 1).rsqrt(), c_noise)

    def draw_sigma(self, random: SampleRandom) -> Tensor:
        return self.sigma(self.t_min + (1 - self.t_min) * random.uniform())

    @property
    def sigma_range(self) -> tuple[float, float]:
        low, high = self.sigma(torch.tensor([self.t_min, 1], dtype=torch.float64)).tolist()
        return low, high


@dataclass(frozen=True)
class VEPrecond(Preconditioning):
    """Variance exploding: F predicts the negative noise from the unscaled input, as in NCSN."""

    name = "ve"
    sigma_min: float = 0.02
    sigma_max: float = 100.0

    def coefficients(self, sigma: Tensor) -> Coefficients:
        return Coefficients(torch.ones_like(sigma), sigma, torch.ones_like(sigma), (sigma / 2).log())

    def draw_sigma(self, random: SampleRandom) -> Tensor:
        return self.sigma_min * (self.sigma_max / self.sigma_min) ** random.uniform()

    @property
    def sigma_range(self) -> tuple[float, float]:
        return self.sigma_min, self.sigma_max


@dataclass(frozen=True)
class EDMPrecond(Preconditioning):
    """The input and the target of F both have unit variance at every noise level."""

    name = "edm"
    sigma_data: float = 0.5
    p_mean: float = -1.2
    p_std: float = 1.2

    def coefficients(self, sigma: Tensor) -> Coefficients:
        c_in = (sigma**2 + self.sigma_data**2).rsqrt()
        return Coefficients((self.sigma_data * c_in) ** 2, sigma * self.sigma_data * c_in, c_in, sigma.log() / 4)

    def draw_sigma(self, random: SampleRandom) -> Tensor:
        return (self.p_mean + self.p_std * random.normal()).exp()

    @property
    def sigma_range(self) -> tuple[float, float]:
        return 0.0, math.inf


@dataclass(frozen=True)
class SamplePrecond(EDMPrecond):
    """F predicts the clean sample outright, as a flow's network may.

    EDM's skip connection lets noise through, which F must then cancel. A small network does that badly.
    """

    name = "sample"

    def coefficients(self, sigma: Tensor) -> Coefficients:
        c_noise = table_index(sample_levels(sigma.device), sigma)
        return Coefficients(torch.zeros_like(sigma), torch.ones_like(sigma), (sigma**2 + 1).rsqrt(), c_noise)

    def loss_weight(self, sigma: Tensor) -> Tensor:
        """A flow's 1/t² on data of deviation 1/2. It has a limit, since this error does not vanish with σ."""
        return (1 + 2 * (self.sigma_data / sigma).clamp(max=2)) ** 2 / self.sigma_data**2


@cache
def sample_levels(device: torch.device) -> Tensor:
    """The noise levels at which c_noise is 0 to 10. It is about 10·σ/(1 + σ), in a form that Diffusers can hold."""
    return torch.tensor([0.02, *(step / (10 - step) for step in range(1, 10)), 40], device=device)


def table_index(table: Tensor, sigma: Tensor) -> Tensor:
    """The place of σ among rising noise levels: interpolated linearly in ln σ, and clamped to the table."""
    below = ((sigma[..., None] >= table).sum(-1) - 1).clamp(0, len(table) - 2)
    low, high = table[below], table[below + 1]
    return below + ((sigma / low).log() / (high / low).log()).clamp(0, 1)


@dataclass(frozen=True)
class IDDPMPrecond(Preconditioning):
    """For networks trained on the discrete levels of improved DDPM. It can be sampled, but not trained."""

    name = "iddpm"
    timesteps: int = 1000
    floor: float = 0.001
    offset: float = 0.008

    def coefficients(self, sigma: Tensor) -> Coefficients:
        levels = iddpm_levels(self.timesteps, self.floor, self.offset).to(sigma.device)
        c_noise = self.timesteps - 1.0 - (sigma[..., None] - levels).abs().argmin(-1)
        return Coefficients(torch.ones_like(sigma), -sigma, (sigma**2 + 1).rsqrt(), c_noise)

    def draw_sigma(self, random: SampleRandom) -> Tensor:
        raise UserError("iDDPM's preconditioning has no training loss.")

    @property
    def sigma_range(self) -> tuple[float, float]:
        levels = iddpm_levels(self.timesteps, self.floor, self.offset)
        return levels[-2].item(), levels[0].item()


@cache
def iddpm_levels(timesteps: int = 1000, floor: float = 0.001, offset: float = 0.008) -> Tensor:
    """u_0 … u_M: the noise levels of iDDPM's cosine schedule, falling to 0."""
    signal = [math.sin(math.pi * j / (2 * timesteps * (1 + offset))) ** 2 for j in range(timesteps + 1)]
    levels = [0.0]
    for j in range(timesteps, 0, -1):
        levels.append(math.sqrt((levels[-1] ** 2 + 1) / max(signal[j - 1] / signal[j], floor) - 1))
    return torch.tensor(levels[::-1], dtype=torch.float32, device="cpu")


KINDS: dict[str, Callable[..., Preconditioning]] = {
    kind.name: kind for kind in (VPPrecond, VEPrecond, EDMPrecond, SamplePrecond, IDDPMPrecond)
}


def preconditioning(name: str, **options: Any) -> Preconditioning:
    if name not in KINDS:
        raise UserError(f"Unknown preconditioning {name!r}. Choose one of {', '.join(KINDS)}.")
    return KINDS[name](**options)
