"""Running statistics that do not depend on how a batch is split."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Tally(nn.Module):
    """The mean of what a step's micro-batches report, over all processes. It is empty between steps."""

    sums: Tensor

    def __init__(self, size: int = 1) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(size + 1), persistent=False)

    def add(self, value: Tensor) -> None:
        if self.training and torch.is_grad_enabled():  # validation leaves no trace
            row = torch.cat([value.detach().flatten(), self.sums.new_ones(1)])
            self.sums.add_(torch.where(row.isfinite().all(), row, 0))

    def take(self, mean_across_processes: Callable[[Tensor], Tensor], otherwise: Tensor) -> Tensor:
        sums = mean_across_processes(self.sums.clone())
        self.sums.zero_()
        return torch.where(sums[-1] > 0, sums[:-1] / sums[-1], otherwise).reshape(otherwise.shape)
