"""From `data.source` to a `Source`: find the files, tell their format, and pick the split."""

import fnmatch
import glob
import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from urllib.parse import unquote

from hfgen import hub
from hfgen.config.settings import DataSettings
from hfgen.data import splits
from hfgen.data.formats import arrays, pictures, tables, tars
from hfgen.data.labels import numbered, stated_classes
from hfgen.data.records import Source
from hfgen.data.storage.files import File, suffix_of
from hfgen.data.storage.local import LocalFile, list_folder, list_matches
from hfgen.data.storage.remote import HubFile, Repository
from hfgen.data.storage.zips import list_zip
from hfgen.errors import UserError, did_you_mean, listing

_BUILTIN = Path(__file__).with_name("builtin")
_FORMATS = "pictures, zip, parquet, Arrow, tar, idx, .npy or .npz files"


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
            raise UserError(f"There is no {source}. The built-in data is {listing(known)}.")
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
    is_saved = any(file.name.endswith("state.json") for file in files)
    names: dict[str, list[str]] = {}
    if found.whole and not is_saved and ((found.repository and is_sharded) or splits.has_card_configs(files)):
        by_split, names = splits.by_datasets(files, settings)
        split = splits.choose(by_split, settings.split)
        kind, files, members = _detect(by_split[split], settings)
    elif settings.name:
        raise UserError(f"data.name={settings.name}: {settings.source} has no named configurations. Leave it out.")
    else:
        kind, files, members = _detect(files, settings)
        by_split = splits.by_layout(files, companions, names_count=kind is not pictures)
        in_archive = len(files) == 1 and suffix_of(files[0].name) == "npz"  # its arrays' names are its splits
        split = splits.choose(by_split, None if in_archive else settings.split)
        files = by_split[split]

    source: Source = kind.read(files, companions + members, settings)
    if len(by_split) > 1:
        source.notes.append(f"Using the split {split}, of {listing(by_split)}.")
    if source.classes and source.classes == numbered(len(source.classes)) and len(names) == 1:
        source.classes = next(iter(names.values()))
    source.classes = stated_classes(settings) or source.classes
    return source


def _detect(files: list[File], settings: DataSettings) -> tuple[ModuleType, list[File], list[File]]:
    """The format that most of the data is in, its files, and whatever came out of zip archives."""
    loose = [file for file in files if pictures.accepts(file)]
    zips = [file for file in files if suffix_of(file.name) == "zip"]
    packed = [(kind, [file for file in files if kind.accepts(file)]) for kind in (tables, tars, arrays)]
    kind, shards = max([*packed, (None, zips)], key=lambda entry: _bytes(entry[1]))
    # A few pictures beside shards illustrate them; an archive among many pictures is a leftover.
    if loose and (not shards or len(loose) > 100 or 4 * _bytes(loose) > _bytes(shards)):
        return pictures, loose, []
    if kind is None:
        prefixes = [f"{file.name[:-4]}/" if len(zips) > 1 else "" for file in zips]
        members = [member for file, prefix in zip(zips, prefixes, strict=True) for member in list_zip(file, prefix)]
        kind, shards, _ = _detect([file for file in members if suffix_of(file.name) != "zip"], settings)
        return kind, sorted(shards, key=lambda file: file.name), members
    if not shards:
        found = f" It holds {listing((file.name for file in files), 3)}." if files else ""
        raise UserError(f"data.source={settings.source} holds no {_FORMATS}.{found}")
    return kind, shards, []


def _bytes(files: list[File]) -> int:
    return sum(1 + file.size for file in files if not isinstance(file, LocalFile) or file.path.exists())


def _local(files: list[File]) -> list[LocalFile]:
    return [file for file in files if isinstance(file, LocalFile)]


def _looks_local(path: Path) -> bool:
    """Whether a missing `a/b` is more likely a mistyped path than a Hub id."""
    return path.suffix.lower() in (".zip", ".npz", ".npy", ".parquet", ".tar", ".gz", ".arrow", ".png", ".jpg")


def _list_hub(repo_id: str, revision: str | None, inside: str | None, settings: DataSettings) -> Listing:
    everything = Repository.pin(repo_id, revision, settings.retry_minutes).files()
    if not (inside := (inside or "").strip("/")):
        return Listing(everything, everything, whole=True)
    patterns = (inside, f"{inside}/*", inside.replace("**/", ""))
    files = [file for file in everything if any(fnmatch.fnmatchcase(file.name, pattern) for pattern in patterns)]
    return Listing(files, everything, whole=False)
