"""Saving a run as checkpoints, EMA snapshots, pipelines and pushes, and restoring it."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from hfgen.data.dataset import READ_DIFFERENTLY
from hfgen.data.labels import folded
from hfgen.data.order import Cursor
from hfgen.errors import HfgenError, UserError, listing
from hfgen.run_folder.checkpoints import Checkpoint, host_copy
from hfgen.run_folder.folder import RunFolder
from hfgen.runtime import threads
from hfgen.runtime.world import World
from hfgen.training.export import export, run_card
from hfgen.training.meter import LossLevels
from hfgen.training.monitor import Monitor
from hfgen.training.posthoc import Profile, Snapshots
from hfgen.training.schedule import Clock
from hfgen.training.setup import Setup
from hfgen.training.sharding import collect
from hfgen.training.state import TrainingState
from hfgen.training.uploader import Uploader
from hfgen.training.validation import BestScore

log = logging.getLogger(__name__)

SNAPSHOTS = 20
"""How many EMA snapshots a run takes, unless `ema.snapshot_every` says otherwise."""
_MOST_UNSAVED_SECONDS, _LEAST_UNSAVED_SECONDS, _CHECKPOINTS = 600, 30, 5
"""By default, a checkpoint follows each fifth of a run, within these bounds. A timed run has no lower one."""


class Saver:
    """Every process has one and calls it alike. Only the main one touches the folder."""

    def __init__(self, state: TrainingState, monitor: Monitor, setup: Setup, world: World, folder: RunFolder) -> None:
        self.state, self.monitor, self.setup, self.world, self.folder = state, monitor, setup, world, folder
        self.settings, self.dataset = setup.settings, setup.dataset
        self.snapshots = Snapshots(folder.snapshots)
        self.uploader = None
        if setup.destination and world.is_main:
            self.uploader = Uploader(folder, setup.destination, setup.record.id, self.settings.hub.training_state)
        self.saved_step, self._restored_step, self._snapshot_slot = 0, 0, 0
        self._saved_at = 0.0
        """The clock's seconds at the last attempt to save."""
        self._data_facts, self._is_same_data = world.on_main(self._describe_data), True
        self._writing: Future[Path] | None = None

    def restore(self) -> bool:
        """Load the newest checkpoint, if there is one."""
        state, validation = self.state, self.monitor.validation
        load = state.shards.load if state.shards else self.world.on_main
        if checkpoint := load(self.folder.checkpoints.load_newest):
            facts = checkpoint.facts
            self._restore_cursors(facts)
            state.load_tensors(checkpoint.tensors)
            state.clock = state.clock.continuing(Clock.restored(facts["clock"]))
            state.losses = LossLevels(**facts.get("losses", {}))
            state.awaiting = facts.get("awaiting") if validation else None
            state.best = BestScore(**facts["standing"]) if facts["standing"] else None
            if validation and state.best and state.best.measure != validation.measure:
                state.best = None
                self.world.on_main(self._set_best_aside)
            self.saved_step = self._restored_step = state.clock.step
            self._saved_at, self._snapshot_slot = state.clock.seconds, self._current_slot()
            if state.is_over:
                remedy = "A longer duration" if state.clock.done else "A larger eval.patience"
                log.info(f"This run ended at step {state.clock.step:,}. {remedy} would extend it.")
            else:
                log.info(f"Resuming at step {state.clock.step:,}.")
        if self.world.is_main:
            self.snapshots.forget_after(state.clock.step)
        return checkpoint is not None

    def save_what_is_due(self, needs_checkpoint: bool) -> None:
        state, clock = self.state, self.state.clock
        slot, self._snapshot_slot = self._snapshot_slot, self._current_slot()
        if state.posthoc_emas and (slot != self._snapshot_slot or state.is_over):
            with _training_goes_on():
                self._write_snapshots()
        is_overdue = 0 < self._checkpoint_seconds() <= clock.seconds - self._saved_at
        if (needs_checkpoint or is_overdue or state.is_over) and self.saved_step < clock.step:
            _, streak = self.monitor.check_health()
            if state.is_over:
                self._save()
            elif streak < 2:  # a run that may be diverging must not push out its good checkpoints
                with _training_goes_on():
                    self._save(in_background=True)

    def save_and_export(self) -> bool:
        """Out of turn. Returns whether there is now a checkpoint of the present step."""
        with _training_goes_on():
            if not self.world.on_main(self._finish_writing) or self.state.clock.step > self.saved_step:
                self.state.losses.observe(self.monitor.meter.recent_loss())
                self._save()
            if self.state.clock.step:
                self._export(self.folder.pipeline)
                return True
        return False

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """For work between two steps, when the state is whole. Saving takes all processes, so all must fail alike."""
        try:
            yield
        except Exception:
            self.monitor.console.close_bar()
            if self.save_and_export():
                log.info(f"Saved at step {self.state.clock.step:,}. The same command resumes from there.")
            raise

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """However the run ends, the checkpoint that is being written is finished first."""
        try:
            yield
        finally:
            self._finish_writing()

    def save_evaluation(self) -> None:
        """Add the scores to the present step's checkpoint, if it has one."""

        def write() -> None:
            if self._finish_writing():
                self.folder.checkpoints.amend(self._evaluation_facts())

        if self.saved_step == self.state.clock.step:
            with _training_goes_on():
                self.world.on_main(write)

    def export_if_best(self) -> None:
        if self.state.best and self.state.best.best_step == self.state.clock.step:
            with _training_goes_on():
                self._export(self.folder.best)

    def publish(self, last: bool) -> None:
        """Export the pipeline, and push it if the run has a repository."""
        with nullcontext() if last else _training_goes_on():
            self._export(self.folder.pipeline)
            if self.setup.destination:
                self.world.on_main(lambda: self.uploader.push(self.state.clock.step, last) if self.uploader else None)

    def _save(self, in_background: bool = False) -> None:
        """In the background, training waits only for a copy of the state. A failure is then reported later."""
        state, checkpoints = self.state, self.folder.checkpoints
        cursors = {lane: cursor for own in self.world.gather(state.cursors) for lane, cursor in own.items()}
        facts = {"clock": asdict(state.clock), "cursors": cursors, "data": self._data_facts, **self._evaluation_facts()}
        facts |= {"losses": asdict(state.losses)}
        self._saved_at = state.clock.seconds
        self.world.on_main(self._finish_writing)
        parts = {part: collect(tensors, self.world) for part, tensors in state.tensors().items()}

        def write() -> None:
            copy = Checkpoint({part: host_copy(parts.pop(part)) for part in list(parts)}, facts)
            job = partial(checkpoints.save, state.clock.step, copy, self.settings.checkpoint.keep)
            # The export that follows needs some checkpoint beside it, and a push of the state needs this one.
            if in_background and checkpoints.paths() and not self.settings.hub.training_state:
                self._writing = threads.in_background(job)
            else:
                job()

        self.world.on_main(write)
        self.saved_step = state.clock.step

    def _finish_writing(self) -> bool:
        """Wait for the checkpoint that is being written, if any. False if it failed."""
        writing, self._writing = self._writing, None
        with _training_goes_on():
            return writing is None or bool(writing.result())
        return False

    def _write_snapshots(self) -> None:
        for std, ema in self.state.posthoc_emas.items():
            tensors = collect(ema.state_dict(), self.world)
            self.world.on_main(partial(self.snapshots.save, Profile(self.state.clock.step, std), tensors))

    def _export(self, into: Path) -> None:
        def write() -> None:
            with self.state.pipeline() as pipeline:
                previews = None if self.state.method.previews_show_data else self.folder.previews
                card = run_card(self.setup, pipeline.use(), self.state.clock.progress, previews)
                describes_the_weights = self._is_same_data or self.state.clock.step > self._restored_step
                export(pipeline, into, card if describes_the_weights else None, self.setup.record.id)

        with self.state.gathered():
            self.world.on_main(write)

    def _checkpoint_seconds(self) -> float:
        minutes, clock = self.settings.checkpoint.minutes, self.state.clock
        if minutes is not None:
            return 60 * minutes
        if clock.timed:
            return min(_MOST_UNSAVED_SECONDS, clock.total / _CHECKPOINTS)
        return min(_MOST_UNSAVED_SECONDS, max(_LEAST_UNSAVED_SECONDS, clock.seconds / clock.fraction / _CHECKPOINTS))

    def _current_slot(self) -> int:
        """A number that changes whenever an EMA snapshot is due."""
        every, clock = self.settings.ema.snapshot_every, self.state.clock
        return clock.step // every if every else int(SNAPSHOTS * clock.position / clock.total)

    def _evaluation_facts(self) -> dict[str, Any]:
        return {"standing": asdict(self.state.best) if self.state.best else None, "awaiting": self.state.awaiting}

    def _set_best_aside(self) -> None:
        best = self.folder.best
        kept = f" The one so far is now in {self.folder.set_aside(best)}." if best.exists() else ""
        log.info(f"The evaluation's settings have changed, so the search for the best model starts again.{kept}")

    def _restore_cursors(self, facts: dict[str, Any]) -> None:
        saved, now = facts["data"], self._data_facts
        is_from_0_1 = "digest" not in saved
        if list(map(folded, saved["classes"])) != list(map(folded, now["classes"])):
            remedy = "Restore them, or start a new run.dir with run.init_from set to this one."
            raise UserError(
                f"The classes of data.source have changed since this run began; they were {listing(saved['classes'])}. "
                f"{READ_DIFFERENTLY if is_from_0_1 else remedy}"
            )
        self._is_same_data = all(saved[key] == now[key] for key in saved if key != "classes")
        if is_from_0_1 and self.dataset.is_rescaled:
            self._is_same_data = False
        if self._is_same_data:
            self.state.cursors = {int(lane): Cursor(*cursor) for lane, cursor in facts["cursors"].items()}
        else:
            self.dataset.check_changed()
            counts = f"it had {saved['count']:,} samples and now has {now['count']:,}"
            counts = "its count is the same, but not its samples" if saved["count"] == now["count"] else counts
            hint = f" {READ_DIFFERENTLY}" if is_from_0_1 else ""
            log.warning(f"The data has changed: {counts}. Further training starts a new epoch.{hint}")

    def _describe_data(self) -> dict[str, Any]:
        info = self.dataset.info
        facts = {"count": info.count, "blocks": self.dataset.layout(), "classes": list(info.class_names)}
        return facts | {"digest": self.dataset.digest()}


@contextmanager
def _training_goes_on() -> Iterator[None]:
    try:
        yield
    except HfgenError as error:
        log.warning(f"{error} Training goes on, and what was saved before is kept.")
