"""The runs that come before a method's own, and the weights that they pass on."""

import logging
from collections.abc import Iterable

from hfgen.config.schema import dump, merge
from hfgen.config.settings import Settings
from hfgen.errors import UserError, did_you_mean, listing
from hfgen.method import Method, Stage
from hfgen.pipelines.auto import AutoPipeline
from hfgen.run_folder.folder import RunFolder
from hfgen.runtime.launcher import Launcher
from hfgen.training.pretrained import Weights, pipeline_weights
from hfgen.training.schedule import Clock
from hfgen.training.setup import Request

log = logging.getLogger(__name__)

ENOUGH = 0.8
"""A closed stage that has had this share of its present duration stays closed."""
_SHARED = ("run.seed", "run.deterministic", "data.", "train.", "log.", "checkpoint.")


class Stages:
    def __init__(self, method: type[Method], settings: Settings, folder: RunFolder, launcher: Launcher) -> None:
        self.launcher = launcher
        self.settings, self.folder, self.last = settings, folder, method.last_stage
        self.earlier = [] if settings.run.init_from else method.stages(settings)
        self.names = [stage.name for stage in self.earlier]
        self.alone = settings.run.stage
        if self.alone and self.alone not in (known := [*self.names, self.last]):
            rest = f"{did_you_mean(self.alone, known)} The stages are {listing(known)}." if self.earlier else ""
            raise UserError(f"run.stage={self.alone}: this run has no such stage.{rest or ' Leave it out.'}")
        self.requests = {stage.name: self._request(stage) for stage in self.earlier}

    @property
    def reaches_last(self) -> bool:
        return self.alone in (None, self.last)

    def due(self) -> list[Stage]:
        """Those to train, or to resume. A stage is closed once a run that started from it has a checkpoint."""
        self._reopen()
        begun = [stage for stage in self.earlier if self.folder.stage(stage.name).checkpoints.paths()]
        closed = self.names if self.folder.checkpoints.paths() else [name for stage in begun for name in stage.needs]
        if self.alone in closed:
            raise UserError(f"A later stage has started from {self.alone}, so it cannot go on. Use a new run.dir.")
        return [stage for stage in self.earlier if stage.name not in closed and self.alone in (None, stage.name)]

    def weights(self, names: Iterable[str]) -> Weights:
        """Those of each stage's best model, or else of its last. A later stage's replace an earlier one's."""
        weights: Weights = {}
        for name in names:
            folder = self.folder.stage(name)
            if not folder.pipeline.exists():
                raise UserError(f"The stage {name} has to be trained first. Leave run.stage out, or set it to {name}.")
            evaluation = self.requests[name].settings.eval
            has_best = folder.best.exists() and (evaluation.every or evaluation.per_epoch)
            weights |= pipeline_weights(AutoPipeline.from_pretrained(folder.best if has_best else folder.path))
        return weights

    def _reopen(self) -> None:
        """A stage that a shorter run cut off goes on. What was trained on its result is set aside, and starts again."""
        short = [name for name in self.names if self.alone in (None, name) and self._is_cut_off(name)]
        stale: list[str] = []
        for stage in self.earlier:
            stale += [stage.name] if set(stage.needs) & {*short, *stale} else []
        folder = self.folder
        paths = [folder.stage(name).path for name in stale if folder.stage(name).path.exists()]
        if short and folder.checkpoints.paths():  # they go last, so that a kill meanwhile leaves this still to do
            paths += [folder.best, folder.snapshots, folder.previews, folder.metrics, folder.checkpoints.folder]
        if paths:
            home = folder.set_aside(*paths, copies=(folder.pipeline,))
            log.info(
                f"Extending the stage {listing(short)}. What was trained on it starts again, and is kept in {home}."
            )

    def _is_cut_off(self, name: str) -> bool:
        checkpoints, settings = self.folder.stage(name).checkpoints, self.requests[name].settings
        if not (facts := next(filter(None, map(checkpoints.facts, reversed(checkpoints.paths()))), None)):
            return False
        saved, misses = Clock.restored(facts["clock"]), (facts["standing"] or {}).get("misses", 0)
        now = Clock.start(settings.train, saved.epoch_samples).continuing(saved)
        return now.fraction < ENOUGH and not 0 < settings.eval.patience <= misses

    def _request(self, stage: Stage) -> Request:
        known = dict(stage.method.schema.entries())
        shared = {key: value for key, value in dump(self.settings).items() if key.startswith(_SHARED) and key in known}
        stated = merge(stage.method.schema, shared, stage.settings)
        return Request(
            stage.method, {}, stated, sizes_itself=False, typed=frozenset({"checkpoint.keep"}), launcher=self.launcher
        )
