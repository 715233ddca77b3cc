"""How long a run lasts, how far it has come, and the learning rate that follows from that."""

import math
from dataclasses import dataclass, replace

from hfgen.config.settings import OptimSettings, TrainSettings
from hfgen.methods.base import Progress


@dataclass
class Clock:
    """The duration is `total` steps or, if `timed`, `total` seconds. The rest is the state that checkpoints keep."""

    timed: bool
    total: float
    batch_size: int
    epoch_samples: int
    step: int = 0
    seconds: float = 0.0
    origin: float = 0.0
    """Where the run stood, in the duration's unit, when its duration last changed."""
    origin_fraction: float = 0.0

    @classmethod
    def start(cls, train: TrainSettings, count: int) -> "Clock":
        """`count` is the size of the data."""
        epoch_samples = train.epoch_samples or count
        if train.minutes:
            return cls(True, 60 * train.minutes, train.batch_size, epoch_samples)
        samples = 1000 * train.kimg if train.kimg else (train.epochs or 0) * epoch_samples
        steps = train.steps or max(1, math.ceil(round(samples / train.batch_size, 6)))
        return cls(False, steps, train.batch_size, epoch_samples)

    def continuing(self, saved: "Clock") -> "Clock":
        """This duration, from where `saved` stood. What is left of the schedules is spread over what is left of it."""
        if (saved.timed, saved.total) == (self.timed, self.total):
            return replace(saved, epoch_samples=self.epoch_samples)
        origin = saved.seconds if self.timed else saved.step
        return replace(self, step=saved.step, seconds=saved.seconds, origin=origin, origin_fraction=saved.fraction)

    @property
    def position(self) -> float:
        return self.seconds if self.timed else self.step

    @property
    def done(self) -> bool:
        return self.position >= self.total

    @property
    def fraction(self) -> float:
        if self.done:
            return 1.0
        since_origin = (self.position - self.origin) / (self.total - self.origin)
        return self.origin_fraction + (1 - self.origin_fraction) * since_origin

    @property
    def progress(self) -> Progress:
        samples = self.step * self.batch_size
        return Progress(self.step, samples, self.fraction, samples / self.epoch_samples)

    def steps_in(self, epochs: float) -> int:
        return max(1, round(epochs * self.epoch_samples / self.batch_size))

    def seconds_left(self, sec_per_step: float) -> float:
        return max(0.0, self.total - self.position) * (1 if self.timed else sec_per_step)

    def describe(self) -> str:
        return f"{self.total / 60:g} minutes" if self.timed else f"{self.total:,} steps"


def learning_rate(optim: OptimSettings, progress: Progress) -> float:
    warmth = 1.0
    if optim.warmup_kimg:
        warmth = progress.samples / (1000 * optim.warmup_kimg)
    elif optim.warmup:
        warmth = progress.fraction / optim.warmup
    if optim.schedule == "inverse_sqrt":
        return optim.lr * min(warmth, 1.0) / math.sqrt(max(progress.step / optim.decay_steps, 1))
    if optim.schedule == "step":
        return optim.lr * min(warmth, 1.0) * optim.decay_factor ** (progress.epoch // optim.decay_epochs)
    remaining = {
        "constant": 1.0,
        "linear": 1 - progress.fraction,
        "cosine": (1 + math.cos(math.pi * progress.fraction)) / 2,
    }[optim.schedule]
    return optim.lr * min(warmth, 1.0) * (1 - (1 - optim.final_ratio) * (1 - remaining))
