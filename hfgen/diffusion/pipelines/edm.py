"""The pipelines of EDM and EDM2."""

import torch
from torch import Tensor

from hfgen.diffusion.pipelines.denoiser import DenoiserPipeline


class EDMPipeline(DenoiserPipeline):
    """An `EDMUNet` under any preconditioning, sampled by default with 18 deterministic Heun steps."""


class EDM2Pipeline(DenoiserPipeline):
    """An `EDM2UNet`, sampled by default with 32 deterministic Heun steps."""

    default_steps = 32

    def logvar(self, sigma: Tensor | float) -> Tensor:
        """u(σ): the model's estimate of the logarithm of its own loss at each noise level."""
        sigma = torch.as_tensor(sigma, dtype=torch.float32, device=self.device).reshape(-1)
        return self.unet.logvar(self.preconditioning.coefficients(sigma).c_noise)
