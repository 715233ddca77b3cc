"""Image files in a folder, an archive or a Hub repository: which of them are the dataset, and what each is."""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from hfgen.config.settings import DataSettings
from hfgen.data import pixels, splits
from hfgen.data.companions import Pairs, find_pairs
from hfgen.data.formats import tiff
from hfgen.data.formats.folders import class_folders, without_copies
from hfgen.data.formats.label_tables import Index, Table, read_tables
from hfgen.data.formats.listings import Listings, splits_of
from hfgen.data.labels import FOLDERS, LABEL_COLUMNS, as_label, plain, set_classes
from hfgen.data.records import Caption, Label, LazyRecords, Record, Source
from hfgen.data.storage.files import File, suffix_of
from hfgen.errors import UserError, counted, did_you_mean, listing
from hfgen.runtime.threads import thread_map

_MANY = 10
_NOT_IMAGES = frozenset(
    "7z aae arrow avi bin caption cfg ckpt cls csv db doc docx gz htm html ini ipynb json jsonl lnk lock log mat md "
    "mkv mov mp3 mp4 npy npz parquet pdf pkl pt pth py rar safetensors sh svg tar tgz toml tsv txt url wav xls xlsx "
    "xml xmp yaml yml zip".split()
    + "arw cr2 dcm dng nef orf pef rw2".split()  # camera raw and DICOM files may start as a TIFF does
)


@dataclass(frozen=True)
class ImageFiles:
    files: list[File]
    labels: list[Label]
    captions: dict[int, Caption]
    companions: dict[int, dict[str, File]]
    numbers: dict[int, dict[str, Any]]

    name = "the image files"
    size = 0

    @property
    def rows(self) -> int:
        return len(self.files)

    def read(self) -> Sequence[Record]:
        return LazyRecords(self.rows, self._record)

    def _record(self, row: int) -> Record:
        file = self.files[row]
        return Record(
            file.name, file, self.labels[row], self.captions.get(row), self.companions.get(row), self.numbers.get(row)
        )


def accepts(file: File) -> bool:
    """By its extension or, where that says nothing, by its content."""
    suffix = suffix_of(file.name)
    if suffix in pixels.SUFFIXES or suffix in _NOT_IMAGES or file.remote:
        return suffix in pixels.SUFFIXES
    try:
        return pixels.has_signature(file.read_range(0, 32))
    except OSError:
        return False


def read(files: list[File], nearby: list[File], settings: DataSettings) -> Source:
    source, classes = Source([]), [unicodedata.normalize("NFC", name) for name in settings.classes or ()]
    own = {file.name for file in files}
    others = [file for file in nearby if file.name not in own]
    places = _places(files, settings.split, classes)
    pairs = _pairs_by_split(files, places, settings, classes)
    index = Index(files, places, (image for found in pairs.values() for image in found.set_aside))
    found = read_tables(others, index, settings)
    tables = [table for table in found if table.is_used]
    _check_column(settings.column, places, found)
    in_split = splits_of(tables, places)
    split = splits.choose_inside(source, in_split, settings.split)
    chosen = [image for image, own in enumerate(in_split) if split in (own, None)]
    paired = _joined(pairs[name] for name in {places[image].split for image in chosen})

    paths = {image: places[image].path for image in chosen if image not in paired.set_aside}
    listings = Listings.of(tables, chosen, index, settings)
    if listings.tables and listings.define_the_dataset(class_folders(paths).has_classes):
        paths = {image: places[image].path for image in listings.select(chosen, paired, source)}
        listings.note_missing(nearby, source)
    elif paired.doubt:
        raise paired.doubt
    else:
        paths = without_copies(paths, source)
    if not paths:
        raise UserError(f"{settings.source} has no images left to train on. Set data.column or data.labels.")

    labels = {}
    if settings.conditional is not False and all(table.entries for table in tables):
        labels = _labels(paths, listings, source, settings) or _sidecar_labels(list(paths), files, others, source)
        for table in [table for table in found if not (table.is_used or labels)][:1]:
            source.notes.append(f"data.label_column can name a column of {table.name}: {listing(table.columns)}.")
    images = [image for image in paths if image in labels or source.label_origin != FOLDERS]
    companions = paired.companions | listings.companions(paths)
    captions = listings.captions(paths, source)
    if not captions and settings.caption_column in (None, "txt", "caption", "text"):
        captions = _sidecar_captions(images, files, others, source)
    numbers = listings.numbers(paths, source)
    _note_companions(source, images, companions, paired)

    pages = tiff.pages([files[image] for image in images], settings.channels)
    rows = [(page, image) for row, image in enumerate(images) for page in pages.get(row) or (files[image],)]
    block = ImageFiles(
        [page for page, _ in rows],
        [labels.get(image) for _, image in rows],
        {row: captions[image] for row, (_, image) in enumerate(rows) if image in captions},
        {
            row: {name: _page_like(page, files[other]) for name, other in companions[image].items()}
            for row, (page, image) in enumerate(rows)
            if image in companions
        },
        {row: numbers[image] for row, (_, image) in enumerate(rows) if image in numbers},
    )
    source.blocks, source.row_labels = [block], [block.labels]
    return source


def _places(files: list[File], wanted: str | None, classes: list[str]) -> list[splits.Place]:
    """By the folders and, only if every one of many names is like `train_001.png`, by the names."""
    places = splits.places([unicodedata.normalize("NFC", file.name) for file in files], wanted, classes)
    named = []
    for file in files if len(files) >= _MANY else ():
        name = splits.parse(re.sub(r"\d+", "0", posixpath.splitext(posixpath.basename(file.name))[0]))
        if name.split is None:
            return places
        named.append(name)
    by_name = {name.split for name in named}
    if len(by_name) > 1 and len({name.rest for name in named}) <= 2 and len({place.split for place in places}) == 1:
        return [splits.Place(name.split or "", place.path) for name, place in zip(named, places, strict=True)]
    return places


def _check_column(column: str | None, places: list[splits.Place], tables: list[Table]) -> None:
    """`data.column` must name a folder or a table's column. `datasets` calls the images of a folder `image`."""
    if column is None or column == "image":
        return
    folders = {name for parent in {posixpath.dirname(place.path) for place in places} for name in parent.split("/")}
    columns = [name for table in tables for entry in table.entries[:1] for name in entry.cells]
    if column not in folders and plain(column) not in map(plain, columns):
        hint = did_you_mean(column, [*folders, *columns])
        raise UserError(f"data.column={column} is neither a folder nor a column of a table.{hint}")


def _pairs_by_split(
    files: list[File], places: list[splits.Place], settings: DataSettings, classes: list[str]
) -> dict[str, Pairs]:
    members = defaultdict(list)
    for image, place in enumerate(places):
        members[place.split].append(image)
    paths = [place.path for place in places]
    folder, condition = settings.column, settings.conditioning_column
    return {split: find_pairs(files, paths, images, folder, classes, condition) for split, images in members.items()}


def _joined(several: Iterable[Pairs]) -> Pairs:
    joined = Pairs()
    for pairs in several:
        joined.companions |= pairs.companions
        joined.set_aside |= pairs.set_aside
        joined.doubt = joined.doubt or pairs.doubt
    return joined


def _labels(paths: dict[int, str], listings: Listings, source: Source, settings: DataSettings) -> dict[int, Label]:
    """From a table or else from the folders. Images that lie beside class folders get no entry."""
    folders = class_folders(paths, insist=bool(settings.conditional or settings.classes))
    if labels := listings.labels(paths, folders.names if folders.has_classes else {}, source):
        set_classes(source, labels.values())
        return labels
    if not folders.has_classes:
        source.notes += [folders.reason] if folders.reason else []
        return {}
    if settings.label_column and plain(settings.label_column) not in LABEL_COLUMNS and not listings.tables:
        raise UserError(f"data.label_column={settings.label_column}: no table lists the images. Set data.labels.")
    names = set(folders.names.values())
    source.classes = sorted(names, key=lambda name: (int(name) if name.removeprefix("-").isdecimal() else inf, name))
    source.labels, source.label_origin = set(names), FOLDERS
    if strays := [path for image, path in paths.items() if image not in folders.names]:
        source.left_out.append(f"{counted(len(strays), 'image')} outside the class folders, such as {strays[0]}")
    return dict(folders.names)


def _sidecars(images: list[int], files: list[File], nearby: list[File], suffixes: tuple[str, ...]) -> dict[int, File]:
    """The files with an image's name and one of these extensions, if most images have one."""
    by_stem = {file.name.rpartition(".")[0]: file for file in nearby if file.name.endswith(suffixes)}
    stems = ((image, files[image].name.rpartition(".")[0]) for image in images if by_stem)
    found = {image: by_stem[stem] for image, stem in stems if stem in by_stem}
    return found if 2 * len(found) >= len(images) else {}


def _sidecar_labels(images: list[int], files: list[File], nearby: list[File], source: Source) -> dict[int, Label]:
    sidecars = _sidecars(images, files, nearby, (".cls",))
    labels = dict(zip(sidecars, thread_map(lambda file: as_label(file.read()), list(sidecars.values())), strict=True))
    if labels:
        source.label_origin = "the .cls files"
        set_classes(source, labels.values())
    return labels


def _sidecar_captions(images: list[int], files: list[File], nearby: list[File], source: Source) -> dict[int, Caption]:
    sidecars = _sidecars(images, files, nearby, (".txt", ".caption"))
    source.caption_origin = "the text files beside the images" if sidecars else None
    return dict(sidecars)


def _note_companions(source: Source, images: list[int], companions: dict[int, dict[str, int]], pairs: Pairs) -> None:
    source.companions = sorted({name for image in images for name in companions.get(image, ())})
    names = dict(pairs.set_aside)
    names |= {other: name.partition("/")[0] for image in images for name, other in companions.get(image, {}).items()}
    for image in images:
        names.pop(image, None)
    for name, count in sorted(Counter(names.values()).items()):
        source.left_out.append(f"{counted(count, 'companion image')} ({name})")


def _page_like(page: File, companion: File) -> File:
    """A stack's companion is a stack too."""
    if isinstance(page, tiff.Page) and suffix_of(companion.name) in tiff.SUFFIXES:
        return replace(page, name=f"{companion.name}, page {page.number}", stack=companion)
    return companion
