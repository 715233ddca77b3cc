"""Watching a run: its metrics, its health, its previews and its evaluations."""

import logging
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager

from PIL import Image
from torch import Tensor

from hfgen.data.dataset import Dataset
from hfgen.errors import HfgenError
from hfgen.pipelines import previews
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.examples import Examples
from hfgen.run_folder.folder import RunFolder
from hfgen.runtime import hardware
from hfgen.training.batches import Batches
from hfgen.training.console import Console
from hfgen.training.logger import Logger
from hfgen.training.meter import Meter, Stopwatch
from hfgen.training.signals import StopSignals
from hfgen.training.state import TrainingState
from hfgen.training.validation import Validation

log = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 25
_MAX_SKIPPED_AT_THE_END = 5


class Monitor:
    def __init__(
        self,
        state: TrainingState,
        dataset: Dataset,
        batches: Batches,
        signals: StopSignals,
        folder: RunFolder,
        console: Console,
    ) -> None:
        self.state, self.signals, self.folder, self.console = state, signals, folder, console
        self.settings, self.fast, self.world = state.settings, batches.fast, batches.fast.world
        self.meter, self.stopwatch = Meter(self.world), Stopwatch(0)
        per_epoch = self.settings.eval.per_epoch
        self.eval_every = state.clock.steps_in(1 / per_epoch) if per_epoch else self.settings.eval.every or 0
        self.validation = Validation(self.settings, dataset, batches) if self.eval_every else None
        if dataset.conditions and self.settings.log.preview_every:
            self.world.on_main(lambda: self._read_examples(dataset.validation or dataset))
        self.broken_files: Sized = ()
        self._logger: Logger | None = None
        self._warnings: set[str] = set()

    def start(self) -> None:
        """Once the state has been restored."""
        self.stopwatch = Stopwatch(self.state.clock.seconds)

    @contextmanager
    def logging(self) -> Iterator[None]:
        if self.world.is_main:
            # A step that awaits its evaluation is logged again, with the scores.
            self._logger = Logger(self.folder, self.settings, self.state.clock.step - (self.state.awaiting is not None))
            self.console.open_bar()
        try:
            yield
        finally:
            self.console.close_bar()
            if self._logger:
                self._logger.close()

    def count_step(self, metrics: Mapping[str, Tensor | float]) -> None:
        self.meter.add(metrics)
        self.console.advance(self.state.clock, self.stopwatch.lap())
        (self.state.clock.seconds,) = self.world.maxima(self.stopwatch.seconds)  # so that all processes decide alike

    def report(self, values: dict[str, float]) -> None:
        (skipped_updates, _), clock = self.check_health(), self.state.clock
        if self._logger:
            metrics = {"samples": clock.progress.samples, "seconds": clock.seconds, **values}
            metrics["sec_per_step"] = self.stopwatch.read_pace()
            metrics["peak_memory_gib"] = hardware.peak_memory(self.world.device) / 2**30
            metrics |= {"skipped_updates": skipped_updates, "skipped_files": len(self.broken_files)}
            self._logger.scalars(clock.step, metrics)
            self.console.report(clock, metrics)

    def check_health(self) -> tuple[int, int]:
        """The skipped updates: in all, and in a row up to now. A run that only skips ends here, without saving."""
        (skipped, streak), clock = self.state.skipped_updates(), self.state.clock
        self.state.losses.observe(self.meter.recent_loss())
        is_last_check = clock.done and self.fast.precision != "fp16"  # under fp16, a few skips are routine
        if streak >= (min(_MAX_SKIPPED_AT_THE_END, clock.step) if is_last_check else MAX_SKIPPED_IN_A_ROW):
            sound = self.folder.checkpoints.before_explosion()
            start = f"run.init_from={sound[-1]} starts it from before the loss exploded." if sound else ""
            raise HfgenError(
                f"The gradient was not finite in the last {streak} updates, so training has diverged. Under fp16, "
                "resume with train.precision=bf16 or fp32. Otherwise start a new run with a lower optim.lr, a longer "
                f"warm-up or optim.clip_norm. {start}".strip()
            )
        return skipped, streak

    def diagnose(self) -> None:
        def warn() -> None:
            with self._pipeline() as pipeline:
                for warning in set(self.state.method.diagnose(pipeline)) - self._warnings:
                    log.warning(f"At step {self.state.clock.step:,}: {warning}")
                    self._warnings.add(warning)

        with self.state.gathered():
            self.world.on_main(warn)

    def preview(self) -> None:
        def draw() -> Image.Image | None:
            with self._pipeline() as pipeline, self.signals.interruptible():
                return self.state.method.preview(pipeline, 4 * self.fast.choices.micro_batch)
            return None  # a signal has ended it

        def show() -> None:
            if self._logger and not self.signals.received:
                image = self.fast.with_fallback(draw)
                if image is not None:
                    self._logger.preview(self.state.clock.step, image)

        if self.settings.log.preview_every:
            with self.state.gathered():
                self.world.on_main(show)

    def evaluate(self) -> dict[str, float]:
        state, validation = self.state, self.validation
        assert validation is not None

        def score() -> tuple[dict[str, float], Image.Image | None]:
            with self._pipeline() as pipeline:
                return validation.score(state.method, state.ema, pipeline)

        with state.gathered():
            scores, neighbours = self.fast.with_fallback(score, repeatable=self.world.size == 1)
        state.best = validation.rank(scores, state.best, state.clock.step)
        if self._logger and neighbours:
            self._logger.preview(state.clock.step, neighbours, "neighbours")
        return {f"eval/{name}": score for name, score in scores.items()}

    def finish(self) -> None:
        if not self.state.clock.done:
            log.info(f"Stopping early: no new best in {self.settings.eval.patience} evaluations.")
        if skipped := self.state.skipped_updates()[0]:
            log.warning(f"Skipped {skipped:,} updates whose gradient was not finite.")
        if self.broken_files:
            log.warning(f"Skipped {len(self.broken_files):,} broken files or rows.")

    def _read_examples(self, dataset: Dataset) -> None:
        self.state.method.examples = Examples.read(dataset, previews.EXAMPLES)

    @contextmanager
    def _pipeline(self) -> Iterator[Pipeline]:
        with self.fast.active(compiled=False), self.fast.accelerator.autocast(), self.state.pipeline() as pipeline:
            yield pipeline
