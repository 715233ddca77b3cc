"""Which of a source's files belong to the split that was asked for."""

import json
import posixpath
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hfgen.config.settings import DataSettings
from hfgen.data.storage.files import File, LocalFile, shared_folder
from hfgen.data.storage.remote import HubFile
from hfgen.errors import UserError, did_you_mean, first_line, listing
from hfgen.files import decode_text

Splits = dict[str, list[File]]

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k", "eval", "evaluation"), "test"),
}


def choose(splits: Splits, wanted: str | None) -> str:
    name = wanted or ("train" if len(splits) > 1 else next(iter(splits)))
    name = name if name in splits else usual_name(name)
    if name not in splits:
        raise UserError(
            f"The data has no split {name}.{did_you_mean(name, splits)} Set data.split to one of {listing(splits)}."
        )
    return name


def is_split_name(name: str) -> bool:
    return name.lower() in _WORDS


def usual_name(name: str) -> str:
    """`train`, `validation` or `test` for their other spellings."""
    return _WORDS.get(name.lower(), name)


def by_layout(files: list[File], companions: list[File], names_count: bool, wanted: str | None = None) -> Splits:
    """Splits from `save_to_disk`, else from the top folders, else, where `names_count`, from the files' names.

    Such groups are splits if all or two of them have a split's name, or one has the name `wanted`. So one class folder
    called `train` splits nothing.
    """
    if saved := _saved_to_disk(files, companions):
        return saved
    shared = shared_folder(files)
    rules = [
        lambda path: path.removeprefix(shared).rpartition("/")[0].partition("/")[0],
        lambda path: _word_in_name(path) if names_count else "",
        lambda path: shared.rstrip("/").rpartition("/")[2],
    ]
    for rule in rules:
        groups: Splits = {}
        for file in files:
            name = rule(file.name)
            groups.setdefault(usual_name(name), []).append(file)
        named = sum(map(is_split_name, groups))
        if named >= min(2, len(groups)) or (wanted in groups and len(groups) > 1):
            return {name or "other": group for name, group in groups.items()}
    return {"train": files}


def _word_in_name(path: str) -> str:
    """The split's name in `x_train.npy` or `t10k-images`, or else the name's first word."""
    words = re.split(r"[-_.\d]", path.rpartition("/")[2].replace("t10k", "test"))
    return next(filter(is_split_name, words), words[0])


def are_left_to_datasets(files: list[File], is_sharded: bool) -> bool:
    """Whether `datasets` resolves the splits of a whole folder or repository: of shards on the Hub, or by a card."""
    is_saved = any(file.name.endswith("state.json") for file in files)
    return not is_saved and ((is_sharded and isinstance(files[0], HubFile)) or has_card_configs(files))


def has_card_configs(files: list[File]) -> bool:
    """Whether a dataset card assigns the files to configurations and splits."""
    card = next((file for file in files if file.name == "README.md"), None)
    return card is not None and re.search(r"(?ms)\A\s*---.*?^configs:", decode_text(card.read(), card.name)) is not None


def by_datasets(files: list[File], settings: DataSettings) -> tuple[Splits, dict[str, list[str]]]:
    """The splits as `datasets` resolves them, and the class names that the card gives for each column."""
    import datasets

    first = files[0]
    if isinstance(first, HubFile):
        path, revision, root = first.repository.id, first.repository.commit, f"@{first.repository.commit}/"
        files[-1].read_range(0, 1)  # a gated dataset lists its files to anyone, and refuses only here
    else:
        assert isinstance(first, LocalFile)
        path, revision, root = str(first.root), None, f"{first.root.as_posix()}/"

    def resolve() -> Any:
        with _only_the_hub(), tempfile.TemporaryDirectory() as scratch:
            try:
                return datasets.load_dataset_builder(path, settings.name, revision=revision, cache_dir=scratch)
            except (ValueError, FileNotFoundError, RuntimeError) as error:
                reason = " ".join(str(error).splitlines()[:2])[:400].rstrip(".")
                remedy = "Choose a configuration with data.name." if "onfig" in reason else "Check your access to it."
                raise UserError(f"Cannot use {path}: {reason}. {remedy}") from None

    builder = first.repository.patiently(resolve, "the card") if isinstance(first, HubFile) else resolve()
    splits = {}
    for split, urls in builder.config.data_files.items():
        names = {Path(url).as_posix().partition(root)[2] for url in urls}
        splits[str(split)] = [file for file in files if file.name in names]
    features = builder.info.features or {}
    return splits, {name: kind.names for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)}


@contextmanager
def _only_the_hub() -> Iterator[None]:
    """Turn off the two options with which `datasets` contacts other hosts: its viewer and its download counter."""
    from datasets import config

    before = config.USE_PARQUET_EXPORT, config.HF_UPDATE_DOWNLOAD_COUNTS
    config.USE_PARQUET_EXPORT = config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        yield
    finally:
        config.USE_PARQUET_EXPORT, config.HF_UPDATE_DOWNLOAD_COUNTS = before


def _saved_to_disk(files: list[File], companions: list[File]) -> Splits:
    """Each `state.json` lists one split's files; the others beside them are caches."""
    splits = {}
    by_name = {file.name: file for file in files}
    for state in companions:
        folder = state.name.removesuffix("state.json")
        if folder != state.name and any(name.startswith(folder) and name.endswith(".arrow") for name in by_name):
            try:
                entries = json.loads(state.read())["_data_files"]
                splits[folder.rstrip("/") or "train"] = [by_name[folder + entry["filename"]] for entry in entries]
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(
                    f"{state.name} does not match its folder: {first_line(error)}. Save it again."
                ) from None
    shared = posixpath.commonpath(list(splits)) if len(splits) > 1 else ""  # a DatasetDict inside a larger repository
    return {name.removeprefix(f"{shared}/"): group for name, group in splits.items()}
