"""The run's `pipeline/` folder, with its model card."""

from pathlib import Path

from diffusers import DiffusionPipeline
from PIL import Image

from hfgen.config.schema import dump
from hfgen.config.settings import Settings
from hfgen.config.text import to_yaml
from hfgen.data.dataset import Dataset
from hfgen.data.sources import credit
from hfgen.errors import listing
from hfgen.files import replacing
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.card import model_card
from hfgen.training.folder import RunFolder, defines_run
from hfgen.training.schedule import Clock


def export(
    pipeline: DiffusionPipeline, folder: RunFolder, method: str, settings: Settings, dataset: Dataset, clock: Clock
) -> None:
    shown = {key: value for key, value in dump(settings).items() if defines_run(key) and value is not None}
    for key in shown.keys() & {"data.source", "run.init_from"}:
        shown[key] = _without_folders(shown[key])
    source = shown["data.source"]
    facts = {
        "Method": method,
        "Data": f"{source}: {dataset.describe()}",
        "Data credit": credit(source),
        "Classes": listing(dataset.info.class_names, 30),
        "Trained for": f"{clock.step:,} steps, {clock.progress.samples:,} samples",
    }
    previews = sorted(folder.previews.glob("step-*.png"))
    card = model_card(
        settings.run.name or f"{method} on {source}",
        pipeline.usage() if isinstance(pipeline, Pipeline) else "",
        method=method,
        dataset=dataset.hub_id,
        facts={name: fact for name, fact in facts.items() if fact},
        settings=to_yaml(shown),
        preview=Image.open(previews[-1]) if previews else None,
    )
    with replacing(folder.pipeline) as draft:
        pipeline.save_pretrained(draft)
        card.write(draft)


def _without_folders(source: str) -> str:
    """A card is public, and a path on the user's machine is not."""
    path = Path(source)
    return path.name if path.is_absolute() or path.expanduser().exists() else source
