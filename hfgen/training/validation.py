"""Evaluation during a run: scores, the best model so far, and when to give up."""

import logging
from dataclasses import dataclass

from hfgen.config.settings import DataSettings, Settings
from hfgen.data.dataset import Dataset
from hfgen.errors import UserError
from hfgen.evaluation.evaluating import open_pictures
from hfgen.evaluation.evaluator import Evaluator, Result, is_better
from hfgen.evaluation.features import load_features
from hfgen.pipelines.image import ImagePipeline
from hfgen.pipelines.sampling import default_batch_size
from hfgen.training.engine import Engine
from hfgen.world import World

log = logging.getLogger(__name__)


@dataclass
class Standing:
    """What checkpoints keep of the evaluations so far."""

    measure: str
    """How the scores were taken. Scores taken another way do not compare."""
    best: float | None = None
    best_step: int = 0
    misses: int = 0


class Validation:
    def __init__(self, settings: Settings, dataset: Dataset, world: World) -> None:
        self.settings, self.seed = settings.eval, settings.run.seed
        self.metric = self.settings.metrics[0]
        measure = f"{self.metric} of {self.settings.samples} in {self.settings.features} on {self.settings.source}"
        self.standing = Standing(measure)
        self._warned = False
        if self.settings.source or dataset.source.latents:
            pictures = dataset.settings.model_dump(include={"resolution", "channels", "background", "workers"})
            source = self.settings.source or dataset.settings.source
            dataset = world.on_main(lambda: open_pictures(DataSettings(source=source, **pictures)))
        network = load_features(self.settings.features)
        self.evaluator = Evaluator(self.settings.metrics, network, dataset.validation or dataset, world, dataset)

    @property
    def out_of_patience(self) -> bool:
        return 0 < self.settings.patience <= self.standing.misses

    def restore(self, saved: Standing) -> None:
        if saved.measure == self.standing.measure:
            self.standing = saved
        else:
            log.warning("The evaluation's settings have changed, so the search for the best model starts again.")

    def run(self, engine: Engine, step: int) -> Result:
        """Always from the same noise, so that scores differ only by the model."""
        with engine.evaluating() as pipeline:
            if not isinstance(pipeline, ImagePipeline):
                raise UserError(f"A {type(pipeline).__name__} cannot be scored. Set eval.every=0.")
            batch_size = min(default_batch_size(pipeline), 4 * engine.micro_batch)
            result = self.evaluator.score_model(pipeline, self.settings.samples, self.seed, batch_size)
        standing, score = self.standing, result.scores[self.metric]
        if standing.best is None or is_better(self.metric, score, standing.best):
            standing.best, standing.best_step, standing.misses = score, step, 0
        else:
            standing.misses += 1
        scores = "  ".join(f"{name} {value:.4g}" for name, value in result.scores.items())
        log.info(f"      step {step:,}  {scores}  (best {standing.best:.4g}, at step {standing.best_step:,})")
        if result.caveat and not self._warned:
            log.info(f"      {result.caveat}")
        self._warned = True
        return result
