"""Measuring a run: logged values, which stay on the device until a line is due, and time."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from hfgen.runtime.world import World


class Meter:
    def __init__(self, world: World) -> None:
        self.world = world
        self._values: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._latest: dict[str, float] = {}
        self._losses: deque[Tensor] = deque(maxlen=3)

    def recent_loss(self) -> float | None:
        """The mean over the last few steps and all processes. This waits for the device."""
        return float(self.world.mean(torch.stack(list(self._losses)).nanmean())) if self._losses else None

    def add(self, metrics: Mapping[str, Tensor | float]) -> None:
        if isinstance(loss := metrics.get("loss"), Tensor):
            self._losses.append(loss)
        for name, value in metrics.items():
            if isinstance(value, Tensor):
                self._values[name].append(value)
            else:
                self._latest[name] = value

    def read(self) -> dict[str, float]:
        """For a tensor, the mean of its finite values since the last reading, over all processes; else the latest."""
        values, self._values = self._values, defaultdict(list)
        if not values:
            return dict(self._latest)
        means = torch.stack([torch.stack(series).nan_to_num(*[torch.nan] * 3).nanmean() for series in values.values()])
        return dict(zip(values, self.world.mean(means).tolist(), strict=True)) | self._latest


@dataclass
class LossLevels:
    """A run's first and lowest loss, against which an explosion shows before the loss overflows."""

    first: float | None = None
    lowest: float = math.inf
    has_exploded: bool = False

    def observe(self, loss: float | None) -> None:
        if loss is None:
            return
        if self.first is None and math.isfinite(loss):
            self.first = loss
        if math.isfinite(loss) and self.first is not None:
            self.lowest = min(self.lowest, loss)
            self.has_exploded = loss - self.lowest > 10 * max(abs(self.lowest), abs(self.first) / 10)
        else:
            self.has_exploded = True


class Stopwatch:
    """Training time. The first step pays for compiling and autotuning, so the watch starts when that step ends."""

    def __init__(self, seconds: float) -> None:
        self._before, self._started = seconds, False
        self._start = self._mark = time.monotonic()
        self._laps, self._pace = 0, 0.0

    @property
    def seconds(self) -> float:
        return self._before + (time.monotonic() - self._start if self._started else 0)

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._start += (pause := time.monotonic() - began)
        self._mark += pause

    def lap(self) -> float:
        """Count a step, and return the running seconds per step."""
        if self._started:
            self._laps += 1
            return self._measure()
        self._started, self._pace = True, time.monotonic() - self._start
        self._start = self._mark = time.monotonic()
        return self._pace

    def read_pace(self) -> float:
        """Seconds per step since the last reading."""
        pace = self._measure()
        self._mark, self._laps = time.monotonic(), 0
        return pace

    def _measure(self) -> float:
        if self._laps:
            self._pace = (time.monotonic() - self._mark) / self._laps
        return self._pace
