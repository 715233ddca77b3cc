"""Whether the folders of image files are classes, or only a way to store them."""

import posixpath
import re
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from hfgen.data import splits
from hfgen.data.records import Source
from hfgen.errors import UserError, counted, listing

_NUMBERED_PART = re.compile(
    r"(?i)(.*[-_ ])?(archive|batch|chunk|clip|data|disk|fold|folder|images?|imgs?|part|shard|subset|video|vol)[-_ ]?\d+"
)
_DATE_OR_CAMERA = re.compile(r"(19|20)\d\d[-_.]\d\d([-_.]\d\d)?|\d{3}(APPLE|CANON|GOPRO|MEDIA|MSDCF|NIKON|_FUJI|_PANA)")
_MOST_SINGLES = 32
"""More folders than this with one image each are not classes."""


class Folders(NamedTuple):
    names: dict[int, str]
    """The class of each image that lies in a class folder."""
    reason: str | None = None
    """Why there are no classes, although there are folders."""

    @property
    def has_classes(self) -> bool:
        return bool(self.names)


def class_folders(paths: dict[int, str], insist: bool = False) -> Folders:
    """The classes are the first folders in which the paths differ, apart from those that only divide the files up.

    With `insist`, even those are classes if there are no others.
    """
    fallback = Folders({})
    while True:
        groups = _by_first_folder(paths)
        loose = groups.pop("", {})
        if not groups:
            return fallback
        if 10 * len(loose) > max(len(paths), 10) or (loose and len(groups) == 1 and not _has_folders(groups)):
            reason = f"The folders are not classes, since {next(iter(loose.values()))} lies beside them."
            return fallback if fallback.has_classes else Folders({}, reason)
        if len(groups) > 1:
            names = {image: name for name, group in groups.items() for image in group}
            if not _only_divide(groups):
                return Folders(names)
            reason = f"The folders {listing(groups, 2)} are not classes. data.conditional=true makes them so."
            fallback = fallback if fallback.has_classes else Folders(names) if insist else Folders({}, reason)
        paths = {image: path for group in groups.values() for image, path in group.items()}


def without_copies(paths: dict[int, str], source: Source) -> dict[int, str]:
    """Without a subfolder that repeats the files around it, as unpacking an archive twice leaves one."""
    inner, groups = paths, _by_first_folder(paths)
    while len(groups) == 1 and "" not in groups:
        inner = next(iter(groups.values()))
        groups = _by_first_folder(inner)
    everything, classes = set(inner.values()), groups.keys() - {""}
    for name in sorted(classes):
        own, others = groups[name], len(inner) - len(groups[name])
        repeated = sum(path in everything for path in own.values())
        if repeated >= 0.9 * max(len(own), others):
            source.left_out.append(f"{counted(len(own), 'image')} in {name}, which repeats the files around it")
            return {image: path for image, path in paths.items() if image not in own}
        if len(classes) > 2 and classes - {name} <= _by_first_folder(own).keys() and not _all_nest(groups):
            raise UserError(
                f"The classes {listing(sorted(classes - {name}), 3)} lie at two depths: beside {name} and in it. "
                "Give one set of them as data.source, which may be a glob."
            )
    return paths


def _by_first_folder(paths: dict[int, str]) -> dict[str, dict[int, str]]:
    """The paths from there on. Files without a folder are under the empty name."""
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for image, path in paths.items():
        name, slash, rest = path.partition("/")
        groups[name if slash else ""][image] = rest if slash else path
    return dict(groups)


def _has_folders(groups: dict[str, dict[int, str]]) -> bool:
    return any(len(_by_first_folder(group)) > 1 for group in groups.values())


def _all_nest(groups: dict[str, dict[int, str]]) -> bool:
    """Whether every folder has only subfolders, as in 0/0, 0/1, 1/0, 1/1."""
    return all("/" in path for group in groups.values() for path in group.values())


def _only_divide(groups: dict[str, dict[int, str]]) -> bool:
    names = sorted(groups)
    if all(_NUMBERED_PART.fullmatch(name) or _DATE_OR_CAMERA.fullmatch(name) or _says_nothing(name) for name in names):
        return True
    if all(len(group) == 1 for group in groups.values()):
        files = {posixpath.splitext(path)[0] for group in groups.values() for path in group.values()}
        are_own_names = {posixpath.basename(file) for file in files} == set(names) and len(names) >= 10
        if len(names) > _MOST_SINGLES or are_own_names or (len(files) == 1 and files.pop().isalpha()):  # 1/image.png
            return True
    if not all(re.fullmatch(r"[0-9a-f]+", name) and len(name) == len(names[0]) for name in names):
        return False
    stems = [[posixpath.splitext(posixpath.basename(path))[0] for path in groups[name].values()] for name in names]
    hashes = zip(names, stems, strict=True)
    if all(re.fullmatch(rf"{name}[0-9a-f]{{12,}}", stem) for name, own in hashes for stem in own):
        return True
    return len(names[0]) >= 3 and all(map(str.isdecimal, names)) and _are_shards(list(map(int, names)), stems)


def _says_nothing(name: str) -> bool:
    words = splits.words_of(name)
    return any(len(word) > 1 for word in words) and splits.are_fillers(words) and not {"public", "private"} & set(words)


def _are_shards(numbers: list[int], stems: list[list[str]]) -> bool:
    """Whether folders such as 000, 001 or 01000, 02000 hold one run of numbered files after another."""
    if numbers[0] != 0 and any(number % 100 for number in numbers):
        return False
    counters = [[re.findall(r"\d+", stem) for stem in own] for own in stems]
    if any(len(found) != 1 for own in counters for found in own):
        return False
    runs = [[int(found[0][-18:]) for found in own] for own in counters]
    return all(max(before) < min(after) for before, after in pairwise(runs))
