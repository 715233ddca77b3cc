"""Group normalisation with its conditioning, in a plain form and in one that compiles to two passes over memory."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class GroupNorm(nn.GroupNorm):
    """norm(x + offset)·(1 + scale) + shift, where those three are optional and [N, C].

    It has min(32, channels / 4) groups or, if that does not divide the channels, the next lower count that does.
    """

    def __init__(self, channels: int, eps: float) -> None:
        groups = next(count for count in range(max(1, min(32, channels // 4)), 0, -1) if channels % count == 0)
        super().__init__(groups, channels, eps)

    def forward(
        self, x: Tensor, offset: Tensor | None = None, scale: Tensor | None = None, shift: Tensor | None = None
    ) -> Tensor:
        form = self.by_moments if torch.compiler.is_compiling() else self.plain
        return form(x, offset, scale, shift)

    def plain(self, x: Tensor, offset: Tensor | None, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        x = x if offset is None else x + offset[:, :, None, None]
        x = F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
        if scale is None or shift is None:
            return x
        return torch.addcmul(shift[:, :, None, None], x, 1 + scale[:, :, None, None])

    def by_moments(self, x: Tensor, offset: Tensor | None, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        """Reduce each channel over its positions, which suits channels-last memory, and pool only those small results.

        The moments are taken about one pixel's value, so that they keep their digits when the mean dwarfs the spread.
        """
        values = x.float()
        pivot = values[:, :, x.shape[2] // 2, x.shape[3] // 2].detach()
        centred = values - pivot[:, :, None, None]
        residual = centred.mean((2, 3))
        variances = centred.square().mean((2, 3)) - residual.square()
        means = pivot + residual if offset is None else pivot + residual + offset.float()

        def pooled(of_channels: Tensor) -> Tensor:
            groups = of_channels.unflatten(1, (self.num_groups, -1))
            return groups.mean(2, keepdim=True).expand_as(groups).flatten(1)

        deviations = means - pooled(means)
        gain = self.weight * (pooled(variances + deviations.square()) + self.eps).rsqrt()
        bias = self.bias + (deviations - residual) * gain
        if scale is not None and shift is not None:
            gain, bias = gain * (1 + scale.float()), bias * (1 + scale.float()) + shift.float()
        return torch.addcmul(bias[:, :, None, None], centred, gain[:, :, None, None]).to(x.dtype)
