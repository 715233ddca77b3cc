"""Editing an image with a model that was not trained to: SDEdit (arXiv 2108.01073), and inpainting by guidance."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hfgen.diffusion.posterior import bounded_departure, linearise
from hfgen.errors import UserError
from hfgen.pipelines.tasks import SIGMA_DATA, shrink_mask


@dataclass(frozen=True)
class Edit:
    pixels: Tensor
    """The image, in [−1, 1]."""
    clean: Tensor
    """The same as the model sees it: itself, or its latents."""
    mask: Tensor | None
    """[N, 1, H, W], 1 where the image is repainted; None for everywhere."""
    strength: float
    guides: bool = True
    """False for a model that was trained to inpaint, and is given the rest of the image as its condition."""

    @property
    def known(self) -> Tensor:
        """Where `clean` stays as it is."""
        assert self.mask is not None
        return shrink_mask(self.mask, self.clean.shape[2:]) == 0

    def skipped_steps(self, steps: int) -> int:
        """Of `steps`, the last int(steps·strength) are taken."""
        taken = int(steps * self.strength + 1e-9)
        if steps > 0 and self.strength and not taken:
            raise UserError(f"A strength of {self.strength} leaves none of the {steps} steps. Raise either of them.")
        return steps - taken

    def start(self) -> Tensor:
        """What the noise is added to. At full strength, it holds nothing of the part that is repainted."""
        if self.strength < 1:
            return self.clean
        return torch.zeros_like(self.clean) if self.mask is None else self.clean * self.known

    @property
    def needs_guidance(self) -> bool:
        return self.guides and self.mask is not None

    def posterior_mean(self, denoise: Callable[[Tensor], Tensor], x: Tensor, signal: float, noise: float) -> Tensor:
        """D_y, given the known part, for x = signal·x₀ + noise·ε.

        Pasting that part into x or D leaves the rest too little like it, even with a perfect denoiser. The Gaussian
        here is white, which makes the shift ΠGDM's. Images vary far more than white data along their coarse modes,
        where that shift overshoots, so it may be shortened without limit.
        """
        known = self.known
        if signal <= 0:  # x says nothing of x₀
            return torch.where(known, self.clean, denoise(x))
        denoised, transposed = linearise(denoise, x)
        misfit = known * (self.clean - denoised)
        gain = (noise**2 + (signal * SIGMA_DATA) ** 2) / (signal * SIGMA_DATA**2)  # σ²/r², and ∂x/∂(x₀ + σ·ε)
        shift, pull = gain * transposed(misfit).flatten(1), misfit.flatten(1)
        departure = bounded_departure(shift, pull, expected=pull, within=pull, least_stretch=0).nan_to_num(0)
        return torch.where(known, self.clean, denoised + departure.reshape(denoised.shape))

    def keep_known(self, x: Tensor) -> Tensor:
        """The sampler's result, with the known part exactly as it was."""
        return x if self.mask is None else torch.where(self.known, self.clean, x)

    def paste(self, pixels: Tensor) -> Tensor:
        """The same for the finished image, since an autoencoder changes every pixel a little."""
        if not self.strength:
            return self.pixels
        return pixels if self.mask is None else torch.where(self.mask == 0, self.pixels, pixels)
