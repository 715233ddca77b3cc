"""From `data.source` to clips as their files hold them, selected by split, subject or name.

Validation holds out whole subjects: windows overlap, so a split among them would leak.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from tqdm import tqdm

from hfgen.belfusion.data import walkers
from hfgen.belfusion.data.arrays import read_arrays, read_table
from hfgen.belfusion.data.bvh import read_bvh
from hfgen.belfusion.data.settings import MotionDataSettings
from hfgen.belfusion.data.skeleton import MAX_BYTES, Clip
from hfgen.data import splits
from hfgen.data.records import Broken
from hfgen.data.selection import checksum, keys_of, shuffled
from hfgen.data.sources import list_source
from hfgen.data.splits import is_split_name
from hfgen.data.storage import archives
from hfgen.data.storage.files import File, shared_folder, suffix_of
from hfgen.data.storage.remote import Repository
from hfgen.errors import HfgenError, UserError, did_you_mean, first_line, listing
from hfgen.runtime.threads import thread_map


def _read_bvh(file: File, settings: MotionDataSettings) -> list[Clip]:
    content = file.read()  # the positions are computed, and may round differently on another machine
    return [replace(read_bvh(file.name, content), checksum=checksum(content))]


_READERS: dict[str, Callable[[File, MotionDataSettings], Iterable[Clip | Broken]]] = {
    "bvh": _read_bvh,
    **dict.fromkeys(("npy", "npz"), read_arrays),
    **dict.fromkeys(("parquet", "arrow", "feather", "jsonl"), read_table),
}
_FILES_AT_ONCE = 32
_NUMBERED = re.compile(r"(?i)(?:s|p|sub|subj|subject|actor)?[-_ ]?\d+(?=[-_ .]|$)")
_SPELLED_OUT = re.compile(r"(?i)(?<![a-z])(?:subject|actor)[-_ ]?\d+")


class ClipReader:
    """The clips of `data.source` by split. Where splits have their own files, only those asked for are read."""

    def __init__(self, settings: MotionDataSettings, keep_rigs: bool = False) -> None:
        self.settings, self.keep_rigs = settings, keep_rigs
        self.broken: list[Broken] = []
        self.notes: list[str] = []
        self.repository: Repository | None = None
        self.files: splits.Splits = {}
        self.split: str | None = None
        """The split that was chosen, if there are several."""
        self._clips: dict[str, list[Clip]] = {}
        if settings.source == walkers.SOURCE:
            self._group_by_split(walkers.clips(), "train")
            return
        if settings.source is None or settings.source.startswith("builtin:"):
            raise UserError(f"Set data.source to motion capture, or to {walkers.SOURCE}, the only built-in motion.")
        found = list_source(settings)
        self.repository, files = found.repository, self._readable(found.files)
        self._shared = shared_folder(files)
        if found.whole and splits.has_card_configs(found.files):
            self.files = splits.by_datasets(found.files, settings)[0]
        elif settings.name:
            raise UserError(f"data.name={settings.name}: {settings.source} has no named configurations. Leave it out.")
        else:
            self.files = splits.by_layout(files, found.nearby, True, settings.split)
        if len(self.files) == 1:
            name, only = self.files.popitem()
            self._group_by_split(self._read(only), name)

    def chosen(self, for_testing: bool) -> list[Clip]:
        """The clips that the settings ask for. For testing, by default the test split, or named ones of any split."""
        settings, wanted = self.settings, self.settings.split
        if for_testing and not wanted and (settings.subjects or settings.clips):
            clips = [clip for split in self.files for clip in self.clips(split)]
        else:
            split = self.choose(wanted or ("test" if for_testing and "test" in self.files else None))
            if len(self.files) > 1:
                self.split = split
                self.notes.append(f"Using the split {split}, of {listing(self.files)}.")
            clips = self.clips(split)
        clips = of_subjects(clips, settings.subjects, "data.subjects") if settings.subjects else clips
        return of_names(clips, settings.clips) if settings.clips else clips

    def choose(self, wanted: str | None) -> str:
        return splits.choose(self.files, wanted)

    def clips(self, split: str) -> list[Clip]:
        if split not in self._clips:
            self._clips[split] = self._read(self.files[split])
        return self._clips[split]

    def _group_by_split(self, clips: Iterable[Clip], default: str) -> None:
        """Group clips by the split that their file states for them."""
        for clip in clips:
            self._clips.setdefault(clip.split or default, []).append(clip)
        self.files = {name: [] for name in self._clips}

    def _readable(self, files: list[File]) -> list[File]:
        """The files of motion or, where there are none, those inside archives."""
        archives.forget_archives()
        if readable := [file for file in files if suffix_of(file.name) in _READERS]:
            return readable
        packed = [file for file in files if suffix_of(file.name) == "zip" or archives.is_tar(file)]
        for archive in packed:
            stem = archives.stem(archive)
            try:
                members = [member for member in archives.members(archive) if suffix_of(member.name) in _READERS]
            except archives.Damaged as error:
                raise UserError(f"Cannot use {archive.name}: {error}. Copy it again.") from None
            for member in members:
                is_named = len(packed) == 1 or member.name.startswith(f"{stem}/")
                readable.append(member if is_named else replace(member, name=f"{stem}/{member.name}"))
        if not readable:
            raise UserError(
                f"{self.settings.source} holds no motion: no {listing(_READERS)} files. "
                f"It holds {listing((file.name for file in files), 3)}."
            )
        return sorted(readable, key=lambda file: file.name)

    def _read(self, files: list[File]) -> list[Clip]:
        clips, size = [], 0
        for result in self._read_files(files):
            if isinstance(result, Broken):
                self.broken.append(result)
                continue
            rig = result.rig if self.keep_rigs else None
            clips.append(replace(result, checksum=result.checksum or checksum(result.positions), rig=rig))
            size += result.positions.nbytes
            if size > MAX_BYTES:
                raise UserError(f"{self.settings.source} holds over {MAX_BYTES >> 30} GiB of positions. Use a part.")
        if not clips:
            raise nothing_usable(self.settings, self.broken)
        return clips

    def _read_files(self, files: list[File]) -> Iterator[Clip | Broken]:
        with tqdm(total=len(files), unit=" files", disable=None, leave=False, delay=2) as progress:
            for start in range(0, len(files), _FILES_AT_ONCE):
                for results in thread_map(
                    self._read_file, files[start : start + _FILES_AT_ONCE], 8 if files[0].remote else 1
                ):
                    progress.update()
                    yield from results

    def _read_file(self, file: File) -> list[Clip | Broken]:
        try:
            results = list(_READERS[suffix_of(file.name)](file, self.settings))
        except HfgenError:
            raise
        except Exception as error:  # a damaged file can fail in any way
            return [Broken(file.name, str(error)[:600] if type(error) is ValueError else first_line(error))]
        path = file.name.removeprefix(self._shared) if len(results) == 1 else None
        return [result if isinstance(result, Broken) else with_origin(result, path) for result in results]


def nothing_usable(settings: MotionDataSettings, broken: list[Broken], role: str = "clip") -> UserError:
    """Each reason is given once, with the first file that has it."""
    first = {entry.reason: entry.name for entry in reversed(broken)}
    lines = [f"\n  {entry.name}: {entry.reason}." for entry in broken if first[entry.reason] == entry.name]
    return UserError(f"No {role} of {settings.source} can be used.{''.join(lines[:3])}")


def with_origin(clip: Clip, path: str | None) -> Clip:
    """Fill in the subject and the class from the path of a file that holds only this clip."""
    if path is None:
        return replace(clip, subject=clip.subject or clip.name)
    *folders, name = (part for part in path.split("/") if not is_split_name(part))
    # The same number in two folders may be two people. Taking them for one can never leak.
    matches = (_NUMBERED.match(part) or _SPELLED_OUT.search(part) for part in (*folders, name))
    numbers = (match[0] for match in matches if match)
    subject = next(numbers, path.rpartition("/")[0] if folders else clip.name)
    return replace(clip, subject=clip.subject or subject, label=clip.label or next(iter(folders), None))


def of_subjects(clips: list[Clip], wanted: Sequence[str], key: str) -> list[Clip]:
    """The clips whose subject, or any of whose folders, matches one of `wanted`."""
    return _matching(clips, wanted, key, lambda clip: [*_own_name(clip).split("/")[:-1], str(clip.subject)])


def of_names(clips: list[Clip], wanted: Sequence[str]) -> list[Clip]:
    return _matching(clips, wanted, "data.clips", lambda clip: [_own_name(clip)])


def _own_name(clip: Clip) -> str:
    """Its name inside a file of many clips, or else its file's path without the extension."""
    return re.sub(r"(?i)^.*\.(np[yz]|parquet|arrow|feather|jsonl), |\.(bvh|np[yz])$", "", clip.name)


def _matching(clips: list[Clip], wanted: Sequence[str], key: str, names_of: Callable[[Clip], list[str]]) -> list[Clip]:
    names, chosen = list(dict.fromkeys(name for clip in clips for name in names_of(clip))), set()
    for pattern in wanted:
        found = {name for name in names if _fits(name, pattern)}
        if not found:
            raise UserError(f"{key}: there is no {pattern}.{did_you_mean(pattern, names)} Use {listing(names, 20)}.")
        chosen |= found
    return [clip for clip in clips if chosen.intersection(names_of(clip))]


def _fits(name: str, pattern: str) -> bool:
    if name.isdecimal() and pattern.isdecimal():
        return int(name) == int(pattern)
    return name == pattern or fnmatchcase(name, pattern)


def hold_out_subjects(clips: list[Clip], fraction: float) -> list[Clip]:
    """Whole subjects with about `fraction` of the frames; whole clips where there is only one subject.

    The choice depends on neither the seed nor the windows' length, so all stages and all runs make the same one.
    """
    one_subject = len({clip.subject for clip in clips}) == 1
    groups = [clip.name if one_subject else str(clip.subject) for clip in clips]
    frames: Counter[str] = Counter()
    for group, clip in zip(groups, clips, strict=True):
        frames[group] += len(clip.positions)
    if len(frames) == 1:
        raise UserError(f"data.validation holds out whole clips, and {clips[0].name} is the only one. Add another.")
    names, missing = sorted(frames), fraction * frames.total()
    held: set[str] = set()
    for name in (names[index] for index in shuffled(len(names), "subjects")):
        if frames[name] < min(2 * missing, missing + fraction * frames.total() / 4) and len(held) + 1 < len(names):
            held.add(name)
            missing -= frames[name]
    held = held or {min(names, key=frames.__getitem__)}
    return [clip for group, clip in zip(groups, clips, strict=True) if group in held]


def record_held_out(clips: list[Clip], held_out: list[Clip]) -> list[int]:
    """The keys by which `recall_held_out` finds them again: their subjects', or their own if those do not differ."""
    one_subject, taken = len({clip.subject for clip in clips}) == 1, set(held_out)
    keys = {
        own if one_subject or clip.subject == clip.name else _subject_key(clip)
        for clip, own in zip(clips, _clip_keys(clips), strict=True)
        if clip in taken
    }
    return sorted(keys)


def recall_held_out(clips: list[Clip], keys: Sequence[int]) -> list[Clip]:
    known = set(keys)
    return [clip for clip, own in zip(clips, _clip_keys(clips), strict=True) if known & {own, _subject_key(clip)}]


def _clip_keys(clips: list[Clip]) -> list[int]:
    return keys_of(clip.checksum or clip.name for clip in clips)


def _subject_key(clip: Clip) -> int:
    return keys_of([f"subject {clip.subject}"])[0]
