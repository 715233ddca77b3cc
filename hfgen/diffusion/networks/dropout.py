"""Dropout that is quick on a CPU, where PyTorch draws its mask on one thread at about 15 ns an element."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16


def dropout(x: Tensor, rate: float, training: bool = True) -> Tensor:
    """`F.dropout`, seeded like it by PyTorch's generator. On a CPU, the rate is rounded down to a multiple of 2⁻¹⁶."""
    if not (training and rate) or x.device.type != "cpu":
        return F.dropout(x, rate, training)
    mask = _mask(torch.randint(2**62, (), device="cpu"), x.numel(), int(rate * _LEVELS)).to(x.dtype)
    return x * mask.as_strided(x.shape, torch.empty_like(x, device="meta").stride())


@torch.library.custom_op("hfgen::dropout_mask", mutates_args=())
def _mask(seed: Tensor, count: int, dropped: int) -> Tensor:
    """As an operator, so that a compiled block draws the same mask as an eager one, and can be compared with it."""
    words = np.random.SFC64(int(seed)).random_raw(-(-count // 4))
    kept = words.view(np.uint16)[:count] >= dropped
    return torch.from_numpy(np.multiply(kept, _LEVELS / (_LEVELS - dropped), dtype=np.float32))


@_mask.register_fake
def _fake_mask(seed: Tensor, count: int, dropped: int) -> Tensor:
    return seed.new_empty(count, dtype=torch.float32)


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)
