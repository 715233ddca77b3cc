"""The three-body scattering loss in one representation space. A sample's features may have any shape."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_DISTANCE_EPS, _LEAST_VARIANCE, _LEAST_LOSS = 1e-6, 1e-5, 1e-8


def bearing(start: Tensor, goal: Tensor) -> Tensor:
    """The direction from each sample of `start` to that of `goal`, with unit RMS; zero where they coincide."""
    offset = (goal - start).flatten(1)
    length = torch.linalg.vector_norm(offset, dim=1, keepdim=True)
    return (offset * (math.sqrt(offset.shape[1]) / (length + _DISTANCE_EPS))).reshape(start.shape)


def scattering_vector(projectile: Tensor, real: Tensor, source: Tensor | None, repulsion: float) -> Tensor:
    """Y = b_r − λ·b_s. At λ = 1, its mean is √d times the velocity of the energy distance's gradient flow."""
    towards = bearing(projectile, real)
    return towards if source is None else towards - repulsion * bearing(projectile, source)


class Losses(NamedTuple):
    generator: Tensor
    tracker: Tensor | None


def scatter(
    projectile: Tensor,
    real: Tensor,
    source: Tensor | None,
    repulsion: float,
    tracking: float = 0,
    track: Callable[[Tensor], Tensor] | None = None,
    along: Tensor | None = None,
) -> Losses:
    """ℓ, whose gradient moves the projectile along m = (1 − ρ)·Y + ρ·u, and τ, which trains `track` to give u ≈ Y.

    The tracker is asked at the fraction (1 − λ)·`along` of the way from the projectile to the real source.
    """
    here = projectile.detach()
    mixed = target = scattering_vector(here, real, source, repulsion).detach()
    tracker_loss = None
    if track is not None:
        share = 0.0 if along is None else (1 - repulsion) * along.reshape(-1, *[1] * (here.ndim - 1))
        tracked = track(here + share * (real.detach() - here)).float()
        mixed, tracker_loss = target.lerp(tracked.detach(), tracking), F.mse_loss(tracked, target)
    # This is (h − sg(h + m))², in an order in which h cannot round a small m away.
    return Losses((projectile - here - mixed).square().mean(), tracker_loss)


def unit(loss: Tensor) -> Tensor:
    """A loss divided by its own value, so that spaces count by their weights alone."""
    return loss / loss.detach().clamp(min=_LEAST_LOSS)


class FeatureNorm(nn.Module):
    """Standardises each channel of [N, C, H, W] by running moments of the real features, and each place by its RMS.

    The moments change between steps only, so that a step does not depend on how its batch is split.
    """

    moments: Tensor
    """Each channel's mean and mean square."""
    seen: Tensor
    """The sum of the same over the batches that have been observed since the last update."""
    count: Tensor

    def __init__(self, channels: int, kinds: list[str]) -> None:
        super().__init__()
        self.kinds = kinds
        self.register_buffer("moments", torch.stack([torch.zeros(channels), torch.ones(channels)]))
        self.register_buffer("seen", torch.zeros(2, channels), persistent=False)
        self.register_buffer("count", torch.zeros(()), persistent=False)

    @torch.no_grad()
    def observe(self, real: Tensor) -> None:
        self.seen.add_(len(real) * torch.stack([real.mean((0, 2, 3)), real.square().mean((0, 2, 3))]))
        self.count.add_(len(real))

    def update(self, decay: float, across_processes: Callable[[Tensor], Tensor] = lambda mean: mean) -> None:
        """Moments that are not finite are dropped, as the update that they came with is."""
        fresh = across_processes(self.seen / self.count)
        self.moments.copy_(torch.where(fresh.isfinite().all(), fresh.lerp(self.moments, decay), self.moments))
        self.seen.zero_()
        self.count.zero_()

    def forward(self, h: Tensor) -> Tensor:
        mean, square = self.moments[:, :, None, None]
        if "mu" in self.kinds:
            h = h - mean
        if "std" in self.kinds:
            h = h * (square - mean.square()).clamp(min=_LEAST_VARIANCE).rsqrt()
        if "rms" in self.kinds:
            h = h * (h.square().mean(1, keepdim=True) + _DISTANCE_EPS**2).rsqrt()
        return h
