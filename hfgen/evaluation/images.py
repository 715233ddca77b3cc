"""Scoring a model of images, or images on disk."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hfgen.config.settings import DataSettings
from hfgen.config.text import Values
from hfgen.data.dataset import Dataset
from hfgen.data.opening import data_settings, open_dataset
from hfgen.data.scan import Scan
from hfgen.errors import UserError
from hfgen.evaluation.evaluator import PAPER_COUNT, Evaluator, Result
from hfgen.evaluation.features import FeatureNetwork, load_features
from hfgen.evaluation.held_out import Selection
from hfgen.evaluation.names import IMAGE_METRICS, check_metrics
from hfgen.pipelines.image import ImagePipeline
from hfgen.pipelines.sampling import default_batch_size
from hfgen.runtime.world import World

DEFAULT_METRICS = ("fd", "kid")


def evaluate(
    pipeline: ImagePipeline,
    settings: Values,
    metrics: Sequence[str] | None,
    features: FeatureNetwork | str | None,
    *,
    world: World,
    **sampling: Any,
) -> Result:
    metrics = metrics or (*DEFAULT_METRICS, *pipeline.own_metrics)
    evaluator = make_evaluator(pipeline.image_shape, settings, metrics, features, world, pipeline)
    return score(evaluator, pipeline, **sampling)


def evaluate_stored(
    path: str | Path,
    settings: Values,
    metrics: Sequence[str] | None,
    features: FeatureNetwork | str | None,
    num: int | None,
    world: World,
) -> Result:
    stored = DataSettings(source=str(path), conditional=False, subset=num, select_by="position")
    samples = world.on_main(lambda: open_dataset(stored, leave_out=("grid.png",)))
    evaluator = make_evaluator(samples.info.shape, settings, metrics, features, world)
    scan = Scan(samples, world.rank, world.size)
    result = evaluator.score_batches(chunk[:2] for chunk in scan.chunks())
    samples.check_broken({name: entry for found in world.gather(scan.broken) for name, entry in found.items()}.values())
    return result


def make_evaluator(
    shape: Sequence[int],
    stated: Values,
    metrics: Sequence[str] | None,
    features: FeatureNetwork | str | None,
    world: World,
    model: ImagePipeline | None = None,
) -> Evaluator:
    """The reference is what the run of `model` held out, if `stated` names that run's data."""
    selection = Selection.of(model, stated)
    chosen = metrics or DEFAULT_METRICS
    check_metrics(chosen, IMAGE_METRICS)
    like_samples = {"data.channels": shape[0], "data.resolution": list(shape[1:])}
    settings = data_settings(DataSettings, like_samples, selection.settings(DataSettings))
    if (settings.channels, *(settings.resolution or ())) != tuple(shape):
        raise UserError(f"The samples are {list(shape)}, so the data is read at that size. Leave its size out.")
    dataset = world.on_main(lambda: open_images(settings))
    selection.check(dataset)
    network = features if isinstance(features, FeatureNetwork) else load_features(features or "dinov2-small")
    return Evaluator(chosen, network, dataset.validation or dataset, world, dataset, selection.describe(dataset))


def score(
    evaluator: Evaluator,
    pipeline: ImagePipeline,
    num: int | None,
    seed: int,
    batch_size: int | None,
    precision: str = "auto",
    **sampling: Any,
) -> Result:
    count = num or (PAPER_COUNT if pipeline.device.type == "cuda" else 1000)
    with pipeline.accelerated(precision):
        return evaluator.score_model(pipeline, count, seed, batch_size or default_batch_size(pipeline), **sampling)


def open_images(settings: DataSettings) -> Dataset:
    dataset = open_dataset(settings)
    if dataset.source.latents:
        raise UserError(f"{settings.source} holds latents, and scores need images. In a run, set eval.source.")
    return dataset
