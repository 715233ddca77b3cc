"""A run's model as a pipeline folder, with its card."""

from pathlib import Path

from PIL import Image
from safetensors import SafetensorError

from hfgen.config.schema import dump
from hfgen.config.text import to_yaml
from hfgen.data.sources import credit
from hfgen.errors import HfgenError, first_line, listing
from hfgen.files import replacing
from hfgen.method import Progress
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.card import Card, Use, model_card
from hfgen.pipelines.previews import for_others
from hfgen.pipelines.saving import carry_over
from hfgen.run_folder.record import defines_run, without_paths
from hfgen.training import conditions
from hfgen.training.setup import Setup


def export(pipeline: Pipeline, into: Path, card: Card | None, run_id: str | None) -> None:
    """What the user has added to the folder or edited there stays. Without a `card`, so does the one that it has."""
    pipeline.card, pipeline.run_id = card or Card.read(into), run_id
    try:
        with replacing(into) as draft:
            pipeline.save_pretrained(draft)
            carry_over(into, draft)
    except (OSError, SafetensorError) as error:
        raise HfgenError(f"Cannot write {into}: {first_line(error)}. Make room on the disk.") from None


def run_card(setup: Setup, use: Use, progress: Progress, previews: Path | None) -> Card:
    """Others may read it, so it shows no path, no URL and no real sample."""
    settings, dataset, method = setup.settings, setup.dataset, setup.record.method
    defining = {key: value for key, value in dump(settings).items() if defines_run(key) and value is not None}
    shown = {key: without_paths(value) for key, value in defining.items()}
    source = shown["data.source"]
    facts = {
        "Method": method,
        "Data": f"{source}: {dataset.describe()}",
        "Data credit": credit(source),
        "Classes": listing(dataset.info.class_names, 30),
        "Conditions": conditions.describe(settings, setup.info),
        "Trained for": f"{progress.step:,} steps, {progress.samples:,} samples",
    }
    latest = max(previews.glob("step-*.png"), default=None) if previews else None
    return model_card(
        settings.run.name or f"{method} on {source}",
        use,
        method=method,
        dataset=dataset.hub_id,
        facts={name: fact for name, fact in facts.items() if fact},
        settings=to_yaml(shown),
        preview=for_others(Image.open(latest), setup.info.conditions) if latest else None,
        license=setup.record.license,
        base_model=settings.run.init_from if setup.record.base_revision else None,
    )


def outline_card(setup: Setup) -> Card:
    """Before there is a model."""
    return run_card(setup, Use(""), Progress(0, 0, 0), None)
