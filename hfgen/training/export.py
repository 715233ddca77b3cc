"""A run's model as a pipeline folder, with its card."""

from pathlib import Path

from PIL import Image
from safetensors import SafetensorError

from hfgen.config.schema import dump
from hfgen.config.text import to_yaml
from hfgen.data.sources import credit
from hfgen.errors import HfgenError, first_line, listing
from hfgen.files import replacing
from hfgen.methods.base import Progress
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.card import model_card
from hfgen.training.folder import defines_run
from hfgen.training.request import Setup


def export(pipeline: Pipeline, into: Path, setup: Setup, progress: Progress, previews: Path) -> None:
    settings, dataset, method = setup.settings, setup.dataset, setup.record.method
    shown = {key: value for key, value in dump(settings).items() if defines_run(key) and value is not None}
    for key in shown.keys() & {"data.source", "data.vae", "run.init_from"}:
        shown[key] = _without_folders(shown[key])
    source = shown["data.source"]
    facts = {
        "Method": method,
        "Data": f"{source}: {dataset.describe()}",
        "Data credit": credit(source),
        "Classes": listing(dataset.info.class_names, 30),
        "Trained for": f"{progress.step:,} steps, {progress.samples:,} samples",
    }
    latest = max(previews.glob("step-*.png"), default=None)
    card = model_card(
        settings.run.name or f"{method} on {source}",
        pipeline.usage(),
        method=method,
        dataset=dataset.hub_id,
        facts={name: fact for name, fact in facts.items() if fact},
        settings=to_yaml(shown),
        preview=Image.open(latest) if latest else None,
        license=setup.record.license,
    )
    try:
        with replacing(into) as draft:
            pipeline.save_pretrained(draft)
            card.write(draft)
    except (OSError, SafetensorError) as error:
        raise HfgenError(f"Cannot write {into}: {first_line(error)}. Make room on the disk.") from None


def _without_folders(source: str) -> str:
    """A card is public, and a path on the user's machine is not."""
    path = Path(source)
    return path.name if path.is_absolute() or path.expanduser().exists() else source
