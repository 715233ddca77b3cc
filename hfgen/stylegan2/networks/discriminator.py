"""StyleGAN2's discriminator."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin  # noqa: F401  (the stock loader looks for ModelMixin in this module)
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

from hfgen.errors import UserError
from hfgen.models.base import StrictModel
from hfgen.runtime.precision import laid_out
from hfgen.stylegan2.networks.convolution import Filter
from hfgen.stylegan2.networks.layers import SQRT_HALF, Conv, Dense, Plan, own_precision
from hfgen.stylegan2.networks.mapping import Mapping


def with_minibatch_std(x: Tensor, group: int | None, features: int) -> Tensor:
    """Append channels that hold the spread within each group. Of n samples, i belongs to group i mod (n / group)."""
    group = min(group or len(x), len(x))
    if len(x) % group:
        raise UserError(f"The discriminator takes batches in groups of {group}, which {len(x)} images do not make.")
    spread = (x.unflatten(0, (group, -1)).var(0, correction=0) + 1e-8).sqrt()
    means = spread.unflatten(1, (features, -1)).mean((2, 3, 4)).repeat(group, 1)
    return torch.cat([x, means[:, :, None, None].expand(-1, -1, *x.shape[2:])], dim=1)


class DiscriminatorBlock(nn.Module):
    def __init__(self, side: int, plan: Plan, image_channels: int) -> None:
        super().__init__()
        width, outputs = plan.channels(side), plan.channels(side // 2)
        self.filter = Filter(plan.taps) if plan.arch == "skip" else None
        self.fromrgb = Conv(image_channels, width, 1, plan) if self.filter or side == plan.resolution else None
        self.conv0 = Conv(width, width, 3, plan)
        self.conv1 = Conv(width, outputs, 3, plan, "down")
        self.skip = Conv(width, outputs, 1, plan, "down", linear=True) if plan.arch == "resnet" else None

    def forward(self, x: Tensor | None, image: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self.fromrgb is not None:
            seen = self.fromrgb(laid_out(image.to(dtype)))
            x = seen if x is None else x.to(dtype) + seen
        assert x is not None
        x, image = x.to(dtype), image if self.filter is None else self.filter.down(image)
        if self.skip is None:
            return self.conv1(self.conv0(x)), image
        return self.conv1(self.conv0(x), SQRT_HALF) + self.skip(x, SQRT_HALF), image


class Head(nn.Module):
    """The 4×4 block, in float32."""

    def __init__(self, plan: Plan, image_channels: int, outputs: int, group: int | None, features: int) -> None:
        super().__init__()
        width, self.group, self.features = plan.channels(4), group, features
        sees_image = plan.arch == "skip" or plan.resolution == 4
        self.fromrgb = Conv(image_channels, width, 1, replace(plan, clamp=None)) if sees_image else None
        self.conv = Conv(width + features, width, 3, plan)
        self.fc = Dense(16 * width, width, activated=True)
        self.out = Dense(width, outputs)

    def forward(self, x: Tensor | None, image: Tensor) -> Tensor:
        parts = ([] if x is None else [x.float()]) + (
            [] if self.fromrgb is None else [self.fromrgb(laid_out(image.float()))]
        )
        x = sum(parts[1:], parts[0])
        x = with_minibatch_std(x, self.group, self.features) if self.features else x
        return self.out(self.fc(self.conv(laid_out(x)).flatten(1)))


class StyleGAN2Discriminator(StrictModel, ConfigMixin):
    """The arguments that it shares with `StyleGAN2Generator` mean the same.

    Args:
        arch: `resnet`, `orig` or `skip`.
        mbstd_group, mbstd_features: The minibatch standard deviation's group size (None: the batch) and channel count.
        projection_dim: The width of the label's projection; by default that of the 4×4 block.
        outputs: How many numbers an unconditional network gives for each image.
    """

    _repeated_blocks = ["DiscriminatorBlock"]

    @register_to_config
    def __init__(
        self,
        sample_size: int = 32,
        in_channels: int = 3,
        label_dim: int = 0,
        arch: str = "resnet",
        channel_base: int = 32768,
        channel_max: int = 512,
        half_levels: int = 4,
        clamp: float | None = 256,
        resample_taps: Sequence[float] = (1, 3, 3, 1),
        mbstd_group: int | None = 4,
        mbstd_features: int = 1,
        projection_dim: int | None = None,
        mapping_layers: int = 8,
        mapping_rate: float = 0.01,
        embed_dim: int | None = None,
        mapping_dim: int | None = None,
        outputs: int = 1,
    ) -> None:
        super().__init__()
        self.plan = Plan(sample_size, arch, channel_base, channel_max, half_levels, clamp, resample_taps)
        outputs = (projection_dim or self.plan.channels(4)) if label_dim else outputs
        self.blocks = nn.ModuleList(DiscriminatorBlock(side, self.plan, in_channels) for side in self.plan.sides[:0:-1])
        self.head = Head(self.plan, in_channels, outputs, mbstd_group, mbstd_features)
        self.mapping = None
        if label_dim:
            self.mapping = Mapping(0, label_dim, outputs, mapping_layers, mapping_rate, embed_dim, mapping_dim)

    def freeze(self, count: int) -> None:
        """Freeze-D: stop training the first `count` convolutions, from the highest resolution down."""
        layers = [layer for layer in self.blocks.modules() if isinstance(layer, Conv)]
        for layer in layers[:count]:
            layer.requires_grad_(False)

    def forward(self, images: Tensor, labels: Tensor | None = None, fade: Tensor | None = None) -> Tensor:
        """Logits, [N, 1]. Never mix real and generated images in one call: they would share minibatch statistics.

        A `skip` network can grow: smaller images enter at their own block, and `fade` is that block's share.
        """
        x, entry, first = None, (self.plan.resolution // images.shape[2]).bit_length() - 1, images
        with own_precision(self.head.out.weight) as half:
            for level, block in list(enumerate(self.blocks))[entry:]:
                if level == entry > 0:  # so that nothing jumps when the block before it starts to fade in
                    x = block.get_submodule("fromrgb")(laid_out(images))
                if level == entry + 1 and fade is not None and x is not None:
                    halved = laid_out(F.avg_pool2d(first, 2))
                    x, images = block.get_submodule("fromrgb")(halved).lerp(x.float(), fade), halved.lerp(images, fade)
                x, images = block(x, images, self.plan.dtype(self.plan.resolution >> level, half))
            output = self.head(x, images)
            if self.mapping is None:
                return output
            return (output * self.mapping(None, labels)).sum(1, keepdim=True) / math.sqrt(output.shape[1])
