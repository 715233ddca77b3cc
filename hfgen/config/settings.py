"""The settings that every method has."""

import csv
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from hfgen.config.section import (
    AnyCase,
    Auto,
    Count,
    Fraction,
    Listed,
    Names,
    NonNegative,
    Positive,
    PositiveCount,
    Probability,
    Section,
    Size,
    Text,
    Words,
)

RelativeWidth = Annotated[float, Field(ge=0.001, le=0.2886)]
ConditionKind = Literal["labels", "captions", "image", "numbers"]

DURATIONS = ("steps", "kimg", "epochs", "minutes")


def _prompts(value: Any) -> Any:
    """Only a list in brackets is divided, since a prompt may hold commas."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        return next(csv.reader([value[1:-1]], skipinitialspace=True))
    return [value] if isinstance(value, str) else value


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError("should be a lower and a higher value")
    return ends


class RunSettings(Section):
    dir: Text | None = None
    """Run folder; by default runs/<method>-<data>-<hash of the settings>. Running the same command again resumes it."""
    name: Text | None = None
    """Display name for trackers and the model card."""
    seed: Count = 0
    """Seed of the initial weights, the data order and all noise."""
    deterministic: bool = False
    """Use only deterministic kernels, and no autotuning."""
    init_from: Text | None = None
    """Start from the weights of this run folder, pipeline folder, Hub id, or NVIDIA snapshot (path, URL or name)."""
    size_for: Annotated[Literal["cpu", "gpu"], AnyCase] | None = None
    """Choose what is not set from the data, for this device. Without a config, the default is the one at hand."""
    stage: Text | None = None
    """For a method that trains in stages: train only this one."""


class DataSettings(Section):
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (("conditioning_column", "conditioning_source", "task"),)

    source: Text | None = None
    """builtin:<name>, a file, a folder, a glob, a Hub dataset id or its URL."""
    name: Text | None = None
    """The dataset's configuration, as in `datasets`."""
    split: Text | None = None
    """The split to train on; by default `train`, or the only one."""
    revision: Text | None = None
    """Branch, tag or commit of a Hub dataset. A run pins the commit at its start."""
    column: Text | None = None
    """The column, array or folder that holds the images; detected when unambiguous."""
    labels: Text | None = None
    """The table that lists the image files and their labels, or `folders` to ignore all tables; by default found."""
    label_column: Text | None = None
    """The column that holds the labels; detected when unambiguous."""
    classes: Annotated[list[Text], Listed] | None = None
    """The number of classes, or their names in order; by default read from the data."""
    resolution: Size | None = None
    """A number or [h, w], reached by a Lanczos resize and a centre crop; by default the data's own."""
    channels: PositiveCount | None = None
    """1 grey, 2 grey with alpha, 3 RGB, 4 RGBA; by default the data's own, without alpha."""
    value_range: Annotated[tuple[float, float], Listed, AfterValidator(_rising)] | None = None
    """The stored values that are black and white; by default 0 and 255 for 8 bits, else found from the whole set."""
    background: Annotated[int, Field(ge=0, le=255)] = 255
    """The grey level that transparency is blended onto; 255 is white."""
    conditional: bool | None = None
    """With false, ignore labels and every other condition. By default, those that the data holds are used."""
    conditions: Annotated[list[Annotated[ConditionKind, AnyCase]], Listed] | None = None
    """Use only these of labels, captions, image and numbers. A run records those that it has."""
    caption_column: Text | None = None
    """The column of captions; by default text, caption or prompt, or .txt files beside the images."""
    conditioning_column: Text | None = None
    """The column or folder of a second image to condition on; by default one such as conditioning_image or input."""
    conditioning_source: Text | None = None
    """Or another folder or archive of them, with the images' names."""
    task: Annotated[Literal["upscale", "colorize", "inpaint"], AnyCase] | None = None
    """Or make the conditioning image from the image itself: upscale, colorize or inpaint."""
    upscale: Annotated[PositiveCount, Field(ge=2, le=64)] = 4
    """The factor of data.task=upscale."""
    conditioning_channels: PositiveCount | None = None
    """As data.channels, for the second image."""
    conditioning_range: Annotated[tuple[float, float], Listed, AfterValidator(_rising)] | None = None
    """As data.value_range, for the second image."""
    numeric_columns: Names | None = None
    """Columns of numbers, or of lists of numbers, to condition on."""
    number_mean: Annotated[list[float], Listed] | None = None
    """The mean of each number of a label vector and of those columns; by default measured on the data."""
    number_std: Annotated[list[Positive], Listed] | None = None
    """Its standard deviation; by default measured on the data."""
    subset: PositiveCount | None = None
    """Keep this many samples, drawn from all over the source."""
    validation: Annotated[Fraction | PositiveCount | Text, Field(union_mode="left_to_right")] | None = None
    """Hold out this fraction or number of the samples, or name the split to validate on."""
    select_by: Annotated[Literal["content", "path", "position"], AnyCase] | None = None
    """What tells samples apart for data.validation and data.subset: content, path or position. By default, the content
    of up to 1 GiB on disk."""
    validation_keys: Annotated[list[Count], Listed] | None = None
    """Which samples are held out, as hashes. A run records them at its start, and so keeps its split."""
    vae: Text | None = None
    """Train in the latents of this Diffusers AutoencoderKL, a Hub id or a folder."""
    vae_unit_range: bool | None = None
    """Give the autoencoder pixels in [0, 1], as NVIDIA's EDM2 does, and not in [-1, 1]."""
    latent_mean: Annotated[list[float], Listed] | None = None
    """Each latent channel's mean; by default measured on the data."""
    latent_std: Annotated[list[Positive], Listed] | None = None
    """Each latent channel's standard deviation; by default measured on the data."""
    mirror: bool = False
    """Add a left-right flipped copy of every sample."""
    shuffle_buffer: Annotated[PositiveCount, Field(ge=64)] = 16_384
    """How many samples of a stream are mixed at once, each counting for at least 16 KiB of memory."""
    mixing: Annotated[Literal["wide", "narrow"], AnyCase] = "wide"
    """Of a stream with blocks over 16 MiB, `wide` draws on up to 8 GiB at once. `narrow` draws on 1 GiB, which starts
    sooner and mixes sorted data less."""
    workers: Count | None = None
    """Decoding processes for each training process; by default none on a CPU and up to 8 beside a GPU."""
    cache: Auto = "auto"
    """Keep decoded samples in memory; `auto` does so for up to 2 GiB."""
    download: Auto = "auto"
    """Keep what is streamed from the Hub on disk: `auto` in up to half of the free space, true in nine tenths."""
    retry_minutes: NonNegative = 10
    """How long to keep trying when the Hub fails to serve the data, before saving and stopping."""

    @classmethod
    def rivals(cls, key: str) -> set[str]:
        """A split that a run recorded does not carry over to other data, or to another share of it."""
        recorded = {"select_by", "validation_keys"} if key in ("source", "name", "split", "validation") else set()
        return super().rivals(key) | recorded

    def ignored_keys(self) -> dict[str, str]:
        return {} if self.task == "upscale" else {"upscale": "data.task is not upscale"}


class OptimSettings(Section):
    alternatives = (("warmup_kimg", "warmup"),)

    name: Annotated[Literal["adam", "muon"], AnyCase] = "adam"
    """adam; or muon, which updates the convolutions and linear layers inside blocks, and leaves the rest to Adam."""
    lr: Positive = 1e-3
    """Peak learning rate."""
    betas: Annotated[tuple[Fraction, Fraction], Listed] = (0.9, 0.999)
    """Adam's two decay rates."""
    momentum: Fraction = 0.95
    """Muon's momentum. A run of a few thousand steps gains from less."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    weight_decay: NonNegative = 0
    """Decoupled weight decay, as in AdamW."""
    amsgrad: bool = False
    """Divide by the largest second moment so far, as in AMSGrad."""
    warmup_kimg: NonNegative | None = None
    """Raise the rate from 0 over this many thousand samples or, in a run that has fewer, over its first tenth."""
    warmup: Probability | None = None
    """Raise the rate from 0 over this fraction of the run."""
    schedule: Annotated[Literal["constant", "linear", "cosine", "inverse_sqrt", "step"], AnyCase] = "constant"
    """How the rate decays: constant; linear or cosine, over the run; inverse_sqrt; or step."""
    decay_steps: PositiveCount = 70_000
    """The step at which an inverse_sqrt decay begins."""
    decay_epochs: Positive = 100
    """The epochs between two drops of a step decay."""
    decay_factor: Annotated[Positive, Field(le=1)] = 0.9
    """What each drop of a step decay multiplies the rate by."""
    final_ratio: Probability = 0.02
    """Where a linear or cosine decay ends, as a fraction of the peak rate."""
    clip_norm: Positive | None = None
    """Scale the gradient down to at most this norm."""

    def ignored_keys(self) -> dict[str, str]:
        return {} if self.name == "muon" else {"momentum": "optim.name is not muon"}


class EMASettings(Section):
    alternatives = (("halflife_kimg", "decay", "std"),)

    halflife_kimg: NonNegative | None = 500
    """Half-life of the averaged weights, in thousands of samples; 0 keeps the live weights."""
    rampup: Positive | None = 0.05
    """Limit the half-life to this fraction of the samples seen; null for no limit."""
    decay: Fraction | None = None
    """A fixed decay for each update, instead of a half-life."""
    std: RelativeWidth | None = None
    """A power-function average of this relative width (EDM2's σ_rel), instead of a half-life."""
    snapshot_stds: Annotated[list[RelativeWidth], Listed, Field(max_length=8)] = []
    """Keep power-function averages of these widths and save them in ema/, so that `hfgen ema` can build any other."""
    snapshot_every: PositiveCount | None = None
    """Steps between those snapshots; by default 20 are spread over the run. There is always one at the end."""
    start: Count = 0
    """Copy the live weights until this step."""
    every: PositiveCount = 1
    """Steps between updates."""


class TrainSettings(Section):
    alternatives = (DURATIONS,)

    steps: PositiveCount | None = None
    """Duration in optimiser steps. Setting one duration replaces the others."""
    kimg: Positive | None = 200_000
    """Duration in thousands of samples."""
    epochs: Positive | None = None
    """Duration in epochs."""
    minutes: Positive | None = None
    """Duration in minutes of training, without start-up, compilation, previews and evaluations."""
    epoch_samples: PositiveCount | None = None
    """How many samples count as an epoch; by default one pass over the data."""
    batch_size: Annotated[PositiveCount, Field(le=2**20)] = 512
    """The global batch, over all processes."""
    micro_batch: PositiveCount | None = None
    """The most samples that one device takes at once; accumulation makes up the rest."""
    shard: bool | None = None
    """Divide weights, gradients, optimiser state and EMA among the processes, with FSDP2; by default under --use_fsdp.
    For edm, flow and diffusionpde."""
    precision: Annotated[Literal["auto", "bf16", "fp16", "tf32", "fp32"], AnyCase] = "auto"
    """auto, bf16, fp16, tf32 or fp32. `auto` follows --mixed_precision, or else takes the fastest safe one."""
    compile: Auto = "auto"
    """Compile the networks: true, false, or auto, which does so on a CUDA GPU if the run is long enough to gain."""
    graphs: Auto = "auto"
    """Replay forward and backward passes as CUDA graphs: true, false, or auto, which does so where it is faster."""
    kernels: Auto = "auto"
    """Use hfgen's fused group norm, which on a CUDA GPU is a Triton kernel: true, false, or auto, which does so unless
    it is slower. It has no second derivative."""
    threads: PositiveCount | None = None
    """CPU threads for each process; by default its share of the cores or, under `train.minutes`, of the free ones."""

    @model_validator(mode="after")
    def _has_duration(self) -> Self:
        if all(getattr(self, unit) is None for unit in DURATIONS):
            raise ValueError(f"set one of {', '.join(DURATIONS)}")
        return self


class LoraSettings(Section):
    rank: Annotated[Count, Field(le=4096)] = 0
    """Train only adapters of this rank on run.init_from; 0 is off. For edm and flow."""
    alpha: Positive | None = None
    """The adapters act with the factor alpha / rank; by default it is the rank."""
    targets: Names | None = None
    """How the names of the layers to adapt end, such as to_q,to_v; by default the usual ones for the network."""

    def ignored_keys(self) -> dict[str, str]:
        return {} if self.rank else dict.fromkeys(("alpha", "targets"), "lora.rank is 0")


class LogSettings(Section):
    every: Count = 50
    """Steps between lines of metrics; 0 is off."""
    preview_every: Count = 1000
    """Steps between preview grids; 0 is off."""
    prompts: Annotated[list[Text], BeforeValidator(_prompts), Field(max_length=32)] = []
    """The prompts that previews show, as in 'a cat' or '[a cat, "a dog, wet"]'; by default some of the captions."""
    trackers: Annotated[list[Annotated[str, AnyCase]], Listed] = ["tensorboard"]
    """Accelerate trackers by name: tensorboard, wandb, ..."""


class CheckpointSettings(Section):
    every: Count = 0
    """Steps between checkpoints; 0 is off. There is always one at the end."""
    minutes: NonNegative | None = None
    """Minutes between checkpoints; 0 is off. By default 10, or a fifth of a shorter run."""
    keep: Count = 2
    """How many checkpoints to keep; 0 keeps all. A run remembers it."""


class EvalSettings(Section):
    alternatives = (("every", "per_epoch"),)

    every: Count | None = 0
    """Steps between evaluations; 0 is off. When on, there is one at the end too."""
    per_epoch: NonNegative | None = None
    """Evaluations in each epoch, instead of `every`; 0 is off."""
    metrics: Annotated[Words, Field(min_length=1)] = ["fd"]
    """Of fd, kid, precision, recall, density, coverage, is, memorization, psnr, ppl, loss. The first picks the best."""
    features: Text = "dinov2-small"
    """dinov2-small, dinov2-large, inception, pixels, or a `transformers` vision model by id or folder."""
    samples: Annotated[PositiveCount, Field(ge=8)] = 1000
    """How many samples each evaluation generates, or takes from the validation data."""
    patience: Count = 0
    """Stop after this many evaluations in a row without a new best; 0 is off."""
    source: Text | None = None
    """The images to compare with; by default the validation split or, without one, the training data."""

    @model_validator(mode="after")
    def _has_evaluations(self) -> Self:
        if self.patience and not (self.every or self.per_epoch):
            raise ValueError("patience needs eval.every or eval.per_epoch")
        return self


class HubSettings(Section):
    repo_id: Text | None = None
    """Push the pipeline and its card to this repository, at checkpoints and at the end."""
    private: bool | None = None
    """A new repository is private, unless this is false. With true, one that exists and is public is refused."""
    training_state: bool = False
    """Push the newest checkpoint too, to the branch `training-state`, and resume from there on an empty disk."""

    @model_validator(mode="after")
    def _has_repository(self) -> Self:
        if self.training_state and not self.repo_id:
            raise ValueError("training_state needs hub.repo_id")
        return self


class Settings(Section):
    """A method subclasses this to add `model` and `method`, or to change a section's defaults."""

    unrecorded: ClassVar[dict[str, Any]] = {}
    """For keys that an earlier release lacked, the values under which its saved runs go on as they began."""

    run: RunSettings = RunSettings()
    data: DataSettings = DataSettings()
    optim: OptimSettings = OptimSettings()
    ema: EMASettings = EMASettings()
    train: TrainSettings = TrainSettings()
    lora: LoraSettings = LoraSettings()
    log: LogSettings = LogSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()
    hub: HubSettings = HubSettings()
