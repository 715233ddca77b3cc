"""Which of a source's files hold the images, in which format, also inside the archives among them."""

import posixpath
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import ModuleType

from hfgen.config.settings import DataSettings
from hfgen.data import splits
from hfgen.data.formats import arrays, images, tables, tars
from hfgen.data.records import Broken
from hfgen.data.storage import archives
from hfgen.data.storage.files import LFS_POINTER, File, LocalFile, suffix_of
from hfgen.data.storage.remote import DownloadedFile, HubFile
from hfgen.errors import HfgenError, UserError, counted, listing

_FEW = 10
"""Fewer loose images than this may only illustrate data of another format."""
_ILLUSTRATIONS = re.compile(r"(?i)(^|/)(assets|docs?|examples?|figs?|figures|previews?|samples?)/")
_NOT_SAMPLES = frozenset(
    "bib caption cff cfg cls csv db htm html ini ipynb json jsonl lock log md names pdf py rst sh toml tsv txt url "
    "xls xlsx xml xmp yaml yml".split()
)
_WAYS_ON = {
    r"(^|/)(data_batch_\d+|test_batch|batches\.meta)(\.bin)?$|cifar-100-(python|binary)/": (
        "These are CIFAR's own pickles or binaries, which hfgen does not read. "
        "Use data.source=uoft-cs/cifar10 or uoft-cs/cifar100."
    ),
    r"\.(pkl|pickle|p)$": "Pickles are never loaded. Save the images with numpy.savez, or pass them to hfgen.train.",
    r"\.(mat|h5|hdf5|nc|pt|pth)$": (
        "If these are physical fields, use diffusionpde, or --kind fields. Pass images to hfgen.train as an array."
    ),
    r"\.(bvh|c3d|amc)$": "If this is motion, use belfusion, or --kind motion.",
    r"\.(7z|rar|zst|z01|zip\.001)$": "Unpack it, and give the folder.",
    r"\.(mdb|tfrecords?(-\d+-of-\d+)?|rec)$": "Open it with its own library, and pass that dataset to hfgen.train.",
    r"\.(dcm|nii(\.gz)?|fits|exr|arw|cr2|dng|nef|svg|avi|mkv|mov|mp4)$": "Convert them to PNG or TIFF files.",
    r"\.(csv|tsv|jsonl?)$": "A table is read only beside its images. Reshape rows of pixels, and save them as .npy.",
}


class NoImagesError(UserError):
    pass


@dataclass
class Detected:
    format: ModuleType
    files: list[File]
    unpacked: list[File] = field(default_factory=list)
    """Everything that came out of archives, label tables included."""
    broken: list[Broken] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


def detect(files: list[File], where: str, settings: DataSettings, depth: int = 0) -> Detected:
    """Loose images win, unless they are few. Else the largest format that holds images does.

    Archives inside archives are opened, but no deeper.
    """
    kinds: dict[ModuleType, list[File]] = {images: []}
    rest: list[File] = []
    for file in files:
        (kinds[images] if images.accepts(file) else rest).append(file)
    kinds |= {kind: [file for file in rest if kind.accepts(file)] for kind in (tables, tars, arrays)}
    kinds[archives] = [file for file in rest if suffix_of(file.name) == "zip" and depth < 2]
    kinds = {kind: chosen for kind, chosen in kinds.items() if chosen}
    for chosen in kinds.values():
        _refuse_pointers(chosen)
    if tables in kinds and len(kinds) > 1 and not settings.column and not tables.holds_images(kinds[tables][0]):
        del kinds[tables]
    failure = None
    for kind in _in_order(kinds, where):
        try:
            detected = _open(kind, kinds[kind], where, settings, depth)
        except NoImagesError as error:
            failure = error
            continue
        if kind is not images and images in kinds and _were_unpacked(kinds[images], detected):
            continue
        others = [chosen for other, chosen in kinds.items() if other is not kind]
        detected.left_out += [f"{listing((file.name for file in other), 2)}, of another format" for other in others]
        detected.left_out += _unread(rest, kinds)
        return detected
    raise failure or NoImagesError(_no_images(files, where))


def _in_order(kinds: dict[ModuleType, list[File]], where: str) -> list[ModuleType]:
    if len(kinds) < 2:
        return list(kinds)
    sizes = {kind: _bytes(chosen) for kind, chosen in kinds.items()}
    loose = [file.name for file in kinds.get(images, []) if not _ILLUSTRATIONS.search(file.name)]
    for_training = sum(place.split == splits.TRAIN for place in splits.places(loose, splits.TRAIN))
    stems = {posixpath.splitext(name)[0] for name in loose}
    are_cached = arrays in kinds and all(re.sub(r"(_\d+x\d+\w*)?\.\w+$", "", f.name) in stems for f in kinds[arrays])
    if for_training >= _FEW or are_cached:
        if sizes.get(tables, 0) > 1000 * sizes[images]:
            raise UserError(
                f"{where} holds both {counted(len(loose), 'image file')} and far larger tables. "
                f"Give those to train on as a glob, such as *.{suffix_of(kinds[tables][0].name)}."
            )
        return [images]
    if images in sizes and not for_training:
        sizes[images] = -1
    return sorted(kinds, key=lambda kind: -sizes[kind])


def _were_unpacked(loose: list[File], detected: Detected) -> bool:
    """Whether the loose images are what is left of an archive's training images."""
    packed = {posixpath.basename(file.name) for file in detected.unpacked}
    has_training = any(place.split == splits.TRAIN for place in splits.places([f.name for f in loose], splits.TRAIN))
    return len(loose) > 1 and has_training and all(posixpath.basename(file.name) in packed for file in loose)


def _open(kind: ModuleType, files: list[File], where: str, settings: DataSettings, depth: int) -> Detected:
    if kind is arrays and arrays.are_image_files(files, settings.channels):
        return Detected(images, files)
    if not (kind is archives or (kind is tars and depth < 2 and tars.are_archives(files, nested=depth > 0))):
        return Detected(kind, files)
    if kind is tars and sum(file.size for file in files) > tars.SMALL_DOWNLOAD:
        files = [DownloadedFile(file.name, file) if isinstance(file, HubFile) else file for file in files]
    unpacked, broken = _unpack(files)
    inner = detect(unpacked, where, settings, depth + 1)
    return replace(inner, unpacked=unpacked + inner.unpacked, broken=broken + inner.broken)


def _unpack(files: list[File]) -> tuple[list[File], list[Broken]]:
    if sum(file.size for file in files if archives.is_compressed_tar(file)) > archives.MAX_UNPACKED_BYTES:
        raise UserError(f"{files[0].name} is too large to unpack in memory. Unpack it, and give the folder.")
    contents: dict[str, list[File]] = {}
    broken = []
    for file in files:
        try:
            contents[archives.stem(file)] = list(archives.members(file))
        except archives.Damaged as error:
            broken.append(Broken(file.name, str(error)))
    if not contents:
        raise NoImagesError(f"Cannot use {broken[0].name}: {broken[0].reason}. Copy it again.")
    everything = [member for members in contents.values() for member in members]
    # An archive's name stands for a class or a split, unless the folders inside the archives do.
    tops = {member.name.rpartition("/")[0].partition("/")[0] for member in everything if images.accepts(member)}
    has_classes = len(tops) > 1 and "" not in tops
    has_splits = any(splits.parse(name).split for stem in contents for name in stem.split("/"))
    if len(files) > 1 and (not has_classes or has_splits):
        everything = [replace(m, name=f"{stem}/{m.name}") for stem, members in contents.items() for m in members]
    lost = len(everything) // len(contents)
    return sorted(everything, key=lambda file: file.name), [entry._replace(samples=lost) for entry in broken]


def _refuse_pointers(files: list[File]) -> None:
    with suppress(OSError):
        if not files[0].remote and files[0].size < 1024 and _read_or_nothing(files[0]).startswith(LFS_POINTER):
            raise UserError(
                f"{files[0].name} is a Git LFS pointer, and not the data. "
                "Run `git lfs pull` in its folder, or give the dataset's Hub id as data.source."
            )


def _read_or_nothing(file: File) -> bytes:
    try:
        return file.read()
    except HfgenError:
        raise
    except Exception:  # its reader will name the damage
        return b""


def _no_images(files: list[File], where: str) -> str:
    found = f" It holds {listing((file.name for file in files), 3)}." if files else ""
    ways = (way for pattern, way in _WAYS_ON.items() if any(re.search(pattern, file.name.lower()) for file in files))
    return (
        f"{where} holds no images, zip, parquet, Arrow, tar, idx, .npy or .npz files.{found} {next(ways, '')}".strip()
    )


def _unread(files: list[File], kinds: dict[ModuleType, list[File]]) -> list[str]:
    """The files that might be samples, by extension."""
    known = {file.name for kind, chosen in kinds.items() if kind is not images for file in chosen}
    counts = Counter(suffix_of(file.name) for file in files if file.name not in known and "-ubyte" not in file.name)
    unread = {
        suffix: count for suffix, count in counts.most_common() if suffix not in (*_NOT_SAMPLES, "", "npy", "parquet")
    }
    return [f"{counted(count, f'.{suffix} file')}, in no format that is read" for suffix, count in unread.items()][:4]


def _bytes(files: list[File]) -> int:
    """Estimated from up to 100 of them."""
    some = files[:: 1 + len(files) // 100]
    return sum(file.stamp()[1] if isinstance(file, LocalFile) else file.size for file in some) * len(files) // len(some)
