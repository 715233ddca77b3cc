"""What a network's time and output mean, on the path x_t = (1 − t)·data + t·noise. In hfgen, t = 1 is pure noise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hfgen.diffusion.schedulers.preconditioning import EDM
from hfgen.errors import UserError

Network = Callable[..., Any]

PREDICTS_NOISE = (
    "a network that predicts the noise says nothing of the clean sample when its input is pure noise, "
    "which is where flows and one-step generators begin"
)
_LOWEST_SIGMA = 0.002


@dataclass(frozen=True)
class Convention:
    """A mismatch in any of these raises no error and only spoils the samples, so they are saved with the model."""

    prediction_type: str = "velocity"
    """`velocity`, along the network's own time; `sample`, the clean one; or `edm`, an EDM-preconditioned denoiser."""
    data_time: int = 0
    """Where the data lies on the network's own time axis: 0 or 1."""
    time_scale: float = 1.0
    """A factor on that time, before the network sees it."""
    noise_scale: float = 1.0
    """The standard deviation of the noise."""
    sigma_data: float = 0.5
    sigma_max: float = 80.0
    """For `edm`: the noise level that stands in for t = 1."""

    def __post_init__(self) -> None:
        if self.prediction_type in ("noise", "epsilon"):
            raise UserError(f"This model cannot be used: {PREDICTS_NOISE}.")
        if self.prediction_type not in ("velocity", "sample", "edm") or self.data_time not in (0, 1):
            raise UserError(f"{self} needs a prediction_type of velocity, sample or edm, and a data_time of 0 or 1.")

    def mix(self, clean: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """x_t, from noise of unit variance."""
        return torch.lerp(clean, self.noise_scale * noise, column(t))

    def clean(self, network: Network, x: Tensor, t: Tensor, labels: Tensor | None) -> Tensor:
        """The network's estimate of the data behind x_t, in float32."""
        t = column(t)
        if self.prediction_type == "edm":  # x_t / (1 − t) is data + σ·noise
            gain = 1 / torch.maximum(1 - t, t * self.noise_scale / self.sigma_max)
            sigma = (gain * t * self.noise_scale).clamp(min=_LOWEST_SIGMA)
            return EDM(self.sigma_data).denoise(network, gain * x, sigma, labels)
        output = self._output(network, x, t, labels)
        return output if self.prediction_type == "sample" else x - t * output

    def velocity(self, network: Network, x: Tensor, t: Tensor, labels: Tensor | None) -> Tensor:
        """The network's estimate of dx/dt = noise − data, in float32, for t > 0."""
        if self.prediction_type == "velocity":
            return self._output(network, x, t, labels)
        return (x - self.clean(network, x, t, labels)) / column(t)

    def _output(self, network: Network, x: Tensor, t: Tensor, labels: Tensor | None) -> Tensor:
        time = self.time_scale * (1 - t if self.data_time else t).flatten()
        output = network(x, time, labels, return_dict=False)[0].float()
        return -output if self.data_time and self.prediction_type == "velocity" else output


def column(t: Tensor) -> Tensor:
    """One value for each sample, or one for all, shaped to multiply images."""
    return t.reshape(-1, 1, 1, 1)
