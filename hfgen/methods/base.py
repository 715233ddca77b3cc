"""What a method tells the loop. It never deals with processes, accumulation, precision or files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from diffusers import DiffusionPipeline
from PIL import Image
from torch import Tensor, nn

from hfgen.config.settings import OptimSettings, Settings
from hfgen.config.text import Values
from hfgen.data.dataset import DataInfo
from hfgen.pipelines import sampling
from hfgen.pipelines.image import ImagePipeline
from hfgen.randomness import SampleRandom

Loss = Tensor | tuple[Tensor, dict[str, Tensor]]
"""The objective, as a mean over the batch; optionally with values to log. One called `loss` is logged in its place."""


class Batch(NamedTuple):
    """One micro-batch, on the device."""

    samples: Tensor
    """float32 [N, C, H, W]: pictures in [−1, 1] or, under `data.vae`, latents with a standard deviation of 0.5."""
    labels: Tensor | None
    """One-hot float32 [N, classes]; None when training is unconditional."""
    random: SampleRandom
    """Draw all noise from this, and the run will not depend on how its batches are split."""


class Progress(NamedTuple):
    """How far the run had come before the current step."""

    step: int
    samples: int
    fraction: float
    """From 0 to 1, in whatever unit the duration has. It never goes back, even when the run is extended."""


@dataclass(frozen=True, eq=False)
class Optimizer:
    """An Adam for the parameters of some networks. Phases that name the same one share its state."""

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


class Method(nn.Module):
    """Networks are attributes, and any other state is a buffer; checkpoints hold both."""

    name: ClassVar[str]
    schema: ClassVar[type[Settings]] = Settings
    averaged: ClassVar[tuple[str, ...]] = ()
    """The networks of which the loop keeps a moving average."""
    frozen: ClassVar[tuple[str, ...]] = ()
    """The networks that are never trained, and stay out of checkpoints."""

    mean_across_processes: Callable[[Tensor], Tensor]
    """Lent by the loop, for statistics that must agree everywhere."""

    def __init__(self, settings: Any, data: DataInfo) -> None:
        """Build the networks, on the CPU. The loop has seeded PyTorch."""
        super().__init__()
        self.settings, self.data = settings, data

    def phases(self) -> list[Phase]:
        """The phases of one step, in order. They all see the same samples, each with noise of its own."""
        raise NotImplementedError

    def pipeline(self, networks: dict[str, Any]) -> DiffusionPipeline:
        """The model to export, made of `networks`: the method's own by name, averaged where they have an average."""
        raise NotImplementedError

    def preview(self, pipeline: DiffusionPipeline, max_batch: int) -> Image.Image | None:
        if isinstance(pipeline, ImagePipeline):
            return sampling.preview(pipeline, self.settings.run.seed, max_batch)
        return None

    def before_step(self, progress: Progress) -> None:
        """For a curriculum."""

    def after_step(self, progress: Progress) -> None:
        """For a controller. It runs after the phases and before the averages are updated."""

    @classmethod
    def suggest(cls, data: DataInfo, gpu_memory: int | None) -> Values:
        """Settings sized for the data and the device, for a run without a config. `gpu_memory` is in bytes."""
        return {}

    @classmethod
    def inherit(cls, pipeline: DiffusionPipeline) -> Values:
        """The settings under which the networks fit the weights of `pipeline`, for `run.init_from`."""
        return {}
