"""The magnitude-preserving U-Net of EDM2 (Karras et al. 2024, arXiv 2312.02696)."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin  # noqa: F401  (the stock loader looks for ModelMixin in this module)
from diffusers.configuration_utils import register_to_config
from diffusers.models.unets.unet_2d import UNet2DOutput
from torch import Tensor, nn

from hfgen.diffusion.networks.dropout import Dropout
from hfgen.diffusion.networks.layers import Resample, attend, count_heads
from hfgen.diffusion.networks.magnitude import MPFourier, MPLayer, mp_cat, mp_silu, mp_sum, normalise
from hfgen.diffusion.networks.unet import conditioning, plan_levels, run_decoder
from hfgen.models.base import StrictModel
from hfgen.models.classes import ClassTable


class MPBlock(nn.Module):
    """In the encoder, the main path is projected and normalised before the residual branch; in the decoder, after."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        encodes: bool,
        embed_dim: int,
        head_channels: int,
        dropout: float,
        res_balance: float,
        attn_balance: float,
        clamp: float | None,
        resample: Resample | None = None,
        attention: bool = False,
    ) -> None:
        super().__init__()
        self.encodes, self.res_balance, self.attn_balance, self.clamp = encodes, res_balance, attn_balance, clamp
        self.heads = count_heads(outputs, head_channels) if attention else 0
        self.resample = resample or nn.Identity()
        self.conv_skip = MPLayer(inputs, outputs, 1) if inputs != outputs else nn.Identity()
        self.conv_res0 = MPLayer(outputs if encodes else inputs, outputs, 3)
        self.emb_linear = MPLayer(embed_dim, outputs)
        self.emb_gain = nn.Parameter(torch.zeros(()))
        self.dropout = Dropout(dropout)
        self.conv_res1 = MPLayer(outputs, outputs, 3)
        if self.heads:
            self.qkv, self.proj = MPLayer(outputs, 3 * outputs), MPLayer(outputs, outputs)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        x = self.resample(x)
        if self.encodes:
            x = normalise(self.conv_skip(x), dim=1)
        h = self.conv_res0(mp_silu(x))
        scale = 1 + self.emb_linear(embedding, self.emb_gain)
        h = self.conv_res1(self.dropout(mp_silu(h * scale[:, :, None, None].to(h.dtype))))
        x = mp_sum(x if self.encodes else self.conv_skip(x), h, self.res_balance)
        if self.heads:
            packed = self.qkv(x.flatten(2).transpose(1, 2)).unflatten(2, (3, self.heads, -1))
            mixed = self.proj(attend(normalise(packed, dim=4)))
            x = mp_sum(x, mixed.transpose(1, 2).unflatten(2, x.shape[2:]), self.attn_balance)
        return x if self.clamp is None else x.clamp(-self.clamp, self.clamp)


class EDM2UNet(StrictModel, ConfigMixin):
    """The raw network F of an EDM2 denoiser, and the small head that estimates its loss at each noise level.

    The arguments that it shares with `EDMUNet` mean the same.

    Args:
        head_channels: Channels for each attention head. A narrower block has no attention.
        noise_mult, embed_mult: Widths of the noise features and the embedding, in multiples of `channels`; by default
            the first and the largest of `channel_mult`.
        label_balance, concat_balance, res_balance, attn_balance: The share of the second signal in each blend.
        clamp: The largest activation that leaves a block.
    """

    _keep_in_fp32_modules = ["emb_fourier", "logvar_fourier"]
    _repeated_blocks = ["MPBlock"]

    @register_to_config
    def __init__(
        self,
        sample_size: int | Sequence[int] = 64,
        in_channels: int = 3,
        num_classes: int = 0,
        channels: int = 192,
        channel_mult: Sequence[int] = (1, 2, 3, 4),
        num_blocks: int = 3,
        attn_resolutions: Sequence[int] = (16, 8),
        dropout: float = 0.0,
        head_channels: int = 64,
        noise_mult: int | None = None,
        embed_mult: int | None = None,
        logvar_channels: int = 128,
        label_balance: float = 0.5,
        concat_balance: float = 0.5,
        res_balance: float = 0.3,
        attn_balance: float = 0.3,
        clamp: float | None = 256.0,
        resample_taps: Sequence[float] = (1, 1),
    ) -> None:
        super().__init__()
        self.label_balance, self.concat_balance = label_balance, concat_balance
        self.sample_shape, levels = plan_levels(sample_size, in_channels, channels, channel_mult, attn_resolutions)
        features, embed_dim = channels * (noise_mult or channel_mult[0]), channels * (embed_mult or max(channel_mult))
        block = partial(
            MPBlock,
            embed_dim=embed_dim,
            head_channels=head_channels,
            dropout=dropout,
            res_balance=res_balance,
            attn_balance=attn_balance,
            clamp=clamp,
        )
        self.emb_fourier, self.emb_noise = MPFourier(features), MPLayer(features, embed_dim)
        self.emb_label = MPLayer(num_classes, embed_dim) if num_classes else None
        self.class_tables = {"emb_label.weight": ClassTable(has_unit_rows=True)} if num_classes else {}
        self.logvar_fourier, self.logvar_linear = MPFourier(logvar_channels), MPLayer(logvar_channels, 1)

        skips = [width := levels[0][0]]
        self.stem = MPLayer(in_channels + 1, width, 3)
        self.encoder, self.downs = nn.ModuleList(), nn.ModuleList()
        for level, (level_width, attends) in enumerate(levels):
            if level > 0:
                self.downs.append(block(width, width, encodes=True, resample=Resample("down", resample_taps)))
                skips.append(width)
            self.encoder.append(blocks := nn.ModuleList())
            for _ in range(num_blocks):
                blocks.append(block(width, level_width, encodes=True, attention=attends))
                skips.append(width := level_width)

        self.middle = nn.ModuleList(block(width, width, encodes=False, attention=first) for first in (True, False))

        self.decoder, self.ups = nn.ModuleList(), nn.ModuleList()  # deepest level first
        for depth, (level_width, attends) in enumerate(reversed(levels)):
            if depth > 0:
                self.ups.append(block(width, width, encodes=False, resample=Resample("up", resample_taps)))
            self.decoder.append(blocks := nn.ModuleList())
            for _ in range(num_blocks + 1):
                blocks.append(block(width + skips.pop(), level_width, encodes=False, attention=attends))
                width = level_width
        self.head, self.out_gain = MPLayer(width, in_channels, 3), nn.Parameter(torch.zeros(()))

    def forward(
        self, sample: Tensor, timestep: Tensor | float, class_labels: Tensor | None = None, return_dict: bool = True
    ) -> UNet2DOutput | tuple[Tensor]:
        """F(sample [N, C, H, W], c_noise [N] or scalar, label rows [N, K] or ids [N])."""
        classes = 0 if self.emb_label is None else self.emb_label.weight.shape[1]
        c_noise, rows = conditioning(sample, timestep, class_labels, classes)
        with torch.autocast(sample.device.type, enabled=False):
            z = self.emb_noise(self.emb_fourier(c_noise))
            if self.emb_label is not None:
                z = mp_sum(z, self.emb_label(math.sqrt(classes) * rows.float()), self.label_balance)
            embedding = mp_silu(z)

        height, width = sample.shape[2:]
        stride = 2 ** len(self.downs)
        x = torch.cat([sample, torch.ones_like(sample[:, :1])], dim=1).to(self.stem.weight.dtype)  # in place of biases
        skips = [x := self.stem(F.pad(x, (0, -width % stride, 0, -height % stride)))]
        for level, blocks in enumerate(self.encoder):
            if level > 0:
                skips.append(x := self.downs[level - 1](x, embedding))
            for block in blocks.children():
                skips.append(x := block(x, embedding))
        x = run_decoder(self, skips, embedding, partial(mp_cat, t=self.concat_balance))
        output = self.head(x, self.out_gain)[:, :, :height, :width]
        return UNet2DOutput(sample=output) if return_dict else (output,)

    def logvar(self, c_noise: Tensor) -> Tensor:
        """u(σ) [N], which training drives towards the logarithm of the expected loss."""
        with torch.autocast(c_noise.device.type, enabled=False):
            return self.logvar_linear(self.logvar_fourier(c_noise))[:, 0]
