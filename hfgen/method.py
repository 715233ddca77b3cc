"""What a method tells the trainer. It never deals with processes, accumulation, precision or files."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from diffusers import DiffusionPipeline
from PIL import Image
from torch import Tensor, nn

from hfgen.config.settings import OptimSettings, Settings
from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo, Dataset
from hfgen.data.opening import open_dataset
from hfgen.errors import UserError, with_article
from hfgen.evaluation.names import SAMPLE_METRICS
from hfgen.pipelines import previews, sampling
from hfgen.pipelines.examples import Examples
from hfgen.pipelines.image import ImagePipeline
from hfgen.runtime.randomness import SampleRandom

Loss = Tensor | tuple[Tensor, dict[str, Tensor]]
"""The objective, as a mean over the batch; optionally with values to log. One called `loss` is logged in its place."""


@dataclass(frozen=True, eq=False)
class Batch:
    """One micro-batch, on the device. It unpacks as `samples, labels, random`."""

    samples: Tensor
    """float32 [N, *data.shape]. Images lie in [−1, 1]; under `data.vae`, latents have a deviation of 0.5."""
    labels: Tensor | None
    """One-hot float32 [N, classes], or label vectors; None when training is unconditional."""
    random: SampleRandom
    """Draw all noise from this, and the run will not depend on how its batches are split."""
    condition: Mapping[str, Tensor] = field(default_factory=dict)
    """Any further conditions, [N, ...] each, by the keyword under which a network takes them. In training, some are
    dropped already."""
    pixels: Tensor | None = None
    """Under `data.vae`, for a method that `needs_pixels`: the images, in [−1, 1]."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.samples, self.labels, self.random))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """With `function` applied to each of its tensors. Its random streams start again from their first draw."""
        labels = None if self.labels is None else function(self.labels)
        condition = {name: function(value) for name, value in self.condition.items()}
        pixels = None if self.pixels is None else function(self.pixels)
        return Batch(function(self.samples), labels, SampleRandom(function(self.random.keys)), condition, pixels)

    def part(self, rows: slice) -> "Batch":
        return self.map(lambda tensor: tensor[rows])

    def split(self, size: int) -> "list[Batch]":
        return [self.part(slice(start, start + size)) for start in range(0, len(self.samples), size)]

    def with_label_dropout(self, probability: float) -> "Batch":
        """With that share of the labels set to zeros, as classifier-free guidance needs."""
        if self.labels is None or not probability:
            return self
        return replace(self, labels=self.labels * self.random.chance(1 - probability, 1))


class Progress(NamedTuple):
    """How far the run had come before the current step."""

    step: int
    samples: int
    fraction: float
    """From 0 to 1, in whatever unit the duration has. It goes back when the run is extended."""
    epoch: float = 0.0


@dataclass(frozen=True, eq=False)
class Optimizer:
    """An optimiser for the parameters of some networks. Phases that name the same one share its state."""

    name: str
    networks: Sequence[nn.Module]
    settings: OptimSettings


@dataclass(frozen=True)
class Phase:
    """A loss and the optimisers that step on it. Only their parameters receive gradients."""

    name: str
    loss: Callable[[Batch], Loss]
    optimizers: Sequence[Optimizer]
    every: int = 1
    dense: bool = False
    """A promise that each of those parameters gets a gradient from one plain backward pass, every time. It lets
    processes exchange gradients while that pass runs."""
    static: bool = False
    """A promise that the loss always runs the same kernels: it reads no value back from the device, changes state only
    in place, and depends on no Python value that changes. It lets a GPU replay the phase as a CUDA graph. The method's
    own attributes may change now and then in `before_step`, after which the graph is captured anew."""


class Stage(NamedTuple):
    """A run of its own that comes before a method's, in `stages/<name>/`. Its weights are passed on by name."""

    name: str
    method: "type[Method]"
    settings: Values
    """Laid over those that it shares with the run: the seed, `data.*`, `train.*`, `log.*` and `checkpoint.*`."""
    needs: tuple[str, ...] = ()
    """The stages whose exported weights it starts from. The method's own run starts from those of all."""


class Method(nn.Module):
    """Networks are attributes, and any other state is a buffer; checkpoints hold both."""

    name: ClassVar[str] = "custom"
    """For run folders and model cards."""
    schema: ClassVar[type[Settings]] = Settings
    averaged: ClassVar[tuple[str, ...]] = ()
    """The networks of which the trainer keeps an EMA."""
    frozen: tuple[str, ...] = ()
    """The networks that are never trained, and stay out of checkpoints."""
    metrics: ClassVar[tuple[str, ...]] = (*SAMPLE_METRICS, "loss")
    """What `eval.metrics` may name. Any beyond these come from `score`."""
    takes_label_vectors: ClassVar[bool] = False
    """Whether labels may be float vectors, of length `data.label_dim`."""
    lora_bases: ClassVar[tuple[type, ...]] = ()
    """The pipelines for whose `unet` it can train a LoRA."""
    calibration_samples: int = 0
    """At most how many samples `calibrate` is given."""
    last_stage: ClassVar[str] = "final"
    """The name of the method's own run among its `stages`."""
    previews_show_data: ClassVar[bool] = False
    """Whether previews hold real samples, and so must stay off the model card."""
    next_command: ClassVar[str] = "hfgen sample {} --out samples --num 100"
    """What to suggest for the run folder, once training has ended."""

    mean_across_processes: Callable[[Tensor], Tensor]
    """Set by the trainer, for statistics that must agree everywhere."""
    examples: Examples | None = None
    """Set by the trainer in a run with further conditions: the samples whose conditions previews show."""

    def __init__(self, settings: Any, data: DataInfo) -> None:
        """Build the networks, on the CPU. The trainer has seeded PyTorch."""
        super().__init__()
        self.settings, self.data = settings, data

    def phases(self) -> list[Phase]:
        """The phases of one step, in order. They all see the same samples, each with noise of its own."""
        raise NotImplementedError

    def pipeline(self, networks: dict[str, Any]) -> DiffusionPipeline:
        """The model to export, made of `networks`: the method's own by name, averaged where they have an average."""
        raise NotImplementedError

    def preview(self, pipeline: DiffusionPipeline, max_batch: int) -> Image.Image | None:
        if not isinstance(pipeline, ImagePipeline):
            return None
        if self.examples:
            return previews.preview(
                pipeline, self.examples, self.settings.log.prompts, self.settings.run.seed, max_batch
            )
        return sampling.preview(pipeline, self.settings.run.seed, max_batch)

    def calibrate(self, batches: Iterator[Batch]) -> None:
        """Measure the training data into buffers. It runs once, before step 0, alike in all processes."""

    def validation_loss(self, batch: Batch) -> Loss:
        """The metric `loss`. It runs in eval mode, without gradients, on the averaged weights."""
        return self.phases()[0].loss(batch)

    def score(self, pipeline: DiffusionPipeline, batch: Batch) -> dict[str, Tensor]:
        """The method's own metrics on some validation samples, each a mean over them. Lower is better."""
        return {}

    def diagnose(self, pipeline: DiffusionPipeline) -> Iterable[str]:
        """Warnings about the run's health. It is asked now and then, and each is printed once."""
        return ()

    def before_step(self, progress: Progress) -> None:
        """For a curriculum."""

    def after_step(self, progress: Progress) -> None:
        """For a controller. It runs after the phases and before the EMA is updated."""

    @classmethod
    def open_data(cls, settings: Any) -> Dataset:
        """`settings` is the schema's `data` section. What the dataset adds to its copy of them is recorded."""
        return open_dataset(settings)

    @classmethod
    def usable_conditions(cls, settings: Any) -> tuple[str, ...]:
        """Those of `captions`, `image` and `numbers` that its loss takes from `Batch.condition`."""
        return ()

    @classmethod
    def needs_pixels(cls, settings: Any) -> bool:
        """Whether its batches of latents should hold their images too."""
        return False

    @classmethod
    def check(cls, settings: Any, data: DataInfo, micro_batch: int) -> None:
        """Refuse what cannot work, before anything is written."""

    @classmethod
    def unshardable(cls, settings: Any) -> str | None:
        """What rules out `train.shard`. None promises `dense` phases that use trained networks only by calling them."""
        return f"the method {cls.name}"

    @classmethod
    def stages(cls, settings: Any) -> list[Stage]:
        """The runs that come first, in order. A run with `run.init_from` has none."""
        return []

    @classmethod
    def suggest(cls, data: DataInfo, gpu_memory: int | None, processes: int = 1) -> Values:
        """Settings sized for the data and the device, for a run without a config. `gpu_memory` is in bytes."""
        return {}

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        """The settings under which the networks fit the weights of `pipeline`, for `run.init_from`."""
        return {}


def require_kind(pipeline: DiffusionPipeline, kind: type) -> None:
    """For `inherit`: refuse a model that the method cannot start from."""
    if not isinstance(pipeline, kind):
        found, wanted = with_article(type(pipeline).__name__), with_article(kind.__name__)
        raise UserError(f"run.init_from holds {found}, but this method starts from {wanted}.")
