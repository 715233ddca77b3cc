"""Volume rendering: where to sample along a ray, and how much each sample counts. Samples run along the last axis."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hfgen.runtime.randomness import SampleRandom

Field = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From points, [N, P, S, D], to their raw densities, [N, P, S], and hidden features, [N, P, S, H]."""


class Samples(NamedTuple):
    """Along each of [N, P] rays. `depths` are not in order."""

    depths: Tensor
    weights: Tensor
    hidden: Tensor


def encode(points: Tensor, frequencies: int) -> Tensor:
    """For k = 0, 1, …: sin(2ᵏπp) of every coordinate, then cos(2ᵏπp)."""
    angles = points.float()[..., None, :] * (math.pi * 2.0 ** torch.arange(frequencies, device=points.device))[:, None]
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)


def weigh(densities: Tensor, spacings: Tensor, closed: bool) -> Tensor:
    """w = α·T for samples in order. The last has no spacing: it stops the ray if `closed`, and is otherwise empty."""
    optical = densities[..., :-1] * spacings
    transmittance = (-F.pad(optical, (1, 0)) @ _running_sum(densities.shape[-1], densities.device)).exp()
    return transmittance * F.pad(-(-optical).expm1(), (0, 1), value=float(closed))


def spaced(count: int, like: Tensor, random: SampleRandom | None) -> Tensor:
    """[N, P, count] from 0 to 1. With `random`, each is redrawn between the midpoints to its neighbours."""
    even = torch.linspace(0, 1, count, device=like.device)
    if random is None:
        return even.expand(*like.shape[:2], -1)
    low, high = (even - 0.5 / (count - 1)).clamp(min=0), (even + 0.5 / (count - 1)).clamp(max=1)
    return low + (high - low) * random.uniform(like.shape[1], count)


@torch.no_grad()
def resample(positions: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    """Invert, at `levels`, the distribution that gives each inner sample's weight to the bin between its midpoints."""
    edges, masses = (positions[..., 1:] + positions[..., :-1]) / 2, weights[..., 1:-1] + 1e-5
    cdf = F.pad(masses / masses.sum(-1, keepdim=True), (1, 0)) @ _running_sum(edges.shape[-1], edges.device)
    above = torch.searchsorted(cdf, levels.contiguous(), right=True)
    below, above = (above - 1).clamp(min=0), above.clamp(max=cdf.shape[-1] - 1)
    mass = cdf.gather(-1, above) - cdf.gather(-1, below)
    within = (levels - cdf.gather(-1, below)) / torch.where(mass < 1e-5, 1, mass)
    return edges.gather(-1, below).lerp(edges.gather(-1, above), within)


def march(
    field: Field,
    origins: Tensor,
    directions: Tensor,
    extent: float,
    counts: tuple[int, int],
    density_scale: float,
    closed: bool = False,
    random: SampleRandom | None = None,
) -> Samples:
    """Stratified and then importance samples, between `extent` before the origin and `extent` behind it."""
    near, length = origins.norm(dim=2, keepdim=True) - extent, directions.norm(dim=2, keepdim=True)

    def look(positions: Tensor) -> tuple[Tensor, Tensor]:
        raw, hidden = field(origins[:, :, None] + (near + 2 * extent * positions)[..., None] * directions[:, :, None])
        return density(raw, density_scale, random), hidden

    def weights_of(positions: Tensor, densities: Tensor) -> Tensor:
        return weigh(densities, positions.diff() * (2 * extent * length), closed)

    positions = spaced(counts[0], directions, random)
    densities, hidden = look(positions)
    weights = weights_of(positions, densities)
    if counts[1]:
        levels = random.uniform(directions.shape[1], counts[1]) if random else spaced(counts[1], directions, None)
        finer = resample(positions, weights, levels)
        pairs = zip((positions, densities, hidden), (finer, *look(finer)), strict=True)
        positions, densities, hidden = (torch.cat(pair, dim=2) for pair in pairs)
        # Sorting the weights back is cheaper than sorting the features.
        ordered, order = positions.sort(stable=True)
        weights = weights_of(ordered, densities.gather(-1, order)).gather(-1, order.argsort())
    return Samples(near + 2 * extent * positions, weights, hidden)


def march_outside(
    field: Field, origins: Tensor, directions: Tensor, start: float, count: int, random: SampleRandom | None = None
) -> Samples:
    """The inverted sphere of NeRF++: where a ray leaves spheres of radius 1/q, for q from `start` down to 0."""
    q, unit = start * (1 - spaced(count, directions, random))[..., None], F.normalize(directions, dim=2)[:, :, None]
    nearest = origins[:, :, None] - (origins[:, :, None] * unit).sum(3, keepdim=True) * unit
    outward = q * nearest + (1 - (q * nearest).square().sum(3, keepdim=True)).clamp(min=0).sqrt() * unit
    raw, hidden = field(torch.cat([outward, q], dim=3))
    return Samples(1 / q[..., 0], weigh(density(raw, 1.0, random), -q[..., 0].diff(), closed=True), hidden)


def density(raw: Tensor, scale: float, random: SampleRandom | None) -> Tensor:
    """The noise keeps a field that is empty everywhere from staying so."""
    return scale * F.relu(raw.float() + random.normal(*raw.shape[1:]) if random else raw.float())


def _running_sum(size: int, device: torch.device) -> Tensor:
    """As a matrix, which unlike `cumsum` is deterministic on a GPU."""
    return torch.ones(size, size, device=device).triu()
