"""`hfgen.evaluate`: scoring a model, or samples on disk, outside a training run."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from hfgen.config.schema import validate
from hfgen.config.settings import PICTURE_METRICS, DataSettings, EvalSettings, check_metrics
from hfgen.data import kinds
from hfgen.data.dataset import Dataset, open_dataset
from hfgen.data.scan import Scan
from hfgen.errors import UserError
from hfgen.evaluation.evaluator import PAPER_COUNT, Evaluator, Result
from hfgen.evaluation.features import FeatureNetwork, load_features
from hfgen.pipelines import layout
from hfgen.pipelines.auto import AutoPipeline
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.image import ImagePipeline
from hfgen.pipelines.sampling import default_batch_size
from hfgen.world import World

_SCORERS = {"DiffusionPDEPipeline": "fields", "BeLFusionPipeline": "motion"}
"""For pipelines that make no pictures: the module of `hfgen.evaluation` whose `evaluate` scores them.

It is called as `evaluate(pipeline, settings, metrics, features, num=, seed=, batch_size=, world=, **sampling)` and
returns a `Result`. `settings` holds `data.source` and the user's `data.*` and `eval.*` keys. `metrics` (a list),
`features`, `num` and `batch_size` are None unless they were given.
"""


def evaluate(
    model: Pipeline | str | Path,
    data: str | Path,
    metrics: Sequence[str] | str | None = None,
    features: FeatureNetwork | str | None = None,
    *,
    num: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    data_settings: Mapping[str, Any] | None = None,
    **sampling: Any,
) -> Result:
    """Score a model or its samples. Under `accelerate launch`, the processes share the work.

    Args:
        model: A pipeline, anything that `AutoPipeline` loads, or samples in a folder or a `.npz` file.
        data: The pictures to compare with, as for `data.source`. They are read at the samples' size.
        metrics, features: For pictures, by default fd and kid in dinov2-small.
        num: How many samples; by default all on disk, or else 50,000 on a GPU and 1,000 on a CPU.
        data_settings: Further keys, such as `{"data.split": "test"}`.
        sampling: Arguments for the pipeline, such as `guidance_scale`.
    """
    world = World()
    if isinstance(model, Pipeline) or not _holds_samples(model):
        pipeline = (model if isinstance(model, Pipeline) else AutoPipeline.from_pretrained(model)).to(world.device)
        if isinstance(pipeline, ImagePipeline):
            metrics = metrics or ("fd", "kid", *pipeline.own_metrics)
            evaluator = make_evaluator(pipeline.image_shape, data, metrics, features, data_settings, world)
            return score(evaluator, pipeline, num, seed, batch_size, **sampling)
        scorer = next((_SCORERS[kind.__name__] for kind in type(pipeline).__mro__ if kind.__name__ in _SCORERS), None)
        if scorer is None:
            raise UserError(f"hfgen has no scores for a {type(pipeline).__name__}.")
        settings = {**(data_settings or {}), "data.source": str(data)}
        counts = {"num": num, "seed": seed, "batch_size": batch_size, "world": world}
        scoring = import_module(f"hfgen.evaluation.{scorer}").evaluate
        return scoring(pipeline, settings, _names(metrics) if metrics else None, features, **counts, **sampling)
    if sampling:
        raise UserError(f"{model} holds finished samples, so options for sampling do not apply.")
    stored = DataSettings(source=str(model), conditional=False, subset=num)
    samples = world.on_main(lambda: open_dataset(stored, leave_out=("grid.png",)))
    evaluator = make_evaluator(samples.info.shape, data, metrics, features, data_settings, world)
    scan = Scan(samples, world.rank, world.size)
    result = evaluator.score_batches(chunk[:2] for chunk in scan.chunks())
    samples.check_broken({name: entry for found in world.gather(scan.broken) for name, entry in found.items()}.values())
    return result


def make_evaluator(
    shape: Sequence[int],
    data: str | Path,
    metrics: Sequence[str] | str | None,
    features: FeatureNetwork | str | None,
    data_settings: Mapping[str, Any] | None,
    world: World,
) -> Evaluator:
    check_metrics(chosen := _names(metrics or "fd,kid"), PICTURE_METRICS)
    like_samples = {"data.channels": shape[0], "data.resolution": list(shape[1:])}
    settings = kinds.data_settings(DataSettings, like_samples, dict(data_settings or {}), {"data.source": str(data)})
    if (settings.channels, *(settings.resolution or ())) != tuple(shape):
        raise UserError(f"The samples are {list(shape)}, so the data is read at that size. Leave its size out.")
    dataset = world.on_main(lambda: open_pictures(settings))
    network = features if isinstance(features, FeatureNetwork) else load_features(features or "dinov2-small")
    return Evaluator(chosen, network, dataset.validation or dataset, world, training=dataset)


def score(
    evaluator: Evaluator, pipeline: ImagePipeline, num: int | None, seed: int, batch_size: int | None, **sampling: Any
) -> Result:
    count = num or (PAPER_COUNT if pipeline.device.type == "cuda" else 1000)
    with pipeline.accelerated():
        return evaluator.score_model(pipeline, count, seed, batch_size or default_batch_size(pipeline), **sampling)


def open_pictures(settings: DataSettings) -> Dataset:
    dataset = open_dataset(settings)
    if dataset.source.latents:
        raise UserError(f"{settings.source} holds latents, and scores need pictures. In a run, set eval.source.")
    return dataset


def _names(metrics: Sequence[str] | str) -> list[str]:
    return validate(EvalSettings, {"metrics": metrics}).metrics


def _holds_samples(model: str | Path) -> bool:
    path = Path(model).expanduser()
    marks = (layout.INDEX, "run.json", "state.json", f"pipeline/{layout.INDEX}")
    return path.exists() and path.suffix != ".safetensors" and not any((path / mark).exists() for mark in marks)
