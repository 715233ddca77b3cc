"""Magnitude-preserving operations and layers (Karras et al. 2024, arXiv 2312.02696, appendix B)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def normalise(x: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """x / (ε + RMS(x)) along `dim`, with the RMS taken in float32."""
    norm = torch.linalg.vector_norm(x, dim=dim, keepdim=True, dtype=torch.float32)
    return x / (1e-4 + norm * math.sqrt(norm.numel() / x.numel())).to(x.dtype)


def mp_silu(x: Tensor) -> Tensor:
    return F.silu(x) / 0.596


def mp_sum(a: Tensor, b: Tensor, t: float) -> Tensor:
    """A blend of two uncorrelated signals that keeps their magnitude."""
    return a.lerp(b.to(a.dtype), t) / math.hypot(1 - t, t)


def mp_cat(a: Tensor, b: Tensor, t: float) -> Tensor:
    """A concatenation in which `b` has the share `t`, whatever the two channel counts."""
    scale = math.sqrt(a.shape[1] + b.shape[1]) / math.hypot(1 - t, t)
    return torch.cat([a * (scale * (1 - t) / math.sqrt(a.shape[1])), b * (scale * t / math.sqrt(b.shape[1]))], dim=1)


class MPFourier(nn.Module):
    freqs: Tensor
    phases: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("freqs", 2 * math.pi * torch.randn(features))
        self.register_buffer("phases", 2 * math.pi * torch.rand(features))

    def forward(self, c_noise: Tensor) -> Tensor:
        return math.sqrt(2) * (c_noise.float()[:, None] * self.freqs.float() + self.phases.float()).cos()


class MPLayer(nn.Module):
    """A convolution, or with no `kernel` a linear layer, without bias. Each output's weights act with unit norm."""

    def __init__(self, inputs: int, outputs: int, kernel: int | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, *(() if kernel is None else (kernel, kernel))))

    def unit_weight(self) -> Tensor:
        return normalise(self.weight.float(), tuple(range(1, self.weight.ndim)))

    def forward(self, x: Tensor, gain: Tensor | float = 1.0) -> Tensor:
        fan_in = self.weight.numel() // len(self.weight)
        weight = (self.unit_weight() * (gain / math.sqrt(fan_in))).to(x.dtype)
        return F.linear(x, weight) if weight.ndim == 2 else F.conv2d(x, weight, padding=weight.shape[2] // 2)


@torch.no_grad()
def force_weight_norm(network: nn.Module) -> None:
    """Put the stored weights back on their sphere, so that the learning rate alone sets their relative change.

    Call it once before each step. The forward pass changes nothing, so it can be compiled and repeated freely.
    """
    for layer in network.modules():
        if isinstance(layer, MPLayer):
            layer.weight.copy_(layer.unit_weight())
