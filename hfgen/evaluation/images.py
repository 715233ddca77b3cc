"""Scoring a model of images, or images on disk."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hfgen.config.conditions import KINDS, Conditions
from hfgen.config.settings import DataSettings
from hfgen.config.text import Values
from hfgen.data.conditions import with_conditions
from hfgen.data.dataset import Dataset
from hfgen.data.opening import data_settings, open_dataset
from hfgen.data.scan import Scan
from hfgen.errors import UserError, listing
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
    metrics = metrics or (*DEFAULT_METRICS, *pipeline.own_metrics, *(["psnr"] if pipeline.conditions.task else []))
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
    like_samples: Values = {"data.channels": shape[0], "data.resolution": list(shape[1:])}
    conditions = model.conditions if model else Conditions()
    like_samples |= _settings_for(conditions, selection.recorded)
    settings = data_settings(DataSettings, like_samples, selection.settings(DataSettings))
    if (settings.channels, *(settings.resolution or ())) != tuple(shape):
        raise UserError(f"The samples are {list(shape)}, so the data is read at that size. Leave its size out.")
    dataset = world.on_main(lambda: _with_conditions(open_images(settings), conditions))
    selection.check(dataset)
    network = None
    if list(chosen) != ["psnr"]:
        network = features if isinstance(features, FeatureNetwork) else load_features(features or "dinov2-small")
    return Evaluator(chosen, network, dataset.validation or dataset, world, dataset, selection.describe(dataset))


def _settings_for(conditions: Conditions, recorded: Values) -> Values:
    """Those under which data gives a model's conditions. `recorded` are its run's, if this is that run's data."""
    if not conditions:
        return {}
    keys = ("caption_column", "conditioning_column", "conditioning_source", "label_column", "labels")
    values = {f"data.{key}": recorded[f"data.{key}"] for key in keys if recorded.get(f"data.{key}")}
    if conditions.number_columns:
        values["data.numeric_columns"] = list(conditions.number_columns)
    if conditions.task == "paired":
        values["data.conditioning_channels"] = conditions.image_channels
    elif conditions.task:
        values["data.task"] = conditions.task
    return values | ({"data.upscale": conditions.upscale} if conditions.task == "upscale" else {})


def _with_conditions(dataset: Dataset, wanted: Conditions) -> Dataset:
    if not wanted:
        return dataset
    needs = {"captions": wanted.text_dim, "image": wanted.task, "numbers": wanted.number_names}
    dataset = with_conditions(dataset, [kind for kind in KINDS if needs[kind]], wanted)
    found, source = dataset.info.conditions, dataset.settings.source
    if wanted.text_dim and not (dataset.conditions and dataset.conditions.captions):
        raise UserError(f"This model is scored on its data's captions, and {source} has none. Set data.caption_column.")
    if wanted.task != found.task:
        raise UserError(
            f"This model is scored on pairs of images, and {source} has none. Set data.conditioning_column."
        )
    if list(wanted.number_names) != list(found.number_names):
        raise UserError(f"This model takes the numbers {listing(wanted.number_names)}, which {source} does not give.")
    return dataset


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
