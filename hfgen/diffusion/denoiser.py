"""The denoiser: the only caller of a diffusion or flow network, in training and in sampling."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hfgen.diffusion.preconditioning import Preconditioning, RawNetwork, preconditioning
from hfgen.diffusion.settings import PREDICTS_NOISE
from hfgen.diffusion.stock import networks as stock
from hfgen.errors import UserError

_LOWEST_SIGMA = 0.002


@dataclass(frozen=True)
class Denoiser:
    """A network, and what its input and output mean. It is no module, so it adds nothing to checkpoints.

    `sigma` is the noise level, one for each sample or one for all: EDM's σ under a preconditioning, and the time t
    under a flow's parameterisation. The conditions are `labels`, and any other keyword that the network takes.
    A network reads `labels=None` as a row of zeros, which is the null class.
    """

    network: Callable[..., Any]
    parameterisation: "Preconditioning | FlowParameterisation"

    def __post_init__(self) -> None:
        if stock.needs_whole_timesteps(self.network) and getattr(self.parameterisation, "name", None) != "discrete":
            raise UserError("A learned time embedding takes only whole timesteps, so it needs method.precond=discrete.")

    def __call__(self, x: Tensor, sigma: Tensor | float, **condition: Any) -> Tensor:
        """D(x; σ), the expected clean sample, in float32 whatever the network's precision."""
        return self.parameterisation.predict_x0(partial(self._call_network, **condition), x, per_sample(sigma, x))

    def velocity(self, x: Tensor, sigma: Tensor | float, **condition: Any) -> Tensor:
        """dx/dσ = (x − D) / σ, for σ > 0. A network that predicts it is read directly, which keeps its digits."""
        form, sigma = self.parameterisation, per_sample(sigma, x)
        if isinstance(form, FlowParameterisation) and form.prediction_type == "velocity":
            return form.prediction(partial(self._call_network, **condition), x, sigma)
        return (x - self(x, sigma, **condition)) / sigma

    def _call_network(self, x: Tensor, time: Tensor, labels: Tensor | None = None, **condition: Any) -> Tensor:
        if stock.is_stock(self.network):
            return stock.call(self.network, x, time.flatten(), labels, **condition)
        return self.network(x, time.flatten(), class_labels=labels, **condition, return_dict=False)[0].float()


@dataclass(frozen=True)
class FlowParameterisation:
    """What a network's time and output mean on the path x_t = (1 − t)·data + t·noise, where t = 1 is pure noise.

    A mismatch in any field raises no error and only spoils the samples, so a pipeline saves them, as `convention`.
    """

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
    precond: str = "edm"
    """For `edm`: that denoiser's preconditioning, `edm` or `sample`."""

    def __post_init__(self) -> None:
        if self.prediction_type in ("noise", "epsilon"):
            raise UserError(f"This model cannot be used: {PREDICTS_NOISE}.")
        if self.prediction_type not in ("velocity", "sample", "edm") or self.data_time not in (0, 1):
            raise UserError(f"{self} needs a prediction_type of velocity, sample or edm, and a data_time of 0 or 1.")

    def add_noise(self, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """x_t, from noise of unit variance."""
        return torch.lerp(x0, self.noise_scale * noise, per_sample(t, x0))

    def predict_x0(self, network: RawNetwork, x: Tensor, t: Tensor) -> Tensor:
        if self.prediction_type == "edm":  # x_t / (1 − t) is data + σ·noise
            gain = 1 / torch.maximum(1 - t, t * self.noise_scale / self.sigma_max)
            sigma = (gain * t * self.noise_scale).clamp(min=_LOWEST_SIGMA)
            return preconditioning(self.precond, sigma_data=self.sigma_data).predict_x0(network, gain * x, sigma)
        prediction = self.prediction(network, x, t)
        return prediction if self.prediction_type == "sample" else x - t * prediction

    def prediction(self, network: RawNetwork, x: Tensor, t: Tensor) -> Tensor:
        """The network's output, where a velocity is turned to run along t."""
        output = network(x, self.time_scale * (1 - t if self.data_time else t))
        return -output if self.data_time and self.prediction_type == "velocity" else output


def per_sample(level: Tensor | float, x: Tensor) -> Tensor:
    """One value for each sample, or one for all, as float32 in a shape that multiplies the images `x`."""
    return torch.as_tensor(level, dtype=torch.float32, device=x.device).reshape(-1, 1, 1, 1)
