"""TBSM's tracker: a small transformer that learns the mean scattering vector at a point of a feature space."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hfgen.diffusion.networks import tokens
from hfgen.diffusion.networks.layers import attend

_TIME_FEATURES = 128


def rms(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


class SpectralLinear(nn.Linear):
    """Divided by its largest singular value. Only `refine` changes that estimate, so calls leave no trace."""

    direction: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.register_buffer("direction", torch.randn(inputs))
        for _ in range(15):
            self.refine()

    @torch.no_grad()
    def refine(self) -> None:
        """One power iteration."""
        self.direction.copy_(F.normalize(self.weight @ self.direction @ self.weight, dim=0))

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            weight = self.weight / (self.weight @ self.direction).norm()
        return F.linear(x, weight)


class TrackerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.proj = SpectralLinear(width, 3 * width), SpectralLinear(width, width)
        self.up, self.down = SpectralLinear(width, 4 * width), SpectralLinear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.proj(attend(self.qkv(rms(x)).unflatten(2, (3, self.heads, -1))))
        return x + self.down(F.silu(self.up(rms(x))))


class Tracker(nn.Module):
    """From a feature map of `shape` to another, at first zero. A map of over `max_tokens` places is cut in patches."""

    positions: Tensor

    def __init__(
        self, shape: tuple[int, ...], num_classes: int, width: int, depth: int, heads: int, max_tokens: int
    ) -> None:
        super().__init__()
        channels, rows, columns = shape
        self.patch = tokens.smallest_patch(rows, columns, max_tokens)
        positions = tokens.position_table(*tokens.patch_grid(rows, columns, self.patch), width)
        self.register_buffer("positions", positions, persistent=False)
        self.classes = nn.Parameter(torch.randn(max(1, num_classes), width))
        self.time, self.condition = SpectralLinear(_TIME_FEATURES, width), SpectralLinear(2 * width, width)
        self.stem = SpectralLinear(channels * self.patch**2, width)
        self.blocks = nn.Sequential(*(TrackerBlock(width, heads) for _ in range(depth)))
        self.head = nn.Linear(width, channels * self.patch**2, bias=False)
        nn.init.zeros_(self.head.weight)

    def refine(self) -> None:
        for layer in self.modules():
            if isinstance(layer, SpectralLinear):
                layer.refine()

    def forward(self, query: Tensor, labels: Tensor | None, t: Tensor) -> Tensor:
        label = self.classes.expand(len(query), -1) if labels is None else labels @ self.classes
        time = F.silu(rms(self.time(tokens.sinusoids(1000 * t, _TIME_FEATURES))))
        condition = F.silu(rms(self.condition(torch.cat([label, time], dim=1))))
        x = F.silu(rms(self.stem(tokens.to_patches(query, self.patch)))) + self.positions + condition[:, None]
        return tokens.from_patches(self.head(self.blocks(x)), self.patch, *query.shape[2:])
