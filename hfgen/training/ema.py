"""Moving averages of weights: exponential ones, and the power-function ones of EDM2."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from hfgen.config.settings import EMASettings
from hfgen.method import Progress
from hfgen.training.sharding import local_shard


@cache
def power_exponent(std: float) -> float:
    """The γ of the profile t^γ whose relative width is `std`: std² = (γ + 1) / ((γ + 2)²·(γ + 3))."""
    return float(np.roots([1, 7, 16 - std**-2, 12 - std**-2]).real.max())


def power_decay(std: float, step: int, every: int = 1) -> float:
    """β for the update that brings a power-function average up to `step` steps, from `every` steps before."""
    return (1 - every / step) ** (power_exponent(std) + 1)


def ema_decay(ema: EMASettings, progress: Progress, batch_size: int) -> float:
    """β in θ_ema ← β·θ_ema + (1 − β)·θ, for the update after the current step. At 1, there is none."""
    if (progress.step + 1) % ema.every:
        return 1.0
    if progress.step < ema.start:
        return 0.0
    if ema.std is not None:
        return power_decay(ema.std, progress.step + 1, ema.every)
    if ema.decay is not None:
        return ema.decay
    halflife = 1000 * (ema.halflife_kimg or 0)
    if ema.rampup is not None:
        halflife = min(halflife, ema.rampup * progress.samples)
    return 0.5 ** (batch_size * ema.every / halflife) if halflife else 0.0


class EMA:
    """An averaged copy of each network. Parameters are averaged; buffers are copied."""

    def __init__(self, networks: dict[str, nn.Module], shares_frozen: bool = False) -> None:
        """With `shares_frozen`, a parameter that does not train is neither copied nor saved."""
        self.live = nn.ModuleDict(networks)
        self._shared = {name: p for name, p in self.live.named_parameters() if shares_frozen and not p.requires_grad}
        self.networks = copy.deepcopy(self.live, {id(p): p for p in self._shared.values()}).eval().requires_grad_(False)
        self._parameters: Any = tuple(
            [parameter for name, parameter in own.named_parameters() if name not in self._shared]
            for own in (self.networks, self.live)
        )

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self.networks.state_dict().items() if name not in self._shared}

    @torch.no_grad()
    def update(self, decay: float) -> None:
        if decay == 1 or not self._parameters[0]:
            return
        averages, live = self._parameters
        torch._foreach_lerp_(averages, live, 1 - decay)
        if buffers := list(self.networks.buffers()):
            torch._foreach_copy_(buffers, list(self.live.buffers()))

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Inside, the live networks have the averaged parameters."""

        def swap() -> None:
            for average, live in zip(*self._parameters, strict=True):
                held = local_shard(average).clone()  # FSDP keeps its own references, so the values must move
                local_shard(average).copy_(local_shard(live))
                local_shard(live).copy_(held)

        swap()
        try:
            yield
        finally:
            swap()
