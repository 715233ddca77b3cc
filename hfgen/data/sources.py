"""From `data.source` to a `Source`: find the files, tell their format, and pick the split."""

import fnmatch
import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from hfgen import hub
from hfgen.config.settings import DataSettings
from hfgen.data import splits
from hfgen.data.detection import detect
from hfgen.data.formats import images, tables, tars
from hfgen.data.labels import numbered
from hfgen.data.records import Source
from hfgen.data.storage.archives import forget_archives
from hfgen.data.storage.files import File, suffix_of
from hfgen.data.storage.local import LocalFile, list_folder, list_matches
from hfgen.data.storage.remote import HubFile, Repository
from hfgen.errors import UserError, did_you_mean, listing
from hfgen.registry import IMAGE_SOURCES

_BUILTIN = Path(__file__).with_name("builtin")


class Listing(NamedTuple):
    files: list[File]
    """What the source names."""
    companions: list[File]
    """Those, and the files beside them that may hold their labels."""
    whole: bool
    """Whether `files` is all of a folder or a repository."""

    @property
    def repository(self) -> Repository | None:
        return self.files[0].repository if isinstance(self.files[0], HubFile) else None


def canonical(source: str) -> str:
    """The same text for the same data, from whichever folder it is named."""
    path = Path(source).expanduser()
    is_local = path.exists() or (glob.has_magic(source) and "://" not in source)
    return str(path.resolve()) if is_local else source


def credit(source: str) -> str | None:
    """Who made a built-in source."""
    return {"builtin:fashion": "Fashion-MNIST, by Zalando Research, under the MIT licence"}.get(source)


def list_source(settings: DataSettings, leave_out: Sequence[str] = ()) -> Listing:
    source = settings.source
    if source is None:
        raise UserError("Set data.source to a folder, a file, a Hub dataset id or builtin:fashion.")
    path = Path(source).expanduser()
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
    elif url := re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?", source):
        found = _list_hub(url[1], settings.revision or (url[2] and unquote(url[2])), url[3], settings)
    elif glob.has_magic(source):
        files = list_matches(str(path))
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
    files, companions = found.files, found.companions
    is_sharded = any(tables.accepts(file) or tars.accepts(file) for file in files)
    names: dict[str, list[str]] = {}
    forget_archives()
    if found.whole and splits.are_left_to_datasets(files, is_sharded):
        by_split, names = splits.by_datasets(files, settings)
        split = splits.choose(by_split, settings.split if len(by_split) > 1 else None)
        detected = detect(by_split[split], f"data.source={settings.source}")
        companions = companions + detected.unpacked
        inner = splits.by_layout(detected.files, companions, detected.format is not images) if detected.unpacked else {}
        if len(by_split) == 1 and len(inner) > 1:  # the splits lie inside an archive
            by_split = inner
        else:
            by_split[split] = detected.files
    elif settings.name:
        raise UserError(f"data.name={settings.name}: {settings.source} has no named configurations. Leave it out.")
    else:
        detected = detect(files, f"data.source={settings.source}")
        companions = companions + detected.unpacked
        by_split = splits.by_layout(detected.files, companions, detected.format is not images, settings.split)
    in_one_file = [suffix_of(file.name) for file in detected.files] == ["npz"]  # its arrays' names are its splits
    split = splits.choose(by_split, None if in_one_file else settings.split)

    source: Source = detected.format.read(by_split[split], companions, settings)
    source.broken += detected.broken
    source.notes += detected.notes
    if len(by_split) > 1:
        source.split = split
        source.notes.append(f"Using the split {split}, of {listing(by_split)}.")
    if source.classes and source.classes == numbered(len(source.classes)) and len(names) == 1:
        source.classes = next(iter(names.values()))
    return source


def _local(files: list[File]) -> list[LocalFile]:
    return [file for file in files if isinstance(file, LocalFile)]


def _looks_local(path: Path) -> bool:
    """Whether a missing `a/b` is more likely a mistyped path than a Hub id."""
    return suffix_of(path.name) in "zip npz npy parquet tar gz arrow png jpg mat h5 hdf5 pt bvh".split()


def _list_hub(repo_id: str, revision: str | None, inside: str | None, settings: DataSettings) -> Listing:
    everything = Repository.pin(repo_id, revision, settings.retry_minutes).files()
    if not (inside := (inside or "").strip("/")):
        return Listing(everything, everything, whole=True)
    patterns = (inside, f"{inside}/*", inside.replace("**/", ""))
    files = [file for file in everything if any(fnmatch.fnmatchcase(file.name, pattern) for pattern in patterns)]
    return Listing(files, everything, whole=False)
