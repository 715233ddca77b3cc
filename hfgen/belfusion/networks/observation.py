"""The code of the observed poses, and the decoder that serves only to train it."""

from itertools import pairwise

import torch
from diffusers.configuration_utils import ConfigMixin, register_to_config
from torch import Tensor, nn

from hfgen.belfusion.networks.recurrent import full_precision
from hfgen.models.base import StrictModel

_WIDTHS = (300, 200)


def _tanh_layers(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.Tanh())))


class ObservationEncoder(StrictModel, ConfigMixin):
    @register_to_config
    def __init__(self, pose_size: int = 48, observation_size: int = 64) -> None:
        super().__init__()
        self.gru = nn.GRU(pose_size, observation_size, batch_first=True)

    def forward(self, observed: Tensor) -> Tensor:
        with full_precision(observed):
            return self.gru(observed.to(next(self.parameters()).dtype))[1][0]


class ObservationDecoder(nn.Module):
    def __init__(self, pose_size: int, observation_size: int, accumulate: bool) -> None:
        super().__init__()
        self.accumulate = accumulate
        self.start = _tanh_layers(observation_size, *_WIDTHS, observation_size)
        self.cell = nn.GRUCell(observation_size + pose_size, observation_size)
        self.output = _tanh_layers(observation_size, *_WIDTHS).append(nn.Linear(_WIDTHS[-1], pose_size))

    def forward(self, code: Tensor, first: Tensor, frames: int) -> Tensor:
        """The `frames` poses that follow `first`."""
        with full_precision(code):
            state, outputs = self.start(code), [first]
            for _ in range(frames):
                state = self.cell(torch.cat([code, outputs[-1]], dim=1), state)
                outputs.append(self.output(state))
        offsets = torch.stack(outputs[1:], dim=1)
        return first[:, None] + (offsets.cumsum(1) if self.accumulate else offsets)
