"""Recurrent layers. They ignore autocast, since rounding builds up over a hundred frames."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def full_precision(like: Tensor) -> torch.autocast:
    return torch.autocast(like.device.type, enabled=False)


class Unroller(nn.Module):
    """A GRU that receives the same input at every step, and a linear layer on each of its states."""

    def __init__(self, input_size: int, hidden_size: int, output_size: int) -> None:
        super().__init__()
        self.gru = nn.GRU(input_size, hidden_size, batch_first=True)
        self.output = nn.Linear(hidden_size, output_size)

    def forward(self, constant: Tensor, frames: int) -> Tensor:
        """[N, input] to [N, frames, output]."""
        with full_precision(constant):
            constant = constant.to(self.output.weight.dtype)
            if constant.device.type == "cpu":
                return self.output(self.states(constant, frames))
            return self.output(self.gru(constant[:, None].repeat(1, frames, 1))[0])

    def states(self, constant: Tensor, frames: int) -> Tensor:
        """What `self.gru` gives, with the input projected once and not at every step."""
        input_weight, hidden_weight, input_bias, hidden_bias = self.gru.parameters()
        sizes = [2 * self.gru.hidden_size, self.gru.hidden_size]
        given_gates, given_candidate = F.linear(constant, input_weight, input_bias).split(sizes, 1)
        states = [torch.zeros_like(given_candidate)]
        for _ in range(frames):
            gates, candidate = F.linear(states[-1], hidden_weight, hidden_bias).split(sizes, 1)
            reset, update = (given_gates + gates).sigmoid().chunk(2, 1)
            states.append(given_candidate.addcmul(reset, candidate).tanh().lerp(states[-1], update))
        return torch.stack(states[1:], 1)
