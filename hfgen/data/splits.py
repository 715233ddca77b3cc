"""Which split a file or a row belongs to: by its folders, its name, a column or the dataset card."""

import json
import posixpath
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from hfgen import hub
from hfgen.config.settings import DataSettings
from hfgen.data.labels import plain
from hfgen.data.records import Source
from hfgen.data.storage.files import File, LocalFile
from hfgen.data.storage.remote import HubFile
from hfgen.errors import UserError, did_you_mean, first_line, listing
from hfgen.files import decode_text

Splits = dict[str, list[File]]

TRAIN = "train"
_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k", "eval", "evaluation", "holdout"), "test"),
}
_SPLIT_IN_NAME = re.compile(
    rf"[-_. ]*(?:(?<![a-zA-Z])|(?<=[a-z])(?=[A-Z]))(?i:{'|'.join(sorted(_WORDS, key=len, reverse=True))})"
    r"(?:set|data|images|imgs)?(?![a-z])(?:[-_ ]?\d+\b|\d*)[-_. ]*"
)
_ALSO_CLASSES = ("valid", "dev", "eval", "evaluation")
"""Split names that are ordinary class names too."""
_BESIDE_TRAIN = ("unlabeled", "unlabelled", "extra", "pred", "predict", "prediction")
_FILLERS = frozenset(
    "all batch data dataset files final full image images img imgs jpeg jpg list of part png private public set "
    "shard split stage".split()
)
"""Words that tell nothing about a folder's content."""
_FLAGS = {"istrain": TRAIN, "istraining": TRAIN, "istrainingimage": TRAIN, "isvalid": "validation", "istest": "test"}
_SPLIT_COLUMNS = ("split", "partition", "datasplit")
_MAY_BE_SPLIT_COLUMNS = ("set", "subset", "dataset", "usage", "phase", "fold", "stage", "mode")


class Name(NamedTuple):
    """A name such as `seg_train2017`, taken apart."""

    split: str | None
    rest: tuple[str, ...]
    """Its other words."""

    @property
    def is_plain(self) -> bool:
        """Whether it names a split and nothing else."""
        return self.split is not None and are_fillers(self.rest)


class Place(NamedTuple):
    split: str
    path: str
    """Without the splits' names, so that `ant/train/1.png` and `train/ant/1.png` are both `ant/1.png`."""


def words_of(name: str) -> list[str]:
    """In lower case. Digits, punctuation and the capitals of camel case separate them."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.lower())


def are_fillers(words: Iterable[str]) -> bool:
    return all(word in _FILLERS or (len(word) == 1 and word.isascii()) for word in words)


@lru_cache(maxsize=4096)
def parse(name: str) -> Name:
    name = re.sub(r"(?i)(train|training|test|testing|val|valid|validation)(set|data|images|imgs)", r"\1 \2", name)
    words = words_of(re.sub(r"(?i)(hold|held)[-_ ]?out", "holdout", name.replace("t10k", "test")))
    named = {_WORDS[word] for word in words if word in _WORDS}
    rest = tuple(word for word in words if word not in _WORDS)
    if {TRAIN, "test"} <= named:  # such as train_test_split, which holds both
        return Name(None, rest)
    return Name(min(named, default=None), rest)  # train_val is for training, and val_test for testing


def is_split_name(name: str) -> bool:
    return name.lower() in _WORDS


def usual_name(name: str) -> str:
    """`train`, `validation` or `test` for their other spellings."""
    return _WORDS.get(name.lower(), name)


def choose(splits: Collection[str], wanted: str | None) -> str:
    name = wanted or (TRAIN if len(splits) > 1 else next(iter(splits)))
    name = name if name in splits else usual_name(name)
    if name not in splits:
        raise UserError(
            f"The data has no split {name}.{did_you_mean(name, splits)} Set data.split to one of {listing(splits)}."
        )
    return name


def choose_inside(source: Source, splits: Iterable[str], wanted: str | None) -> str | None:
    """Choose among the splits inside some files, and record that in `source`.

    The result is None if none of them is `wanted`, which may be the name of the files as a whole.
    """
    source.splits = sorted(set(splits))
    is_absent = wanted is not None and not {wanted, usual_name(wanted)} & set(source.splits)
    if source.splits and not (is_absent and (wanted != TRAIN or len(source.splits) == 1)):
        source.split = choose(source.splits, wanted)
    return source.split


def by_layout(
    files: list[File], nearby: list[File], names_count: bool, wanted: str | None = None, classes: Sequence[str] = ()
) -> Splits:
    """Splits from `save_to_disk`, else from the folders and, where `names_count`, from the files' names."""
    if saved := _saved_to_disk(files, nearby):
        return saved
    paths = [file.name for file in files]
    if names_count:  # a file's name counts as a folder of its own, without its numbers
        paths = [f"{posixpath.dirname(path)}/{_FILE}{_bare_name(path)}/-".lstrip("/") for path in paths]
    groups: Splits = {}
    for file, place in zip(files, places(paths, wanted, classes), strict=True):
        groups.setdefault(place.split, []).append(file)
    return groups


_FILE = "\0"
"""Marks a file's name among those of folders."""


def _bare_name(path: str) -> str:
    stem = re.sub(r"(\.tar)?\.\w+$", "", posixpath.basename(path))
    return re.sub(r"\d+", "0", stem.replace("t10k", "test"))


def places(paths: Sequence[str], wanted: str | None = None, classes: Sequence[str] = ()) -> list[Place]:
    """The split of each path, told from its folders at any depth. What no folder assigns is for training.

    A folder called `wanted` is a split, and one of `classes` is not.
    """
    parents = [path[: path.rfind("/") + 1] for path in paths]
    children: dict[str, set[str]] = defaultdict(set)
    for parent in set(parents):
        above = ""
        for name in parent.split("/")[:-1]:
            children[above].add(name)
            above += f"{name}/"
    tree = _Tree(dict(children), wanted, set(classes))
    folders = dict(tree.walk("", None, ""))
    if tree.found:  # seg_test is a split in every class folder, if it is one in any
        folders = dict(tree.walk("", None, ""))
    return [
        Place(folders[parent].split, folders[parent].path + path[len(parent) :])
        for path, parent in zip(paths, parents, strict=True)
    ]


@dataclass
class _Tree:
    children: dict[str, set[str]]
    wanted: str | None
    classes: set[str]
    found: set[str] = field(default_factory=set)
    """The names that have turned out to be held-out splits."""

    def walk(self, folder: str, split: str | None, path: str) -> Iterator[tuple[str, Place]]:
        """Every folder from this one down, with the place of the files that lie directly in it."""
        names = self.children.get(folder, set())
        marked = self._splits_among(folder, names, is_inside=split is not None) if split in (None, TRAIN) else {}
        has_train = TRAIN in marked.values()
        is_divided = has_train and len(set(marked.values())) > 1 and split is None
        yield folder, Place("other" if is_divided else split or TRAIN, path)
        for name in names:
            if name in marked:
                rest = _SPLIT_IN_NAME.sub("_", name).strip("_-. ")
                yield from self.walk(f"{folder}{name}/", marked[name], f"{path}{rest}/" if rest else path)
            elif has_train and split is None:
                own = (words_of(name) or [name])[0] if name.startswith(_FILE) else name
                yield from self.walk(f"{folder}{name}/", own.removeprefix(_FILE), path)
            else:
                yield from self.walk(f"{folder}{name}/", split, f"{path}{name}/")

    def _splits_among(self, folder: str, names: set[str], is_inside: bool) -> dict[str, str]:
        """Those of a folder's entries that are splits, each with its split."""
        parsed = {name: parse(name) for name in names - self.classes}
        marked = {name: parts.split for name, parts in parsed.items() if parts.split}
        splits_by_rest = defaultdict(set)
        for name, split in marked.items():
            splits_by_rest[parsed[name].rest].add(split)
        sure = {
            name: split
            for name, split in marked.items()
            if parsed[name].is_plain or name in self.found or len(splits_by_rest[parsed[name].rest]) > 1
        }
        are_files = any(name.startswith(_FILE) for name in names)
        kinds = set(marked.values())
        if len(set(sure.values())) > 1 or (len(marked) == len(names) and (len(kinds) > 1 or are_files)):
            chosen = marked if len(kinds) > 1 or not is_inside else {}
        elif are_files and is_inside:
            chosen = {}
        elif TRAIN in sure.values():
            chosen = marked if self._is_training_split(folder, names, sure, marked, is_inside) else {}
        else:
            chosen = self._held_out(names, sure, is_inside)
        self.found |= {name for name, split in chosen.items() if split != TRAIN}
        for name in names:
            own = name.removeprefix(_FILE)
            is_wanted = self.wanted == own or (own != name and [self.wanted] == words_of(own)[:1])
            if self.wanted and is_wanted and not is_split_name(self.wanted) and len(names) > 1:
                chosen = chosen | {name: self.wanted}
        return chosen

    def _is_training_split(
        self, folder: str, names: set[str], sure: dict[str, str], marked: dict[str, str], is_inside: bool
    ) -> bool:
        """Whether `train` is a split when no plain test split lies beside it. Beside `bus` and `car` it is a class."""
        others = names - sure.keys()
        if not others or is_inside:
            return not others
        if self.wanted or any(len(word) > 1 for name in sure for word in parse(name).rest):
            return True
        for name in sorted(name for name, split in marked.items() if split != TRAIN):
            raise _in_doubt(name)
        has_folders = {name for name in names if len(self.children.get(f"{folder}{name}/", ())) > 1}
        return has_folders == sure.keys() or all(set(words_of(name)) & set(_BESIDE_TRAIN) for name in others)

    def _held_out(self, names: set[str], sure: dict[str, str], is_inside: bool) -> dict[str, str]:
        """Test, validation and unlabelled splits beside what has no split's name."""
        doubtful = {name for name in sure.keys() - self.found if name.lower() in _ALSO_CLASSES and len(names) > 1}
        if doubtful and not is_inside and not self.wanted:
            raise _in_doubt(min(doubtful))
        unlabelled = {name: name for name in names - self.classes if name.lower() in ("unlabeled", "unlabelled")}
        return unlabelled | {name: split for name, split in sure.items() if not (is_inside and name in doubtful)}


def _in_doubt(name: str) -> UserError:
    return UserError(
        f"Cannot tell whether {name.removeprefix(_FILE)} is a split or a class. Set data.split=train to leave it out, "
        "or name all the classes in data.classes."
    )


def may_hold_splits(column: str) -> bool:
    return plain(column) in (*_SPLIT_COLUMNS, *_MAY_BE_SPLIT_COLUMNS, *_FLAGS)


def in_column(column: str, values: Sequence[Any]) -> list[str] | None:
    """The split of each row, if that is what the column holds."""
    cells = ["" if value is None else str(value).strip() for value in values]
    distinct = set(cells)
    if flag := _FLAGS.get(plain(column)):
        unset = "test" if flag == TRAIN else TRAIN
        names = {cell: flag if cell.lower() in ("1", "1.0", "true", "yes") else unset for cell in distinct}
    elif plain(column) in _SPLIT_COLUMNS and distinct == {"0", "1", "2"}:
        names = {"0": TRAIN, "1": "validation", "2": "test"}
    else:
        names = {cell: parse(cell).split or cell or "other" for cell in distinct}
        plain_names = {names[cell] for cell in distinct if parse(cell).is_plain}
        is_named = plain(column) in _SPLIT_COLUMNS or (may_hold_splits(column) and plain_names)
        has_only_splits = TRAIN in plain_names and len(plain_names) == len(distinct - {""}) > 1
        if not (is_named or has_only_splits):
            return None
    return [names[cell] for cell in cells]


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
    first = files[0]
    if isinstance(first, HubFile):
        repository = first.repository

        def ask() -> Any:
            files[-1].read_range(0, 1)  # a gated dataset lists its files to anyone, and refuses only here
            return _resolve(repository.id, settings.name, repository.commit, f"@{repository.commit}/")

        names, classes = repository.remembered(ask, "the card", settings.name)
    else:
        assert isinstance(first, LocalFile)
        names, classes = _resolve(str(first.root), settings.name, None, f"{first.root.as_posix()}/")
    chosen = {split: set(own) for split, own in names.items()}
    return {split: [file for file in files if file.name in own] for split, own in chosen.items()}, classes


def _resolve(path: str, name: str | None, revision: str | None, root: str) -> tuple[Any, Any]:
    """The names below `root` of each split's files, and each column's class names."""
    import datasets

    with _only_the_hub(), tempfile.TemporaryDirectory() as scratch:
        try:
            builder = datasets.load_dataset_builder(path, name, revision=revision, cache_dir=scratch)
        except (ValueError, FileNotFoundError, RuntimeError) as error:
            if revision and (hub.underlying(error) is not error or hub.is_transient(error)):
                raise
            reason = " ".join(str(error).splitlines()[:2])[:400].rstrip(".")
            remedy = "Choose a configuration with data.name." if "onfig" in reason else "Check your access to it."
            raise UserError(f"Cannot use {path}: {reason}. {remedy}") from None
    names = {
        str(split): [Path(url).as_posix().partition(root)[2] for url in urls]
        for split, urls in builder.config.data_files.items()
    }
    features = builder.info.features or {}
    return names, {column: kind.names for column, kind in features.items() if isinstance(kind, datasets.ClassLabel)}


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


def _saved_to_disk(files: list[File], nearby: list[File]) -> Splits:
    """Each `state.json` lists one split's files; the others beside them are caches."""
    splits = {}
    by_name = {file.name: file for file in files}
    for state in nearby:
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
