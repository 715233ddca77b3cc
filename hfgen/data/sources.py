"""From `data.source` to a `Source`: find the files, tell their format, and pick the split."""

import fnmatch
import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from urllib.parse import unquote

from hfgen import hub
from hfgen.config.settings import DataSettings
from hfgen.data import splits
from hfgen.data.formats import arrays, images, tables, tars
from hfgen.data.labels import numbered
from hfgen.data.records import Broken, Source
from hfgen.data.storage import archives
from hfgen.data.storage.archives import forget_archives
from hfgen.data.storage.files import File, LocalFile, list_folder, list_matches, suffix_of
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


@dataclass
class Detected:
    format: ModuleType
    files: list[File]
    unpacked: list[File] = field(default_factory=list)
    """Everything that came out of archives, label tables included."""
    broken: list[Broken] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def detect(files: list[File], source: str, depth: int = 0) -> Detected:
    """The format that most of the bytes are in. Archives inside archives are opened, but no deeper."""
    kinds: dict[ModuleType, list[File]] = {
        kind: [file for file in files if kind.accepts(file)] for kind in (images, tables, tars, arrays)
    }
    kinds[archives] = [file for file in files if suffix_of(file.name) == "zip" and depth < 2]
    kinds = {kind: chosen for kind, chosen in kinds.items() if chosen}
    if not kinds:
        found = f" It holds {listing((file.name for file in files), 3)}." if files else ""
        raise UserError(f"{source} holds no images, zip, parquet, Arrow, tar, idx, .npy or .npz files.{found}")
    kind = max(kinds, key=lambda kind: _bytes(kinds[kind]) if len(kinds) > 1 else 0)
    chosen = kinds.pop(kind)
    notes = [f"Not using {listing((file.name for file in other), 2)}, of another format." for other in kinds.values()]
    if not (kind is archives or (kind is tars and depth < 2 and tars.are_archives(chosen, nested=depth > 0))):
        return Detected(kind, chosen, notes=notes)
    unpacked, broken = _unpack(chosen)
    inner = detect(unpacked, source, depth + 1)
    return Detected(inner.format, inner.files, unpacked + inner.unpacked, broken + inner.broken, notes + inner.notes)


def _unpack(files: list[File]) -> tuple[list[File], list[Broken]]:
    if sum(file.size for file in files if archives.is_compressed_tar(file)) > archives.MAX_UNPACKED_BYTES:
        raise UserError(f"{files[0].name} is too large to unpack in memory. Unpack it, and give the folder.")
    contents: dict[str, list[File]] = {}
    broken = []
    for file in files:
        stem = archives.stem(file)
        try:
            contents[stem] = list(archives.members(file))
        except archives.Damaged as error:
            broken.append(Broken(file.name, str(error)))
    if not contents:
        raise UserError(f"Cannot use {broken[0].name}: {broken[0].reason}. Copy it again.")
    everything = [member for members in contents.values() for member in members]
    # An archive's name stands for a class or a split, unless the folders inside the archives do.
    tops = {member.name.rpartition("/")[0].partition("/")[0] for member in everything if images.accepts(member)}
    has_classes = len(tops) > 1 and "" not in tops
    if len(files) > 1 and (not has_classes or any(splits.is_split_name(stem.rpartition("/")[2]) for stem in contents)):
        everything = [replace(m, name=f"{stem}/{m.name}") for stem, members in contents.items() for m in members]
    lost = len(everything) // len(contents)
    return sorted(everything, key=lambda file: file.name), [entry._replace(samples=lost) for entry in broken]


def _bytes(files: list[File]) -> int:
    """Estimated from up to 100 of them."""
    some = files[:: 1 + len(files) // 100]
    return sum(file.stamp()[1] if isinstance(file, LocalFile) else file.size for file in some) * len(files) // len(some)
