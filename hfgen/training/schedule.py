"""How long a run lasts, how far it has come, and the learning rate that follows from that."""

import math
from dataclasses import dataclass, replace
from typing import Any

from hfgen.config.settings import OptimSettings, TrainSettings
from hfgen.method import Progress

REWARM_SHARE = 0.03
"""After a run is extended, its rate rises to the new schedule over this share of what is left."""
_SHORT_WARMUP = 0.1


@dataclass
class Clock:
    """The duration is `total` steps or, if `timed`, `total` seconds. The rest is the state that checkpoints keep."""

    timed: bool
    total: float
    batch_size: int
    epoch_samples: int
    step: int = 0
    seconds: float = 0.0
    changed_at: float = 0.0
    """Where the run stood, in the duration's unit, when its duration last changed."""
    fraction_before: float = 0.0
    """How much of the duration before that change was done."""

    @classmethod
    def start(cls, train: TrainSettings, count: int) -> "Clock":
        """`count` is the size of the data."""
        epoch_samples = train.epoch_samples or count
        if train.minutes:
            return cls(True, 60 * train.minutes, train.batch_size, epoch_samples)
        samples = 1000 * train.kimg if train.kimg else (train.epochs or 0) * epoch_samples
        steps = train.steps or max(1, math.ceil(round(samples / train.batch_size, 6)))
        return cls(False, steps, train.batch_size, epoch_samples)

    @classmethod
    def restored(cls, facts: dict[str, Any]) -> "Clock":
        """hfgen 0.1.0 spread what was left of the schedule over a changed duration, from an `origin`."""
        clock = cls(**{key: value for key, value in facts.items() if not key.startswith("origin")})
        if (origin := facts.get("origin")) and not clock.done:
            since = (clock.position - origin) / (clock.total - origin)
            clock.changed_at = clock.position
            clock.fraction_before = facts["origin_fraction"] + (1 - facts["origin_fraction"]) * since
        return clock

    def continuing(self, saved: "Clock") -> "Clock":
        """This duration, from where `saved` stood. The schedules are those of a fresh run of this duration."""
        if (saved.timed, saved.total) == (self.timed, self.total):
            return replace(saved, epoch_samples=self.epoch_samples)
        clock = replace(self, step=saved.step, seconds=saved.seconds)
        before = saved.fraction if saved._rewarmed == 1 else saved.fraction_before
        return replace(clock, changed_at=clock.position, fraction_before=before)

    def learning_rate(self, optim: OptimSettings, progress: Progress) -> float:
        """The schedule's, but after an extension it rises there from where the old schedule had left it."""
        rate = learning_rate(optim, progress)
        if self._rewarmed == 1:
            return rate
        before = learning_rate(optim, progress._replace(fraction=self.fraction_before))
        return min(rate, before + (rate - before) * self._rewarmed)

    @property
    def _rewarmed(self) -> float:
        if not self.changed_at or self.done:
            return 1
        return min(1, (self.position - self.changed_at) / (REWARM_SHARE * (self.total - self.changed_at)))

    @property
    def position(self) -> float:
        return self.seconds if self.timed else self.step

    @property
    def done(self) -> bool:
        return self.position >= self.total

    @property
    def fraction(self) -> float:
        return min(1.0, self.position / self.total)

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
        if 0 < progress.samples < progress.fraction * 1000 * optim.warmup_kimg:  # the run would end before its warm-up
            warmth = progress.fraction / _SHORT_WARMUP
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
