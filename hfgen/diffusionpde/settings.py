"""The settings of DiffusionPDE. They import no PyTorch, so that `--help` is quick."""

from typing import Annotated, Literal

from pydantic import Field

from hfgen.config.conditions import TEXT_KEYS
from hfgen.config.section import AnyCase, Count, Positive, PositiveCount, Probability, Words
from hfgen.config.settings import EvalSettings
from hfgen.diffusion.network_settings import BackboneSettings
from hfgen.diffusion.settings import AlignmentSettings, EDMNoiseSettings, EDMSettings, SamplerSettings
from hfgen.diffusionpde.data.settings import FieldDataSettings


class FieldBackboneSettings(BackboneSettings):
    omitted = TEXT_KEYS


class FieldNoiseSettings(EDMNoiseSettings):
    omitted = (
        *("augment", "label_dropout", "condition_dropout", "condition_noise"),
        *("scheduler", "scheduler_config", "pipeline", "snr_gamma"),
        *AlignmentSettings.model_fields,
    )

    precond: Annotated[Literal["vp", "ve", "edm"], AnyCase] = "edm"
    """The preconditioning and its loss: vp, ve or edm. Only edm uses sigma_data, p_mean and p_std."""
    augment: Probability = 0
    p_mean: float = -0.4
    """The mean of ln σ in training. Smooth fields take shape at higher noise levels than images do."""
    p_std: Positive = 1.4
    """The standard deviation of ln σ in training."""
    normalization_scale: Positive = 0.5
    """The standard deviation that each field is scaled to. It should equal sigma_data."""
    symmetries: Words = []
    """Augment with `all` those of data.equation, or with some of flip_rows, flip_columns, transpose, negate, reflect,
    roll_rows, roll_columns and roll_diagonal."""
    covariance_rank: Annotated[Count, Field(le=2048)] = 512
    """How many principal components of the data are saved with the model, for its default sampler."""
    gaussian_skip: bool | None = None
    """Let the network learn only what the data's Gaussian misses; by default if all fields are in data.node_fields."""


class FieldSamplerSettings(SamplerSettings):
    steps: PositiveCount | None = None
    """Sampling steps, in previews and as the exported pipeline's default; by default 32."""


class FieldEvalSettings(EvalSettings):
    omitted = ("features", "source")

    metrics: Annotated[Words, Field(min_length=1)] = ["loss"]
    """loss, on data.validation. `hfgen eval` scores posteriors."""


class DiffusionPDESettings(EDMSettings):
    data: FieldDataSettings = FieldDataSettings()
    model: FieldBackboneSettings = FieldBackboneSettings()
    method: FieldNoiseSettings = FieldNoiseSettings()
    sampler: FieldSamplerSettings = FieldSamplerSettings()
    eval: FieldEvalSettings = FieldEvalSettings()
