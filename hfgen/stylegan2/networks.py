"""StyleGAN2's generator, z → w → image, and its discriminator."""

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
from hfgen.stylegan2.convolution import Filter
from hfgen.stylegan2.layers import SQRT_HALF, Conv, Dense, Mapping, NetworkSpec, StyledConv, ToImage, manual_precision


class StyledGenerator(StrictModel):
    """What every style-based generator has: a mapping from z to ws, the average w, and noise maps."""

    w_avg: Tensor
    labels: Tensor | None
    """Label vectors of the training data, to draw from when sampling is given none."""

    def __init__(self, mapping: Mapping, num_ws: int, noise_sides: Sequence[int], label_pool: int) -> None:
        super().__init__()
        self.mapping, self.num_ws, self.noise_sides = mapping, num_ws, noise_sides
        self.register_buffer("w_avg", torch.zeros(mapping.w_dim))
        self.register_buffer("labels", torch.zeros(label_pool, mapping.label_dim) if label_pool else None)

    @property
    def noise_size(self) -> int:
        """How many numbers the noise maps of one image hold."""
        return sum(side**2 for side in self.noise_sides)

    def const_noise(self) -> Tensor | None:
        maps = [buffer.flatten() for name, buffer in self.named_buffers() if name.endswith("noise_const")]
        return torch.cat(maps)[None] if maps else None

    def noise_maps(self, noise: Tensor | None, layers: int) -> list[Tensor | None]:
        """From [N or 1, noise_size] to a map for each layer."""
        sides = self.noise_sides
        if noise is None or not sides:
            return [None] * layers
        flat = noise.split([side**2 for side in sides], dim=1)
        return [values.reshape(-1, 1, side, side) for values, side in zip(flat, sides, strict=True)]

    def styles(self, z: Tensor, labels: Tensor | None = None, psi: float = 1.0, cutoff: int | None = None) -> Tensor:
        """ws, [N, num_ws, w_dim]. `psi` pulls its rows, or those below `cutoff`, towards the average w."""
        with manual_precision(self.w_avg):
            ws = self.mapping(z, labels)[:, None].repeat(1, self.num_ws, 1)
        if psi != 1:
            ws[:, :cutoff] = self.w_avg.float().lerp(ws[:, :cutoff].clone(), psi)
        return ws


class SynthesisBlock(nn.Module):
    """One resolution. The first has a learned constant in place of `conv0`."""

    def __init__(self, side: int, spec: NetworkSpec, w_dim: int, image_channels: int, noisy: bool) -> None:
        super().__init__()
        inputs, width = spec.channels(side // 2), spec.channels(side)
        self.side, self.filter = side, Filter(spec.taps)
        self.const = nn.Parameter(torch.randn(width, 4, 4)) if side == 4 else None
        self.conv0 = StyledConv(inputs, width, w_dim, side, spec, up=True, noisy=noisy) if side > 4 else None
        self.conv1 = StyledConv(width, width, w_dim, side, spec, up=False, noisy=noisy)
        is_residual = spec.arch == "resnet" and side > 4
        self.skip = Conv(inputs, width, 1, spec, "up", linear=True) if is_residual else None
        has_output = spec.arch == "skip" or side == spec.resolution
        self.torgb = ToImage(width, image_channels, w_dim, spec.clamp) if has_output else None

    def forward(
        self, x: Tensor, image: Tensor | None, ws: Tensor, noise: Sequence[Tensor | None]
    ) -> tuple[Tensor, Tensor | None]:
        """`ws` ends with this block's rows; the next block shares the last. `noise` has a map for each layer."""
        h = x if self.conv0 is None else self.conv0(x, ws[:, -3], noise[0])
        h = self.conv1(h, ws[:, -2], noise[-1], 1.0 if self.skip is None else SQRT_HALF)
        x = h if self.skip is None else h + self.skip(x, SQRT_HALF)
        if self.torgb is None:
            return x, None
        detail = self.torgb(x, ws[:, -1])
        return x, detail if image is None else self.filter.up(image) + detail


class StyleGAN2Generator(StyledGenerator, ConfigMixin):
    """`styles` maps z and a label to ws, and `forward` makes their image.

    Args:
        label_dim: The number of classes, or the length of a label vector; 0 for an unconditional network.
        channel_base, channel_max: The block at resolution r has min(channel_base / r, channel_max) channels.
        half_levels: How many of the highest resolutions compute in half precision under autocast.
        clamp: The limit on every convolution's output.
        label_pool: How many label vectors of the training data are kept, to draw from when sampling is given none.
    """

    _repeated_blocks = ["SynthesisBlock"]

    @register_to_config
    def __init__(
        self,
        sample_size: int = 32,
        out_channels: int = 3,
        label_dim: int = 0,
        z_dim: int = 512,
        w_dim: int = 512,
        mapping_layers: int = 8,
        mapping_rate: float = 0.01,
        embed_dim: int | None = None,
        mapping_dim: int | None = None,
        arch: str = "skip",
        channel_base: int = 32768,
        channel_max: int = 512,
        half_levels: int = 4,
        clamp: float | None = 256,
        use_noise: bool = True,
        resample_taps: Sequence[float] = (1, 3, 3, 1),
        label_pool: int = 0,
    ) -> None:
        spec = NetworkSpec(sample_size, arch, channel_base, channel_max, half_levels, clamp, resample_taps)
        mapping = Mapping(z_dim, label_dim, w_dim, mapping_layers, mapping_rate, embed_dim, mapping_dim)
        noise_sides = [side for side in spec.sides for _ in range(2)][1:] if use_noise else []
        super().__init__(mapping, 2 * len(spec.sides), noise_sides, label_pool)
        self.spec = spec
        self.blocks = nn.ModuleList(SynthesisBlock(side, spec, w_dim, out_channels, use_noise) for side in spec.sides)

    def forward(self, ws: Tensor, noise: Tensor | None = None) -> Tensor:
        """The image of `ws`. `noise` is [N or 1, noise_size]; None leaves it out."""
        maps = [None, *self.noise_maps(noise, self.num_ws - 1)]
        x, image = self.get_parameter("blocks.0.const").expand(ws.shape[0], -1, -1, -1), None
        with manual_precision(self.w_avg) as half:
            for level, block in enumerate(self.blocks):
                x = laid_out(x.to(self.spec.dtype(4 << level, half)))
                x, image = block(x, image, ws[:, : 2 * level + 2], maps[2 * level : 2 * level + 2])
        assert image is not None
        return image


def with_minibatch_std(x: Tensor, group: int | None, features: int) -> Tensor:
    """Append channels that hold the spread within each group. Of n samples, i belongs to group i mod (n / group)."""
    group = min(group or len(x), len(x))
    if len(x) % group:
        raise UserError(f"The discriminator takes batches in groups of {group}, which {len(x)} images do not make.")
    spread = (x.unflatten(0, (group, -1)).var(0, correction=0) + 1e-8).sqrt()
    means = spread.unflatten(1, (features, -1)).mean((2, 3, 4)).repeat(group, 1)
    return torch.cat([x, means[:, :, None, None].expand(-1, -1, *x.shape[2:])], dim=1)


class DiscriminatorBlock(nn.Module):
    def __init__(self, side: int, spec: NetworkSpec, image_channels: int) -> None:
        super().__init__()
        width, outputs = spec.channels(side), spec.channels(side // 2)
        self.filter = Filter(spec.taps) if spec.arch == "skip" else None
        self.fromrgb = Conv(image_channels, width, 1, spec) if self.filter or side == spec.resolution else None
        self.conv0 = Conv(width, width, 3, spec)
        self.conv1 = Conv(width, outputs, 3, spec, "down")
        self.skip = Conv(width, outputs, 1, spec, "down", linear=True) if spec.arch == "resnet" else None

    def forward(self, x: Tensor | None, image: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self.fromrgb is not None:
            features = self.fromrgb(laid_out(image.to(dtype)))
            x = features if x is None else x.to(dtype) + features
        assert x is not None
        x, image = x.to(dtype), image if self.filter is None else self.filter.down(image)
        if self.skip is None:
            return self.conv1(self.conv0(x)), image
        return self.conv1(self.conv0(x), SQRT_HALF) + self.skip(x, SQRT_HALF), image


class Head(nn.Module):
    """The 4×4 block, in float32."""

    def __init__(self, spec: NetworkSpec, image_channels: int, outputs: int, group: int | None, features: int) -> None:
        super().__init__()
        width, self.group, self.features = spec.channels(4), group, features
        sees_image = spec.arch == "skip" or spec.resolution == 4
        self.fromrgb = Conv(image_channels, width, 1, replace(spec, clamp=None)) if sees_image else None
        self.conv = Conv(width + features, width, 3, spec)
        self.fc = Dense(16 * width, width, activated=True)
        self.out = Dense(width, outputs)

    def forward(self, x: Tensor | None, image: Tensor) -> Tensor:
        if self.fromrgb is not None:
            features = self.fromrgb(laid_out(image.float()))
            x = features if x is None else x.float() + features
        assert x is not None
        x = x.float()
        x = with_minibatch_std(x, self.group, self.features) if self.features else x
        return self.out(self.fc(self.conv(laid_out(x)).flatten(1)))


class StyleGAN2Discriminator(StrictModel, ConfigMixin):
    """From images to logits. The arguments that it shares with `StyleGAN2Generator` mean the same.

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
        self.spec = NetworkSpec(sample_size, arch, channel_base, channel_max, half_levels, clamp, resample_taps)
        outputs = (projection_dim or self.spec.channels(4)) if label_dim else outputs
        self.blocks = nn.ModuleList(DiscriminatorBlock(side, self.spec, in_channels) for side in self.spec.sides[:0:-1])
        self.head = Head(self.spec, in_channels, outputs, mbstd_group, mbstd_features)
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

        A `skip` network can grow: smaller images enter at their own block, and `fade` is that block's weight.
        """
        x, entry, first = None, (self.spec.resolution // images.shape[2]).bit_length() - 1, images
        with manual_precision(self.head.out.weight) as half:
            for level, block in list(enumerate(self.blocks))[entry:]:
                if level == entry > 0:  # so that nothing jumps when the block before it starts to fade in
                    x = block.get_submodule("fromrgb")(laid_out(images))
                if level == entry + 1 and fade is not None and x is not None:
                    halved = laid_out(F.avg_pool2d(first, 2))
                    x, images = block.get_submodule("fromrgb")(halved).lerp(x.float(), fade), halved.lerp(images, fade)
                x, images = block(x, images, self.spec.dtype(self.spec.resolution >> level, half))
            output = self.head(x, images)
            if self.mapping is None:
                return output
            return (output * self.mapping(None, labels)).sum(1, keepdim=True) / math.sqrt(output.shape[1])
