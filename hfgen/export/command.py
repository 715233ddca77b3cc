"""From a saved model to an exported folder, which is written only if it gives the same results."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from hfgen import hub, registry
from hfgen.errors import UserError, with_article
from hfgen.export.checking import Export
from hfgen.files import give_usual_mode, link_or_copy
from hfgen.outputs import refuse_to_replace, require_new
from hfgen.pipelines.auto import AutoPipeline
from hfgen.pipelines.card import Card, Use, model_card
from hfgen.pipelines.layout import CARD, PREVIEW
from hfgen.pipelines.repository import Contents
from hfgen.pipelines.saving import files_in

_TAG = "hfgen-export"
_FILES = (
    "*.onnx",
    "*.onnx.data",
    "tokenizer.json",
    "model_index.json",
    "*/*.json",
    "*/*.safetensors",
    "*/*.txt",
    CARD,
    PREVIEW,
)


def export(model: str, out: Path, form: str, overwrite: bool = False) -> float:
    """Returns the largest difference from the original's outputs. A LoRA is fused."""
    if out.is_file() or (out / "run.json").is_file():
        raise UserError(f"{out} is {'a file' if out.is_file() else 'a run folder'}. Choose another name.")
    require_new(out, overwrite)
    pipeline = AutoPipeline.from_pretrained(model)
    if getattr(pipeline, "adapter", None):
        pipeline.fuse_lora()
    pipeline.set_progress_bar_config(disable=True)
    exporter, use, card = _exporter(pipeline, form), pipeline.use(), pipeline.card
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch, torch.no_grad():
        draft = Path(scratch)
        result: Export = exporter(pipeline, draft)
        error = result.verify(draft)
        use = Use(result.card_code(), result.note, use.task, form, (_TAG,))
        (card.for_use(use) if card else model_card(type(pipeline).__name__, use)).write(draft)
        names = files_in(draft)
        refuse_to_replace((out / name for name in names if (out / name).exists()), overwrite)
        for name in names:
            give_usual_mode(draft / name)
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(out / name)
    return error


def is_export(folder: Path) -> bool:
    card = Card.read(folder)
    return card is not None and _TAG in (card.metadata.get("tags") or ())


def push_export(folder: Path, repo_id: str, overwrite: bool) -> str:
    """Upload it with a card whose code names the repository, and return the commit's URL."""
    card, there = Card.read(folder), Contents.fetch(repo_id)
    assert card is not None
    if not overwrite:
        there.require_room_for(None, None)
    kept = there.card.users_files() if there.card and not overwrite else set()
    with tempfile.TemporaryDirectory() as scratch:
        for name in set(files_in(folder)) - {CARD, PREVIEW}:
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy((folder / name).resolve(), Path(scratch, name))
        card.located_at(repo_id).write(Path(scratch))
        files: dict[str, Any] = {"allow_patterns": list(_FILES), "ignore_patterns": [".*", *kept]}
        return hub.upload(Path(scratch), repo_id, "Upload the export", **files)


def _exporter(pipeline: Any, form: str) -> Any:
    for kind in type(pipeline).__mro__:
        if reference := registry.EXPORTERS.get((kind.__name__, form)):
            return registry.load(reference)
    name = with_article(type(pipeline).__name__)
    if any((kind.__name__, "onnx") in registry.EXPORTERS for kind in type(pipeline).__mro__):
        raise UserError(f"Diffusers has no classes that compute what {name} does. Use --format onnx.")
    raise UserError(f"hfgen exports models of images, and cannot export {name}.")
