"""StyleGAN2's generator: z → w → image."""

from collections.abc import Sequence

import torch
from diffusers import ConfigMixin, ModelMixin  # noqa: F401  (the stock loader looks for ModelMixin in this module)
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

from hfgen.runtime.precision import laid_out
from hfgen.stylegan2.networks.convolution import Filter
from hfgen.stylegan2.networks.layers import SQRT_HALF, Conv, Plan, StyledConv, ToImage, own_precision
from hfgen.stylegan2.networks.mapping import Mapping
from hfgen.stylegan2.networks.styled import StyledGenerator


class SynthesisBlock(nn.Module):
    """One resolution. The first has a learned constant in place of `conv0`."""

    def __init__(self, side: int, plan: Plan, w_dim: int, image_channels: int, noisy: bool) -> None:
        super().__init__()
        inputs, width = plan.channels(side // 2), plan.channels(side)
        self.side, self.filter = side, Filter(plan.taps)
        self.const = nn.Parameter(torch.randn(width, 4, 4)) if side == 4 else None
        self.conv0 = StyledConv(inputs, width, w_dim, side, plan, up=True, noisy=noisy) if side > 4 else None
        self.conv1 = StyledConv(width, width, w_dim, side, plan, up=False, noisy=noisy)
        is_residual = plan.arch == "resnet" and side > 4
        self.skip = Conv(inputs, width, 1, plan, "up", linear=True) if is_residual else None
        draws = plan.arch == "skip" or side == plan.resolution
        self.torgb = ToImage(width, image_channels, w_dim, plan.clamp) if draws else None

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
        plan = Plan(sample_size, arch, channel_base, channel_max, half_levels, clamp, resample_taps)
        mapping = Mapping(z_dim, label_dim, w_dim, mapping_layers, mapping_rate, embed_dim, mapping_dim)
        noise_sides = [side for side in plan.sides for _ in range(2 * use_noise)][1:]
        super().__init__(mapping, 2 * len(plan.sides), noise_sides, label_pool)
        self.plan = plan
        self.blocks = nn.ModuleList(SynthesisBlock(side, plan, w_dim, out_channels, use_noise) for side in plan.sides)

    def forward(self, ws: Tensor, noise: Tensor | None = None) -> Tensor:
        """The image of `ws`. `noise` is [N or 1, noise_size]; None leaves it out."""
        maps = [None, *self.noise_maps(noise, self.num_ws - 1)]
        x, image = self.get_parameter("blocks.0.const").expand(len(ws), -1, -1, -1), None
        with own_precision(self.w_avg) as half:
            for level, block in enumerate(self.blocks):
                x = laid_out(x.to(self.plan.dtype(4 << level, half)))
                x, image = block(x, image, ws[:, : 2 * level + 2], maps[2 * level : 2 * level + 2])
        assert image is not None
        return image
