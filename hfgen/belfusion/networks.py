"""BeLFusion's networks: the behaviour model, the observation's autoencoder, and the denoiser of behaviour codes.

Poses reach them flattened joint by joint, as [N, frames, 3·joints].
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from diffusers.configuration_utils import ConfigMixin, register_to_config
from diffusers.models.embeddings import TimestepEmbedding, get_timestep_embedding
from torch import Tensor, nn

from hfgen.belfusion.settings import GRID_COLUMNS
from hfgen.models.base import StrictModel

_DECODER_WIDTHS = (300, 200)
_SINUSOIDS, _TIME_SIZE = 32, 128


def _no_autocast(like: Tensor) -> torch.autocast:
    """For recurrent layers, in which rounding builds up over a hundred frames."""
    return torch.autocast(like.device.type, enabled=False)


class ConstantInputGRU(nn.Module):
    """A GRU that receives the same input at every step, and a linear layer on each of its states."""

    def __init__(self, input_size: int, hidden_size: int, output_size: int) -> None:
        super().__init__()
        self.gru = nn.GRU(input_size, hidden_size, batch_first=True)
        self.output = nn.Linear(hidden_size, output_size)

    def forward(self, constant: Tensor, frames: int) -> Tensor:
        """[N, input] to [N, frames, output]."""
        with _no_autocast(constant):
            constant = constant.to(self.output.weight.dtype)
            if constant.device.type == "cpu":
                return self.output(self.states(constant, frames))
            return self.output(self.gru(constant[:, None].repeat(1, frames, 1))[0])

    def states(self, constant: Tensor, frames: int) -> Tensor:
        """What `self.gru` gives, with the input projected once and not at every step."""
        input_weight, hidden_weight, input_bias, hidden_bias = self.gru.parameters()
        sizes = [2 * self.gru.hidden_size, self.gru.hidden_size]
        input_gates, input_candidate = F.linear(constant, input_weight, input_bias).split(sizes, 1)
        states = [torch.zeros_like(input_candidate)]
        for _ in range(frames):
            gates, candidate = F.linear(states[-1], hidden_weight, hidden_bias).split(sizes, 1)
            reset, update = (input_gates + gates).sigmoid().chunk(2, 1)
            states.append(input_candidate.addcmul(reset, candidate).tanh().lerp(states[-1], update))
        return torch.stack(states[1:], 1)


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


class _BehaviourEncoder(nn.Module):
    def __init__(self, pose_size: int, hidden_size: int, latent_size: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(pose_size, hidden_size, batch_first=True)
        self.mean, self.log_std = _Head(hidden_size, latent_size), _Head(hidden_size, latent_size)

    def forward(self, motion: Tensor) -> tuple[Tensor, Tensor]:
        with _no_autocast(motion):
            hidden = self.lstm(motion.to(self.mean.gain.dtype))[1][0][0]
            return self.mean(hidden), self.log_std(hidden)


class _Coupler(nn.Module):
    def __init__(self, pose_size: int, hidden_size: int, latent_size: int, context_frames: int, frames: int) -> None:
        super().__init__()
        self.frames = frames
        self.context = nn.Linear(context_frames * pose_size, hidden_size)
        self.offsets = ConstantInputGRU(latent_size + hidden_size, hidden_size, pose_size)

    def forward(self, codes: Tensor, context: Tensor) -> Tensor:
        with _no_autocast(codes):
            embedded = self.context(context.flatten(1).to(self.context.weight.dtype))
        inputs = torch.cat([codes.to(embedded.dtype), embedded[:, None].expand(-1, codes.shape[1], -1)], dim=2)
        return context[:, None, -1:] + self.offsets(inputs.flatten(0, 1), self.frames).unflatten(0, codes.shape[:2])


class BehaviourModel(StrictModel, ConfigMixin):
    """The behaviour space: a motion becomes a code, and a code continues any other motion in the same way."""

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
        self.encoder = _BehaviourEncoder(pose_size, hidden_size, latent_size)
        self.coupler = _Coupler(pose_size, hidden_size, latent_size, context_frames, future_frames)

    def encode(self, motion: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation of the code of [N, context + future frames, D]."""
        return self.encoder(motion)

    def decode(self, codes: Tensor, observed: Tensor) -> Tensor:
        """[N, K, future frames, D]: each of `codes`, [N, K, latent], decoded as motion from the end of `observed`."""
        return self.coupler(codes, observed[:, -self.config.context_frames :])


def _tanh_layers(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.Tanh())))


class ObservationEncoder(StrictModel, ConfigMixin):
    """From the observed poses to the code that conditions the denoiser."""

    @register_to_config
    def __init__(self, pose_size: int = 48, observation_size: int = 64) -> None:
        super().__init__()
        self.gru = nn.GRU(pose_size, observation_size, batch_first=True)

    def forward(self, observed: Tensor) -> Tensor:
        with _no_autocast(observed):
            return self.gru(observed.to(next(self.parameters()).dtype))[1][0]


class ObservationDecoder(nn.Module):
    """It serves only to train the encoder."""

    def __init__(self, pose_size: int, observation_size: int, accumulate: bool) -> None:
        super().__init__()
        self.accumulate = accumulate
        self.start = _tanh_layers(observation_size, *_DECODER_WIDTHS, observation_size)
        self.cell = nn.GRUCell(observation_size + pose_size, observation_size)
        self.output = _tanh_layers(observation_size, *_DECODER_WIDTHS).append(nn.Linear(_DECODER_WIDTHS[-1], pose_size))

    def forward(self, code: Tensor, first: Tensor, frames: int) -> Tensor:
        """The `frames` poses that follow `first`."""
        with _no_autocast(code):
            state, outputs = self.start(code), [first]
            for _ in range(frames):
                state = self.cell(torch.cat([code, outputs[-1]], dim=1), state)
                outputs.append(self.output(state))
        offsets = torch.stack(outputs[1:], dim=1)
        return first[:, None] + (offsets.cumsum(1) if self.accumulate else offsets)


def _zeroed(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class CodeRange(nn.Module):
    """Maps each dimension of a code from its range in the training data to [−1, 1], and back."""

    centre: Tensor
    radius: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("radius", torch.ones(size))

    def fit(self, codes: Tensor) -> None:
        low, high = codes.aminmax(dim=0)
        self.centre.copy_((high + low) / 2)
        self.radius.copy_(((high - low) / 2).clamp(min=1e-4))

    def forward(self, codes: Tensor) -> Tensor:
        return (codes - self.centre) / self.radius

    def inverse(self, scaled: Tensor) -> Tensor:
        return scaled * self.radius + self.centre


class _UNet(nn.Module):
    """Reads a code as a one-channel image. The last two levels have attention."""

    def __init__(self, widths: list[int], num_blocks: int, embedding_size: int) -> None:
        from diffusers import UNet2DModel

        super().__init__()
        attends = [level >= len(widths) - 2 for level in range(len(widths))]
        stock = UNet2DModel(
            in_channels=1,
            out_channels=1,
            block_out_channels=widths,
            layers_per_block=num_blocks,
            down_block_types=["AttnDownBlock2D" if one else "ResnetDownsampleBlock2D" for one in attends],
            up_block_types=["AttnUpBlock2D" if one else "ResnetUpsampleBlock2D" for one in attends[::-1]],
            downsample_type="resnet",
            upsample_type="resnet",
            resnet_time_scale_shift="scale_shift",
            attention_head_dim=16,
            attn_norm_num_groups=32,
            time_embedding_dim=embedding_size,
        )
        self.stem, self.down, self.middle, self.up = stock.conv_in, stock.down_blocks, stock.mid_block, stock.up_blocks
        self.head = nn.Sequential(stock.conv_norm_out, nn.SiLU(), _zeroed(stock.conv_out))
        for name, layer in self.named_modules():
            if name.endswith(("conv2", "to_out")):
                _zeroed(layer)

    def forward(self, codes: Tensor, embedding: Tensor) -> Tensor:
        embedding = embedding[:, None].expand(-1, codes.shape[1], -1).flatten(0, 1)
        hidden = self.stem(codes.reshape(len(embedding), 1, -1, GRID_COLUMNS))
        skips = [hidden]
        for block in self.down:
            hidden, outputs = block(hidden, embedding)
            skips += outputs
        hidden = self.middle(hidden, embedding)
        for block in self.up:
            skips, taken = skips[: -len(block.resnets)], skips[-len(block.resnets) :]
            hidden = block(hidden, tuple(taken), embedding)
        return self.head(hidden).reshape(codes.shape)


class _MLPBlock(nn.Module):
    def __init__(self, width: int, embedding_size: int) -> None:
        super().__init__()
        self.norm, self.modulation = nn.LayerNorm(width), nn.Linear(embedding_size, 2 * width)
        self.first, self.second = nn.Linear(width, width), _zeroed(nn.Linear(width, width))

    def forward(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding).chunk(2, dim=-1)
        return hidden + self.second(F.silu(shift.addcmul(self.first(self.norm(hidden)), 1 + scale)))


class _MLP(nn.Module):
    """Residual blocks on the code as a vector. All guesses for one observation share the work on its embedding."""

    def __init__(self, latent_size: int, width: int, num_blocks: int, embedding_size: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(embedding_size, width), nn.SiLU())
        self.stem = nn.Linear(latent_size, width)
        self.blocks = nn.ModuleList(_MLPBlock(width, width) for _ in range(num_blocks))
        self.head = nn.Linear(width, latent_size)

    def forward(self, codes: Tensor, embedding: Tensor) -> Tensor:
        hidden, embedding = self.stem(codes), self.embed(embedding)[:, None]
        for block in self.blocks:
            hidden = block(hidden, embedding)
        return self.head(hidden)


class BehaviourDenoiser(StrictModel, ConfigMixin):
    """Predicts a clean behaviour code. It works on codes that `behaviours` and `observations` scale to [−1, 1]."""

    @register_to_config
    def __init__(
        self,
        latent_size: int = 128,
        observation_size: int = 64,
        arch: str = "unet",
        channels: int = 32,
        channel_mult: Sequence[int] = (1, 2, 4, 8),
        num_blocks: int = 1,
    ) -> None:
        super().__init__()
        self.behaviours, self.observations = CodeRange(latent_size), CodeRange(observation_size)
        self.time = TimestepEmbedding(_SINUSOIDS, _TIME_SIZE)
        embedding_size = _TIME_SIZE + observation_size
        self.network = (
            _UNet([channels * mult for mult in channel_mult], num_blocks, embedding_size)
            if arch == "unet"
            else _MLP(latent_size, channels, num_blocks, embedding_size)
        )

    def forward(self, noisy: Tensor, timesteps: Tensor, observation: Tensor) -> Tensor:
        """The clean codes of `noisy`, [N, K, latent], given timesteps [N] and observations' codes [N, size]."""
        dtype = self.time.linear_1.weight.dtype
        sinusoids = get_timestep_embedding(timesteps, _SINUSOIDS, flip_sin_to_cos=True, downscale_freq_shift=0)
        embedding = torch.cat([self.time(sinusoids.to(dtype)), observation.to(dtype)], dim=1)
        return self.network(noisy.to(dtype), embedding).float()
