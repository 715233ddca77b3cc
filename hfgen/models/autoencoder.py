"""The latent space of a frozen Diffusers `AutoencoderKL`, scaled for diffusion."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hfgen import hub
from hfgen.errors import UserError, first_line
from hfgen.models.base import load_foreign, weight_files


@dataclass(frozen=True)
class LatentSpace:
    """A model works on 0.5·(z − mean)/std, where z is the autoencoder's latent."""

    mean: list[float]
    std: list[float]
    unit_range: bool = False
    """Whether the autoencoder is given pixels in [0, 1], as NVIDIA's EDM2 does, and not in [−1, 1]."""
    vae: str | None = None
    """Where to load the autoencoder from, if the pipeline does not hold it."""

    def __post_init__(self) -> None:
        if len(self.mean) != len(self.std):
            raise UserError("data.latent_mean and data.latent_std need the same length.")

    def sample(self, moments: Tensor, noise: Tensor) -> Tensor:
        """A draw from the posterior with these `moments`, in the model's range."""
        mean, std = moments.chunk(2, dim=1)
        centre, spread = self._statistics(moments.device)
        return 0.5 * (mean + std * noise - centre) / spread

    def encode(self, vae: Any, pixels: Tensor) -> Tensor:
        """From pixels in [−1, 1] to the posterior's mean, in the model's range. Grey is repeated."""
        moments = encode(vae, pixels.expand(-1, vae.config.in_channels, -1, -1), self.unit_range)
        return self.sample(moments, moments.new_zeros(()))

    def decode(self, vae: Any, x: Tensor) -> Tensor:
        """From the model's range to pixels in [−1, 1]."""
        centre, spread = self._statistics(x.device)
        pixels = vae.decode((2 * x * spread + centre).to(vae.dtype)).sample.float()
        return 2 * pixels - 1 if self.unit_range else pixels

    def _statistics(self, device: torch.device) -> Tensor:
        return _on_device((tuple(self.mean), tuple(self.std)), device)[:, :, None, None]


class LatentDecoder(nn.Module):
    """From a model's latents to pixels clamped to [−1, 1], for a loss that is taken on images."""

    def __init__(self, name: str, space: LatentSpace, gradient_checkpointing: bool = False) -> None:
        super().__init__()
        with torch.device("cpu"):
            self.vae, self.space = load_vae(name), space
        self.vae.encoder = self.vae.quant_conv = None
        if gradient_checkpointing:
            self.vae.enable_gradient_checkpointing()

    def image_shape(self, latent_shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.vae.config.out_channels, *(side * downscale(self.vae) for side in latent_shape[1:])

    def forward(self, x: Tensor) -> Tensor:
        device = x.device.type
        overflows = torch.get_autocast_dtype(device) == torch.float16  # as some autoencoders do
        with torch.autocast(device, enabled=False) if overflows else nullcontext():
            return self.space.decode(self.vae, x).clamp(-1, 1)


def encode(vae: Any, pixels: Tensor, unit_range: bool) -> Tensor:
    """From pixels in [−1, 1] to the posterior's means and standard deviations, [N, 2C, h, w]."""
    with torch.no_grad():
        posterior = vae.encode((pixels / 2 + 0.5 if unit_range else pixels).to(vae.dtype)).latent_dist
    return torch.cat([posterior.mean, posterior.std], dim=1).float()


def downscale(vae: Any) -> int:
    return 2 ** (len(vae.config.block_out_channels) - 1)


def load_vae(name: str) -> Any:
    """An `AutoencoderKL` from a folder or a Hub id: its own, or that of a pipeline which has one under `vae`."""
    from diffusers import AutoencoderKL

    root = Path(name).expanduser()
    if not root.is_dir():
        root = hub.download(name, f"the autoencoder {name}", _files_of_a_vae)
    folder = next((f for f in (root / "pipeline/vae", root / "vae") if (f / "config.json").is_file()), root)
    if folder == root and any((home / "model_index.json").is_file() for home in (root, root / "pipeline")):
        raise UserError(f"{name} is a pipeline without an autoencoder. Set data.vae to the one that it needs.")
    try:
        if (kind := AutoencoderKL.load_config(folder).get("_class_name")) != "AutoencoderKL":
            raise ValueError(f"it holds a {kind}")
        return load_foreign(AutoencoderKL, folder).eval().requires_grad_(False)
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(f"{name} is not an AutoencoderKL: {first_line(error)}.") from None


def _files_of_a_vae(names: list[str]) -> list[str]:
    if "vae/config.json" in names:
        return ["vae/config.json", *weight_files(names, "vae/")]
    return ["model_index.json"] if "model_index.json" in names else ["config.json", *weight_files(names, "")]


@lru_cache
def _on_device(values: tuple[tuple[float, ...], ...], device: torch.device) -> Tensor:
    """Cached, since a copy to the device would make a training step wait."""
    return torch.tensor(values, device=device)
