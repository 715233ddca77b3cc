"""The radiance fields. Their feature layers are linear, so a ray's samples can be summed before those layers."""

import math

import torch
from torch import Tensor, nn

from hfgen.stylegan2.networks.layers import Dense, activate
from hfgen.stylenerf.networks.volume import encode


class StyledLinear(nn.Module):
    """A 1×1 modulated layer on [N, ..., C], without its bias. Each sample's small weight matrix takes the style."""

    def __init__(self, inputs: int, outputs: int, w_dim: int, demodulates: bool) -> None:
        super().__init__()
        self.demodulates = demodulates
        self.affine = Dense(w_dim, inputs, bias=1.0)
        self.weight = nn.Parameter(torch.randn(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        weights = self.affine(w)[:, :, None] * self.weight.T
        scale = (
            (weights.square().sum(1, keepdim=True) + 1e-8).rsqrt() if self.demodulates else 1 / math.sqrt(x.shape[-1])
        )
        return (x.flatten(1, -2) @ (weights * scale).to(x.dtype)).unflatten(1, x.shape[1:-1])


class StyledField(nn.Module):
    """It reads a row of ws for each layer of its trunk, then one for the density and one for the features."""

    def __init__(
        self, coordinates: int, frequencies: int, width: int, depth: int, features: int, channels: int, w_dim: int
    ) -> None:
        super().__init__()
        self.frequencies, self.rows = frequencies, depth + 2
        widths = [2 * coordinates * frequencies] + [width] * depth
        self.trunk = nn.ModuleList(StyledLinear(inputs, width, w_dim, True) for inputs in widths[:-1])
        self.density = StyledLinear(width, 1, w_dim, False)
        self.features = StyledLinear(width, features, w_dim, False)
        self.colour = Dense(features, channels)

    def forward(self, points: Tensor, ws: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        x = encode(points, self.frequencies).to(dtype)
        for row, layer in enumerate(self.trunk):
            x = activate(layer(x, ws[:, row]), layer.get_parameter("bias"))
        return self.density(x, ws[:, self.rows - 2]).float()[..., 0] + self.density.bias, x

    def emit(self, hidden: Tensor, ws: Tensor, mass: Tensor | float = 1.0) -> Tensor:
        """Colour and features, side by side, of `hidden`: one sample's, or a sum whose weights add up to `mass`."""
        return _with_colour(
            self.features(hidden, ws[:, self.rows - 1]).float() + mass * self.features.bias, self.colour, mass
        )


class LatentField(nn.Module):
    """An ordinary MLP that takes a latent of its own, [N, z_dim], in place of styles."""

    rows = 0

    def __init__(
        self, coordinates: int, frequencies: int, width: int, depth: int, features: int, channels: int, z_dim: int
    ) -> None:
        super().__init__()
        self.frequencies = frequencies
        widths = [2 * coordinates * frequencies + z_dim] + [width] * depth
        self.trunk = nn.Sequential(
            *(layer for inputs in widths[:-1] for layer in (nn.Linear(inputs, width), nn.ReLU()))
        )
        self.density, self.features, self.colour = (
            nn.Linear(width, 1),
            nn.Linear(width, features),
            Dense(features, channels),
        )

    def forward(self, points: Tensor, z: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        inputs = [encode(points, self.frequencies), z[:, None, None].expand(*points.shape[:3], -1)]
        x = self.trunk(torch.cat(inputs, dim=3).to(self.density.weight.dtype))
        return self.density(x)[..., 0], x

    def emit(self, hidden: Tensor, z: Tensor, mass: Tensor | float = 1.0) -> Tensor:
        return _with_colour((hidden @ self.features.weight.T).float() + mass * self.features.bias, self.colour, mass)


def _with_colour(features: Tensor, colour: Dense, mass: Tensor | float) -> Tensor:
    return torch.cat([features @ (colour.gain * colour.weight.float().T) + mass * colour.bias, features], dim=-1)
