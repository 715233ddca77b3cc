"""Evaluation during a run: scores, the best model so far, and when to give up."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from diffusers import DiffusionPipeline
from PIL import Image

from hfgen.config.settings import DataSettings, Settings
from hfgen.data.dataset import Dataset
from hfgen.errors import UserError
from hfgen.evaluation.evaluator import Evaluator
from hfgen.evaluation.features import load_features
from hfgen.evaluation.images import open_images
from hfgen.evaluation.names import IMAGE_METRICS, is_better
from hfgen.pipelines.image import ImagePipeline
from hfgen.pipelines.sampling import default_batch_size
from hfgen.runtime.precision import full_precision
from hfgen.runtime.world import World
from hfgen.training.engine import Engine

log = logging.getLogger(__name__)


@dataclass
class Standing:
    """What checkpoints keep of the evaluations so far."""

    measure: str
    """How the scores were taken. Scores taken another way do not compare."""
    best: float | None = None
    best_step: int = 0
    misses: int = 0


def check_validation(settings: Settings, dataset: Dataset) -> None:
    held_out = [name for name in settings.eval.metrics if name not in IMAGE_METRICS]
    if held_out and (settings.eval.every or settings.eval.per_epoch) and dataset.validation is None:
        raise UserError(f"The metric {held_out[0]} needs held-out data. Set data.validation, for example to 0.1.")


class Validation:
    def __init__(self, settings: Settings, dataset: Dataset, world: World) -> None:
        self.settings, self.seed = settings.eval, settings.run.seed
        self.metric = self.settings.metrics[0]
        measure = f"{self.metric} of {self.settings.samples} in {self.settings.features} on {self.settings.source}"
        self.standing = Standing(measure)
        self._warned = False
        self.held_out, self.evaluator = dataset.validation, None
        if not (of_images := [name for name in self.settings.metrics if name in IMAGE_METRICS]):
            return
        if self.settings.source or dataset.source.latents:
            images = dataset.settings.model_dump(include={"resolution", "channels", "background", "workers"})
            source = self.settings.source or dataset.settings.source
            dataset = world.on_main(lambda: open_images(DataSettings(source=source, **images)))
        network = load_features(self.settings.features)
        self.evaluator = Evaluator(of_images, network, dataset.validation or dataset, world, dataset)

    @property
    def out_of_patience(self) -> bool:
        return 0 < self.settings.patience <= self.standing.misses

    def restore(self, saved: Standing) -> bool:
        """False if its scores were taken another way."""
        if saved.measure == self.standing.measure:
            self.standing = saved
        return self.standing is saved

    def run(self, engine: Engine, step: int) -> tuple[dict[str, float], Image.Image | None]:
        """The scores, and the image of neighbours. The noise is always the same, so they differ only by the model."""
        with engine.evaluating() as pipeline:
            with full_precision(engine.world.device):
                found, result = self._score_held_out(engine, pipeline), None
            if self.evaluator:
                if not isinstance(pipeline, ImagePipeline):
                    raise UserError(f"This {type(pipeline).__name__} makes no images to score. Set eval.metrics=loss.")
                batch_size = min(default_batch_size(pipeline), 4 * engine.micro_batch)
                result = self.evaluator.score_model(pipeline, self.settings.samples, self.seed, batch_size)
                found |= result.scores
        scores = {name: found[name] for name in self.settings.metrics}
        standing, score = self.standing, scores[self.metric]
        if math.isfinite(score) and (standing.best is None or is_better(self.metric, score, standing.best)):
            standing.best, standing.best_step, standing.misses = score, step, 0
        else:
            standing.misses += 1
        shown = "  ".join(f"{name} {value:.4g}" for name, value in scores.items())
        best = "" if standing.best is None else f"  (best {standing.best:.4g}, at step {standing.best_step:,})"
        log.info(f"      step {step:,}  {shown}{best}")
        if result and result.caveat and not self._warned:
            log.info(f"      {result.caveat}")
        self._warned = True
        return scores, result.neighbours if result else None

    def _score_held_out(self, engine: Engine, pipeline: DiffusionPipeline) -> dict[str, float]:
        wanted, world, method = set(self.settings.metrics) - set(IMAGE_METRICS), engine.world, engine.method
        if not wanted or self.held_out is None:
            return {}
        values = defaultdict(list)
        size, micro = engine.settings.train.batch_size, engine.micro_batch
        for batch in engine.batches.fixed(self.held_out, self.settings.samples, size, world.rank, world.size):
            for part in (slice(start, start + micro) for start in range(0, len(batch.samples), micro)):
                if "loss" in wanted:
                    with engine.averages.swapped_in():
                        loss = method.validation_loss(batch.part(part))
                    values["loss"].append(loss[1].get("loss", loss[0]) if isinstance(loss, tuple) else loss)
                if wanted - {"loss"}:
                    for name, value in method.score(pipeline, batch.part(part)).items():
                        values[name].append(value)
        means = torch.stack([torch.stack(series).float().mean().to(world.device) for series in values.values()])
        return dict(zip(values, world.mean(means).tolist(), strict=True))
