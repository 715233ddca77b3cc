"""EDM's denoiser, around masked nodes and on top of the data's Gaussian."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hfgen.diffusion.denoiser import Denoiser, per_sample
from hfgen.diffusion.preconditioning import Preconditioning
from hfgen.diffusionpde.covariance import FieldCovariance


@dataclass(frozen=True)
class FieldDenoiser(Denoiser):
    """With `gaussian_skip`, D = G(x; σ) + c_out·F(c_in·x; c_noise).

    G is the exact denoiser of the data's Gaussian and c_out its error. They replace EDM's c_skip·x and c_out, which are
    the same for white data. The network then starts from the Gaussian process, and learns only what that misses.
    """

    parameterisation: Preconditioning
    covariance: FieldCovariance
    gaussian_skip: bool

    def __call__(self, x: Tensor, sigma: Tensor | float, **condition: Any) -> Tensor:
        """Masked nodes are 0 on the way in and on the way out, so they add nothing to a loss."""
        nodes = self.covariance.nodes
        x = x if nodes is None else x * nodes.valid
        if self.gaussian_skip:
            x, sigma = x.float(), per_sample(sigma, x)
            _, _, c_in, c_noise = self.parameterisation.coefficients(sigma)
            with torch.autocast(x.device.type, enabled=False):
                gaussian = self.covariance.denoise(x, sigma)
            denoised = gaussian + self.covariance.error(sigma) * self._call_network(c_in * x, c_noise, **condition)
        else:
            denoised = super().__call__(x, sigma, **condition)
        return denoised if nodes is None else denoised * nodes.valid
