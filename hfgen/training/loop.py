"""The training loop: steps, and what is due between them."""

import logging
from dataclasses import asdict, dataclass
from typing import Any

from safetensors import SafetensorError

from hfgen.config.settings import Settings
from hfgen.data.dataset import Dataset
from hfgen.data.loader import Loader
from hfgen.data.order import Cursor
from hfgen.errors import HfgenError, UserError, first_line, listing
from hfgen.training import hardware
from hfgen.training.checkpoints import Checkpoint
from hfgen.training.console import Console
from hfgen.training.engine import Engine
from hfgen.training.export import export
from hfgen.training.feed import Feed
from hfgen.training.folder import RunFolder
from hfgen.training.journal import Journal
from hfgen.training.meter import Meter, Stopwatch
from hfgen.training.publisher import Publisher
from hfgen.training.schedule import Clock
from hfgen.training.signals import StopSignals
from hfgen.training.world import World

log = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 25
_CHECK_EVERY = 100
"""The most steps between two looks at the skipped updates, each of which waits for the device."""


@dataclass
class Loop:
    engine: Engine
    dataset: Dataset
    settings: Settings
    world: World
    folder: RunFolder
    console: Console
    publisher: Publisher | None

    def __post_init__(self) -> None:
        self.clock = Clock.start(self.settings.train, self.dataset.info.count)
        self.cursors: dict[int, Cursor] = {}
        self.meter = Meter(self.world)
        self.journal: Journal | None = None

    def restore(self, checkpoint: Checkpoint) -> None:
        saved, now = checkpoint.facts["data"], self._data_facts()
        if saved["classes"] != now["classes"]:
            raise UserError(
                f"The classes of data.source have changed since this run began; they were {listing(saved['classes'])}. "
                "Restore them, or start a new run.dir with run.init_from set to this one."
            )
        if saved == now:
            self.cursors = {int(lane): Cursor(*cursor) for lane, cursor in checkpoint.facts["cursors"].items()}
        else:
            log.warning(f"data.source had {saved['count']:,} samples and now has {now['count']:,}. A new epoch starts.")
        self.engine.restore(checkpoint.tensors)
        self.clock = self.clock.continuing(Clock(**checkpoint.facts["clock"]))
        if self.clock.done:
            log.info(f"This run ended at step {self.clock.step:,}. A longer duration would extend it.")
            return
        log.info(f"Resuming at step {self.clock.step:,}.")
        if self.clock.fraction == 1 and self.settings.optim.schedule != "constant":
            log.warning("The learning rate has decayed and stays low. For a new schedule, use run.init_from.")

    def run(self, workers: int) -> None:
        clock, world = self.clock, self.world
        self._saved_at, self._saved_step, self._previewed_step = clock.seconds, clock.step, -1
        if clock.done:
            self._publish(last=True)
            return
        place = {"rank": world.rank, "processes": world.size, "step": clock.step, "workers": workers}
        loader = Loader(self.dataset, self.settings.run.seed, clock.batch_size, cursors=self.cursors, **place)
        with StopSignals() as signals, loader:
            feed = Feed(loader, signals, world)
            if world.is_main:
                self.journal = Journal(self.folder, self.settings, clock.step)
            try:
                self._train(feed)
            finally:
                self.console.close_bar()
                if self.journal:
                    self.journal.close()
        self._publish(last=True)

    def _train(self, feed: Feed) -> None:
        clock, settings = self.clock, self.settings
        if clock.step == 0:
            self._preview()
        if self.world.is_main:
            self.console.open_bar()
        watch = Stopwatch(clock.seconds)
        while True:
            try:
                share, clock.seconds = feed.next(watch.seconds)
            except HfgenError:
                self._save_before_stopping()
                raise
            if clock.done:
                break
            self.meter.add(self.engine.step(share, clock.progress))
            clock.step, self.cursors = clock.step + 1, share.cursors
            self.console.advance(clock, watch.lap())
            if clock.done:
                break
            if _due(clock.step, settings.log.every or _CHECK_EVERY):
                self._report(watch, feed)
            elif _due(clock.step, _CHECK_EVERY):
                self._check_health()
            if _due(clock.step, settings.log.preview_every):
                self._preview()
            overdue = 0 < 60 * settings.checkpoint.minutes <= clock.seconds - self._saved_at
            if overdue or _due(clock.step, settings.checkpoint.every):
                self._save_and_go_on()
        self._report(watch, feed)
        self._preview()
        self._check_health()
        self._save()
        if feed.broken:
            log.warning(f"Skipped {len(feed.broken):,} broken files or rows.")

    def _report(self, watch: Stopwatch, feed: Feed) -> None:
        metrics, skipped = self.meter.read(), self._check_health()
        if self.journal and self.settings.log.every and watch.laps:
            metrics = {"samples": self.clock.progress.samples, "seconds": watch.seconds, **metrics}
            metrics["sec_per_step"] = watch.read_pace()
            metrics["peak_memory_gib"] = hardware.peak_memory(self.world.device) / 2**30
            metrics |= {"skipped_updates": skipped, "skipped_files": len(feed.broken)}
            self.journal.scalars(self.clock.step, metrics)
            self.console.report(self.clock, metrics)

    def _check_health(self) -> int:
        """The number of skipped updates. A run that does nothing but skip ends here, without saving."""
        skipped, streak = self.engine.skipped_updates()
        never_updated = self.clock.done and streak == self.clock.step and self.engine.precision != "fp16"
        if streak >= MAX_SKIPPED_IN_A_ROW or never_updated:
            raise HfgenError(
                f"The gradient was not finite in the last {streak} updates, so training has diverged. Lower optim.lr, "
                "lengthen the warm-up or set optim.clip_norm; under fp16, try train.precision=bf16 or fp32."
            )
        return skipped

    def _preview(self) -> None:
        if self.journal and self.settings.log.preview_every and self._previewed_step != self.clock.step:
            self._previewed_step = self.clock.step
            with self.engine.evaluating() as pipeline:
                picture = self.engine.method.preview(pipeline, 4 * self.engine.micro_batch)
            if picture is not None:
                self.journal.preview(self.clock.step, picture)

    def _save(self) -> None:
        if self.clock.step == self._saved_step and not self.clock.done:
            return
        cursors = {lane: cursor for share in self.world.gather(self.cursors) for lane, cursor in share.items()}
        facts = {"clock": asdict(self.clock), "cursors": cursors, "data": self._data_facts()}
        checkpoint, keep = Checkpoint(self.engine.state(), facts), self.settings.checkpoint.keep
        self._saved_at = self.clock.seconds
        self.world.on_main(lambda: self.folder.checkpoints.save(self.clock.step, checkpoint, keep))
        self._saved_step = self.clock.step

    def _save_and_go_on(self) -> None:
        self._check_health()
        try:
            self._save()
            self._publish(last=False)
        except HfgenError as error:
            log.warning(f"{error} Training goes on, and the earlier checkpoints are kept.")

    def _save_before_stopping(self) -> None:
        self.console.close_bar()
        self._save()
        if self.clock.step:
            log.info(f"Saved at step {self.clock.step:,}. The same command resumes from there.")
            self.world.on_main(self._export)

    def _publish(self, last: bool) -> None:
        self.world.on_main(self._export)
        if self.publisher:
            self.publisher.push(self.clock.step, last)

    def _export(self) -> None:
        try:
            with self.engine.evaluating() as pipeline:
                export(pipeline, self.folder, self.engine.method.name, self.settings, self.dataset, self.clock)
        except (OSError, SafetensorError) as error:
            raise HfgenError(f"Cannot write {self.folder.pipeline}: {first_line(error)}. Make room.") from None

    def _data_facts(self) -> dict[str, Any]:
        info = self.dataset.info
        return {"count": info.count, "blocks": len(self.dataset.source.blocks), "classes": list(info.class_names)}


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
