"""`hfgen.evaluate`: scoring a model, or samples on disk, outside a training run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hfgen.config.schema import validate
from hfgen.config.settings import DataOnly, DataSettings, EvalSettings
from hfgen.data.dataset import Dataset, open_dataset
from hfgen.data.scan import Scan
from hfgen.errors import UserError
from hfgen.evaluation.evaluator import PAPER_COUNT, Evaluator, Result
from hfgen.evaluation.features import FeatureNetwork, load_features
from hfgen.pipelines import layout
from hfgen.pipelines.auto import AutoPipeline
from hfgen.pipelines.image import ImagePipeline
from hfgen.pipelines.sampling import default_batch_size
from hfgen.world import World


def evaluate(
    model: ImagePipeline | str | Path,
    data: str | Path,
    metrics: Sequence[str] | str = ("fd", "kid"),
    features: FeatureNetwork | str = "dinov2-small",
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
        num: How many samples; by default all on disk, or else 50,000 on a GPU and 1,000 on a CPU.
        data_settings: Further keys, such as `{"data.split": "test"}`.
        sampling: Arguments for the pipeline, such as `guidance_scale`.
    """
    world = World()
    if isinstance(model, ImagePipeline) or not _holds_samples(model):
        pipeline = model if isinstance(model, ImagePipeline) else AutoPipeline.from_pretrained(model)
        evaluator = make_evaluator(pipeline.image_shape, data, metrics, features, data_settings, world)
        return score(evaluator, pipeline.to(world.device), num, seed, batch_size, **sampling)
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
    metrics: Sequence[str] | str,
    features: FeatureNetwork | str,
    data_settings: Mapping[str, Any] | None,
    world: World,
) -> Evaluator:
    chosen = validate(EvalSettings, {"metrics": metrics}).metrics
    like_samples = {"data.channels": shape[0], "data.resolution": list(shape[1:])}
    settings = validate(DataOnly, like_samples, dict(data_settings or {}), {"data.source": str(data)}).data
    if (settings.channels, *(settings.resolution or ())) != tuple(shape):
        raise UserError(f"The samples are {list(shape)}, so the data is read at that size. Leave its size out.")
    dataset = world.on_main(lambda: open_pictures(settings))
    network = load_features(features) if isinstance(features, str) else features
    return Evaluator(chosen, network, dataset.validation or dataset, world, training=dataset)


def score(
    evaluator: Evaluator, pipeline: ImagePipeline, num: int | None, seed: int, batch_size: int | None, **sampling: Any
) -> Result:
    count = num or (PAPER_COUNT if pipeline.device.type == "cuda" else 1000)
    return evaluator.score_model(pipeline, count, seed, batch_size or default_batch_size(pipeline), **sampling)


def open_pictures(settings: DataSettings) -> Dataset:
    dataset = open_dataset(settings)
    if dataset.source.latents:
        raise UserError(f"{settings.source} holds latents, and scores need pictures. In a run, set eval.source.")
    return dataset


def _holds_samples(model: str | Path) -> bool:
    path = Path(model).expanduser()
    marks = (layout.INDEX, "run.json", "state.json", f"pipeline/{layout.INDEX}")
    return path.exists() and path.suffix != ".safetensors" and not any((path / mark).exists() for mark in marks)
