"""Telling images from their companions (masks, conditions, degraded copies), and pairing the two by name."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from hfgen.data import pixels
from hfgen.data.splits import are_fillers, words_of
from hfgen.data.storage.files import File
from hfgen.errors import HfgenError, UserError, listing

_ANNOTATIONS = frozenset(
    "ann anno annot annotation annotations canny cond condition conditioning conditions condlabel depth depths "
    "disparity gtcoarse gtfine inst instance instances label labelids labels manual masklabel masks matte mattes "
    "normals panoptic seg segmentation segmentations segmented segs semantic thumbnails thumbs trimap trimaps".split()
)
_ALSO_CLASSES = frozenset("alpha control edge edges mask normal pose sketch sketches".split())
"""Annotations whose names are ordinary class names too."""
_CONDITIONS = frozenset("cond condition conditioning conditions control".split())
_INPUTS = frozenset("degraded input inputs lq lr source".split())
_TARGETS = frozenset("groundtruth gt output outputs target targets truth".split())
_IMAGES = frozenset(
    "edited frames hq hr image images img imgs leftimg orig original photo photos pictures raw rgb sat training".split()
)
_DEGRADED = frozenset("blur blurred blurry haze hazy low noisy rain rainy".split())
_RESTORED = frozenset("clean clear high sharp".split())
"""These two sets count only as a whole name, since `low_risk` and `high_risk` are classes."""
_VOCABULARY = _ANNOTATIONS | _ALSO_CLASSES | _INPUTS | _TARGETS | _IMAGES | _DEGRADED | _RESTORED
_MARKING = re.compile("|".join(_VOCABULARY - _IMAGES - _RESTORED))
_MASK_COLOURS = 32


class Role(IntEnum):
    """Of several images that belong together, the one with the highest role is the sample."""

    ANNOTATION = 0
    INPUT = 1
    TARGET = 2
    IMAGE = 3


def role_of(name: str) -> Role:
    words = set(_words(name))
    if words & (_ANNOTATIONS | _ALSO_CLASSES):
        return Role.ANNOTATION
    if words & _INPUTS or (words & _DEGRADED and _says_only(name, _DEGRADED)):
        return Role.INPUT
    return Role.TARGET if words & _TARGETS else Role.IMAGE


def is_condition(name: str) -> bool:
    """Whether a companion's name says that the image is made from it. Masks and depth may be there for other uses."""
    return role_of(name) == Role.INPUT or bool(set(_words(name)) & _CONDITIONS)


def main_of(names: Sequence[str], condition: str | None = None) -> list[str]:
    """Those of several image columns, arrays or members that have the highest role, apart from the `condition`."""
    names = [name for name in names if condition not in (name, name.partition(".")[0])] or names
    highest = max(map(role_of, names), default=None)
    return [name for name in names if role_of(name) == highest]


@dataclass
class Pairs:
    """Files are given by their index."""

    companions: dict[int, dict[str, int]] = field(default_factory=dict)
    """Those of each image that has some, by name."""
    set_aside: dict[int, str] = field(default_factory=dict)
    """Every companion, paired or not, with the name of its folder or suffix."""
    doubt: UserError | None = None
    """What to raise, unless a table says which files are the images."""


def find_pairs(
    files: Sequence[File],
    paths: Sequence[str],
    members: list[int],
    chosen: str | None,
    classes: Collection[str],
    condition: str | None = None,
) -> Pairs:
    """Among the `members` of one split. The folder `chosen` holds the images, and those in `classes` are classes.

    The folder `condition` holds companions, whatever its name.
    """
    finder = _Finder(files, paths, chosen, classes, condition)
    finder.search("", members)
    return finder.pairs


@dataclass
class _Finder:
    files: Sequence[File]
    paths: Sequence[str]
    chosen: str | None
    classes: Collection[str]
    condition: str | None = None
    pairs: Pairs = field(default_factory=Pairs)

    def search(self, folder: str, members: list[int]) -> None:
        """Among the files below `folder`. Those directly in it count as a subfolder without a name."""
        groups = defaultdict(list)
        for index in members:
            name, slash, _ = self.paths[index][len(folder) :].partition("/")
            groups[name if slash else ""].append(index)
        while found := self._companion_folders(groups):
            for name, images in found.items():
                self._pair(name or "other", groups.pop(name), images)
        for name, group in groups.items():
            if name:
                self.search(f"{folder}{name}/", group)
            else:
                self._search_names(group)

    def _companion_folders(self, groups: dict[str, list[int]]) -> dict[str, list[int]]:
        """Those of some sibling folders that hold companions, each with the images that they may belong to."""
        if len(groups) < 2:
            return {}
        if self.chosen in groups:
            return {name: groups[self.chosen] for name in groups if name != self.chosen}
        if self.condition and self.condition in groups:
            return {self.condition: [index for name in groups if name != self.condition for index in groups[name]]}
        roles = {name: Role.IMAGE if name in self.classes else role_of(name) for name in groups}
        for name, group in groups.items():
            if roles[name] == Role.TARGET:  # a GroundTruth folder of a_segmentation.png holds annotations
                roles[name] = min(Role.TARGET, role_of(self._stem(group[0])))
            elif roles[name] == Role.IMAGE and name not in self.classes:  # blur_gamma beside blur
                roles[name] = roles.get(name.partition("_")[0], Role.IMAGE)
        highest = max(roles.values())
        main = [name for name in groups if roles[name] == highest]
        named = [name for name in main if _means_only_images(name)]
        if len(named) == 1:  # whatever has the names of the files in images/ belongs to them
            own = groups[named[0]]
            main = [
                name for name in main if name in ("", *named, *self.classes) or not self._mostly_pair(groups[name], own)
            ]
        if len(main) == len(groups):
            return self._among_equals(groups)
        lower = [name for name in groups if name not in main]
        inputs = [name for name in lower if roles[name] == Role.INPUT]
        if len(main) == len(inputs) == 1 and self._are_masks(groups[main[0]], groups[inputs[0]]):
            lower, main = [name for name in groups if name not in inputs], inputs
        images = [index for name in main for index in groups[name]]
        are_named = all(_names_images(name) for name in main)
        found = {}
        for name in lower:
            is_certain = bool(set(_words(name)) & (_ANNOTATIONS | (_TARGETS if are_named else {"gt", "groundtruth"})))
            needs_no_partners = is_certain and are_named and any(main)
            # Labels may serve several folders of images. Masks beside hats and shoes are a class.
            partners = groups[main[0]] if is_certain and "masks" not in _words(name) else []
            if not (needs_no_partners or any(self._mostly_pair(groups[name], some) for some in (images, partners))):
                continue
            if is_certain or are_named or self._are_masks(groups[name], images):
                found[name] = images
        return found

    def _among_equals(self, groups: dict[str, list[int]]) -> dict[str, list[int]]:
        """Where the folders' names tell nothing, they are classes unless the same files' names are in all."""
        if len(groups) > 3 or "" in groups or set(groups) & set(self.classes):
            return {}
        stems = [{self._stem(index) for index in group} for group in groups.values()]
        shared = set.intersection(*stems)
        if len(shared) < 0.9 * max(map(len, groups.values())):
            return {}
        for name, images in groups.items():
            if all(self._are_masks(group, images) for other, group in groups.items() if other != name):
                return {other: images for other in groups if other != name}
        if len(shared) >= 10 and not _count_up(shared):
            self.pairs.doubt = UserError(
                f"The folders {listing(groups)} hold files of the same names, so they may be pairs and not classes. "
                "Name the folder to train on in data.column, or name them all in data.classes."
            )
        return {}

    def _search_names(self, members: list[int]) -> None:
        """Among the files of one folder: `a_mask.png` beside `a.jpg`, and `a.png` beside `a.jpg`."""
        stems = {index: self._stem(index) for index in members}
        by_word, roles = defaultdict(list), {}
        for index, stem in stems.items():
            if _MARKING.search(stem.lower()):
                marks = [word for word in _words(stem) if role_of(word) < Role.IMAGE]
                if marks:
                    word = min(marks, key=role_of)
                    by_word[word].append(index)
                    roles[index] = role_of(word)
        for word in sorted(by_word, key=role_of, reverse=True):
            images = [index for index in members if roles.get(index, Role.IMAGE) > role_of(word)]
            images = [index for index in images if index not in self.pairs.set_aside]
            if self._mostly_pair(by_word[word], images):
                self._pair(word, by_word[word], images)
        if 2 * len(set(stems.values())) <= 1.1 * len(members):
            jpegs = [index for index in members if self.paths[index].lower().endswith((".jpg", ".jpeg"))]
            others = sorted(set(members) - set(jpegs) - self.pairs.set_aside.keys())
            if others and self._mostly_pair(others, jpegs):
                self._pair(self.paths[others[0]].rpartition(".")[2].lower(), others, jpegs)

    def _pair(self, name: str, companions: list[int], images: list[int]) -> None:
        self.pairs.set_aside |= dict.fromkeys(companions, name)
        by_image = defaultdict(list)
        for companion, image in self._partners(companions, images):
            by_image[image].append(companion)
        for image, own in by_image.items():
            names = [name]
            if len(own) > 1:  # such as a_color and a_labelIds, which are told apart by their ends
                paths = [self.paths[index] for index in own]
                start = re.sub(r"[^\W_]*$", "", os.path.commonprefix(paths))  # noqa: RUF071
                names = [f"{name}/{path.removeprefix(start)}" for path in paths]
            self.pairs.companions.setdefault(image, {}).update(zip(names, own, strict=True))

    def _mostly_pair(self, companions: list[int], images: list[int]) -> bool:
        some = companions[:: 1 + len(companions) // 200]
        return 2 * sum(1 for _ in self._partners(some, images)) > len(some)

    def _partners(self, companions: list[int], images: list[int]) -> Iterator[tuple[int, int]]:
        """Each companion that has one image with its name, or with its name but for the last few words."""
        by_key = defaultdict(list)
        for index in images:
            key, folders = _key(self._stem(index)), self.paths[index].split("/")[:-1]
            for folder in {None, *folders}:
                by_key[key, folder].append(index)
        for index in companions:
            key, folders = _key(self._stem(index)), self.paths[index].split("/")[:-1]
            keys = [key[:end] for end in range(len(key), max(0, len(key) - 3), -1)] or [key]
            candidates = (by_key.get((key, folder), ()) for key in keys for folder in (None, *reversed(folders)))
            partner = next((found[0] for found in candidates if len(found) == 1), None)
            if partner is not None:
                yield index, partner

    def _are_masks(self, companions: list[int], images: list[int]) -> bool:
        """Whether a few of the first have only a few colours, and a few of the second have many."""
        few, many = ([self._colours(i) for i in group[:: 1 + len(group) // 4]] for group in (companions, images))
        return 1 < max(few) <= _MASK_COLOURS < min(many)

    def _colours(self, index: int) -> int:
        try:
            colours = pixels.open_image(self.files[index].read()).convert("RGB").getcolors(_MASK_COLOURS)
        except HfgenError:
            raise
        except Exception:  # it is named as broken if training reaches it
            colours = None
        return len(colours) if colours else _MASK_COLOURS + 1

    def _stem(self, index: int) -> str:
        name = self.paths[index].rpartition("/")[2]
        return name.rpartition(".")[0] or name


def _words(name: str) -> list[str]:
    return words_of(_joined(name))


def _joined(name: str) -> str:
    """With the names that public datasets write in camel case or as two words made one word."""
    name = re.sub(r"(?i)leftimg(8|16)bit", "leftimg", name)
    return re.sub(r"(?i)gt(fine|coarse)|labelids|ground[-_ ]?truth", lambda m: re.sub(r"[-_ ]", "", m[0].lower()), name)


def _key(stem: str) -> tuple[str, ...]:
    """What an image's name and its companion's have in common: their numbers, and the words that name no role."""
    tokens = re.findall(r"[^\W\d_]+|\d+", _joined(stem).lower())
    return tuple(token.lstrip("0") for token in tokens if token not in _VOCABULARY)


def _says_only(name: str, vocabulary: frozenset[str]) -> bool:
    return are_fillers(word for word in _words(name) if word not in vocabulary and word not in ("res", "light"))


def _means_only_images(name: str) -> bool:
    """Unlike `raw`, `clear` or `photos`, such a name is never that of a class."""
    words = frozenset(("image", "images", "img", "imgs", "leftimg", "rgb"))
    return bool(words & set(_words(name))) and _says_only(name, words)


def _names_images(name: str) -> bool:
    """Whether a folder's name says that it holds the images, and so names no class."""
    words = set(_words(name))
    is_plain = _says_only(name, _IMAGES | _RESTORED) and (not name or any(len(word) > 1 for word in words))
    return is_plain or bool(words & (_TARGETS | _INPUTS | {"hr", "hq"}))


def _count_up(stems: set[str]) -> bool:
    """Whether these names are a counter, as many class folders have: img_1, img_2 and so on."""
    numbers = [int(digits[-1][-18:]) for stem in stems if (digits := re.findall(r"\d+", stem))]
    patterns = {re.sub(r"\d+", "", stem) for stem in stems}
    return len(numbers) == len(stems) and len(patterns) == 1 and max(numbers) <= 4 * len(stems)
