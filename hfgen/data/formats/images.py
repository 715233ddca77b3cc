"""Image files in a folder, an archive or a Hub repository, labelled by a table or by their folders."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from hfgen.config.settings import DataSettings
from hfgen.data import pixels
from hfgen.data.formats.label_tables import is_table, normal_path, read_table
from hfgen.data.labels import classes_of
from hfgen.data.records import Broken, Label, LazyRecords, Record, Source
from hfgen.data.storage.files import File, shared_folder, suffix_of
from hfgen.errors import UserError

_NOT_IMAGES = frozenset(
    "7z aae arrow avi bin caption cfg ckpt cls csv db doc docx gz htm html ini ipynb json jsonl lnk lock log mat md "
    "mkv mov mp3 mp4 npy npz parquet pdf pkl pt pth py rar safetensors sh svg tar tgz toml tsv txt url wav xls xlsx "
    "xml xmp yaml yml zip".split()
)


@dataclass(frozen=True)
class ImageFiles:
    files: list[File]
    labels: list[Label]

    name = "the image files"
    size = 0

    @property
    def rows(self) -> int:
        return len(self.files)

    def read(self) -> Sequence[Record]:
        return LazyRecords(self.rows, lambda row: Record(self.files[row].name, self.files[row], self.labels[row]))


def accepts(file: File) -> bool:
    """By its extension or, where that says nothing, by its content."""
    suffix = suffix_of(file.name)
    if suffix in pixels.SUFFIXES or suffix in _NOT_IMAGES or file.remote:
        return suffix in pixels.SUFFIXES
    try:
        return pixels.has_signature(file.read_range(0, 32))
    except OSError:
        return False


def read(files: list[File], companions: list[File], settings: DataSettings) -> Source:
    source = Source([])
    labels = None
    if settings.conditional is not False:
        folders = _folders(files)
        by_folder = None not in folders and len(set(folders)) > 1
        labels = _from_tables(files, companions, settings, source, guess=not by_folder)
        if labels is None and by_folder:
            labels = folders
            source.classes = sorted(
                map(str, set(folders)), key=lambda name: (int(name) if name.isdecimal() else inf, name)
            )
        elif labels is None and any(folders) and None in folders:
            loose = files[folders.index(None)].name
            source.notes.append(f"The folders are not taken as classes, since {loose} lies beside them.")
    source.labels = set(labels or ())
    source.blocks = [ImageFiles(files, labels or [None] * len(files))]
    return source


def _from_tables(
    files: list[File], companions: list[File], settings: DataSettings, source: Source, guess: bool
) -> list[Label] | None:
    folders = {file.name.rpartition("/")[0] + "/" for file in files}
    beside = [
        table
        for table in filter(is_table, companions)
        if any(folder.startswith(table.name[: table.name.rfind("/") + 1]) for folder in folders)
    ]
    tables = [found for table in beside if (found := read_table(table, settings, guess)) is not None]
    if not tables:
        return None
    listed = {path: label for table in tables for path, label in table.items()}
    if not listed:  # NVIDIA's mark for unlabelled data, whose folders are not classes
        return []
    folded = {path.casefold(): label for path, label in listed.items()}
    paths = [normal_path(file.name) for file in files]
    labels = [listed[path] if path in listed else folded.get(path.casefold()) for path in paths]
    if all(label is None for label in labels):
        raise UserError(
            f"{beside[0].name} labels none of the images: it lists {next(iter(listed))}, and the first image is "
            f"{paths[0]}. Its paths must start from its own folder. To train without it, set data.conditional=false."
        )
    present = {normal_path(file.name).casefold() for file in (*files, *companions)}
    missing = (path for path in listed if path.casefold() not in present)
    source.broken += [Broken(path, "the label table lists it, but there is no such file") for path in missing]
    source.classes = classes_of(labels)
    return labels


def _folders(files: list[File]) -> list[Label]:
    """Each file's first folder below the one that holds them all."""
    shared = shared_folder(files)
    return [name if slash else None for name, slash, _ in (f.name.removeprefix(shared).partition("/") for f in files)]
