"""The settings of BeLFusion and of its earlier stages. Sizes, losses and rates default to the paper's for Human3.6M."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from hfgen.belfusion.data.settings import MotionDataSettings
from hfgen.config.section import AnyCase, Count, Fraction, Listed, NonNegative, Positive, PositiveCount, Section, Words
from hfgen.config.settings import DURATIONS, EvalSettings, LogSettings, OptimSettings, Settings, TrainSettings

Width = Annotated[PositiveCount, Field(le=4096)]

GRID_COLUMNS = 8
"""The U-Net reads a code as an image of this width."""
_MLP_DEFAULTS = {"channels": 128, "num_blocks": 2}


class NetworkSettings(Section):
    latent_size: Width = 128
    """The size of a behaviour code."""
    hidden_size: Width = 128
    """The width of the behaviour model's recurrent layers."""
    context_frames: PositiveCount = 3
    """How many of the last observed poses a behaviour is joined to."""
    observation_size: Width = 64
    """The size of an observation's code."""
    align_heading: bool = False
    """Turn every window so that its last observed pose faces one way. Small datasets gain much from it."""
    root_motion: bool = True
    """Learn where the root goes, so that futures travel. Without it they stay in place."""
    rigid: bool = True
    """Futures keep the observed bone lengths and join on smoothly. false gives the networks' own output."""
    arch: Annotated[Literal["unet", "mlp"], AnyCase] = "unet"
    """The denoiser: unet (the paper's), or mlp, which suits a CPU and defaults to 128 channels and 2 blocks."""
    channels: Width = 32
    """The denoiser's base width."""
    channel_mult: Annotated[list[Width], Listed, Field(min_length=1, max_length=4)] = [1, 2, 4, 8]
    """The U-Net's width at each level, in multiples of the base."""
    num_blocks: Annotated[PositiveCount, Field(le=64)] = 1
    """The denoiser's residual blocks; in the U-Net, at each level."""

    @model_validator(mode="before")
    @classmethod
    def _mlp_defaults(cls, values: Any) -> Any:
        is_mlp = isinstance(values, dict) and str(values.get("arch")).lower() == "mlp"
        return _MLP_DEFAULTS | values if is_mlp else values

    @model_validator(mode="after")
    def _fits_the_unet(self) -> Self:
        multiple = GRID_COLUMNS * 2 ** (len(self.channel_mult) - 1)
        if self.arch == "unet" and (self.latent_size % multiple or self.channels % 32):
            raise ValueError(f"the unet needs multiples of {multiple} for latent_size and of 32 for channels")
        return self

    def ignored_keys(self) -> dict[str, str]:
        return {"channel_mult": "model.arch=mlp has one width"} if self.arch == "mlp" else {}


class StageSettings(Section):
    alternatives = (DURATIONS,)

    steps: PositiveCount | None = None
    """This stage's duration in steps, in place of the one in train.*."""
    kimg: Positive | None = None
    """This stage's duration in thousands of windows."""
    epochs: Positive | None = None
    """This stage's duration in epochs."""
    minutes: Positive | None = None
    """This stage's duration in minutes."""
    epoch_samples: PositiveCount | None = None
    """In place of train.epoch_samples."""
    batch_size: PositiveCount | None = None
    """In place of train.batch_size."""
    lr: Positive | None = None
    """In place of optim.lr."""
    decay_epochs: Positive | None = None
    """In place of optim.decay_epochs."""
    decay_factor: Annotated[Positive, Field(le=1)] | None = None
    """In place of optim.decay_factor."""

    @property
    def has_duration(self) -> bool:
        return any(getattr(self, unit) for unit in DURATIONS)


class BehaviourLoss(Section):
    kl_weight: NonNegative = 1e-4
    """β, the weight of the codes' KL divergence."""
    adversary_weight: NonNegative = 0.05
    """How hard the encoder hides the pose from a decoder that sees only the code; the paper's δ minus 1. 0 is off."""
    adversary_lr: Positive = 5e-4
    """That decoder's learning rate, which is constant."""


class ObservationLoss(Section):
    accumulate: bool = True
    """The observation's decoder adds up steps, as for Human3.6M; otherwise it gives offsets from the first pose."""


class BehaviourStage(BehaviourLoss, StageSettings):
    pass


class ObservationStage(ObservationLoss, StageSettings):
    pass


class DiffusionLoss(Section):
    timesteps: Annotated[PositiveCount, Field(le=1000)] = 10
    """The number of noise levels."""
    guesses: Annotated[PositiveCount, Field(le=4096)] = 50
    """k: only the best of this many guesses is penalised, so that the others stay diverse. 1 is plain diffusion."""
    motion_weight: NonNegative = 5
    """λ, the weight of the error in the decoded motion beside that in the code."""
    choose_by: Annotated[Literal["each", "code"], AnyCase] = "each"
    """each: either error has its own best guess. code: the best code serves both, and only it is decoded."""
    multimodal: Annotated[Literal["sample", "all"], AnyCase] = "sample"
    """With data.multimodal_futures: sample (one of them is the target) or all (the guesses take them in turn)."""
    observation_dropout: Fraction = 0
    """The probability that the denoiser's condition, the observation's code, is dropped."""


class MotionSampler(Section):
    steps: PositiveCount | None = None
    """Sampling steps, a divisor of method.timesteps; by default all. 1 is the paper's BeLFusion_D."""
    solver: Annotated[Literal["ddim", "ddpm"], AnyCase] = "ddim"
    """ddim (deterministic) or ddpm (ancestral)."""


class MotionLog(LogSettings):
    preview_futures: Annotated[PositiveCount, Field(le=16)] = 4
    """How many futures a preview shows beside each true one."""


class WindowSettings(Section):
    futures: PositiveCount = 50
    """How many futures are drawn for each window that is scored."""
    stride: PositiveCount | None = None
    """Frames between the windows that `hfgen eval` scores; by default data.observed_frames."""
    first_frame: Count = 0
    """Where the first of them starts in each clip."""
    rigid: bool | None = None
    """Whether scored futures have rigid bones; by default as model.rigid. false is the paper's protocol."""


class MotionEval(WindowSettings, EvalSettings):
    omitted = ("features", "source")

    metrics: Annotated[Words, Field(min_length=1)] = ["loss"]
    """Any of loss, ade and fde. The first decides what is best. The earlier stages always use loss."""


class SharedSettings(Settings):
    unrecorded = {"model.root_motion": False, "model.rigid": False, "data.map_rigs": False}

    data: MotionDataSettings = MotionDataSettings()
    model: NetworkSettings = NetworkSettings()
    optim: OptimSettings = OptimSettings(lr=5e-4, amsgrad=True, schedule="step", decay_epochs=100, decay_factor=0.9)
    train: TrainSettings = TrainSettings(batch_size=64, epochs=217, epoch_samples=10_000)
    log: MotionLog = MotionLog()
    eval: MotionEval = MotionEval()


class BehaviourSettings(SharedSettings):
    method: BehaviourLoss = BehaviourLoss()


class ObservationSettings(SharedSettings):
    method: ObservationLoss = ObservationLoss()


class BeLFusionSettings(SharedSettings):
    behaviour: BehaviourStage = BehaviourStage(lr=5e-3, decay_epochs=50)
    refinement: StageSettings = StageSettings(lr=1.743e-3, decay_epochs=25)
    observation: ObservationStage = ObservationStage(lr=1e-3, decay_epochs=500, decay_factor=0.8)
    root_motion: StageSettings = StageSettings(lr=3e-3)
    method: DiffusionLoss = DiffusionLoss()
    sampler: MotionSampler = MotionSampler()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.method.timesteps % (self.sampler.steps or 1):
            raise ValueError(f"sampler.steps should divide method.timesteps={self.method.timesteps}")
        if (self.data.observed_frames or self.model.context_frames) < self.model.context_frames:
            raise ValueError(
                f"data.observed_frames should be at least model.context_frames={self.model.context_frames}"
            )
        return self
