"""Who is in each clip, and holding out whole subjects: windows overlap, so a split among them would leak."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from hfgen.belfusion.data.clip import Clip
from hfgen.data.selection import keys_of, shuffled
from hfgen.data.splits import is_split_name
from hfgen.errors import UserError, did_you_mean, listing

_NUMBERED = re.compile(r"(?i)(?:s|p|sub|subj|subject|actor)?[-_ ]?\d+(?=[-_ .]|$)")
_SPELLED_OUT = re.compile(r"(?i)(?<![a-z])(?:subject|actor)[-_ ]?\d+")


def with_origin(clip: Clip, path: str | None) -> Clip:
    """Fill in the subject and the class from the path of a file that holds only this clip."""
    if path is None:
        return replace(clip, subject=clip.subject or clip.name)
    *folders, name = (part for part in path.split("/") if not is_split_name(part))
    # The same number in two folders may be two people. Taking them for one can never leak.
    numbers = (number[0] for part in (*folders, name) if (number := _NUMBERED.match(part) or _SPELLED_OUT.search(part)))
    subject = next(numbers, path.rpartition("/")[0] if folders else clip.name)
    return replace(clip, subject=clip.subject or subject, label=clip.label or next(iter(folders), None))


def of_subjects(clips: list[Clip], wanted: Sequence[str], key: str) -> list[Clip]:
    """By subject, or by any folder that a clip lies in."""
    return _matching(clips, wanted, key, lambda clip: [*_own_name(clip).split("/")[:-1], str(clip.subject)])


def named(clips: list[Clip], wanted: Sequence[str]) -> list[Clip]:
    return _matching(clips, wanted, "data.clips", lambda clip: [_own_name(clip)])


def _own_name(clip: Clip) -> str:
    """Its name inside a file of many clips, or else its file's path without the extension."""
    return re.sub(r"(?i)^.*\.(np[yz]|parquet|arrow|feather|jsonl), |\.(bvh|np[yz])$", "", clip.name)


def _matching(clips: list[Clip], wanted: Sequence[str], key: str, names_of: Callable[[Clip], list[str]]) -> list[Clip]:
    names, chosen = list(dict.fromkeys(name for clip in clips for name in names_of(clip))), set()
    for pattern in wanted:
        if not (found := {name for name in names if _fits(name, pattern)}):
            raise UserError(f"{key}: there is no {pattern}.{did_you_mean(pattern, names)} Use {listing(names, 20)}.")
        chosen |= found
    return [clip for clip in clips if chosen.intersection(names_of(clip))]


def _fits(name: str, pattern: str) -> bool:
    if name.isdecimal() and pattern.isdecimal():
        return int(name) == int(pattern)
    return name == pattern or fnmatchcase(name, pattern)


def hold_out(clips: list[Clip], share: float) -> list[Clip]:
    """Whole subjects with about `share` of the frames; whole clips where there is only one subject.

    The choice depends on neither the seed nor the windows' length, so all stages and all runs make the same one.
    """
    one_subject = len({clip.subject for clip in clips}) == 1
    groups = [clip.name if one_subject else str(clip.subject) for clip in clips]
    frames: Counter[str] = Counter()
    for group, clip in zip(groups, clips, strict=True):
        frames[group] += len(clip.positions)
    if len(frames) == 1:
        raise UserError(f"data.validation holds out whole clips, and {clips[0].name} is the only one. Add another.")
    names, missing = sorted(frames), share * frames.total()
    held: set[str] = set()
    for name in (names[index] for index in shuffled(len(names), "subjects")):
        if frames[name] < min(2 * missing, missing + share * frames.total() / 4) and len(held) + 1 < len(names):
            held.add(name)
            missing -= frames[name]
    held = held or {min(names, key=frames.__getitem__)}
    return [clip for group, clip in zip(groups, clips, strict=True) if group in held]


def record_held_out(clips: list[Clip], held_out: list[Clip]) -> list[int]:
    """The keys by which `recall_held_out` finds them again: their subjects' or, where those say nothing, their own."""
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
