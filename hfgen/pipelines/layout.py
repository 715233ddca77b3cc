"""The saved form of a pipeline: Diffusers' layout, a format version, and one-line stubs for the stock loader.

Diffusers finds classes of another package only through Python files in the repository. hfgen writes those files and
never runs them: its own loader looks the class names up among its public ones.
"""

import json
from pathlib import Path
from typing import Any

from hfgen import hub
from hfgen.errors import UserError, first_line, listing, with_article
from hfgen.files import FORMAT_VERSION, check_version
from hfgen.models.base import weight_files
from hfgen.pipelines.classes import package_of
from hfgen.registry import STOCK_PIPELINES
from hfgen.run_folder.checkpoints import verified_part
from hfgen.run_folder.folder import INDEX

CARD = "README.md"
PREVIEW = "preview.png"
CLASSES = "classes.safetensors"
"""The class table of a U-Net that is saved in a pipeline of Diffusers which takes no classes."""
LORA = "pytorch_lora_weights.safetensors"
BASE = "base"
"""Beside a LoRA: the model that it adapts, unless that is on the Hub."""
TEXT_ENCODER = "text_encoder"
"""Beside a LoRA that has given its base captions."""

RUN_KEY = "_hfgen_run"
OPTIONS_KEY = "_hfgen_options"
LORA_KEY = "_hfgen_lora"

_VERSION_KEY = "_hfgen_format"
_MODULE_KEY = "_hfgen_module"


def locate(model: str | Path, subfolder: str | None = None, variant: str | None = None, **download: Any) -> Path:
    """The pipeline folder of a run folder, a pipeline folder or a Hub id, downloaded without any code."""
    path = Path(model).expanduser()
    if not path.exists():
        is_local = isinstance(model, Path) or not hub.looks_like_repo_id(model) or path.parts[0] == "runs"
        if is_local:
            raise UserError(f"{model} does not exist. Give a run folder, a pipeline folder or a Hub id.")
        path = _download(str(model), f"{subfolder.strip('/')}/" if subfolder else "", variant, download)
    path /= subfolder or ""
    of_a_run = [path / "pipeline", path / ".pipeline.old"]  # the second, after a kill between two renames
    for folder in (*of_a_run, path) if (path / "run.json").is_file() else (path, *of_a_run):
        if (folder / INDEX).is_file():
            return folder
    raise UserError(f"{model} holds no pipeline: it has no {INDEX}. A run writes pipeline/ at its first checkpoint.")


def _download(repo_id: str, prefix: str, variant: str | None, options: dict[str, Any]) -> Path:
    """The small files come first, since the index says which weights are needed, or that the model is refused."""
    subject = f"the model {repo_id}"
    small = [prefix + pattern for pattern in ("*.json", "*/*.txt", "*/*.model", CARD, PREVIEW)]
    root = hub.download(repo_id, subject, small, **options)
    index = read_index(root / prefix, repo_id) if (root / prefix / INDEX).is_file() else {_VERSION_KEY: FORMAT_VERSION}
    libraries = {f"{name}/": entry[0] for name, entry in index.items() if isinstance(entry, list) and entry}
    variants = {
        part: variant if library == "diffusers" else None
        for part, library in libraries.items()
        if library in ("diffusers", "transformers")
    }

    def weights(names: list[str]) -> list[str]:
        if _VERSION_KEY in index:
            found = [name for name in names if name.startswith(prefix) and name.endswith(".safetensors")]
        else:  # others' repositories hold the same weights in several forms
            found = [name for part, own in variants.items() for name in weight_files(names, prefix + part, own)]
            found = found or weight_files(names, prefix, variant)
        return found or [name for name in names if name in (prefix + INDEX, prefix + CARD)]

    return hub.download(repo_id, subject, weights, **options | {"revision": root.name})


def earlier_weights(model: str | Path) -> tuple[str | Path, Path | None]:
    """If `model` is a checkpoint or an EMA snapshot inside a run: that run's folder, and the averaged weights."""
    path = Path(model).expanduser().absolute()
    if path.parent.name == "checkpoints" and (path / "average.safetensors").is_file():
        return path.parents[1], verified_part(path, "average")
    if path.parent.name == "ema" and path.suffix == ".safetensors" and path.is_file():
        return path.parents[1], path
    return model, None


def read_index(folder: Path, name: str | None = None) -> dict[str, Any]:
    """Of a pipeline that hfgen saved, or of one of Diffusers' that it can use. Messages call it `name`."""
    try:
        index = dict(json.loads((folder / INDEX).read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder / INDEX} is damaged: {first_line(error)}. Save or download it again.") from None
    if isinstance(index.get(_VERSION_KEY), int):
        check_version(index[_VERSION_KEY], folder)
    else:
        check_stock(pipeline_class(index)[1], name or str(folder))
    return index


def check_stock(kind: str, name: str) -> None:
    if kind not in STOCK_PIPELINES:
        raise UserError(
            f"{name} is {with_article(kind)}, which hfgen cannot use. Of Diffusers' pipelines, it takes "
            f"{listing(STOCK_PIPELINES)}. Load this one with diffusers.DiffusionPipeline."
        )


def is_stock(index: dict[str, Any]) -> bool:
    """Whether it is of one of Diffusers' pipelines, saved by others or fine-tuned by hfgen."""
    return OPTIONS_KEY in index or not isinstance(index.get(_VERSION_KEY), int)


def is_saved_by_hfgen(folder: Path) -> bool:
    try:
        return _VERSION_KEY in json.loads((folder / INDEX).read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def own_files(folder: Path) -> list[str]:
    """The index, the card and the components' folders of a saved pipeline, and not what a user has put beside them."""
    index = json.loads((folder / INDEX).read_bytes())
    parts = [folder / name for name, entry in index.items() if isinstance(entry, list)]
    if LORA_KEY in index:
        parts += [folder / BASE, folder / TEXT_ENCODER]
    paths = [folder / name for name in (INDEX, CARD, PREVIEW, CLASSES, LORA, "pipeline.py")]
    paths += [path for part in parts for path in part.rglob("*")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def pipeline_class(index: dict[str, Any]) -> tuple[str, str]:
    """Its module and its name."""
    saved = index.get("_class_name")
    return str(index.get(_MODULE_KEY, "hfgen")), str(saved[-1] if isinstance(saved, list) else saved)


def finish_index(
    folder: Path, module: str, components: list[str], run_id: str | None, more: dict[str, Any] | None = None
) -> None:
    """Turn what Diffusers saved of a pipeline whose class is from `module` into the stub layout."""
    forget_sources(folder)
    index = json.loads((folder / INDEX).read_bytes())
    name = index["_class_name"]
    index.pop(_MODULE_KEY, None)
    if package_of(module) == "hfgen":
        (folder / "pipeline.py").write_text(f"from hfgen import {name}\n", "utf-8")
        index["_class_name"] = ["pipeline", name]
    else:
        index[_MODULE_KEY] = "diffusers" if package_of(module) == "diffusers" else module
    for component in components:
        library, name = index[component]
        if library and package_of(library) == "hfgen":
            (folder / component / "hfgen.py").write_text(f"from hfgen import {name}\n", "utf-8")
            index[component] = ["hfgen", name]
    index.pop(RUN_KEY, None)
    index |= more or {}
    index |= {_VERSION_KEY: FORMAT_VERSION} | ({RUN_KEY: run_id} if run_id else {})
    _write_json(folder / INDEX, index)


def forget_sources(folder: Path) -> None:
    """Diffusers notes where each part was loaded from."""
    for config in (*folder.glob("*/config.json"), *folder.glob(INDEX)):
        _write_json(config, json.loads(config.read_bytes()))


def write_lora_index(folder: Path, entry: dict[str, Any], run_id: str | None) -> None:
    _write_json(folder / INDEX, {LORA_KEY: entry, _VERSION_KEY: FORMAT_VERSION} | ({RUN_KEY: run_id} if run_id else {}))


def _write_json(path: Path, content: dict[str, Any]) -> None:
    content.pop("_name_or_path", None)  # where it was loaded from: a private path, more often than not
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", "utf-8")
