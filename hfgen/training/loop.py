"""The training loop: steps, and what is due between them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from PIL import Image

from hfgen.data.loader import Loader
from hfgen.errors import HfgenError
from hfgen.runtime import hardware
from hfgen.training.console import Console
from hfgen.training.fast.checks import Checks
from hfgen.training.fast.compilation import auto_budget
from hfgen.training.feed import Feed
from hfgen.training.journal import Journal
from hfgen.training.meter import Meter, Stopwatch
from hfgen.training.run import Run
from hfgen.training.signals import StopSignals

log = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 25
SNAPSHOTS = 20
"""How many EMA snapshots a run takes, unless `ema.snapshot_every` says otherwise."""
_SKIPPED_AT_THE_END = 5
_MOST_UNSAVED_SECONDS, _LEAST_UNSAVED_SECONDS, _CHECKPOINTS = 600, 30, 5
"""By default, a checkpoint follows each fifth of a run, within these bounds. A timed run has no lower one."""
_TIMED_STEPS = range(5, 20)
"""The steps of a launch whose pace decides `train.compile=auto`."""
_CHECK_EVERY = 100
"""The most steps between two looks at the skipped updates, each of which waits for the device."""


class Loop:
    def __init__(self, run: Run, console: Console) -> None:
        self.run, self.console = run, console
        self.engine, self.clock, self.settings, self.world = run.engine, run.clock, run.settings, run.world
        self.meter, self.watch = Meter(run.world), Stopwatch(run.clock.seconds)
        self.signals, self.fast, self.checks = StopSignals(), run.engine.fast, Checks(run.engine)
        self.journal: Journal | None = None
        self._saved_step, self._snapshot_slot = self.clock.step, self._current_slot()
        self._warnings: set[str] = set()
        self._timed_from = 0.0

    def train(self, workers: int) -> None:
        run, clock, world = self.run, self.clock, self.world
        if run.awaiting is not None:
            with self._recording():
                self._evaluate_and_report(run.awaiting, 0)
        if not run.is_over:
            place = {"rank": world.rank, "processes": world.size, "step": clock.step, "workers": workers}
            loader = Loader(run.dataset, self.settings.run.seed, clock.batch_size, cursors=run.cursors, **place)
            with self.signals, loader, self._recording(), run.saving(), self.fast.guarding():
                self._steps(Feed(loader, self.signals, world))
        run.publish(last=True)

    def _steps(self, feed: Feed) -> None:
        run, clock, first = self.run, self.clock, self.clock.step
        compiles = self.fast.may_use("compile") and self.fast.choices.pieces["compile"]
        if compiles is True:
            self.engine.compile()
        while not run.is_over:
            with self._saving_on_failure():
                share = feed.next()
            if compiles == "auto":
                self._compile_if_it_pays(clock.step - first)
            self.engine.prepare(clock.progress)
            if self.checks.are_due():
                with self.watch.paused():
                    self.checks.run(share, clock.progress)
            if clock.step == first:
                self.engine.distribute()
            if clock.step == 0:
                self._preview()
            self.meter.add(self.engine.step(share, clock.progress))
            run.cursors, clock.step = share.cursors, clock.step + 1
            self.console.advance(clock, self.watch.lap())
            (clock.seconds,) = self.world.maxima(self.watch.seconds)  # so that all processes decide alike
            self._after_step(feed)
        if not clock.done:
            log.info(f"Stopping early: no new best in {self.settings.eval.patience} evaluations.")
        if skipped := self.engine.skipped_updates()[0]:
            log.warning(f"Skipped {skipped:,} updates whose gradient was not finite.")
        if feed.broken:
            log.warning(f"Skipped {len(feed.broken):,} broken files or rows.")

    def _compile_if_it_pays(self, steps_taken: int) -> None:
        if steps_taken == _TIMED_STEPS.start:
            self._timed_from = self.clock.seconds
        if steps_taken != _TIMED_STEPS.stop:
            return
        pace = (self.clock.seconds - self._timed_from) / len(_TIMED_STEPS)
        if budget := auto_budget(self.clock.seconds_left(pace)):
            with self._going_on():
                self._save_and_export()  # in case the compiler ends the process
            log.info(f"Compiling, for at most {budget:,.0f} seconds.")
            self.engine.compile(budget)

    @contextmanager
    def _saving_on_failure(self, on_all_processes: bool = True) -> Iterator[None]:
        """For work between two steps, when the state is whole. Saving takes all processes, so all must fail alike."""
        try:
            yield
        except Exception:
            if on_all_processes or self.world.size == 1:
                self.console.close_bar()
                with self._going_on():
                    self._save_and_export()
                    if self.clock.step:
                        log.info(f"Saved at step {self.clock.step:,}. The same command resumes from there.")
            raise

    def _save_and_export(self) -> None:
        if not self.world.on_main(self.run.finish_saving) or self.clock.step > self._saved_step:
            self.run.losses.observe(self.meter.recent_loss())
            self.run.save()
            self._saved_step = self.clock.step
        if self.clock.step:
            self.run.export(self.run.folder.pipeline)

    def _after_step(self, feed: Feed) -> None:
        """Logging, previews, checkpoints and evaluations that are enabled also run after the final step."""
        run, clock, settings = self.run, self.clock, self.settings

        def due(every: int) -> bool:
            return every > 0 and (clock.step % every == 0 or run.is_over)

        if due(_CHECK_EVERY) or run.losses.first is None:
            self._check_health()
        if due(_CHECK_EVERY):
            with self._saving_on_failure():
                self.world.on_main(self._diagnose)
        if due(run.eval_every):
            self._check_health()
            run.awaiting = self.meter.read()
        elif due(settings.log.every):
            self._report(self.meter.read(), len(feed.broken))
        self._keep_what_is_due(due(settings.checkpoint.every))  # before an evaluation, which is slow and may fail
        if run.awaiting is not None:
            with self._saving_on_failure(on_all_processes=False):
                self._evaluate_and_report(run.awaiting, len(feed.broken))
            if run.is_over and not clock.done:  # it has run out of patience
                self._keep_what_is_due(True)
        if due(settings.log.preview_every):
            with self._saving_on_failure():
                self.world.on_main(self._preview)
        if self._saved_step == clock.step and not run.is_over:
            with self._going_on():
                run.publish(last=False)

    def _keep_what_is_due(self, needs_checkpoint: bool) -> None:
        run, clock = self.run, self.clock
        slot, self._snapshot_slot = self._snapshot_slot, self._current_slot()
        if self.engine.profiles and (slot != self._snapshot_slot or run.is_over):
            with self._going_on():
                run.snapshot()
        is_overdue = 0 < self._checkpoint_interval() <= clock.seconds - run.saved_at
        if (needs_checkpoint or is_overdue or run.is_over) and self._saved_step < clock.step:
            self._checkpoint()

    def _checkpoint_interval(self) -> float:
        """In seconds."""
        minutes, clock = self.settings.checkpoint.minutes, self.clock
        if minutes is not None:
            return 60 * minutes
        if clock.timed:
            return min(_MOST_UNSAVED_SECONDS, clock.total / _CHECKPOINTS)
        return min(_MOST_UNSAVED_SECONDS, max(_LEAST_UNSAVED_SECONDS, clock.seconds / clock.fraction / _CHECKPOINTS))

    def _evaluate_and_report(self, means: dict[str, float], skipped_files: int) -> None:
        self._report(means | self._evaluate(), skipped_files)
        self.run.awaiting = None
        if self._saved_step == self.clock.step:
            with self._going_on():
                self.run.save_evaluation()

    def _report(self, values: dict[str, float], skipped_files: int) -> None:
        skipped_updates, _ = self._check_health()
        if self.journal:
            metrics = {"samples": self.clock.progress.samples, "seconds": self.clock.seconds, **values}
            metrics["sec_per_step"] = self.watch.read_pace()
            metrics["peak_memory_gib"] = hardware.peak_memory(self.world.device) / 2**30
            metrics |= {"skipped_updates": skipped_updates, "skipped_files": skipped_files}
            self.journal.scalars(self.clock.step, metrics)
            self.console.report(self.clock, metrics)

    def _check_health(self) -> tuple[int, int]:
        """The skipped updates: in all, and in a row up to now. A run that only skips ends here, without saving."""
        skipped, streak = self.engine.skipped_updates()
        self.run.losses.observe(self.meter.recent_loss())
        is_last_look = self.clock.done and self.fast.precision != "fp16"  # under fp16, a few skips are routine
        if streak >= (min(_SKIPPED_AT_THE_END, self.clock.step) if is_last_look else MAX_SKIPPED_IN_A_ROW):
            sound = self.run.folder.checkpoints.sound_ones()
            start = f"run.init_from={sound[-1]} starts it from before the loss exploded." if sound else ""
            raise HfgenError(
                f"The gradient was not finite in the last {streak} updates, so training has diverged. Under fp16, "
                "resume with train.precision=bf16 or fp32. Otherwise start a new run with a lower optim.lr, a longer "
                f"warm-up or optim.clip_norm. {start}".strip()
            )
        return skipped, streak

    def _diagnose(self) -> None:
        with self.engine.evaluating() as pipeline:
            for warning in set(self.engine.method.diagnose(pipeline)) - self._warnings:
                log.warning(f"At step {self.clock.step:,}: {warning}")
                self._warnings.add(warning)

    def _preview(self) -> None:
        if self.journal and self.settings.log.preview_every and not self.signals.received:
            image = self.fast.surviving(self._draw_preview)
            if image is not None:
                self.journal.preview(self.clock.step, image)

    def _draw_preview(self) -> Image.Image | None:
        with self.engine.evaluating() as pipeline, self.signals.abandoning():
            return self.engine.method.preview(pipeline, 4 * self.engine.micro_batch)
        return None  # a signal has ended it

    def _evaluate(self) -> dict[str, float]:
        validation, step = self.run.validation, self.clock.step
        assert validation is not None
        with self.watch.paused():  # or evaluating would shorten a run that is measured in minutes
            evaluate = partial(validation.run, self.engine, step)
            scores, neighbours = self.fast.surviving(evaluate, repeatable=self.world.size == 1)
            if self.journal and neighbours:
                self.journal.preview(step, neighbours, "neighbours")
            if validation.standing.best_step == step:
                with self._going_on():
                    self.run.export(self.run.folder.best)
        return {f"eval/{name}": score for name, score in scores.items()}

    def _checkpoint(self) -> None:
        _, streak = self._check_health()
        if self.run.is_over:
            self.run.save()
            self._saved_step = self.clock.step
        elif streak < 2:  # a run that may be diverging must not push out its good checkpoints
            with self._going_on():
                self.run.save(in_background=True)
                self._saved_step = self.clock.step

    def _current_slot(self) -> int:
        """A number that changes whenever an EMA snapshot is due."""
        every = self.settings.ema.snapshot_every
        return self.clock.step // every if every else int(SNAPSHOTS * self.clock.position / self.clock.total)

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        try:
            yield
        except HfgenError as error:
            log.warning(f"{error} Training goes on, and what was saved before is kept.")

    @contextmanager
    def _recording(self) -> Iterator[None]:
        if self.world.is_main:
            # A step that awaits its evaluation has not been logged for good.
            self.journal = Journal(self.run.folder, self.settings, self.clock.step - (self.run.awaiting is not None))
            self.console.open_bar()
        try:
            yield
        finally:
            self.console.close_bar()
            if self.journal:
                self.journal.close()
