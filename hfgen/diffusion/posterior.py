"""Guidance by observations y = A·x₀, without training. Inpainting and the posteriors of fields both build on it.

Given x, the clean sample is taken to be Gaussian about D(x; σ), with Tweedie's covariance σ²·J, J = ∂D/∂x. Then

    D_y = D + σ²·Jᵀ·Aᵀ·v,    S·v = y − A·D,    S = A·V·Aᵀ + σ_y².

Moment matching (Rozet et al., arXiv 2405.13712) has V = σ²·J, but a network's J need not be symmetric or positive. So
V comes from a Gaussian model of the data, and the network's shift is then scaled and bounded by that Gaussian's.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_MOST_STRETCH = 2.0
"""A good denoiser errs less than the Gaussian does, so its shift falls short. It is lengthened up to this factor."""
_MOST_DEPARTURE = 2.0
"""How far the shift may lie from the Gaussian's, in multiples of the length of that."""


def linearise(denoise: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """D(x), and the function v ↦ Jᵀ·v, which may be called once."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        output = denoise(x)
    return output.detach(), lambda v: torch.autograd.grad(output, x, v)[0]


def bounded_departure(shift: Tensor, pull: Tensor, expected: Tensor, within: Tensor, least_stretch: float) -> Tensor:
    """How the network's shift σ²·Jᵀ·pull differs from the Gaussian's, `expected`. Each is [N, values].

    The shift is first stretched until it removes as much of the misfit as the Gaussian's does. The difference is then
    cut to a multiple of the length of `within`.
    """
    stretch = (pull * expected).sum(1, keepdim=True) / (pull * shift).sum(1, keepdim=True)
    departure = stretch.nan_to_num(1).clamp(least_stretch, _MOST_STRETCH) * shift - expected
    return departure * clip_factor(departure, within=_MOST_DEPARTURE * within)


def clip_factor(rows: Tensor, within: Tensor) -> Tensor:
    """The factor, at most 1, that shortens each row to the length of the same row of `within`."""
    return (within.norm(dim=1, keepdim=True) / rows.norm(dim=1, keepdim=True)).nan_to_num(0).clamp(max=1)
