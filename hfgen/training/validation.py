"""Evaluation during a run: scores, the best model so far, and when to give up."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass, replace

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
from hfgen.method import Method
from hfgen.pipelines.image import ImagePipeline
from hfgen.pipelines.sampling import default_batch_size
from hfgen.runtime.precision import full_precision
from hfgen.training.batches import Batches
from hfgen.training.ema import EMA

log = logging.getLogger(__name__)


@dataclass
class BestScore:
    """What checkpoints keep of the evaluations so far."""

    measure: str
    """How the scores were taken. Scores taken another way do not compare."""
    best: float | None = None
    best_step: int = 0
    misses: int = 0


def check_validation(settings: Settings, dataset: Dataset) -> None:
    if "psnr" in settings.eval.metrics and not dataset.info.conditions.task:
        raise UserError("The metric psnr needs a conditioning image. Set data.task, or train on pairs.")
    held_out = [name for name in settings.eval.metrics if name not in IMAGE_METRICS]
    if held_out and (settings.eval.every or settings.eval.per_epoch) and dataset.validation is None:
        raise UserError(f"The metric {held_out[0]} needs held-out data. Set data.validation, for example to 0.1.")


class Validation:
    def __init__(self, settings: Settings, dataset: Dataset, batches: Batches) -> None:
        self.settings, self.seed, self.batch_size = settings.eval, settings.run.seed, settings.train.batch_size
        self.batches, self.micro_batch = batches, batches.fast.choices.micro_batch
        self.world = world = batches.fast.world
        self.metric = self.settings.metrics[0]
        self.measure = f"{self.metric} of {settings.eval.samples} in {settings.eval.features} on {settings.eval.source}"
        self._caveat: str | None = None
        self._is_first = True
        self.held_out, self.evaluator = dataset.validation, None
        if not (of_images := [name for name in self.settings.metrics if name in IMAGE_METRICS]):
            return
        own = dataset.validation or dataset
        if of_images != ["psnr"] and (self.settings.source or dataset.source.latents):
            images = dataset.settings.model_dump(
                include={"resolution", "channels", "background", "value_range", "workers", "download"}
            )
            source = self.settings.source or dataset.settings.source
            dataset = world.on_main(lambda: open_images(DataSettings(source=source, **images)))
        network = None if of_images == ["psnr"] else load_features(self.settings.features)
        self.evaluator = Evaluator(of_images, network, dataset.validation or dataset, world, dataset)
        self.evaluator.conditions_from = own

    def score(
        self, method: Method, ema: EMA, pipeline: DiffusionPipeline
    ) -> tuple[dict[str, float], Image.Image | None]:
        """The scores, and the image of neighbours. The noise is always the same, so they differ only by the model."""
        with full_precision(self.world.device):
            scores, neighbours = self._score_held_out(method, ema, pipeline), None
        if self.evaluator:
            if not isinstance(pipeline, ImagePipeline):
                raise UserError(f"This {type(pipeline).__name__} makes no images to score. Set eval.metrics=loss.")
            batch_size = min(default_batch_size(pipeline), 4 * self.micro_batch)
            result = self.evaluator.score_model(pipeline, self.settings.samples, self.seed, batch_size)
            scores, neighbours, self._caveat = scores | result.scores, result.neighbours, result.caveat
        return {name: scores[name] for name in self.settings.metrics}, neighbours

    def rank(self, scores: dict[str, float], before: BestScore | None, step: int) -> BestScore:
        """Print the scores, and return the best so far."""
        now, score = before or BestScore(self.measure), scores[self.metric]
        if math.isfinite(score) and (now.best is None or is_better(self.metric, score, now.best)):
            now = BestScore(self.measure, score, step)
        else:
            now = replace(now, misses=now.misses + 1)
        shown = "  ".join(f"{name} {value:.4g}" for name, value in scores.items())
        best = "" if now.best is None else f"  (best {now.best:.4g}, at step {now.best_step:,})"
        log.info(f"      step {step:,}  {shown}{best}")
        if self._caveat and self._is_first:
            log.info(f"      {self._caveat}")
        self._is_first = False
        return now

    def _score_held_out(self, method: Method, ema: EMA, pipeline: DiffusionPipeline) -> dict[str, float]:
        wanted, world = set(self.settings.metrics) - set(IMAGE_METRICS), self.world
        if not wanted or self.held_out is None:
            return {}
        values = defaultdict(list)
        for batch in self.batches.fixed(self.held_out, self.settings.samples, self.batch_size, world.rank, world.size):
            if "loss" in wanted:
                with ema.swapped_in():
                    for loss in map(method.validation_loss, batch.split(self.micro_batch)):
                        values["loss"].append(loss[1].get("loss", loss[0]) if isinstance(loss, tuple) else loss)
            if wanted - {"loss"}:
                for part in batch.split(self.micro_batch):
                    for name, value in method.score(pipeline, part).items():
                        values[name].append(value)
        means = torch.stack([torch.stack(series).float().mean().to(world.device) for series in values.values()])
        return dict(zip(values, world.mean(means).tolist(), strict=True))
