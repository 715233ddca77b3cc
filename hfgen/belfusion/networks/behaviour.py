"""The behaviour space: a motion becomes a code, and a code continues any other motion in the same way."""

import torch
import torch.nn.functional as F
from diffusers.configuration_utils import ConfigMixin, register_to_config
from torch import Tensor, nn

from hfgen.belfusion.networks.recurrent import Unroller, full_precision
from hfgen.models.base import StrictModel


class _Head(nn.Module):
    """γ ⊙ Linear(h) + b, with each row of the linear layer's weight kept as a length and a direction."""

    def __init__(self, hidden_size: int, latent_size: int) -> None:
        super().__init__()
        self.linear = nn.Linear(hidden_size, latent_size)
        self.length = nn.Parameter(self.linear.weight.detach().norm(dim=1, keepdim=True))
        self.gain = nn.Parameter(torch.ones(latent_size))
        self.shift = nn.Parameter(torch.zeros(latent_size))

    def forward(self, hidden: Tensor) -> Tensor:
        weight = self.length * F.normalize(self.linear.weight, dim=1)
        return self.gain * F.linear(hidden, weight, self.linear.bias) + self.shift


class _Encoder(nn.Module):
    def __init__(self, pose_size: int, hidden_size: int, latent_size: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(pose_size, hidden_size, batch_first=True)
        self.mean, self.log_std = _Head(hidden_size, latent_size), _Head(hidden_size, latent_size)

    def forward(self, motion: Tensor) -> tuple[Tensor, Tensor]:
        with full_precision(motion):
            hidden = self.lstm(motion.to(self.mean.gain.dtype))[1][0][0]
            return self.mean(hidden), self.log_std(hidden)


class _Coupler(nn.Module):
    def __init__(self, pose_size: int, hidden_size: int, latent_size: int, context_frames: int, frames: int) -> None:
        super().__init__()
        self.frames = frames
        self.context = nn.Linear(context_frames * pose_size, hidden_size)
        self.offsets = Unroller(latent_size + hidden_size, hidden_size, pose_size)

    def forward(self, codes: Tensor, context: Tensor) -> Tensor:
        with full_precision(codes):
            embedded = self.context(context.flatten(1).to(self.context.weight.dtype))
        inputs = torch.cat([codes.to(embedded.dtype), embedded[:, None].expand(-1, codes.shape[1], -1)], dim=2)
        return context[:, None, -1:] + self.offsets(inputs.flatten(0, 1), self.frames).unflatten(0, codes.shape[:2])


class BehaviourModel(StrictModel, ConfigMixin):
    @register_to_config
    def __init__(
        self,
        pose_size: int = 48,
        future_frames: int = 100,
        context_frames: int = 3,
        latent_size: int = 128,
        hidden_size: int = 128,
    ) -> None:
        super().__init__()
        self.encoder = _Encoder(pose_size, hidden_size, latent_size)
        self.coupler = _Coupler(pose_size, hidden_size, latent_size, context_frames, future_frames)

    def encode(self, motion: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation of the code of [N, context + future frames, D]."""
        return self.encoder(motion)

    def decode(self, codes: Tensor, observed: Tensor) -> Tensor:
        """[N, K, future frames, D]: each of `codes`, [N, K, latent], acted out from the end of `observed`."""
        return self.coupler(codes, observed[:, -self.config.context_frames :])
