"""Dropout that is quick on a CPU, where PyTorch draws its mask on one thread at about 15 ns an element."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16


def dropout(x: Tensor, rate: float, training: bool = True) -> Tensor:
    """`F.dropout`, seeded like it by PyTorch's generator. On a CPU, the rate is rounded down to a multiple of 2⁻¹⁶."""
    if not (training and rate) or x.device.type != "cpu" or torch.compiler.is_compiling():
        return F.dropout(x, rate, training)
    words = np.random.SFC64(int(torch.randint(2**62, (), device="cpu"))).random_raw(-(-x.numel() // 4))
    kept = words.view(np.uint16) >= (dropped := int(rate * _LEVELS))
    mask = torch.from_numpy(np.multiply(kept, _LEVELS / (_LEVELS - dropped), dtype=np.float32)).to(x.dtype)
    return x * mask.as_strided(x.shape, torch.empty_like(x, device="meta").stride())


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)
