"""EDM: Karras et al. 2022, "Elucidating the Design Space of Diffusion-Based Generative Models", arXiv 2206.00364."""

from typing import Annotated, Any, Literal

from diffusers import DiffusionPipeline
from pydantic import Field, model_validator

from hfgen.config.section import AnyCase, Count, Fraction, Listed, Positive, PositiveCount, Probability, Section
from hfgen.config.settings import OptimSettings, Settings
from hfgen.config.text import Values
from hfgen.data.augment import LABEL_DIM, Augmentation
from hfgen.data.dataset import DataInfo
from hfgen.errors import UserError
from hfgen.methods.base import Batch, Loss
from hfgen.methods.denoising import Denoising, Levels, NoiseSettings, SamplerSettings, Width
from hfgen.models.unet import EDMUNet
from hfgen.pipelines.edm import EDMPipeline
from hfgen.schedulers.preconditioning import preconditioning

_ADM_DEFAULTS = {"channels": 192, "channel_mult": [1, 2, 3, 4], "num_blocks": 3, "attn_resolutions": [32, 16, 8]}


class UNetSettings(Section):
    arch: Annotated[Literal["ddpmpp", "ncsnpp", "adm"], AnyCase] = "ddpmpp"
    """ddpmpp, ncsnpp or adm. With adm, the next four default to 192, [1,2,3,4], 3 and [32,16,8]."""
    channels: Width = 128
    """The base width."""
    channel_mult: Levels = [2, 2, 2]
    """Each level's width, in multiples of the base. Each level after the first halves the resolution."""
    num_blocks: Annotated[Count, Field(le=64)] = 4
    """Residual blocks at each level."""
    attn_resolutions: Annotated[list[PositiveCount], Listed] = [16]
    """The levels with self-attention, named by their shorter side."""
    dropout: Fraction = 0.13
    """Dropout inside the blocks."""
    embed_mult: PositiveCount = 4
    """The width of the embedding, in multiples of the base."""
    noise_mult: PositiveCount | None = None
    """The number of noise features, in multiples of the base; by default 2 for ncsnpp, else 1."""
    fourier: bool | None = None
    """Random Fourier features of the noise level, and not positional ones; by default for ncsnpp."""
    side_path: bool | None = None
    """A shortcut from the input to each level of the encoder; by default for ncsnpp."""
    resample_taps: Annotated[list[Positive], Listed] | None = None
    """The resampling filter, of even length; by default [1,3,3,1] for ncsnpp, else [1,1]."""

    @model_validator(mode="before")
    @classmethod
    def _adm_defaults(cls, values: Any) -> Any:
        is_adm = isinstance(values, dict) and str(values.get("arch")).lower() == "adm"
        return _ADM_DEFAULTS | values if is_adm else values


class EDMNoiseSettings(NoiseSettings):
    precond: Annotated[Literal["vp", "ve", "edm"], AnyCase] = "edm"
    """The preconditioning and its loss: vp, ve or edm. Only edm uses sigma_data, p_mean and p_std."""
    augment: Probability = 0.12
    """The probability of each transform of the non-leaking augmentation; 0 is off."""


class EDMSettings(Settings):
    model: UNetSettings = UNetSettings()
    method: EDMNoiseSettings = EDMNoiseSettings()
    sampler: SamplerSettings = SamplerSettings()
    optim: OptimSettings = OptimSettings(warmup_kimg=10_000)


class EDM(Denoising):
    name = "edm"
    schema = EDMSettings
    exports = EDMPipeline
    settings: EDMSettings

    def __init__(self, settings: EDMSettings, data: DataInfo) -> None:
        super().__init__(settings, data)
        method = settings.method
        constants = method.model_dump(include={"sigma_data", "p_mean", "p_std"}) if method.precond == "edm" else {}
        self.precond = preconditioning(method.precond, **constants)
        self.unet = EDMUNet(
            sample_size=list(data.shape[1:]),
            in_channels=data.shape[0],
            num_classes=data.num_classes,
            augment_dim=LABEL_DIM if method.augment else 0,
            **settings.model.model_dump(),
        )

    def loss(self, batch: Batch) -> Loss:
        clean, labels, random = batch
        if probability := self.settings.method.augment:
            augmentation = Augmentation.draw(random, probability)
            errors, _ = self.errors(augmentation(clean), labels, random, augmentation.labels)
        else:
            errors, _ = self.errors(clean, labels, random)
        # The paper's rates and Adam's epsilon assume a sum over the pixels. Their mean is the figure to read.
        return errors.sum() / len(errors), {"loss": errors.mean()}

    @classmethod
    def suggest(cls, data: DataInfo, gpu_memory: int | None) -> Values:
        own = {"optim.lr": 5e-4} if gpu_memory else {"model.arch": "adm", "method.augment": 0, "optim.lr": 3e-3}
        return super().suggest(data, gpu_memory) | own

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        inherited, precond = super().inherit(pipeline), pipeline.config.precond["name"]
        if precond == "iddpm":
            raise UserError("run.init_from names a model with iDDPM's preconditioning, which has no training loss.")
        return inherited | {"method.precond": precond}
