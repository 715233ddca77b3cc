"""The layers through which text, numbers and a conditioning image enter a network.

Each branch ends in a layer that starts at zero, so a trained network that gains one is unchanged at first.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hfgen.errors import UserError

MAX_CROSS_SIDE = 32
"""A U-Net attends to text at the levels whose shorter side is at most this, and in its middle."""

Layer = Callable[[int, int], nn.Module]
"""Builds a linear layer from the numbers of its inputs and outputs."""


class Tokens(NamedTuple):
    values: Tensor
    """[N, L, width]"""
    mask: Tensor | None
    """[N, L], true where there is a token; None if all are."""


class ZeroLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)


class ZeroConv(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=False)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)


def check_text_input(text_input: str, is_transformer: bool) -> None:
    if text_input not in ("pooled", "cross", "joined") or (text_input == "joined" and not is_transformer):
        raise UserError(f"text_input is pooled, cross or, for a transformer, joined. It cannot be {text_input!r} here.")


def rms(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def pool(tokens: Tensor, mask: Tensor | None) -> Tensor:
    """[N, L, d] to [N, d]: the mean over the places that `mask` keeps."""
    if mask is None:
        return tokens.mean(1)
    keep = mask.bool()[:, :, None]
    return torch.where(keep, tokens, 0).sum(1) / keep.sum(1)


class ConditionEmbedding(nn.Module):
    """A vector of the pooled text and the numbers, to add to the noise level's; and the text's tokens. In float32.

    Encoders differ in scale by orders of magnitude, so their output is normalised.
    """

    def __init__(
        self,
        width: int,
        text_dim: int,
        number_dim: int,
        has_tokens: bool,
        linear: Layer = nn.Linear,
        closing: Layer = ZeroLinear,
    ) -> None:
        super().__init__()
        self.pooled = closing(text_dim, width) if text_dim else None
        self.tokens = linear(text_dim, width) if text_dim and has_tokens else None
        self.numbers = closing(number_dim, width) if number_dim else None
        # A row of unit length trains at the pace of a class's. A magnitude-preserving layer scales its input itself.
        self.pooled_scale = 1 / math.sqrt(text_dim) if text_dim and closing is ZeroLinear else 1.0

    def forward(
        self, text: Tensor | None, mask: Tensor | None, numbers: Tensor | None
    ) -> tuple[Tensor | float, Tokens | None]:
        weight = next(self.parameters())
        vector: Tensor | float = 0.0
        tokens = None
        with torch.autocast(weight.device.type, enabled=False):
            if self.numbers is not None and numbers is not None:
                vector = vector + self.numbers(numbers.to(weight.dtype))
            if self.pooled is not None and text is not None:
                text, mask = text.float(), None if mask is None else mask.bool()
                vector = vector + self.pooled((self.pooled_scale * rms(pool(text, mask))).to(weight.dtype))
                if self.tokens is not None:
                    kept = text if mask is None else torch.where(mask[:, :, None], text, 0)
                    tokens = Tokens(self.tokens(rms(kept).to(weight.dtype)), mask)
        return vector, tokens


class CrossAttention(nn.Module):
    """W_o·attend(W_q·norm(x), W_k·E, W_v·E), to be added to x, which is [N, positions, width] or [N, width, H, W]."""

    def __init__(
        self, width: int, text_width: int, heads: int, linear: Layer = nn.Linear, closing: Layer = ZeroLinear
    ) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key_value = linear(width, width), linear(text_width, 2 * width)
        self.out = closing(width, width)

    def forward(self, x: Tensor, text: Tokens) -> Tensor:
        positions = x.flatten(2).transpose(1, 2) if x.ndim == 4 else x
        query = self.query(rms(positions)).unflatten(2, (self.heads, -1)).transpose(1, 2)
        key, value = self.key_value(text.values.to(x.dtype)).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mask = None if text.mask is None else text.mask[:, None, None]
        mixed = F.scaled_dot_product_attention(query, key.to(query.dtype), value.to(query.dtype), mask)
        mixed = self.out(mixed.transpose(1, 2).flatten(2))
        return mixed.transpose(1, 2).unflatten(2, x.shape[2:]) if x.ndim == 4 else mixed
