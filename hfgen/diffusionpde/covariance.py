"""The Gaussian with the training fields' mean and covariance, stored without a matrix of all pairs of values."""

import math
from collections.abc import Sequence

import numpy as np
import scipy.fft
import torch
from diffusers import ConfigMixin, ModelMixin  # noqa: F401  (the stock loader looks for ModelMixin in this module)
from diffusers.configuration_utils import register_to_config
from torch import Tensor

from hfgen.models.base import StrictModel
from hfgen.runtime.randomness import preserved_generators, seed_generators


def precise(tensor: Tensor) -> Tensor:
    """As float64. An Apple GPU has none, so its tensors move to the CPU."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


class Basis:
    """T: coefficients on the leading components, then the cosine transform of what they leave. TᵀT = I."""

    def __init__(self, components: Tensor, shape: Sequence[int]) -> None:
        self.components, self.shape = components, tuple(shape)
        self.rows, self.columns = (
            torch.from_numpy(scipy.fft.dct(np.eye(side), axis=0, norm="ortho")).to(components) for side in shape[1:]
        )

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
    """

    mean: Tensor
    components: Tensor
    variances: Tensor

    @register_to_config
    def __init__(self, sample_shape: Sequence[int], rank: int) -> None:
        super().__init__()
        values = math.prod(sample_shape)
        self.register_buffer("mean", torch.zeros(values))
        self.register_buffer("components", torch.zeros(rank, values))
        self.register_buffer("variances", torch.full([rank + values], 0.25))

    def basis(self) -> Basis:
        return Basis(precise(self.components), self.config.sample_shape)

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
