"""A run's state, and the forms in which it is kept: checkpoints, EMA snapshots, pipelines and pushes."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from hfgen.data.order import Cursor
from hfgen.errors import HfgenError, UserError, listing
from hfgen.runtime import threads
from hfgen.training.checkpoints import Checkpoint, host_copy
from hfgen.training.engine import Engine
from hfgen.training.export import export, run_card
from hfgen.training.folder import RunFolder
from hfgen.training.meter import LossLevels
from hfgen.training.posthoc import Profile, Snapshots
from hfgen.training.publisher import Publisher
from hfgen.training.request import Setup
from hfgen.training.schedule import Clock
from hfgen.training.validation import Standing, Validation

log = logging.getLogger(__name__)


class Run:
    """Every process has one and calls it alike. Only the main one touches the folder."""

    def __init__(self, engine: Engine, setup: Setup, folder: RunFolder) -> None:
        self.engine, self.setup, self.folder, self.world = engine, setup, folder, engine.world
        self.settings, self.dataset = setup.settings, setup.dataset
        self.clock = Clock.start(self.settings.train, self.dataset.info.count)
        self.cursors: dict[int, Cursor] = {}
        self.snapshots = Snapshots(folder.snapshots)
        per_epoch = self.settings.eval.per_epoch
        self.eval_every = self.clock.steps_in(1 / per_epoch) if per_epoch else self.settings.eval.every or 0
        self.validation = Validation(self.settings, self.dataset, self.world) if self.eval_every else None
        self.publisher = None
        if setup.destination and self.world.is_main:
            self.publisher = Publisher(folder, setup.destination, setup.record.id, self.settings.hub.training_state)
        self._data_facts = self.world.on_main(self._describe_data)
        self.losses = LossLevels()
        self.awaiting: dict[str, float] | None = None
        """If the present step is saved but has not had its evaluation: the values to log with the scores."""
        self._has_seen_the_data, self._restored_step = True, 0
        self.saved_at = 0.0
        """The clock's seconds at the last attempt to save."""
        self._standing: dict[str, Any] | None = None
        self._writing: Future[Path] | None = None

    @property
    def is_over(self) -> bool:
        return self.clock.done or (self.validation is not None and self.validation.out_of_patience)

    def restore(self) -> None:
        """Continue from the newest checkpoint, if there is one."""
        if checkpoint := self.world.on_main(self.folder.checkpoints.load_newest):
            self._restore_data(checkpoint.facts)
            self.engine.restore(checkpoint.tensors)
            self.clock = self.clock.continuing(Clock.restored(checkpoint.facts["clock"]))
            self.losses = LossLevels(**checkpoint.facts.get("losses", {}))
            self.awaiting = checkpoint.facts.get("awaiting") if self.validation else None
            self.saved_at, self._standing = self.clock.seconds, checkpoint.facts["standing"]
            if self.validation and self._standing and not self.validation.restore(Standing(**self._standing)):
                self.world.on_main(self._set_best_aside)
            self._announce()
        else:
            self.engine.calibrate(self.dataset)
        self.engine.learning_rate = self.clock.learning_rate
        if self.world.is_main:
            self.snapshots.forget_after(self.clock.step)

    def save(self, in_background: bool = False) -> None:
        """In the background, training waits only for a copy of the state. A failure is then reported later."""
        cursors = {lane: cursor for share in self.world.gather(self.cursors) for lane, cursor in share.items()}
        facts = {"clock": asdict(self.clock), "cursors": cursors, "data": self._data_facts, **self._evaluation_facts()}
        facts |= {"losses": asdict(self.losses)}
        self.saved_at, checkpoints = self.clock.seconds, self.folder.checkpoints

        def write() -> None:
            self.finish_saving()
            copy = Checkpoint({part: host_copy(tensors) for part, tensors in self.engine.state().items()}, facts)
            job = partial(checkpoints.save, self.clock.step, copy, self.settings.checkpoint.keep)
            # The export that follows needs some checkpoint beside it, and a push of the state needs this one.
            if in_background and checkpoints.paths() and not self.settings.hub.training_state:
                self._writing = threads.in_background(job)
            else:
                job()

        self.world.on_main(write)

    def save_evaluation(self) -> None:
        """Add the scores to the present step's checkpoint."""

        def write() -> None:
            if self.finish_saving():
                self.folder.checkpoints.amend(self._evaluation_facts())

        self.world.on_main(write)

    def finish_saving(self) -> bool:
        """Wait for the checkpoint that is being written, if any. False if it failed."""
        writing, self._writing = self._writing, None
        try:
            return writing is None or bool(writing.result())
        except HfgenError as error:
            log.warning(f"{error} Training goes on, and what was saved before is kept.")
            return False

    @contextmanager
    def saving(self) -> Iterator[None]:
        """However the run ends, the checkpoint that is being written is finished first."""
        try:
            yield
        finally:
            self.finish_saving()

    def snapshot(self) -> None:
        def write() -> None:
            for std, average in self.engine.profiles.items():
                self.snapshots.save(Profile(self.clock.step, std), average.networks.state_dict())

        self.world.on_main(write)

    def export(self, into: Path) -> None:
        def write() -> None:
            with self.engine.evaluating() as pipeline:
                previews = None if self.engine.method.previews_show_data else self.folder.previews
                card = run_card(self.setup, pipeline.usage(), self.clock.progress, previews)
                describes_the_weights = self._has_seen_the_data or self.clock.step > self._restored_step
                export(pipeline, into, card if describes_the_weights else None, self.setup.record.id)

        self.world.on_main(write)

    def publish(self, last: bool) -> None:
        self.export(self.folder.pipeline)
        if self.setup.destination:
            self.world.on_main(lambda: self.publisher.push(self.clock.step, last) if self.publisher else None)

    def _evaluation_facts(self) -> dict[str, Any]:
        standing = asdict(self.validation.standing) if self.validation else self._standing
        return {"standing": standing, "awaiting": self.awaiting}

    def _set_best_aside(self) -> None:
        kept = (
            f" The one so far is now in {self.folder.set_aside(self.folder.best)}." if self.folder.best.exists() else ""
        )
        log.info(f"The evaluation's settings have changed, so the search for the best model starts again.{kept}")

    def _restore_data(self, facts: dict[str, Any]) -> None:
        saved, now = facts["data"], self._data_facts
        if saved["classes"] != now["classes"]:
            raise UserError(
                f"The classes of data.source have changed since this run began; they were {listing(saved['classes'])}. "
                "Restore them, or start a new run.dir with run.init_from set to this one."
            )
        self._restored_step = facts["clock"]["step"]
        self._has_seen_the_data = saved == {key: now[key] for key in saved}  # hfgen 0.1.0 kept no digest
        if self._has_seen_the_data:
            self.cursors = {int(lane): Cursor(*cursor) for lane, cursor in facts["cursors"].items()}
        else:
            self.dataset.check_changed()
            counts = f"it had {saved['count']:,} samples and now has {now['count']:,}"
            counts = "its count is the same, but not its samples" if saved["count"] == now["count"] else counts
            log.warning(f"The data has changed: {counts}. Further training starts a new epoch.")

    def _announce(self) -> None:
        if self.is_over:
            remedy = "A longer duration" if self.clock.done else "A larger eval.patience"
            log.info(f"This run ended at step {self.clock.step:,}. {remedy} would extend it.")
            return
        log.info(f"Resuming at step {self.clock.step:,}.")

    def _describe_data(self) -> dict[str, Any]:
        info = self.dataset.info
        facts = {"count": info.count, "blocks": self.dataset.layout(), "classes": list(info.class_names)}
        return facts | {"digest": self.dataset.digest()}
