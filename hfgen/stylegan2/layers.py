"""The layers of style-based networks.

They have an equalised learning rate: weights are stored at unit variance, and scaled when they are used.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hfgen.errors import UserError
from hfgen.models.classes import ClassTable
from hfgen.stylegan2.convolution import Filter, convolve

ARCHITECTURES = ("orig", "skip", "resnet")
SQRT_HALF = math.sqrt(0.5)


@dataclass(frozen=True)
class NetworkSpec:
    """What the blocks of one network have in common."""

    resolution: int
    arch: str
    channel_base: int
    channel_max: int
    half_levels: int
    clamp: float | None
    taps: Sequence[float]

    def __post_init__(self) -> None:
        if self.resolution < 4 or self.resolution & (self.resolution - 1):
            raise UserError(f"The resolution must be a power of two, and at least 4, not {self.resolution}.")
        if self.arch not in ARCHITECTURES:
            raise UserError(f"Unknown architecture {self.arch!r}. Choose one of {', '.join(ARCHITECTURES)}.")
        if self.channel_base < self.resolution:
            raise UserError(f"A channel_base of {self.channel_base} leaves no channels. Use {self.resolution} or more.")

    @property
    def sides(self) -> list[int]:
        return [2**level for level in range(2, self.resolution.bit_length())]

    def channels(self, side: int) -> int:
        return min(self.channel_base // side, self.channel_max)

    def dtype(self, side: int, half: torch.dtype) -> torch.dtype:
        return half if side >= max(2 * self.resolution >> self.half_levels, 8) else torch.float32


@contextmanager
def manual_precision(weight: Tensor) -> Iterator[torch.dtype]:
    """Switch autocast off, and yield the dtype of the half-precision blocks: autocast's, or else the weights'."""
    device = weight.device.type
    half = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        yield half


def activate(x: Tensor, bias: Tensor, gain: float = 1.0, clamp: float | None = None) -> Tensor:
    """clamp(gain·√2·lrelu(x + bias)). `bias` is [C, 1, 1], or anything else that broadcasts."""
    x = F.leaky_relu(x + bias.to(x.dtype), 0.2) * (math.sqrt(2) * gain)
    return x if clamp is None else F.hardtanh(x, -gain * clamp, gain * clamp)


class Dense(nn.Module):
    """A linear layer that always computes in float32. `rate` multiplies its learning rate."""

    def __init__(
        self, inputs: int, outputs: int, activated: bool = False, rate: float = 1.0, bias: float = 0.0
    ) -> None:
        super().__init__()
        self.activated, self.rate, self.gain = activated, rate, rate / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full([outputs], bias))

    def forward(self, x: Tensor) -> Tensor:
        y = torch.addmm(self.bias.float(), x.float(), self.weight.float().T, beta=self.rate, alpha=self.gain)
        return F.leaky_relu(y, 0.2) * math.sqrt(2) if self.activated else y


class Conv(nn.Module):
    """A convolution with a bias and the activation or, if `linear`, with neither."""

    is_linear_map = True

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        spec: NetworkSpec,
        resample: Literal["up", "down"] | None = None,
        linear: bool = False,
    ) -> None:
        super().__init__()
        self.resample, self.clamp, self.filter = resample, spec.clamp, Filter(spec.taps)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, size, size))
        self.bias = None if linear else nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, gain: float = 1.0) -> Tensor:
        weight = self.weight * ((gain if self.bias is None else 1) / math.sqrt(math.prod(self.weight.shape[1:])))
        if self.resample == "up":
            x = self.filter.convolve_up(x, weight)
        elif self.resample == "down":
            x = self.filter.convolve_down(x, weight)
        else:
            x = convolve(x, weight, padding=weight.shape[2] // 2)
        return x if self.bias is None else activate(x, self.bias[:, None, None], gain, self.clamp)


class StyledConv(nn.Module):
    """A 3×3 convolution that a style modulates and that is then demodulated, with noise, a bias and the activation.

    The style scales the activations and not the weights, so one ordinary convolution serves the whole batch.
    """

    is_linear_map = True

    noise_const: Tensor

    def __init__(
        self, inputs: int, outputs: int, w_dim: int, side: int, spec: NetworkSpec, up: bool, noisy: bool
    ) -> None:
        super().__init__()
        self.up, self.clamp, self.filter = up, spec.clamp, Filter(spec.taps)
        self.affine = Dense(w_dim, inputs, bias=1.0)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3))
        self.bias = nn.Parameter(torch.zeros(outputs))
        if noisy:
            self.noise_strength = nn.Parameter(torch.zeros(()))
            self.register_buffer("noise_const", torch.randn(side, side))

    def forward(self, x: Tensor, w: Tensor, noise: Tensor | None, gain: float = 1.0) -> Tensor:
        style, weight = self.affine(w), self.weight.float()
        if x.dtype == torch.float16:  # avoids overflow; demodulation cancels both factors
            weight = weight / (math.sqrt(weight[0].numel()) * weight.abs().amax((1, 2, 3), keepdim=True))
            style = style / style.abs().amax(1, keepdim=True)
        demodulation = (style.square() @ weight.square().sum((2, 3)).T + 1e-8).rsqrt()
        x = x * style.to(x.dtype)[:, :, None, None]
        x = self.filter.convolve_up(x, weight) if self.up else convolve(x, weight, padding=1)
        x = x * demodulation.to(x.dtype)[:, :, None, None]
        if noise is not None:
            x = x + (self.noise_strength * noise).to(x.dtype)
        return activate(x, self.bias[:, None, None], gain, self.clamp)


class ToImage(nn.Module):
    """A modulated 1×1 convolution without demodulation or activation. Its result is float32."""

    def __init__(self, inputs: int, outputs: int, w_dim: int, clamp: float | None) -> None:
        super().__init__()
        self.clamp = clamp
        self.affine = Dense(w_dim, inputs, bias=1.0)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 1, 1))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        # With so few outputs, each sample's own weights are far smaller than its scaled activations would be.
        weights = self.weight[:, :, 0, 0].T * (self.affine(w) / math.sqrt(x.shape[1]))[:, :, None]
        image = (x.flatten(2).transpose(1, 2) @ weights.to(x.dtype)).float() + self.bias
        image = image.transpose(1, 2).unflatten(2, x.shape[2:])
        return image if self.clamp is None else F.hardtanh(image, -self.clamp, self.clamp)


def _normalised(x: Tensor) -> Tensor:
    return x * (x.square().mean(1, keepdim=True) + 1e-8).rsqrt()


class Mapping(nn.Module):
    """From a latent and a label to w, or from a label alone to the discriminator's projection.

    `embed_dim` and `hidden_dim` default to `w_dim`.
    """

    def __init__(
        self,
        z_dim: int,
        label_dim: int,
        w_dim: int,
        layers: int,
        rate: float,
        embed_dim: int | None,
        hidden_dim: int | None,
    ) -> None:
        super().__init__()
        self.w_dim, self.label_dim = w_dim, label_dim
        embed_dim = (embed_dim or w_dim) if label_dim else 0
        self.embed = Dense(label_dim, embed_dim) if label_dim else None
        self.class_tables = {"embed.weight": ClassTable(-0.5)} if label_dim else {}
        widths = [z_dim + embed_dim, *[hidden_dim or w_dim] * (layers - 1), w_dim]
        self.layers = nn.Sequential(
            *(Dense(widths[i], widths[i + 1], activated=True, rate=rate) for i in range(layers))
        )

    def forward(self, z: Tensor | None, labels: Tensor | None) -> Tensor:
        parts = [] if z is None else [z.float()]
        if self.embed is not None:
            parts.append(self.embed(labels))
        return self.layers(torch.cat([_normalised(part) for part in parts], dim=1))


class MeanAccumulator(nn.Module):
    """The mean of what a step's micro-batches report, over all processes. It is empty between steps."""

    sums: Tensor

    def __init__(self, size: int = 1) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(size + 1), persistent=False)

    def add(self, value: Tensor) -> None:
        if self.training and torch.is_grad_enabled():  # validation must not change the statistics
            row = torch.cat([value.detach().flatten(), self.sums.new_ones(1)])
            self.sums.add_(torch.where(row.isfinite().all(), row, 0))

    def pop(self, mean_across_processes: Callable[[Tensor], Tensor], otherwise: Tensor) -> Tensor:
        """Return the mean, or `otherwise` if no finite value was added, and reset."""
        sums = mean_across_processes(self.sums.clone())
        self.sums.zero_()
        return torch.where(sums[-1] > 0, sums[:-1] / sums[-1], otherwise).reshape(otherwise.shape)
