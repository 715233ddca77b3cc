"""Group normalisation with what surrounds it in a block: plain, by channel for a CPU, and as one kernel."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hfgen.diffusion.networks.dropout import dropout
from hfgen.diffusion.networks.group_norm import GroupNormByChannel, fits_kernel, group_norm, is_faster_by_channel
from hfgen.runtime import kernels
from hfgen.runtime.precision import difference


def count_groups(channels: int, at_most: int) -> int:
    return next(count for count in range(at_most, 0, -1) if channels % count == 0)


class GroupNorm(nn.GroupNorm, kernels.Fused):
    """dropout(silu(norm(x + offset)·(1 + scale) + shift)), where those three are optional and [N, C].

    It has min(32, channels / 4) groups or, if that does not divide the channels, the next lower count that does.
    """

    def __init__(self, channels: int, eps: float, silu: bool = False, dropout: float = 0.0) -> None:
        super().__init__(count_groups(channels, max(1, min(32, channels // 4))), channels, eps)
        self.silu, self.dropout = silu, dropout

    @property
    def rate(self) -> float:
        return self.dropout if self.training else 0.0

    def forward(
        self, x: Tensor, offset: Tensor | None = None, scale: Tensor | None = None, shift: Tensor | None = None
    ) -> Tensor:
        if x.device.type in kernels.DEVICE_TYPES:
            suits = fits_kernel(x, self.num_groups)
        else:
            suits = self.training and is_faster_by_channel(x)
        if suits and kernels.are_allowed(x.device):
            dtypes = tuple(None if t is None else t.dtype for t in (self.weight, x, offset, scale, shift))
            constants = self.eps, self.silu, self.rate, torch.is_grad_enabled(), self.num_groups
            if _is_checked(x.device, tuple(x.shape), dtypes, *constants):
                try:
                    return self.fast(x, offset, scale, shift)
                except RuntimeError as error:
                    kernels.give_up(x.device, error)
        return self._activate(self.plain(x, offset, scale, shift))

    def fast(self, x: Tensor, offset: Tensor | None, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        if x.device.type in kernels.DEVICE_TYPES:
            return self.fused(x, offset, scale, shift)
        return self._activate(self.by_channel(x, offset, scale, shift))

    def fused(self, x: Tensor, offset: Tensor | None, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        seeds = torch.randint(2**31, (len(x),), device=x.device) if self.rate else None
        constants = self.num_groups, self.eps, self.silu, self.rate
        return group_norm(x, self.weight, self.bias, offset, scale, shift, seeds, *constants)[0]

    def plain(self, x: Tensor, offset: Tensor | None, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        x = x if offset is None else x + offset[:, :, None, None]
        x = F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
        if scale is None or shift is None:
            return x
        return torch.addcmul(shift[:, :, None, None], x, 1 + scale[:, :, None, None])

    def by_channel(self, x: Tensor, offset: Tensor | None, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        values, gain, level = x.to(torch.promote_types(x.dtype, torch.float32)), self.weight[None], self.bias[None]
        if scale is not None and shift is not None:
            gain, level = gain * (1 + scale.to(gain.dtype)), level * (1 + scale.to(gain.dtype)) + shift
        offset = values.new_zeros(()) if offset is None else offset
        return GroupNormByChannel.apply(values, offset, gain, level, self.num_groups, self.eps).to(x.dtype)

    def _activate(self, x: Tensor) -> Tensor:
        return dropout(F.silu(x) if self.silu else x, self.dropout, self.training)


class Variant(NamedTuple):
    """Everything that decides which code a call of the fast form runs."""

    device: torch.device
    shape: tuple[int, ...]
    dtypes: tuple[Any, ...]
    """Of the weight, x, the offset, the scale and the shift; None for one that is absent."""
    eps: float
    silu: bool
    rate: float
    has_gradient: bool
    groups: int | None = None

    def check(self) -> None:
        """Run the fast form on random values, and compare its first and last sample with the plain form's."""
        norm = GroupNorm(self.shape[1], self.eps, self.silu, self.rate).to(self.device, self.dtypes[0])
        norm.num_groups = self.groups or norm.num_groups
        for parameter in norm.parameters():
            parameter.data.normal_()
        rows = slice(None, None, max(1, self.shape[0] - 1))
        x, upstream = (self._random(self.shape, self.dtypes[1]) for _ in range(2))
        x = x.contiguous(memory_format=torch.channels_last)
        upstream[1:-1] = 0  # so that the other samples add nothing to the parameters' gradients
        vectors = [dtype and self._random(self.shape[:2], dtype) for dtype in self.dtypes[2:]]
        inputs: list[Any] = [t if t is None else t.requires_grad_() for t in (x, *vectors)]

        def results(output: Tensor, inputs: list[Any], upstream: Tensor) -> list[Tensor]:
            leaves = [*(tensor for tensor in inputs if tensor is not None), *norm.parameters()]
            return [output, *(torch.autograd.grad(output, leaves, upstream) if self.has_gradient else ())]

        found = results(norm.fast(*inputs), inputs, upstream)
        found = [tensor[rows] if tensor.ndim > 1 else tensor for tensor in found]
        kept = (found[0] != 0) / (1 - self.rate) if self.rate else torch.ones_like(found[0])
        exact: list[Any] = [t if t is None else t.detach()[rows].float().requires_grad_() for t in inputs]
        plain = norm.float().plain(*exact)
        expected = results((F.silu(plain) if self.silu else plain) * kept, exact, upstream[rows].float())

        error = max(difference(*pair) for pair in zip(found, expected, strict=True))
        if error > 5e-4 + max(torch.finfo(dtype).eps for dtype in self.dtypes if dtype):
            raise ArithmeticError(f"at {list(self.shape)}, it differs from the plain form by {error:.2g}")
        dropped = float((kept == 0).float().mean())
        if abs(dropped - self.rate) > 0.01 + 3 / math.sqrt(kept.numel()):
            raise ArithmeticError(f"at {list(self.shape)}, it drops {dropped:.0%} of the values, not {self.rate:.0%}")

    def _random(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)


@torch.compiler.assume_constant_result
def _is_checked(*fields: Any) -> bool:
    variant = Variant(*fields)
    return kernels.passes(variant.device, variant, variant.check)
