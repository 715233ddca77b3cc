"""The Gaussian with the training fields' mean and covariance, stored without a matrix of all pairs of values."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import scipy.fft
import torch
from diffusers import ConfigMixin, ModelMixin  # noqa: F401  (the stock loader looks for ModelMixin in this module)
from diffusers.configuration_utils import register_to_config
from torch import Tensor

from hfgen.diffusionpde.nodes import NodeStatistics
from hfgen.models.base import StrictModel
from hfgen.runtime.randomness import preserved_generators, seed_generators


def precise(tensor: Tensor) -> Tensor:
    """As float64. An Apple GPU has none, so its tensors move to the CPU."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


@cache
def _cosines(side: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(scipy.fft.dct(np.eye(side), axis=0, norm="ortho")).to(device, dtype)


class Basis:
    """T: coefficients on the leading components, then the cosine transform of what they leave. TᵀT = I."""

    def __init__(self, components: Tensor, shape: Sequence[int]) -> None:
        self.components, self.shape = components, tuple(shape)
        self.rows, self.columns = (_cosines(side, components.device, components.dtype) for side in shape[1:])

    def analyse(self, x: Tensor) -> Tensor:
        """T·x, from [N, values] to [N, rank + values]."""
        leading = x @ self.components.T
        rest = (x - leading @ self.components).unflatten(1, self.shape)
        return torch.cat([leading, (self.rows @ rest @ self.columns.T).flatten(1)], dim=1)

    def synthesise(self, coefficients: Tensor) -> Tensor:
        """Tᵀ·coefficients."""
        leading, spectrum = coefficients.split([len(self.components), math.prod(self.shape)], dim=1)
        rest = (self.rows.T @ spectrum.unflatten(1, self.shape) @ self.columns).flatten(1)
        return rest + (leading - rest @ self.components.T) @ self.components


class FieldCovariance(StrictModel, ConfigMixin):
    """N(mean, Tᵀ·diag(variances)·T) of normalised fields, with the T of `Basis`.

    Args:
        sample_shape: Channels, height and width.
        rank: The number of leading principal components.
        logged: For each channel, whether its logarithm is modelled. With this, the model has `nodes`, which say how
            fields are normalised and where they are masked.
    """

    _keep_in_fp32_modules = ["nodes"]

    mean: Tensor
    components: Tensor
    variances: Tensor

    @register_to_config
    def __init__(self, sample_shape: Sequence[int], rank: int, logged: Sequence[bool] | None = None) -> None:
        super().__init__()
        values = math.prod(sample_shape)
        self.register_buffer("mean", torch.zeros(values))
        self.register_buffer("components", torch.zeros(rank, values))
        self.register_buffer("variances", torch.full([rank + values], 0.25))
        self.nodes = None if logged is None else NodeStatistics(sample_shape, logged)

    def basis(self) -> Basis:
        return Basis(precise(self.components), self.config.sample_shape)

    def denoise(self, x: Tensor, sigma: Tensor) -> Tensor:
        """This Gaussian's E[x₀ | x], for σ as [N, 1, 1, 1]."""
        basis, noise = Basis(self.components.float(), self.config.sample_shape), sigma.flatten(1) ** 2
        removed = basis.synthesise(noise / (self.variances + noise) * basis.analyse(x.flatten(1) - self.mean))
        return x - removed.reshape(x.shape)

    def error(self, sigma: Tensor) -> Tensor:
        """The root mean square error of `denoise`, in the shape of σ."""
        noise, variances = sigma.reshape(-1, 1) ** 2, self.variances.float().clamp(min=1e-8)
        nodes = len(self.mean) if self.nodes is None else self.nodes.valid.sum()
        return ((variances * noise / (variances + noise)).sum(1) / nodes).sqrt().reshape(sigma.shape)

    @torch.no_grad()
    def fit(self, samples: Tensor) -> None:
        """Components overfit their samples, so an eighth is held out to measure the variance that they leave."""
        rank, samples = len(self.components), samples.flatten(1).float()
        self.mean.copy_(samples.mean(0))
        held_out, fitted = (samples - self.mean).tensor_split([max(1, len(samples) // 8)])
        if rank:
            fitted = fitted.cpu() if fitted.is_mps else fitted  # in PyTorch 2.11, an Apple GPU has no QR decomposition
            with preserved_generators(fitted.device):
                seed_generators(fitted.device, 0)
                _, lengths, directions = torch.svd_lowrank(fitted, rank)
            self.components.copy_(directions.T)
            self.variances[:rank] = lengths**2 / len(fitted)
        self.variances[rank:] = self.basis().analyse(precise(held_out))[:, rank:].square().mean(0)
