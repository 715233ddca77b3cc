"""From `data.source` to a `Source`: find the files, tell their format, and pick the split."""

import glob
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from braceexpand import braceexpand
from huggingface_hub import constants

from hfgen import hub
from hfgen.config.settings import DataSettings
from hfgen.data import in_memory, splits
from hfgen.data.detection import detect
from hfgen.data.formats import images, tables, tars
from hfgen.data.formats.label_tables import is_usual
from hfgen.data.records import Source
from hfgen.data.storage.archives import forget_archives
from hfgen.data.storage.files import File, LocalFile, list_folder, list_matches, suffix_of
from hfgen.data.storage.remote import HubFile, Repository
from hfgen.errors import UserError, did_you_mean, listing
from hfgen.registry import IMAGE_SOURCES

_BUILTIN = Path(__file__).with_name("builtin")
_REPOSITORY, _REVISION = r"[\w.-]+/[\w.-]+", r"(?:refs/convert/\w+|refs/pr/\d+|[^/]+)"
_CONVERSION = "refs/convert/parquet"
_CONVERTED = re.compile(r"[^/]+/[^/]+/\d{4}\.parquet")
_MOST_SHARDS = 100_000


class Listing(NamedTuple):
    files: list[File]
    """What the source names."""
    nearby: list[File]
    """Those, and the files beside them that may hold their labels."""
    whole: bool
    """Whether `files` is all of a folder or a repository."""

    @property
    def repository(self) -> Repository | None:
        return self.files[0].repository if isinstance(self.files[0], HubFile) else None


def canonical(source: str) -> str:
    """The same text for the same data, from whichever folder it is named and however its address is written."""
    path = Path(source).expanduser()
    source = source if path.exists() else _from_address(source)
    is_local = path.exists() or (_is_pattern(source) and "://" not in source)
    return str(path.resolve()) if is_local else source


def _is_pattern(source: str) -> bool:
    return glob.has_magic(source) or re.search(r"\{.*(,|\.\.).*\}", source) is not None


def _from_address(source: str) -> str:
    """A dataset's address in a browser, or `owner/name@revision`, as an `hf://` URL. Anything else as it is."""
    hosts = rf"(?:(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)|{re.escape(constants.ENDPOINT)})"
    if re.fullmatch(rf"{_REPOSITORY}@{_REVISION}", source):
        return f"hf://datasets/{source}"
    if not (url := re.fullmatch(rf"{hosts}/datasets/({_REPOSITORY})(/[^?#]*)?([?#].*)?", source)):
        return source
    page = (url[2] or "").strip("/")
    if files := re.fullmatch(rf"(?:tree|blob|resolve)/({_REVISION})(/.*)?", page):
        return f"hf://datasets/{url[1]}@{files[1]}{unquote(files[2] or '')}"
    if page in ("", "viewer", "viewer/default", "viewer/default/train"):
        return url[1]
    raise UserError(
        f"{source} is not a page of files. Set data.source={url[1]}, and choose with data.name and data.split."
    )


def credit(source: str) -> str | None:
    """Who made a built-in source."""
    return {"builtin:fashion": "Fashion-MNIST, by Zalando Research, under the MIT licence"}.get(source)


def list_source(settings: DataSettings, leave_out: Sequence[str] = ()) -> Listing:
    source = settings.source
    if source is None:
        raise UserError("Set data.source to a folder, a file, a Hub dataset id or builtin:fashion.")
    path = Path(source).expanduser()
    source = source if path.exists() else _from_address(source)
    if source.startswith(in_memory.PREFIX):
        raise UserError(f"{source} was passed from Python, which only the methods for images take. Save it to files.")
    if source.startswith("builtin:"):
        known = {f"builtin:{file.stem}": file for file in _BUILTIN.glob("*.npz")}
        if source not in known:
            raise UserError(f"There is no {source}. The built-in images are {listing([*known, *IMAGE_SOURCES])}.")
        path = known[source]
    if path.is_dir():
        files = [file for file in list_folder(path.resolve()) if file.name not in leave_out]
        found = Listing(files, files, whole=True)
    elif path.is_file():
        root = path.parent.resolve()
        found = Listing([LocalFile(path.name, root)], [LocalFile(file.name, root) for file in root.iterdir()], False)
    elif url := re.fullmatch(rf"hf://datasets/({_REPOSITORY})(?:@({_REVISION}))?(?:/(.*))?", source):
        revision = _CONVERSION if url[2] == "~parquet" else url[2] and unquote(url[2])
        found = _list_hub(url[1], settings.revision or revision, url[3], settings)
    elif _is_pattern(source) and "://" not in source:
        patterns = _expanded(str(path))
        _require_all(patterns, lambda name: Path(name).exists())
        files = list_matches(patterns)
        root_files = [LocalFile(file.name, first.root) for first in _local(files[:1]) for file in first.root.iterdir()]
        found = Listing(files, list(dict.fromkeys(files + root_files)), whole=False)
    elif hub.looks_like_repo_id(source) and not _looks_local(path):
        found = _list_hub(source, settings.revision, None, settings)
    else:
        nearby = [str(path.with_name(other.name)) for other in path.parent.iterdir()] if path.parent.is_dir() else []
        raise UserError(
            f"data.source={source} does not exist.{did_you_mean(str(path), nearby[:1000])} Give a file, a folder, "
            "a glob, a Hub dataset (owner/name or hf://datasets/owner/name/path) or builtin:fashion."
        )
    if not found.files:
        raise UserError(f"data.source={source} holds no files. Check the path.")
    return found


def open_source(found: Listing, settings: DataSettings) -> Source:
    """The files are divided into splits first, and then the format's reader looks for splits inside them."""
    files, nearby, where = found.files, found.nearby, f"data.source={settings.source}"
    is_sharded = files[0].remote and any((tables.accepts(f) and not is_usual(f)) or tars.accepts(f) for f in files)
    names: dict[str, list[str]] = {}
    forget_archives()
    if found.whole and found.repository and all(_CONVERTED.fullmatch(file.name) for file in files):
        files, settings = _converted_configuration(files, settings.name), settings.model_copy(update={"name": None})
        found = found._replace(whole=False)
    by_split: splits.Splits = {}
    if found.whole and splits.are_left_to_datasets(files, is_sharded):
        by_split, names = splits.by_datasets(files, settings)
        files = by_split[_outer_split(by_split, settings.split)]
    elif settings.name:
        raise UserError(f"data.name={settings.name}: {settings.source} has no named configurations. Leave it out.")
    detected = detect(files, where, settings)
    files, nearby = detected.files, nearby + detected.unpacked
    if len(by_split) < 2 and detected.format is not images:
        by_split = splits.by_layout(files, nearby, True, settings.split, settings.classes or ())
        files = by_split[_outer_split(by_split, settings.split)]

    source: Source = detected.format.read(files, nearby, settings)
    source.broken += detected.broken
    source.left_out += detected.left_out
    _name_split(source, by_split, settings.split)
    if len(names) == 1 and source.classes and all(name.isdecimal() for name in source.classes):
        card_names = next(iter(names.values()))
        if int(source.classes[-1]) < len(card_names):
            source.classes, source.numbers = card_names, None
    return source


def _outer_split(by_split: splits.Splits, wanted: str | None) -> str:
    """The files in which to look for the split `wanted`: its own, or else those for training."""
    is_known = wanted is not None and {wanted, splits.usual_name(wanted)} & by_split.keys()
    return splits.choose(by_split, wanted if is_known or not (splits.TRAIN in by_split or len(by_split) == 1) else None)


def _name_split(source: Source, by_split: splits.Splits, wanted: str | None) -> None:
    """Refuse if neither the files nor what is in them gave the split `wanted`."""
    outer = _outer_split(by_split, wanted) if by_split else None
    inner = source.splits if outer in (None, splits.TRAIN) or len(source.splits) > 1 else []
    if outer == splits.TRAIN and len(by_split) == 1 and inner:  # the files are not divided
        outer, by_split = None, {}
    source.splits = list(dict.fromkeys([*by_split, *inner]))
    chosen = source.split if inner and source.split and (outer is None or len(inner) > 1) else outer
    if wanted and splits.choose(source.splits, wanted) not in (chosen, outer):
        raise UserError(f"The split {wanted} lies in files of another split. Give them as data.source.")
    source.split = chosen if len(source.splits) > 1 else None


def _converted_configuration(files: list[File], name: str | None) -> list[File]:
    """The Hub's own conversion to parquet has a folder for each configuration, and no card."""
    names = sorted({file.name.partition("/")[0] for file in files})
    if not name and any(splits.parse(other).split for other in names):
        return files
    chosen = name or (names[0] if len(names) == 1 else "default")
    if chosen not in names:
        raise UserError(f"Choose a configuration with data.name: {listing(names)}.")
    return [file for file in files if file.name.startswith(f"{chosen}/")]


def _local(files: list[File]) -> list[LocalFile]:
    return [file for file in files if isinstance(file, LocalFile)]


def _looks_local(path: Path) -> bool:
    """Whether a missing `a/b` is more likely a mistyped path than a Hub id."""
    return suffix_of(path.name) in "zip npz npy parquet tar gz arrow png jpg mat h5 hdf5 pt bvh".split()


def _list_hub(repo_id: str, revision: str | None, inside: str | None, settings: DataSettings) -> Listing:
    everything = Repository.pin(repo_id, revision, settings.retry_minutes, settings.download).files()
    if not (inside := (inside or "").strip("/")):
        return Listing(everything, everything, whole=True)
    expanded, names = _expanded(inside), {file.name for file in everything}
    _require_all(expanded, lambda name: name in names or any(other.startswith(f"{name}/") for other in names))
    exact = names.intersection(expanded)
    patterns = [form for one in set(expanded) - exact for form in (one, f"{one}/*", one.replace("**/", ""))]
    files = [file for file in everything if file.name in exact or any(fnmatchcase(file.name, one) for one in patterns)]
    return Listing(files, everything, whole=False)


def _expanded(pattern: str) -> list[str]:
    """`a-{00..02}.tar` and `{a,b}.tar` as a shell expands them."""
    try:
        patterns = list(islice(braceexpand(pattern, escape=False), _MOST_SHARDS + 1))
    except ValueError:  # the braces are not balanced, so they are part of a name
        return [pattern]
    if len(patterns) > _MOST_SHARDS:
        raise UserError(f"{pattern} names over {_MOST_SHARDS:,} files. Use * in place of the braces.")
    return patterns


def _require_all(patterns: list[str], exists: Callable[[str], bool]) -> None:
    """Braces name each file, so one that is absent is a mistake."""
    for name in patterns if len(patterns) > 1 else ():
        if not glob.has_magic(name) and not exists(name):
            raise UserError(f"data.source names {name}, which does not exist. Correct the braces, or use *.")
