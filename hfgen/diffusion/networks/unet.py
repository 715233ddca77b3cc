"""DDPM++, NCSN++ and ADM: the three U-Nets of EDM (Karras et al. 2022, arXiv 2206.00364)."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin  # noqa: F401  (the stock loader looks for ModelMixin in this module)
from diffusers.configuration_utils import register_to_config
from diffusers.models.unets.unet_2d import UNet2DOutput
from torch import Tensor, nn

from hfgen.diffusion.network_settings import UNETS
from hfgen.diffusion.networks.conditions import (
    MAX_CROSS_SIDE,
    ConditionEmbedding,
    Tokens,
    ZeroConv,
    ZeroLinear,
    check_text_input,
)
from hfgen.diffusion.networks.layers import ADM, SONG, BareBlock, Block, Embedding, Resample, SidePath
from hfgen.diffusion.networks.normalization import GroupNorm, count_groups
from hfgen.errors import UserError
from hfgen.models.base import StrictModel


def plan_levels(
    size: int | Sequence[int], in_channels: int, channels: int, mults: Sequence[int], attn_resolutions: Sequence[int]
) -> tuple[tuple[int, int, int], list[tuple[int, bool]]]:
    """A sample's shape, and for each level its width and whether it has attention."""
    height, width = (size, size) if isinstance(size, int) else size
    levels = [(channels * mult, min(height, width) >> level in attn_resolutions) for level, mult in enumerate(mults)]
    return (in_channels, height, width), levels


def conditioning(sample: Tensor, time: Tensor | float, labels: Tensor | None, classes: int) -> tuple[Tensor, Tensor]:
    """c_noise [N] and label rows [N, classes], from a scalar or a vector, and from rows, ids or nothing."""
    if labels is None:
        labels = sample.new_zeros(sample.shape[0], classes)
    elif not labels.is_floating_point():
        labels = F.one_hot(labels, classes)
    return torch.as_tensor(time, device=sample.device).expand(sample.shape[0]), labels


def embed_conditions(
    network: Any, text: Tensor | None, mask: Tensor | None, numbers: Tensor | None
) -> tuple[Tensor | float, Tokens | None]:
    """What its `ConditionEmbedding` gives, if it has one."""
    return (0.0, None) if network.conditions is None else network.conditions(text, mask, numbers)


def text_widths(shape: Sequence[int], levels: int, width: int) -> list[int]:
    """For each level, the width of the text that it attends to; 0 where the level is too large for that."""
    return [width if min(shape[1:]) >> level <= MAX_CROSS_SIDE else 0 for level in range(levels)]


def run_decoder(
    unet: Any, skips: list[Tensor], embedding: Tensor, text: Tokens | None, join: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """From the encoder's outputs, through the middle and back up. `join` puts a skip connection beside the signal."""
    x = skips[-1]
    for block in unet.middle:
        x = block(x, embedding, text)
    for depth, blocks in enumerate(unet.decoder):
        if depth > 0:
            x = unet.ups[depth - 1](x, embedding)
        if len(blocks) == 0:  # a bare level
            x = x + skips.pop()
        for block in blocks:
            x = block(join(x, skips.pop()), embedding, text)
    return x


class EDMUNet(StrictModel, ConfigMixin):
    """The raw network F of an EDM denoiser, for inputs of any size and channel count.

    Args:
        sample_size: Side, or (height, width), of the training data. Its shorter side, halved at each level, is what
            `attn_resolutions` refers to.
        num_classes: Width of a label row; 0 for an unconditional network.
        augment_dim: Width of an augmentation label; 0 without augmentation.
        channels, channel_mult: Level l is `channels * channel_mult[l]` wide.
        embed_mult: Width of the embedding, in multiples of `channels`.
        fourier, noise_mult, side_path, resample_taps: The four features that turn DDPM++ into NCSN++. Left at None,
            they follow `arch`.
        condition_channels: Channels of `condition_image`, which is set beside the sample; 0 for none.
        text_dim: Width of `encoder_hidden_states`; 0 without text.
        text_input: `pooled`, or `cross` for cross-attention as well.
        number_dim: Width of `numbers`; 0 for none.
        bare_levels: How many of the finest levels have no blocks. They only resample and add their skip connection,
            at the first level's width. The coarsest always has blocks.
        norm_groups: The groups of every norm, as Diffusers' U-Net has them; by default they follow each norm's width.
    """

    _keep_in_fp32_modules = ["embedding", "conditions"]
    _supports_gradient_checkpointing = True
    _repeated_blocks = ["Block"]

    @register_to_config
    def __init__(
        self,
        arch: str = "ddpmpp",
        sample_size: int | Sequence[int] = 32,
        in_channels: int = 3,
        num_classes: int = 0,
        augment_dim: int = 0,
        channels: int = 128,
        channel_mult: Sequence[int] = (2, 2, 2),
        num_blocks: int = 4,
        attn_resolutions: Sequence[int] = (16,),
        dropout: float = 0.0,
        embed_mult: int = 4,
        fourier: bool | None = None,
        noise_mult: int | None = None,
        side_path: bool | None = None,
        resample_taps: Sequence[float] | None = None,
        condition_channels: int = 0,
        text_dim: int = 0,
        text_input: str = "cross",
        number_dim: int = 0,
        norm_groups: int | None = None,
        bare_levels: int = 0,
    ) -> None:
        super().__init__()
        check_text_input(text_input, is_transformer=False)
        if arch not in UNETS:
            raise UserError(f"Unknown architecture {arch!r}. Choose one of {', '.join(UNETS)}.")
        adm, ncsn = arch == "adm", arch == "ncsnpp"
        fourier = ncsn if fourier is None else fourier
        side_path = ncsn if side_path is None else side_path
        taps = resample_taps or ((1, 3, 3, 1) if ncsn else (1, 1))
        features = channels * (noise_mult or (2 if ncsn else 1))
        style = ADM if adm else SONG
        block = partial(Block, embed_dim=channels * embed_mult, style=style, dropout=dropout)
        self.sample_shape, levels = plan_levels(sample_size, in_channels, channels, channel_mult, attn_resolutions)
        self.bare_levels = bare_levels = min(bare_levels, len(levels) - 1)
        levels[:bare_levels] = [(levels[0][0], False)] * bare_levels
        self.widths = [width for width, _ in levels]
        self.classes = num_classes
        text_width = channels * embed_mult if text_dim and text_input == "cross" else 0
        texts = text_widths(self.sample_shape, len(levels), text_width)

        self.embedding = Embedding(features, channels * embed_mult, num_classes, augment_dim, adm=adm, fourier=fourier)
        width = levels[0][0] if adm or bare_levels else channels
        self.stem = nn.Conv2d(in_channels, width, 3, padding=1)
        self.condition_stem = ZeroConv(condition_channels, width) if condition_channels else None
        self.conditions = None
        if text_dim or number_dim:
            self.conditions = ConditionEmbedding(channels * embed_mult, text_dim, number_dim, bool(text_width))
        skips = [width]

        self.encoder, self.downs, self.side_paths = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        side_width, down, up = in_channels, Resample("down", taps), Resample("up", taps)
        for level, (level_width, attends) in enumerate(levels):
            if level > 0:
                self.downs.append((block if level > bare_levels else BareBlock)(width, width, resample=down))
                skips.append(width)
                if side_path:
                    self.side_paths.append(SidePath(side_width, width, taps))
                    side_width = width
            blocks = nn.ModuleList()
            self.encoder.append(blocks)
            for _ in range(num_blocks if level >= bare_levels else 0):
                blocks.append(block(width, level_width, attention=attends, text_width=texts[level]))
                width = level_width
                skips.append(width)

        self.middle = nn.ModuleList([block(width, width, attention=True, text_width=text_width), block(width, width)])

        self.decoder, self.ups = nn.ModuleList(), nn.ModuleList()  # deepest level first
        for depth, (level_width, attends) in enumerate(reversed(levels)):
            blocks = nn.ModuleList()
            self.decoder.append(blocks)
            if depth >= len(levels) - bare_levels:
                self.ups.append(BareBlock(width, level_width, resample=up))
                width = level_width
                continue
            if depth > 0:
                self.ups.append(block(width, width, resample=up))
            for index in range(num_blocks + 1):
                attention = attends and (adm or index == num_blocks)
                blocks.append(block(width + skips.pop(), level_width, attention=attention, text_width=texts[~depth]))
                width = level_width

        self.head_norm = GroupNorm(width, style.norm_eps, silu=True)
        self.head = nn.Conv2d(width, in_channels, 3, padding=1)
        self._initialise(adm)
        for norm in self.modules():
            if norm_groups and isinstance(norm, GroupNorm):
                norm.num_groups = count_groups(norm.num_channels, norm_groups)

    def forward(
        self,
        sample: Tensor,
        timestep: Tensor | float,
        class_labels: Tensor | None = None,
        augment_labels: Tensor | None = None,
        return_dict: bool = True,
        condition_image: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        numbers: Tensor | None = None,
    ) -> UNet2DOutput | tuple[Tensor]:
        """F(sample [N, C, H, W], c_noise [N] or scalar, label rows [N, K] or ids [N], augmentation labels [N, A]).

        The text is [N, L, text_dim] with a mask [N, L]. For the image and the numbers, None means zeros.
        """
        c_noise, rows = conditioning(sample, timestep, class_labels, self.classes)
        others, text = embed_conditions(self, encoder_hidden_states, encoder_attention_mask, numbers)
        embedding = self.embedding(c_noise, rows, augment_labels, others).to(self.stem.weight.dtype)

        height, width = sample.shape[2:]
        stride = 2 ** len(self.downs)
        padding = (0, -width % stride, 0, -height % stride)
        side = F.pad(sample.to(embedding.dtype), padding)
        x = self.stem(side)
        if self.condition_stem is not None and condition_image is not None:
            x = x + self.condition_stem(F.pad(condition_image.to(embedding.dtype), padding))
        skips = [x]
        for level, blocks in enumerate(self.encoder):
            if level > 0:
                x = self.downs[level - 1](x, embedding)
                if self.side_paths:
                    x = side = (x + self.side_paths[level - 1](side)) * math.sqrt(0.5)
                skips.append(x)
            for block in blocks.children():
                x = block(x, embedding, text)
                skips.append(x)
        x = run_decoder(self, skips, embedding, text, lambda x, skip: torch.cat([x, skip], dim=1))
        output = self.head(self.head_norm(x))[:, :, :height, :width]
        return UNet2DOutput(sample=output) if return_dict else (output,)

    @torch.no_grad()
    def _initialise(self, adm: bool) -> None:
        """Layers that close a residual branch start at zero, or nearly. ADM's others keep PyTorch's default."""
        for path, layer in self.named_modules():
            if not isinstance(layer, nn.Linear | nn.Conv2d) or isinstance(layer, ZeroLinear | ZeroConv):
                continue
            name = path.rpartition(".")[2]
            closes = name in ("conv1", "proj", "head")
            if not adm:
                nn.init.xavier_uniform_(layer.weight, 1e-5 if closes else math.sqrt(0.2) if name == "qkv" else 1.0)
            elif closes or name == "augment":
                layer.weight.zero_()
            elif name == "label":
                layer.weight.normal_()
            if layer.bias is not None and (closes or not adm):
                layer.bias.zero_()
