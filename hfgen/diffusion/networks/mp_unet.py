"""The magnitude-preserving U-Net of EDM2 (Karras et al. 2024, arXiv 2312.02696, appendix B)."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin  # noqa: F401  (the stock loader looks for ModelMixin in this module)
from diffusers.configuration_utils import register_to_config
from diffusers.models.unets.unet_2d import UNet2DOutput
from torch import Tensor, nn

from hfgen.diffusion.networks.conditions import ConditionEmbedding, CrossAttention, Tokens, check_text_input
from hfgen.diffusion.networks.dropout import Dropout
from hfgen.diffusion.networks.layers import CheckpointedBlock, Resample, attend, count_heads
from hfgen.diffusion.networks.unet import conditioning, embed_conditions, plan_levels, run_decoder, text_widths
from hfgen.models.base import StrictModel
from hfgen.models.classes import ClassTable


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

    is_linear_map = True

    def __init__(self, inputs: int, outputs: int, kernel: int | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, *(() if kernel is None else (kernel, kernel))))

    def unit_weight(self) -> Tensor:
        return normalise(self.weight.float(), tuple(range(1, self.weight.ndim)))

    def forward(self, x: Tensor, gain: Tensor | float = 1.0) -> Tensor:
        fan_in = self.weight.numel() // len(self.weight)
        weight = (self.unit_weight() * (gain / math.sqrt(fan_in))).to(x.dtype)
        return F.linear(x, weight) if weight.ndim == 2 else F.conv2d(x, weight, padding=weight.shape[2] // 2)


class ZeroMPLayer(MPLayer):
    """With a gain that starts at zero, as weights of unit norm cannot."""

    def __init__(self, inputs: int, outputs: int, kernel: int | None = None) -> None:
        super().__init__(inputs, outputs, kernel)
        self.gain = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor, gain: Tensor | float = 1.0) -> Tensor:
        return super().forward(x, gain * self.gain)


@torch.no_grad()
def force_weight_norm(network: nn.Module) -> None:
    """Forced weight normalisation: with weights of a fixed norm, the learning rate alone sets their relative change.

    Call it once before each step. The forward pass changes nothing, so it can be compiled and repeated freely.
    """
    for layer in network.modules():
        if isinstance(layer, MPLayer):
            layer.weight.copy_(layer.unit_weight())


class MPBlock(CheckpointedBlock):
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
        text_width: int = 0,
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
        self.cross = None
        if text_width:
            heads = max(1, count_heads(outputs, head_channels))
            self.cross = CrossAttention(outputs, text_width, heads, MPLayer, ZeroMPLayer)

    def forward(self, x: Tensor, embedding: Tensor, text: Tokens | None = None) -> Tensor:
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
        if self.cross is not None and text is not None:
            x = x + self.cross(x, text)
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

    _keep_in_fp32_modules = ["emb_fourier", "logvar_fourier", "conditions"]
    _supports_gradient_checkpointing = True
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
        condition_channels: int = 0,
        text_dim: int = 0,
        text_input: str = "cross",
        number_dim: int = 0,
    ) -> None:
        super().__init__()
        check_text_input(text_input, is_transformer=False)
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

        width = levels[0][0]
        skips = [width]
        self.stem = MPLayer(in_channels + 1, width, 3)
        self.condition_stem = ZeroMPLayer(condition_channels, width, 3) if condition_channels else None
        text_width = embed_dim if text_dim and text_input == "cross" else 0
        texts = text_widths(self.sample_shape, len(levels), text_width)
        self.conditions = None
        if text_dim or number_dim:
            self.conditions = ConditionEmbedding(
                embed_dim, text_dim, number_dim, bool(text_width), MPLayer, ZeroMPLayer
            )
        self.encoder, self.downs = nn.ModuleList(), nn.ModuleList()
        for level, (level_width, attends) in enumerate(levels):
            if level > 0:
                self.downs.append(block(width, width, encodes=True, resample=Resample("down", resample_taps)))
                skips.append(width)
            blocks = nn.ModuleList()
            self.encoder.append(blocks)
            for _ in range(num_blocks):
                blocks.append(block(width, level_width, encodes=True, attention=attends, text_width=texts[level]))
                width = level_width
                skips.append(width)

        self.middle = nn.ModuleList(
            [
                block(width, width, encodes=False, attention=True, text_width=text_width),
                block(width, width, encodes=False),
            ]
        )

        self.decoder, self.ups = nn.ModuleList(), nn.ModuleList()  # deepest level first
        for depth, (level_width, attends) in enumerate(reversed(levels)):
            if depth > 0:
                self.ups.append(block(width, width, encodes=False, resample=Resample("up", resample_taps)))
            blocks = nn.ModuleList()
            self.decoder.append(blocks)
            for _ in range(num_blocks + 1):
                inputs = width + skips.pop()
                blocks.append(block(inputs, level_width, encodes=False, attention=attends, text_width=texts[~depth]))
                width = level_width
        self.head, self.out_gain = MPLayer(width, in_channels, 3), nn.Parameter(torch.zeros(()))

    def forward(
        self,
        sample: Tensor,
        timestep: Tensor | float,
        class_labels: Tensor | None = None,
        return_dict: bool = True,
        condition_image: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        numbers: Tensor | None = None,
    ) -> UNet2DOutput | tuple[Tensor]:
        """F, with the arguments of `EDMUNet` but for its augmentation labels."""
        classes = 0 if self.emb_label is None else self.emb_label.weight.shape[1]
        c_noise, rows = conditioning(sample, timestep, class_labels, classes)
        others, text = embed_conditions(self, encoder_hidden_states, encoder_attention_mask, numbers)
        with torch.autocast(sample.device.type, enabled=False):
            z = self.emb_noise(self.emb_fourier(c_noise))
            if self.emb_label is not None:
                z = mp_sum(z, self.emb_label(math.sqrt(classes) * rows.float()), self.label_balance)
            embedding = mp_silu(z + others if isinstance(others, Tensor) else z)

        height, width = sample.shape[2:]
        stride = 2 ** len(self.downs)
        # The layers have no biases. A channel of ones stands in for them.
        x = torch.cat([sample, torch.ones_like(sample[:, :1])], dim=1).to(self.stem.weight.dtype)
        padding = (0, -width % stride, 0, -height % stride)
        x = self.stem(F.pad(x, padding))
        if self.condition_stem is not None and condition_image is not None:
            x = x + self.condition_stem(F.pad(condition_image.to(x.dtype), padding))
        skips = [x]
        for level, blocks in enumerate(self.encoder):
            if level > 0:
                x = self.downs[level - 1](x, embedding)
                skips.append(x)
            for block in blocks.children():
                x = block(x, embedding, text)
                skips.append(x)
        x = run_decoder(self, skips, embedding, text, partial(mp_cat, t=self.concat_balance))
        output = self.head(x, self.out_gain)[:, :, :height, :width]
        return UNet2DOutput(sample=output) if return_dict else (output,)

    def logvar(self, c_noise: Tensor) -> Tensor:
        """u(σ) [N], which training drives towards the logarithm of the expected loss."""
        with torch.autocast(c_noise.device.type, enabled=False):
            return self.logvar_linear(self.logvar_fourier(c_noise))[:, 0]
