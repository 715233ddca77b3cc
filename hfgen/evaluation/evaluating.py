"""`hfgen.evaluate`: scoring a model, or samples on disk, outside a training run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffusers import DiffusionPipeline

from hfgen import registry
from hfgen.config.schema import validate
from hfgen.config.settings import EvalSettings
from hfgen.config.text import Overrides, Values, parse_overrides
from hfgen.errors import UserError, with_article
from hfgen.evaluation import images
from hfgen.evaluation.evaluator import Result
from hfgen.evaluation.features import FeatureNetwork
from hfgen.pipelines import layout
from hfgen.pipelines.auto import AutoPipeline
from hfgen.pipelines.image import ImagePipeline
from hfgen.pipelines.stock import extend
from hfgen.runtime.world import World


def evaluate(
    model: DiffusionPipeline | str | Path,
    data: str | Path,
    metrics: Sequence[str] | str | None = None,
    features: FeatureNetwork | str | None = None,
    *,
    num: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    overrides: Overrides = (),
    device: str | None = None,
    **sampling: Any,
) -> Result:
    """Score a model or its samples. Under `accelerate launch`, the processes share the work.

    Args:
        model: A pipeline, anything that `AutoPipeline` loads, or samples in a folder or a `.npz` file.
        data: What to compare with, as for `data.source`. Images are read at the samples' size.
        metrics, features: For images, by default fd and kid in dinov2-small.
        num: How many samples; by default all on disk, or else 50,000 on a GPU and 1,000 on a CPU.
        overrides: Further settings, in either form that `train` takes, such as `{"data.split": "test"}`.
        device: By default the GPU, if there is one.
        sampling: Arguments for the pipeline, such as `guidance_scale`; for images, also its `precision`.
    """
    world, (settings, names) = World(device), scoring_request(data, metrics, overrides)
    if not isinstance(model, DiffusionPipeline) and _holds_samples(model):
        if sampling:
            raise UserError(f"{model} holds finished samples, so options for sampling do not apply.")
        return images.evaluate_stored(model, settings, names, features, num, world)
    pipeline = extend(model) if isinstance(model, DiffusionPipeline) else AutoPipeline.from_pretrained(model)
    own = [
        registry.EVALUATORS[kind.__name__] for kind in type(pipeline).__mro__ if kind.__name__ in registry.EVALUATORS
    ]
    scorer = registry.load(own[0]) if own else images.evaluate if isinstance(pipeline, ImagePipeline) else None
    if scorer is None:
        raise UserError(f"hfgen has no scores for {with_article(type(pipeline).__name__)}.")
    counts = {"num": num, "seed": seed, "batch_size": batch_size}
    return scorer(pipeline.to(world.device), settings, names, features, world=world, **counts, **sampling)


def scoring_request(
    data: str | Path, metrics: Sequence[str] | str | None, overrides: Overrides
) -> tuple[Values, list[str] | None]:
    """The `data.*` and `eval.*` keys, and the metrics' names; None if there are none."""
    names = validate(EvalSettings, {"metrics": metrics}).metrics if metrics else None
    return parse_overrides(overrides) | {"data.source": str(data)}, names


def _holds_samples(model: str | Path) -> bool:
    path = Path(model).expanduser()
    marks = (layout.INDEX, "run.json", "state.json", f"pipeline/{layout.INDEX}")
    return path.exists() and path.suffix != ".safetensors" and not any((path / mark).exists() for mark in marks)
