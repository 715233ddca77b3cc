"""Layers of the EDM U-Nets (Karras et al. 2022, appendix F and table 8)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hfgen.diffusion.networks.conditions import CrossAttention, Tokens
from hfgen.diffusion.networks.normalization import GroupNorm
from hfgen.errors import UserError
from hfgen.models.classes import ClassTable

Direction = Literal["up", "down"]


@dataclass(frozen=True)
class BlockStyle:
    """What sets the blocks of Song et al. (DDPM++, NCSN++) apart from those of Dhariwal and Nichol (ADM)."""

    norm_eps: float
    skip_scale: float
    head_channels: int | None  # None: a single head
    modulates: bool  # the embedding scales and shifts after the norm, instead of shifting before it
    projects_resampled_skip: bool


SONG = BlockStyle(1e-6, math.sqrt(0.5), head_channels=None, modulates=False, projects_resampled_skip=True)
ADM = BlockStyle(1e-5, 1.0, head_channels=64, modulates=True, projects_resampled_skip=False)


def count_heads(channels: int, head_channels: int) -> int:
    """channels / head_channels or, where that does not divide the channels, the nearest smaller count that does."""
    return next((heads for heads in range(channels // head_channels, 0, -1) if channels % heads == 0), 0)


def attend(packed: Tensor) -> Tensor:
    """From queries, keys and values, [N, positions, 3, heads, part], to [N, positions, heads × part]."""
    query, key, value = packed.permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


class Resample(nn.Module):
    """Halve or double the size through a separable low-pass filter."""

    kernel: Tensor

    def __init__(self, direction: Direction, taps: Sequence[float], pad: bool = True) -> None:
        super().__init__()
        if len(taps) % 2 or not taps:
            raise UserError(f"A resampling filter needs an even number of taps, not {list(taps)}.")
        self.direction = direction
        self.is_box = list(taps) == [1, 1]
        self.padding = (len(taps) - 1) // 2 if pad else 0
        line = torch.tensor(taps, dtype=torch.float32) / sum(taps)
        self.register_buffer("kernel", torch.outer(line, line), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.is_box:
            return F.avg_pool2d(x, 2) if self.direction == "down" else F.interpolate(x, scale_factor=2)
        channels = x.shape[1]
        kernel = self.kernel.to(x.dtype).repeat(channels, 1, 1, 1)
        if self.direction == "down":
            return F.conv2d(x, kernel, stride=2, padding=self.padding, groups=channels)
        return F.conv_transpose2d(x, 4 * kernel, stride=2, padding=self.padding, groups=channels)


class DoublingConv(nn.Conv2d):
    """Nearest-neighbour upsampling by 2 and a 3×3 convolution, as one transposed convolution with 4/9 of the work."""

    def forward(self, x: Tensor) -> Tensor:
        summed = 4 * F.avg_pool2d(F.pad(self.weight, (1, 1, 1, 1)), 2, stride=1)  # ONNX ignores `divisor_override`
        return F.conv_transpose2d(x, summed.flip(2, 3).transpose(0, 1), self.bias, stride=2, padding=1)


class Attention(nn.Module):
    """Residual self-attention over all positions. The rows of `qkv` are ordered [query | key | value] × head × part."""

    def __init__(self, channels: int, heads: int, style: BlockStyle) -> None:
        super().__init__()
        self.heads = heads
        self.skip_scale = style.skip_scale
        self.norm = GroupNorm(channels, style.norm_eps)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.proj = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        mixed = attend(self.qkv(tokens).unflatten(2, (3, self.heads, -1)))
        return (x + self.proj(mixed).transpose(1, 2).unflatten(2, x.shape[2:])) * self.skip_scale


class CheckpointedBlock(nn.Module):
    """Under its network's `enable_gradient_checkpointing`, it is computed again in the backward pass."""

    gradient_checkpointing = False
    _gradient_checkpointing_func: Any

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if self.gradient_checkpointing and torch.is_grad_enabled():
            return self._gradient_checkpointing_func(partial(super().__call__, **named), *inputs)
        return super().__call__(*inputs, **named)


class Block(CheckpointedBlock):
    """A residual block conditioned on the embedding, with optional resampling before it and attention after it."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        embed_dim: int,
        style: BlockStyle,
        dropout: float,
        resample: Resample | None = None,
        attention: bool = False,
        text_width: int = 0,
    ) -> None:
        super().__init__()
        self.style = style
        self.resample = resample or nn.Identity()
        self.repeats = resample is not None and resample.is_box and resample.direction == "up"
        self.norm0 = GroupNorm(inputs, style.norm_eps, silu=True)
        self.conv0 = (DoublingConv if self.repeats else nn.Conv2d)(inputs, outputs, 3, padding=1)
        self.affine = nn.Linear(embed_dim, outputs * (2 if style.modulates else 1))
        self.norm1 = GroupNorm(outputs, style.norm_eps, silu=True, dropout=dropout)
        self.conv1 = nn.Conv2d(outputs, outputs, 3, padding=1)
        projects = inputs != outputs or (resample is not None and style.projects_resampled_skip)
        self.skip = nn.Conv2d(inputs, outputs, 1) if projects else nn.Identity()
        heads = 1 if style.head_channels is None else count_heads(outputs, style.head_channels)
        self.attention = Attention(outputs, heads, style) if attention and heads else nn.Identity()
        self.cross = CrossAttention(outputs, text_width, max(1, heads)) if text_width else None

    def forward(self, x: Tensor, embedding: Tensor, text: Tokens | None = None) -> Tensor:
        if self.repeats:  # upsampling last lets both convolutions read a quarter of the pixels
            h = self.conv0(self.norm0(x))
            x = self.resample(self.skip(x)).to(h.dtype)  # a GPU's autocast upsamples in float32
        else:
            h, x = self.conv0(self.resample(self.norm0(x))), self.skip(self.resample(x))
        condition = self.affine(embedding)
        h = self.norm1(h, None, *condition.chunk(2, dim=1)) if self.style.modulates else self.norm1(h, condition)
        x = x + self.conv1(h)
        x = self.attention(x if self.style.skip_scale == 1 else x * self.style.skip_scale)
        return x if self.cross is None or text is None else x + self.cross(x, text)


class BareBlock(nn.Module):
    """What is left of a resampling `Block` without its residual branch."""

    def __init__(self, inputs: int, outputs: int, *, resample: Resample) -> None:
        super().__init__()
        self.resample = resample
        self.narrow = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        x = self.narrow(x)
        return self.resample(x).to(x.dtype)  # a GPU's autocast upsamples in float32


class SidePath(nn.Module):
    """NCSN++'s shortcut from the input to each level: convolve, filter down, and only then add the bias."""

    def __init__(self, inputs: int, outputs: int, taps: Sequence[float]) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1 + (len(taps) - 1) // 2, bias=False)
        self.down = Resample("down", taps, pad=False)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(self.conv(x))
        return x + self.bias[:, None, None].to(x.dtype)


class Embedding(nn.Module):
    """The vector that holds the noise level, the class and the augmentation.

    It is always computed in float32: under `vp` preconditioning the sinusoids' arguments reach 999.
    """

    frequencies: Tensor

    def __init__(
        self, features: int, width: int, num_classes: int, augment_dim: int, *, adm: bool, fourier: bool
    ) -> None:
        super().__init__()
        self.adm = adm
        half = features // 2
        if fourier:
            frequencies = 2 * math.pi * 16 * torch.randn(half)
        else:
            frequencies = 10_000 ** -(torch.arange(half) / (half if adm else half - 1))
        self.register_buffer("frequencies", frequencies)
        self.label = nn.Linear(num_classes, width if adm else features, bias=not adm) if num_classes else None
        self.class_tables = {"label.weight": ClassTable(0 if adm else 0.5, is_added=True)} if num_classes else {}
        self.augment = nn.Linear(augment_dim, features, bias=False) if augment_dim else None
        self.layer0 = nn.Linear(features, width)
        self.layer1 = nn.Linear(width, width)

    def forward(
        self, c_noise: Tensor, labels: Tensor, augment_labels: Tensor | None, others: Tensor | float = 0.0
    ) -> Tensor:
        """`others` is the vector of any further conditions."""
        with torch.autocast(c_noise.device.type, enabled=False):
            angles = torch.outer(c_noise.float(), self.frequencies.float())
            halves = [angles.cos(), angles.sin()] if self.adm else [angles.sin(), angles.cos()]
            z = torch.cat(halves, dim=1).to(self.layer0.weight.dtype)
            if self.augment is not None and augment_labels is not None:
                z = z + self.augment(augment_labels.to(z.dtype))
            if self.label is not None and not self.adm:
                z = z + self.label(math.sqrt(self.label.in_features) * labels.to(z.dtype))
            z = self.layer1(F.silu(self.layer0(z)))
            if self.label is not None and self.adm:
                z = z + self.label(labels.to(z.dtype))
            return F.silu(z + others if isinstance(others, Tensor) else z)
