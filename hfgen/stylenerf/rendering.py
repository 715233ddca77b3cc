"""Volume rendering: the cameras, their rays, where a ray is sampled, and how much each sample counts.

Cameras are pinholes that look at the origin, with z up. The frontal one sits on +x. Samples run along the last axis.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hfgen.runtime.randomness import SampleRandom
from hfgen.stylenerf.settings import check_camera_prior

MAX_PITCH = math.pi / 2 - 1e-3
"""At the poles a camera has no sideways direction."""


class Cameras(NamedTuple):
    """Each field is [N]. Yaw and pitch (the height above the equator) are in radians, and `fov` is in degrees."""

    yaw: Tensor
    pitch: Tensor
    radius: Tensor
    fov: Tensor

    def frame(self) -> tuple[Tensor, Tensor]:
        """The position, [N, 3], and the axes right, up and backwards as the rows of [N, 3, 3]."""
        yaw, pitch = self.yaw, self.pitch
        back = torch.stack([pitch.cos() * yaw.cos(), pitch.cos() * yaw.sin(), pitch.sin()], dim=1)
        right = torch.stack([-yaw.sin(), yaw.cos(), torch.zeros_like(yaw)], dim=1)
        return self.radius[:, None] * back, torch.stack([right, torch.linalg.cross(back, right), back], dim=1)

    def rays(self, screen: Tensor) -> tuple[Tensor, Tensor]:
        """The origin, [N, 1, 3], and directions through `screen`, [N or 1, P, 2]. Their length is 1 along the axis."""
        position, axes = self.frame()
        local = F.pad(screen * self._half_width(), (0, 1), value=-1)
        return position[:, None], (local[..., None] * axes[:, None]).sum(2)

    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Where points, [N, P, 3], lie on the screen, and their depths."""
        position, axes = self.frame()
        local = ((points - position[:, None])[:, :, None] * axes[:, None]).sum(3)
        return local[..., :2] / (-local[..., 2:] * self._half_width()), -local[..., 2]

    def _half_width(self) -> Tensor:
        return (self.fov.deg2rad() / 2).tan()[:, None, None]


def on_screen(rows: Tensor, columns: Tensor, side: int) -> Tensor:
    """The centres of pixels as (x, y), which run from −1 to 1, rightwards and upwards."""
    return torch.stack([(2 * columns + 1) / side - 1, 1 - (2 * rows + 1) / side], dim=-1)


def pixel_grid(side: int, device: torch.device | None = None) -> Tensor:
    """[1, side², 2], row by row."""
    index = torch.arange(side**2, device=device)[None]
    return on_screen(index // side, index % side, side)


@dataclass(frozen=True)
class CameraPrior:
    """The distribution of training cameras: an interval each for yaw, pitch and radius.

    A camera's modes are those three numbers, scaled so that 0 and 1 are the ends of each interval. Under `normal`, the
    half-width of the first two intervals is one standard deviation.
    """

    distribution: str = "normal"
    yaw: Sequence[float] = (-0.3, 0.3)
    pitch: Sequence[float] = (-0.155, 0.155)
    radius: Sequence[float] = (1.0, 1.0)
    fov: float = 12.0
    extent: float = 0.12
    """The object lies within this distance of the origin."""

    def __post_init__(self) -> None:
        check_camera_prior(self)

    def modes(self, uniform: Tensor) -> Tensor:
        """From uniform numbers, [N, 3], to the modes of random cameras."""
        angles, radius = uniform.split([2, 1], dim=1)
        if self.distribution == "normal":
            angles = 0.5 + torch.erfinv(2 * angles - 1) / math.sqrt(2)  # an Apple GPU has no ndtri
        elif self.distribution == "sphere" and self.pitch[0] < self.pitch[1]:  # uniform by area
            low, high = map(math.sin, self.pitch)
            pitch = (low + (high - low) * angles[:, 1]).asin()
            angles = torch.stack([angles[:, 0], (pitch - self.pitch[0]) / (self.pitch[1] - self.pitch[0])], dim=1)
        return torch.cat([angles, radius], dim=1)

    def cameras(self, modes: Tensor) -> Cameras:
        intervals = self.yaw, self.pitch, self.radius
        yaw, pitch, radius = (low + (high - low) * mode for (low, high), mode in zip(intervals, modes.T, strict=True))
        return Cameras(yaw, pitch.clamp(-MAX_PITCH, MAX_PITCH), radius, torch.full_like(yaw, self.fov))


Field = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From points, [N, P, S, D], to their raw densities, [N, P, S], and hidden features, [N, P, S, H]."""


class Samples(NamedTuple):
    """The samples along each of [N, P] rays. `depths` are not sorted."""

    depths: Tensor
    weights: Tensor
    hidden: Tensor


def positional_encoding(points: Tensor, frequencies: int) -> Tensor:
    """For k = 0, 1, …: sin(2ᵏπp) of every coordinate, then cos(2ᵏπp)."""
    angles = points.float()[..., None, :] * (math.pi * 2.0 ** torch.arange(frequencies, device=points.device))[:, None]
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)


def compositing_weights(densities: Tensor, spacings: Tensor, closed: bool) -> Tensor:
    """w = α·T for samples in order. The last has no spacing: it stops the ray if `closed`, and is otherwise empty."""
    optical = densities[..., :-1] * spacings
    transmittance = (-F.pad(optical, (1, 0)) @ _running_sum(densities.shape[-1], densities.device)).exp()
    return transmittance * F.pad(-(-optical).expm1(), (0, 1), value=float(closed))


def stratified_samples(count: int, like: Tensor, random: SampleRandom | None) -> Tensor:
    """[N, P, count] from 0 to 1. With `random`, each is redrawn between the midpoints to its neighbours."""
    even = torch.linspace(0, 1, count, device=like.device)
    if random is None:
        return even.expand(*like.shape[:2], -1)
    low, high = (even - 0.5 / (count - 1)).clamp(min=0), (even + 0.5 / (count - 1)).clamp(max=1)
    return low + (high - low) * random.uniform(like.shape[1], count)


@torch.no_grad()
def importance_samples(positions: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    """Invert, at `levels`, the distribution that gives each inner sample's weight to the bin between its midpoints."""
    edges, masses = (positions[..., 1:] + positions[..., :-1]) / 2, weights[..., 1:-1] + 1e-5
    cdf = F.pad(masses / masses.sum(-1, keepdim=True), (1, 0)) @ _running_sum(edges.shape[-1], edges.device)
    above = (cdf[..., None, :] <= levels[..., None]).sum(-1)  # `searchsorted`, which ONNX lacks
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

    def query(positions: Tensor) -> tuple[Tensor, Tensor]:
        raw, hidden = field(origins[:, :, None] + (near + 2 * extent * positions)[..., None] * directions[:, :, None])
        return density(raw, density_scale, random), hidden

    def weights_of(positions: Tensor, densities: Tensor) -> Tensor:
        return compositing_weights(densities, positions.diff() * (2 * extent * length), closed)

    positions = stratified_samples(counts[0], directions, random)
    densities, hidden = query(positions)
    weights = weights_of(positions, densities)
    if counts[1]:
        levels = (
            random.uniform(directions.shape[1], counts[1])
            if random
            else stratified_samples(counts[1], directions, None)
        )
        finer = importance_samples(positions, weights, levels)
        pairs = zip((positions, densities, hidden), (finer, *query(finer)), strict=True)
        positions, densities, hidden = (torch.cat(pair, dim=2) for pair in pairs)
        # Sorting the weights back is cheaper than sorting the features.
        # ONNX has no such option, and its sort is always stable.
        ordered, order = positions.sort() if torch.compiler.is_exporting() else positions.sort(stable=True)
        weights = weights_of(ordered, densities.gather(-1, order)).gather(-1, order.argsort())
    return Samples(near + 2 * extent * positions, weights, hidden)


def march_background(
    field: Field, origins: Tensor, directions: Tensor, start: float, count: int, random: SampleRandom | None = None
) -> Samples:
    """The inverted sphere of NeRF++: where a ray leaves spheres of radius 1/q, for q from `start` down to 0."""
    q, unit = (
        start * (1 - stratified_samples(count, directions, random))[..., None],
        F.normalize(directions, dim=2)[:, :, None],
    )
    nearest = origins[:, :, None] - (origins[:, :, None] * unit).sum(3, keepdim=True) * unit
    outward = q * nearest + (1 - (q * nearest).square().sum(3, keepdim=True)).clamp(min=0).sqrt() * unit
    raw, hidden = field(torch.cat([outward, q], dim=3))
    return Samples(
        1 / q[..., 0], compositing_weights(density(raw, 1.0, random), -q[..., 0].diff(), closed=True), hidden
    )


def density(raw: Tensor, scale: float, random: SampleRandom | None) -> Tensor:
    """ReLU of the raw density. The noise of training gives a gradient to a field that is empty everywhere."""
    raw = raw.float()
    if random is not None:
        raw = raw + random.normal(*raw.shape[1:])
    return scale * F.relu(raw)


def _running_sum(size: int, device: torch.device) -> Tensor:
    """The matrix of a cumulative sum, which unlike `cumsum` is deterministic on a GPU."""
    return torch.ones(size, size, device=device).triu()
