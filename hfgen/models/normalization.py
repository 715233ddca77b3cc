"""Group normalisation with what surrounds it in a block: plain, by channel for a CPU, and as one kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hfgen.models import kernels
from hfgen.models.dropout import dropout
from hfgen.models.kernels.group_norm import fits, group_norm
from hfgen.models.kernels.group_norm_cpu import GroupNormByChannel, pays


class GroupNorm(nn.GroupNorm):
    """dropout(silu(norm(x + offset)·(1 + scale) + shift)), where those three are optional and [N, C].

    It has min(32, channels / 4) groups or, if that does not divide the channels, the next lower count that does.
    """

    def __init__(self, channels: int, eps: float, silu: bool = False, dropout: float = 0.0) -> None:
        groups = next(count for count in range(max(1, min(32, channels // 4)), 0, -1) if channels % count == 0)
        super().__init__(groups, channels, eps)
        self.silu, self.dropout = silu, dropout

    def forward(
        self, x: Tensor, offset: Tensor | None = None, scale: Tensor | None = None, shift: Tensor | None = None
    ) -> Tensor:
        if has_kernel(x.device) and fits(x, self.num_groups):
            return self.fused(x, offset, scale, shift)
        form = self.by_channel if self.training and pays(x) and kernels.are_allowed() else self.plain
        x = form(x, offset, scale, shift)
        return dropout(F.silu(x) if self.silu else x, self.dropout, self.training)

    def fused(self, x: Tensor, offset: Tensor | None, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        rate = self.dropout if self.training else 0.0
        seeds = torch.randint(2**31, (len(x),), device=x.device) if rate else None
        constants = self.num_groups, self.eps, self.silu, rate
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
            gain, level = gain * (1 + scale), level * (1 + scale) + shift
        offset = values.new_zeros(()) if offset is None else offset
        return GroupNormByChannel.apply(values, offset, gain, level, self.num_groups, self.eps).to(x.dtype)


@torch.compiler.assume_constant_result
def has_kernel(device: torch.device) -> bool:
    return kernels.usable("group norm", device, _check_kernel)


def _check_kernel(device: torch.device) -> None:
    """Compare values and gradients with the plain form's, on an odd shape with every option on."""
    random = torch.Generator().manual_seed(0)
    x, upstream, *conditions = (
        torch.randn(shape, generator=random).to(device) for shape in [(2, 20, 9, 15)] * 2 + [(2, 20)] * 3
    )
    norm = GroupNorm(20, 1e-5, silu=True, dropout=0.25).to(device)
    inputs = [tensor.requires_grad_() for tensor in (x, *conditions)]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        fused = norm.fused(*inputs)
    kept = fused != 0
    plain = F.silu(norm.plain(*inputs)) * kept / 0.75
    found, wanted = ((y, *torch.autograd.grad(y, [*inputs, *norm.parameters()], upstream)) for y in (fused, plain))
    agrees = all(torch.allclose(ours, theirs, 1e-3, 1e-3) for ours, theirs in zip(found, wanted, strict=True))
    if not (agrees and abs(kept.float().mean() - 0.75) < 0.05):
        raise ArithmeticError("its results differ from PyTorch's")
