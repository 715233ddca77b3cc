"""The generator's parts: the radiance fields, and the blocks that upsample their rendering. Channels come last.

A field's feature layers are linear, so a ray's samples can be summed before those layers. The blocks have only 1×1
layers, which cannot tie a texture to the screen.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hfgen.errors import UserError
from hfgen.stylegan2.convolution import Filter
from hfgen.stylegan2.layers import Dense, MeanAccumulator, NetworkSpec, activate
from hfgen.stylenerf.rendering import positional_encoding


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
        if self.demodulates:
            weights = weights * (weights.square().sum(1, keepdim=True) + 1e-8).rsqrt()
        else:
            weights = weights * (1 / math.sqrt(x.shape[-1]))
        return (x.flatten(1, -2) @ weights.to(x.dtype)).unflatten(1, x.shape[1:-1])


class StyledField(nn.Module):
    """A modulated MLP. It reads a row of ws for each trunk layer, then one for density and one for features."""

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
        x = positional_encoding(points, self.frequencies).to(dtype)
        for row, layer in enumerate(self.trunk):
            x = activate(layer(x, ws[:, row]), layer.get_parameter("bias"))
        return self.density(x, ws[:, self.rows - 2]).float()[..., 0] + self.density.bias, x

    def read_out(self, hidden: Tensor, ws: Tensor, mass: Tensor | float = 1.0) -> Tensor:
        """Colour and features, side by side, of `hidden`: one sample's, or a sum whose weights add up to `mass`."""
        features = self.features(hidden, ws[:, self.rows - 1]).float() + mass * self.features.bias
        return _with_colour(features, self.colour, mass)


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
        self.density = nn.Linear(width, 1)
        self.features = nn.Linear(width, features)
        self.colour = Dense(features, channels)

    def forward(self, points: Tensor, z: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        inputs = [positional_encoding(points, self.frequencies), z[:, None, None].expand(*points.shape[:3], -1)]
        x = self.trunk(torch.cat(inputs, dim=3).to(self.density.weight.dtype))
        return self.density(x)[..., 0], x

    def read_out(self, hidden: Tensor, z: Tensor, mass: Tensor | float = 1.0) -> Tensor:
        return _with_colour((hidden @ self.features.weight.T).float() + mass * self.features.bias, self.colour, mass)


def _with_colour(features: Tensor, colour: Dense, mass: Tensor | float) -> Tensor:
    return torch.cat([features @ (colour.gain * colour.weight.float().T) + mass * colour.bias, features], dim=-1)


UPSAMPLERS = ("nn_cat", "pixelshuffle")


def interleave(top_left: Tensor, top_right: Tensor, bottom_left: Tensor, bottom_right: Tensor) -> Tensor:
    """Four [N, H, W, C] as one [N, 2H, 2W, C]."""
    rows = [torch.stack(pair, dim=3) for pair in ((top_left, top_right), (bottom_left, bottom_right))]
    return torch.stack(rows, dim=2).flatten(3, 4).flatten(1, 2)


def neighbour_means(x: Tensor) -> Tensor:
    """Upsample by 2. Each quarter of a pixel becomes the mean of the two neighbouring pixels that it touches."""
    padded = F.pad(x / 2, (0, 0, 1, 1, 1, 1))
    above, below, left, right = padded[:, :-2, 1:-1], padded[:, 2:, 1:-1], padded[:, 1:-1, :-2], padded[:, 1:-1, 2:]
    return interleave(above + left, above + right, below + left, below + right)


class Upsampler(nn.Module):
    """blur(nearest(x) + a learned correction)"""

    def __init__(self, channels: int, kind: str, spec: NetworkSpec) -> None:
        super().__init__()
        if kind not in UPSAMPLERS:
            raise UserError(f"Unknown upsampler {kind!r}. Choose one of {', '.join(UPSAMPLERS)}.")
        self.shuffles, self.filter, hidden = kind == "pixelshuffle", Filter(spec.taps), max(1, channels // 4)
        inputs, outputs = (channels, 4 * channels) if self.shuffles else (2 * channels, channels)
        self.weight0, self.bias0 = nn.Parameter(torch.randn(inputs, hidden)), nn.Parameter(torch.zeros(hidden))
        self.weight1, self.bias1 = nn.Parameter(torch.randn(hidden, outputs)), nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        first, second = ((weight / math.sqrt(len(weight))).to(x.dtype) for weight in (self.weight0, self.weight1))
        if self.shuffles:
            h = x @ first
        else:  # the first layer is linear, so it can run before upsampling, on a quarter of the pixels
            own, around = (x @ half for half in first.chunk(2))
            h = interleave(own, own, own, own) + neighbour_means(around)
        correction = activate(h, self.bias0) @ second + self.bias1.to(x.dtype)
        correction = interleave(*correction.unflatten(3, (-1, 4)).unbind(4)) if self.shuffles else correction
        doubled = (interleave(x, x, x, x) + correction).permute(0, 3, 1, 2)
        return self.filter(doubled, self.filter.size // 2, (self.filter.size - 1) // 2).permute(0, 2, 3, 1)


class PixelLayer(nn.Module):
    """A modulated 1×1 layer. It first divides its input by the root of `magnitude`, a running mean square."""

    magnitude: Tensor

    def __init__(self, inputs: int, outputs: int, w_dim: int, noise_side: int, clamp: float | None) -> None:
        super().__init__()
        self.clamp, self.linear, self.seen = clamp, StyledLinear(inputs, outputs, w_dim, True), MeanAccumulator()
        self.register_buffer("magnitude", torch.ones(()))
        if noise_side:
            self.noise_strength = nn.Parameter(torch.zeros(()))
            self.register_buffer("noise_const", torch.randn(noise_side, noise_side))

    def forward(self, x: Tensor, w: Tensor, noise: Tensor | None, upsampler: nn.Module | None = None) -> Tensor:
        if self.training:
            self.seen.add(torch.linalg.vector_norm(x.detach(), dtype=torch.float32).square() / x.numel())
        x = self.linear(x * self.magnitude.rsqrt().to(x.dtype), w)
        x = x if upsampler is None else upsampler(x)
        x = x if noise is None else x + (self.noise_strength * noise[:, 0, :, :, None]).to(x.dtype)
        return activate(x, self.linear.bias, clamp=self.clamp)


class UpsamplingBlock(nn.Module):
    def __init__(
        self, inputs: int, side: int, spec: NetworkSpec, w_dim: int, channels: int, upsampler: str, noisy: bool
    ) -> None:
        super().__init__()
        width, self.clamp = spec.channels(side), spec.clamp
        noise_side = side if noisy else 0
        self.layer0, self.layer1 = (PixelLayer(n, width, w_dim, noise_side, spec.clamp) for n in (inputs, width))
        self.upsampler = Upsampler(width, upsampler, spec)
        self.colour = StyledLinear(width, channels, w_dim, False)

    def forward(self, x: Tensor, ws: Tensor, noise: list[Tensor | None], upsamples: bool) -> tuple[Tensor, Tensor]:
        """The features, and what they add to the image. Unless it `upsamples`, it is an MLP for each point."""
        x = self.layer1(self.layer0(x, ws[:, 0], noise[0], self.upsampler if upsamples else None), ws[:, 1], noise[1])
        colour = self.colour(x, ws[:, 2]).float() + self.colour.bias
        return x, colour if self.clamp is None else F.hardtanh(colour, -self.clamp, self.clamp)
