"""Training in an autoencoder's latents: packed beforehand, or encoded on the fly. Methods see only the latents."""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hfgen.config.settings import DataSettings
from hfgen.data.dataset import DataInfo, Dataset
from hfgen.data.loader import Loader
from hfgen.data.records import PackedLatents
from hfgen.data.scan import Scan
from hfgen.data.sources import canonical
from hfgen.data.writing import pack
from hfgen.errors import UserError
from hfgen.models.autoencoder import LatentSpace, downscale, encode, load_vae
from hfgen.pipelines.drawing import from_bytes
from hfgen.runtime.randomness import SampleRandom

_MEASURED_SAMPLES, _BATCH = 256, 8


class Encoder:
    """A dataset's autoencoder, checked against its images."""

    def __init__(self, dataset: Dataset, device: torch.device) -> None:
        settings, self.dataset, self.device = dataset.settings, dataset, device
        assert settings.vae and settings.resolution
        self.vae: Any = load_vae(settings.vae).to(device)
        self.unit_range = bool(settings.vae_unit_range)
        config, stride = self.vae.config, downscale(self.vae)
        if settings.channels != config.in_channels:
            raise UserError(f"{settings.vae} takes {config.in_channels} channels. Set data.channels to that.")
        if any(side % stride for side in settings.resolution):
            raise UserError(f"{settings.vae} needs a data.resolution that is a multiple of {stride}.")
        self.shape = (config.latent_channels, settings.resolution[0] // stride, settings.resolution[1] // stride)
        if dataset.source.latents and dataset.source.latents.shape != (2 * self.shape[0], *self.shape[1:]):
            raise UserError(f"{settings.source} was packed with another autoencoder than {settings.vae}.")

    @property
    def info(self) -> DataInfo:
        return replace(self.dataset.info, shape=self.shape, is_latent=True)

    def moments(self, stored: Tensor) -> Tensor:
        """From what the dataset gives, [N, H, W, C], to the posterior's moments, [N, 2C, h, w]."""
        if self.dataset.source.latents:
            return stored.permute(0, 3, 1, 2)
        return encode(self.vae, from_bytes(stored), self.unit_range)

    def with_statistics(self) -> DataSettings:
        """The dataset's settings with each latent channel's mean and spread, measured unless they were given."""
        settings = self.dataset.settings
        mean, std = settings.latent_mean, settings.latent_std
        if mean is None or std is None:
            count = min(self.dataset.info.count, _MEASURED_SAMPLES)
            with Loader(self.dataset, 0, _BATCH) as loader:
                read = [torch.from_numpy(local.samples) for local in islice(loader, -(-count // _BATCH))]
            batches = torch.cat(read)[:count].split(_BATCH)
            centres, spreads = torch.cat([self.moments(batch.to(self.device)) for batch in batches]).chunk(2, dim=1)
            variance = centres.var((0, 2, 3)) + spreads.square().mean((0, 2, 3))
            mean, std = mean or centres.mean((0, 2, 3)).tolist(), std or variance.sqrt().tolist()
        if not len(mean) == len(std) == self.shape[0]:
            raise UserError(f"data.latent_mean and data.latent_std need {self.shape[0]} values each, one a channel.")
        return settings.model_copy(update={"latent_mean": mean, "latent_std": std})


class Latents:
    """Turns a run's batches into fresh draws from the posterior, in the model's range."""

    def __init__(self, dataset: Dataset, device: torch.device) -> None:
        self.encoder, settings = Encoder(dataset, device), dataset.settings
        self.space = LatentSpace(settings.latent_mean or [], settings.latent_std or [], self.encoder.unit_range)

    def __call__(self, stored: Tensor, random: SampleRandom, micro_batch: int) -> Tensor:
        moments = torch.cat([self.encoder.moments(part) for part in stored.split(micro_batch)])
        return self.space.sample(moments, random.normal(*self.encoder.shape))


def pack_source(scan: Scan, out: Path, device: torch.device) -> None:
    """Pack images or, with `data.vae`, their latents."""
    dataset = scan.dataset
    if not dataset.settings.vae or dataset.source.latents:
        pack(scan, out, dataset.source.latents)
        return
    encoder = Encoder(dataset, device)
    shape = (2 * encoder.shape[0], *encoder.shape[1:])
    latents = PackedLatents(canonical(dataset.settings.vae), encoder.unit_range, dataset.info.shape, shape)

    def transform(images: np.ndarray) -> np.ndarray:
        batches = torch.from_numpy(images.copy()).to(device).split(_BATCH)
        return torch.cat([encoder.moments(batch) for batch in batches]).permute(0, 2, 3, 1).cpu().numpy()

    pack(scan, out, latents, transform)
