"""Normalising node by node, in logarithms, and around masked nodes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hfgen.diffusionpde.data.survey import log_shift

_LEAST_STD = 0.2
"""Of the field's usual one. Nodes that hardly vary, as on a boundary, are not blown up to the others' size."""
_LOWEST = 8
"""A value whose logarithm is missing, or lower than so many standard deviations, counts as that."""


class NodeStatistics(nn.Module):
    """The standard score (t − mean) / std, where t is the field or, for a `logged` one, log(field + shift)."""

    mean: Tensor
    std: Tensor
    shift: Tensor
    valid: Tensor

    def __init__(self, shape: Sequence[int], logged: Sequence[bool]) -> None:
        super().__init__()
        self.logged = list(logged)
        self.register_buffer("mean", torch.zeros(*shape))
        self.register_buffer("std", torch.ones(*shape))
        self.register_buffer("shift", torch.zeros(shape[0]))
        self.register_buffer("valid", torch.ones(*shape, dtype=torch.bool))

    def standardise(self, samples: Tensor) -> Tensor:
        """Of physical [N, C, H, W]. Masked nodes are 0."""
        channels = list(samples.unbind(1))
        for index in np.flatnonzero(self.logged).tolist():
            lowest = self.mean[index] - _LOWEST * self.std[index]
            channels[index] = (channels[index].clamp(min=0) + self.shift[index]).log().maximum(lowest)
        return torch.where(self.valid, (torch.stack(channels, 1) - self.mean) / self.std, 0)

    def restore(self, scores: Tensor, keep_logs: bool = False) -> list[Tensor]:
        """The physical channels, each [N, H, W], or with `keep_logs` their t. Masked nodes are 0."""
        channels = list((self.mean + self.std * scores).unbind(1))
        for index in () if keep_logs else np.flatnonzero(self.logged).tolist():
            channels[index] = channels[index].exp() - self.shift[index]
        return [channel * valid for channel, valid in zip(channels, self.valid, strict=True)]

    def spread(self, index: int) -> float:
        """The usual standard deviation of a channel's t."""
        return self.std[index][self.valid[index]].square().mean().sqrt().item()

    @torch.no_grad()
    def fit(self, samples: Tensor, by_node: Sequence[bool], means: Tensor, stds: Tensor) -> None:
        """A channel that is neither logged nor `by_node` gets its `means` and `stds` at every node."""
        for index, (channel, valid) in enumerate(zip(samples.unbind(1), self.valid, strict=True)):
            values, mean, std = channel[:, valid], means[index], stds[index]
            if self.logged[index]:
                self.shift[index] = log_shift(values.cpu().numpy())
                values = (values.clamp(min=0) + self.shift[index]).log()
                std, mean = torch.std_mean(values)
            if by_node[index] and len(values) > 1:
                least = 1e-4 * std
                std, mean = torch.std_mean(values, 0)
                std = std.maximum(least.maximum(_LEAST_STD * std.square().mean().sqrt()))
            self.mean[index][valid], self.std[index][valid] = mean, std


def in_logarithms(
    values: np.ndarray, noise: np.ndarray, mean: np.ndarray, std: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Readings of exp(t), with Gaussian noise, as readings of t with theirs. The prior of t is N(mean, std²).

    Precise ones are simply taken the logarithm of. For the others, which may even be negative, the result is the
    reading that gives t the same posterior mean and variance.
    """
    t = mean + std * np.linspace(-_LOWEST, _LOWEST, 2001)[:, None]
    energy = ((t - mean) / std) ** 2 + ((np.exp(t) - values) / noise.clip(1e-6 * np.exp(mean))) ** 2
    weights = np.exp((energy.min(0) - energy) / 2)
    centre = np.average(t, 0, weights)
    variance = np.average((t - centre) ** 2, 0, weights).clip((std / 100) ** 2)
    precision = (1 / variance - 1 / std**2).clip(0.01 / std**2)
    is_precise = values > 20 * noise
    safe = np.where(is_precise, values, 1)
    vague = centre + (centre - mean) / (precision * std**2)
    return np.where(is_precise, np.log(safe), vague), np.where(is_precise, noise / safe, precision**-0.5)
