"""EDM2: Karras et al. 2024, "Analyzing and Improving the Training Dynamics of Diffusion Models", arXiv 2312.02696."""

from typing import Annotated

from pydantic import Field

from hfgen.config.section import Count, Fraction, Listed, Positive, PositiveCount
from hfgen.config.settings import EMASettings, OptimSettings, Settings, TrainSettings
from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.diffusion.backbones import Levels, MagnitudeSettings, Width
from hfgen.diffusion.denoising import Denoising, NoiseSettings, SamplerSettings
from hfgen.diffusion.networks.magnitude import force_weight_norm
from hfgen.diffusion.networks.mp_unet import EDM2UNet
from hfgen.diffusion.pipelines.edm import EDM2Pipeline
from hfgen.diffusion.schedulers.preconditioning import EDM
from hfgen.diffusion.sizing import CPU_NOISE, suggest_unet
from hfgen.method import Batch, Loss, Progress


class MPUNetSettings(MagnitudeSettings):
    channels: Width = 192
    """The base width."""
    channel_mult: Levels = [1, 2, 3, 4]
    """Each level's width, in multiples of the base. Each level after the first halves the resolution."""
    num_blocks: Annotated[Count, Field(le=64)] = 3
    """Residual blocks at each level."""
    attn_resolutions: Annotated[list[PositiveCount], Listed] = [16, 8]
    """The levels with self-attention, named by their shorter side."""
    dropout: Fraction = 0
    """Dropout inside the blocks."""
    embed_mult: PositiveCount | None = None
    """The width of the embedding, in multiples of the base; by default that of the widest level."""
    noise_mult: PositiveCount | None = None
    """The number of noise features, in multiples of the base; by default the first level's width."""
    resample_taps: Annotated[list[Positive], Listed] = [1, 1]
    """The resampling filter, of even length."""


class EDM2Settings(Settings):
    model: MPUNetSettings = MPUNetSettings()
    method: NoiseSettings = NoiseSettings(p_mean=-0.4, p_std=1.0)
    sampler: SamplerSettings = SamplerSettings()
    optim: OptimSettings = OptimSettings(lr=0.01, betas=(0.9, 0.99), warmup_kimg=10_000, schedule="inverse_sqrt")
    ema: EMASettings = EMASettings(std=0.1, snapshot_stds=[0.05, 0.1])
    train: TrainSettings = TrainSettings(batch_size=2048)


class EDM2(Denoising):
    name = "edm2"
    schema = EDM2Settings
    exports = EDM2Pipeline
    settings: EDM2Settings

    def __init__(self, settings: EDM2Settings, data: DataInfo) -> None:
        super().__init__(settings, data)
        self.precond = EDM(**settings.method.model_dump(exclude={"label_dropout"}))
        self.unet = EDM2UNet(list(data.shape[1:]), data.shape[0], data.num_classes, **settings.model.model_dump())

    def before_step(self, progress: Progress) -> None:
        force_weight_norm(self.unet)

    def loss(self, batch: Batch) -> Loss:
        errors, sigma = self.errors(batch)
        logvar = self.unet.logvar(self.precond.coefficients(sigma).c_noise)[:, None, None, None]
        loss = errors / logvar.exp() + logvar  # each noise level is weighted by the inverse of its own expected error
        return loss.sum() / len(loss), {"loss": loss.mean(), "error": errors.mean()}

    @classmethod
    def suggest(cls, data: DataInfo, gpu_memory: int | None, processes: int = 1) -> Values:
        return suggest_unet(data, gpu_memory) | ({"optim.lr": 0.01} if gpu_memory else CPU_NOISE | {"optim.lr": 0.04})
