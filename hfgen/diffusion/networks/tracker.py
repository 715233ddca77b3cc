"""What TBSM keeps for each feature space: the features' normalisation, and the tracker."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hfgen.config.conditions import Conditions
from hfgen.diffusion.networks.conditions import ConditionEmbedding, rms
from hfgen.diffusion.networks.layers import attend
from hfgen.diffusion.networks.transformer import (
    from_patches,
    patch_grid,
    position_table,
    sinusoids,
    smallest_patch,
    to_patches,
)

_TIME_FEATURES, _RMS_EPS, _LEAST_VARIANCE = 128, 1e-6, 1e-5
_IMAGE_PATCH = 4
"""A conditioning image is resized so that each token has a patch of this side."""


class SpectralLinear(nn.Linear):
    """Divided by its largest singular value. Only `refine` updates that estimate; a forward pass does not."""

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
    """A small transformer that learns the mean scattering vector at a feature map of `shape`. It starts at zero.

    A map of more than `max_tokens` positions is cut into patches.
    """

    positions: Tensor

    def __init__(
        self,
        shape: tuple[int, ...],
        num_classes: int,
        width: int,
        depth: int,
        heads: int,
        max_tokens: int,
        conditions: Conditions | None = None,
    ) -> None:
        super().__init__()
        channels, rows, columns = shape
        self.patch = smallest_patch(rows, columns, max_tokens)
        positions = position_table(*patch_grid(rows, columns, self.patch), width)
        self.register_buffer("positions", positions, persistent=False)
        self.classes = nn.Parameter(torch.randn(max(1, num_classes), width))
        self.time, self.condition = SpectralLinear(_TIME_FEATURES, width), SpectralLinear(2 * width, width)
        self.stem = SpectralLinear(channels * self.patch**2, width)
        self.blocks = nn.Sequential(*(TrackerBlock(width, heads) for _ in range(depth)))
        self.head = nn.Linear(width, channels * self.patch**2, bias=False)
        nn.init.zeros_(self.head.weight)
        image_channels, text_dim, number_dim = (conditions or Conditions()).network_options.values()
        self.image_size = [_IMAGE_PATCH * side for side in patch_grid(rows, columns, self.patch)]
        self.condition_stem = SpectralLinear(image_channels * _IMAGE_PATCH**2, width) if image_channels else None
        self.conditions = ConditionEmbedding(width, text_dim, number_dim, False) if text_dim or number_dim else None

    def refine(self) -> None:
        for layer in self.modules():
            if isinstance(layer, SpectralLinear):
                layer.refine()

    def forward(
        self, query: Tensor, labels: Tensor | None, t: Tensor, others: Mapping[str, Tensor] | None = None
    ) -> Tensor:
        """`others` are the generator's further conditions. Without them, it would learn the mean over them all."""
        others = others or {}
        label = self.classes.expand(len(query), -1) if labels is None else labels @ self.classes
        if self.conditions is not None:
            text, mask = others.get("encoder_hidden_states"), others.get("encoder_attention_mask")
            label = label + self.conditions(text, mask, others.get("numbers"))[0]
        time = F.silu(rms(self.time(sinusoids(1000 * t, _TIME_FEATURES))))
        condition = F.silu(rms(self.condition(torch.cat([label, time], dim=1))))
        x = F.silu(rms(self.stem(to_patches(query, self.patch)))) + self.positions + condition[:, None]
        if self.condition_stem is not None:
            image = F.interpolate(others["condition_image"], self.image_size, mode="bilinear", antialias=True)
            x = x + F.silu(rms(self.condition_stem(to_patches(image, _IMAGE_PATCH))))
        return from_patches(self.head(self.blocks(x)), self.patch, *query.shape[2:])


class FeatureNorm(nn.Module):
    """Standardises each channel of [N, C, H, W] by running moments of the real features, and each token by its RMS.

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
        """Moments that are not finite are skipped, like the optimiser step of the same batch."""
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
            h = h * (h.square().mean(1, keepdim=True) + _RMS_EPS**2).rsqrt()
        return h
