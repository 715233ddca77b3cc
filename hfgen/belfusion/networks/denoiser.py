"""The network that guesses a behaviour code from a noisy one and the observation's code."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from diffusers.configuration_utils import ConfigMixin, register_to_config
from diffusers.models.embeddings import TimestepEmbedding, get_timestep_embedding
from torch import Tensor, nn

from hfgen.models.base import StrictModel

GRID_COLUMNS = 8
_SINUSOIDS, _TIME_SIZE = 32, 128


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

    def undo(self, scaled: Tensor) -> Tensor:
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


class _Block(nn.Module):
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
        self.blocks = nn.ModuleList(_Block(width, width) for _ in range(num_blocks))
        self.head = nn.Linear(width, latent_size)

    def forward(self, codes: Tensor, embedding: Tensor) -> Tensor:
        hidden, embedding = self.stem(codes), self.embed(embedding)[:, None]
        for block in self.blocks:
            hidden = block(hidden, embedding)
        return self.head(hidden)


class BehaviourDenoiser(StrictModel, ConfigMixin):
    """It works on codes in [−1, 1]; `behaviours` and `observations` convert them."""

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
