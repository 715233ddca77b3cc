"""Telling which format a list of files is in, and looking inside the archives among them."""

from dataclasses import dataclass, field, replace
from types import ModuleType

from hfgen.data import splits
from hfgen.data.formats import arrays, images, tables, tars
from hfgen.data.records import Broken
from hfgen.data.storage import archives
from hfgen.data.storage.files import File, suffix_of
from hfgen.data.storage.local import LocalFile
from hfgen.errors import UserError, listing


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
