"""Motion as a dataset of windows. A sample is float32 [frames, joints, 3]: poses in metres, with y up."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from hfgen.belfusion.data.conversion import ClipConverter
from hfgen.belfusion.data.settings import MotionDataSettings
from hfgen.belfusion.data.skeleton import Clip, MotionFormat
from hfgen.belfusion.data.sources import (
    ClipReader,
    hold_out_subjects,
    nothing_usable,
    of_subjects,
    recall_held_out,
    record_held_out,
)
from hfgen.belfusion.data.windows import Windows, relative, similar_windows
from hfgen.data import selection
from hfgen.data.dataset import DataInfo, Dataset, split_is_gone, whole
from hfgen.data.records import Broken, Record, Source
from hfgen.data.selection import checksum
from hfgen.errors import UserError, listing

_EXAMPLES = 3


@dataclass(frozen=True)
class MotionInfo(DataInfo):
    format: MotionFormat
    examples: np.ndarray = field(compare=False, repr=False)
    """A few windows for previews, held-out ones if there are any."""


@dataclass(frozen=True)
class _IdentityDecoder:
    """Windows are arrays already."""

    shape: tuple[int, ...]

    def __call__(self, record: Record) -> np.ndarray:
        assert isinstance(record.content, np.ndarray)
        return record.content


@dataclass(kw_only=True)
class MotionDataset(Dataset):
    noun = "windows"

    settings: MotionDataSettings
    validation: "MotionDataset | None" = field(default=None, repr=False)
    format: MotionFormat
    windows: Windows
    origins: list[Clip]
    """The clips without their positions, which `windows` holds."""
    lengths: list[int]

    @property
    def clips(self) -> list[Clip]:
        pieces = np.split(self.windows.positions, np.cumsum(self.lengths)[:-1])
        return [replace(clip, positions=piece) for clip, piece in zip(self.origins, pieces, strict=True)]

    @property
    def subjects(self) -> list[str]:
        return list(dict.fromkeys(str(clip.subject) for clip in self.origins))

    @cached_property
    def info(self) -> MotionInfo:
        shown = (self.validation or self).windows
        rows = ((np.arange(_EXAMPLES) + 0.5) / _EXAMPLES * len(shown)).astype(int)
        examples = np.concatenate([shown.observed(rows), shown.futures(rows)], axis=1)
        return MotionInfo(sum(map(len, self.parts)), self.decoder.shape, (), self.format, examples)

    def describe(self) -> str:
        form = self.format
        held_out = f", {self.validation.info.count:,} more for validation" if self.validation else ""
        return (
            f"{self.info.count:,} windows of {form.observed_frames} + {form.future_frames} frames at {form.fps:g} fps, "
            f"{form.joints} joints and the root, from {len(self.origins):,} clips{held_out}"
        )

    def facts(self) -> dict[str, Any]:
        form = self.format
        facts: dict[str, Any] = {
            "clips": len(self.origins),
            "frames": sum(self.lengths),
            "fps": form.fps,
            "unit": form.unit,
        }
        facts |= {"up_axis": form.up_axis, "joints": form.joint_names, "subjects": self.subjects}
        return facts | ({"held_out": self.validation.subjects} if self.validation else {})

    def digest(self) -> str:
        clips = [(clip.checksum, clip.label) for clip in self.origins]
        return checksum(repr((clips, self.validation and self.validation.digest())).encode())

    def check_broken(self, broken: Iterable[Broken]) -> None:
        """Refuse a source with too many unreadable clips. Clips that are only short, or have gaps, do not count."""
        lost = [entry for entry in broken if entry.samples]
        if len(lost) > max(10, (len(lost) + len(self.origins)) / 20):
            raise UserError(
                f"Too much of {self.settings.source} cannot be used: {len(lost):,} clips, which is over 5 %. "
                f"For example, {lost[0].name}: {lost[0].reason}. `hfgen data inspect` lists them all."
            )


def open_motion(
    settings: MotionDataSettings,
    model: MotionFormat | None = None,
    first_frame: int = 0,
    stride: int | None = None,
    with_root: bool = False,
) -> MotionDataset:
    """With `model`, the data is brought to its format, and is by default the test split.

    `stride` spaces the windows in place of `data.stride`, and does not change who is held out. `with_root` adds
    the root's path to each sample.
    """
    reader = ClipReader(settings)
    convert = ClipConverter(settings, model, reader.broken)
    clips = reader.chosen(for_testing=model is not None and not (settings.validation or settings.validation_subjects))
    clips, held_out, keys = _hold_out(convert(clips), reader, convert)
    assert convert.format is not None
    form = convert.format if model else _with_scaling(convert.format, clips, settings)
    found = {
        key: getattr(form, key) for key in ("fps", "observed_frames", "future_frames", "pose_offset", "pose_scale")
    }
    found["joints"] = form.joint_names
    if reader.repository:
        found["revision"] = reader.repository.commit
    settings = settings.model_copy(update=found | {"validation_keys": keys})

    def dataset(clips: list[Clip], role: str, futures: int) -> MotionDataset:
        known = len(reader.broken)
        windows = Windows.cut(clips, form, stride or settings.stride, first_frame, reader.broken)
        if not len(windows):
            remedy = "Use longer clips, or lower data.observed_frames and data.future_frames."
            raise UserError(f"{nothing_usable(settings, reader.broken[known:], role)}\n{remedy}")
        windows.with_root = with_root
        if futures:
            windows.similar = similar_windows(windows.last_observed(), settings.multimodal_threshold, futures)
        return MotionDataset(
            settings=settings,
            source=Source(
                [windows], split=reader.split, decoded=True, broken=reader.broken, notes=reader.notes + convert.notes
            ),
            parts=whole([windows]),
            decoder=_IdentityDecoder((form.frames + futures * form.future_frames, form.joints + with_root, 3)),
            hub_id=reader.repository.id if reader.repository else None,
            format=form,
            windows=windows,
            origins=[replace(clip, positions=np.empty(0)) for clip in clips],
            lengths=[len(clip.positions) for clip in clips],
        )

    if settings.swap_sides and not form.skeleton.sides:
        raise UserError(f"data.swap_sides needs joints named left and right, not {listing(form.joint_names)}.")
    training = dataset(clips, "clip", 0 if model else settings.multimodal_futures)
    training.validation = dataset(held_out, "held-out clip", 0) if held_out else None
    if settings.subset:
        training.parts, _ = selection.take(training.parts, settings.subset)
    return training


def _hold_out(
    clips: list[Clip], reader: ClipReader, convert: ClipConverter
) -> tuple[list[Clip], list[Clip], list[int] | None]:
    """The clips to train on, those to validate on, and the `data.validation_keys` that make the same choice again.

    No subject is among both, unless there is only one.
    """
    settings, wanted, keys = reader.settings, reader.settings.validation, None
    if isinstance(wanted, str):
        trained = {clip.subject for clip in clips}
        other = reader.clips(reader.choose(wanted))
        unseen = [clip for clip in other if clip.subject not in trained]
        if not unseen:
            raise UserError(f"data.validation={wanted} has only subjects that are trained on. Give a fraction instead.")
        if shared := sorted({str(clip.subject) for clip in other if clip.subject in trained}):
            reader.notes.append(f"Not validating on the subjects {listing(shared)}, who are trained on too.")
        return clips, convert(unseen), None
    if settings.validation_subjects:
        held_out = of_subjects(clips, settings.validation_subjects, "data.validation_subjects")
    elif wanted and settings.validation_keys:
        keys = settings.validation_keys
        held_out = recall_held_out(clips, keys)
        if len(held_out) in (0, len(clips)):
            raise split_is_gone(settings)
    elif wanted:
        frames = sum(len(clip.positions) for clip in clips)
        held_out = hold_out_subjects(clips, wanted if wanted < 1 else wanted * settings.stride / frames)
        keys = record_held_out(clips, held_out)
    else:
        return clips, [], None
    taken = set(held_out)
    rest = [clip for clip in clips if clip not in taken]
    if not rest:
        raise UserError("data.validation_subjects leaves no subject to train on. Name fewer.")
    by_clip = rest[0].subject == held_out[0].subject
    names = dict.fromkeys(clip.name if by_clip else clip.subject for clip in held_out)
    reader.notes.append(f"Holding out the {'clips' if by_clip else 'subjects'} {listing(names)}.")
    return rest, held_out, keys


def _with_scaling(form: MotionFormat, clips: list[Clip], settings: MotionDataSettings) -> MotionFormat:
    """Add the statistics of `data.normalize`. If training rotates the poses, they are taken over all headings."""
    if settings.normalize == "off":
        return form
    if settings.pose_offset and settings.pose_scale:
        if {len(settings.pose_offset), len(settings.pose_scale)} != {3 * form.joints}:
            raise UserError(f"data.pose_offset and data.pose_scale need {3 * form.joints} numbers. Leave them out.")
        return replace(form, pose_offset=settings.pose_offset, pose_scale=settings.pose_scale)
    step = 1 + sum(len(clip.positions) for clip in clips) // 200_000
    poses = relative(np.concatenate([clip.positions[::step] for clip in clips]))
    poses = poses[~np.isnan(poses).any(axis=(1, 2))]
    if settings.rotate:
        radius = np.hypot(poses[..., 0], poses[..., 2]) / (1 if settings.normalize == "minmax" else np.sqrt(2))
        poses = np.stack([radius, poses[..., 1], radius], axis=2)
    if settings.rotate or settings.mirror:
        poses = np.concatenate([poses, poses * (-1, 1, -1)])
    if settings.normalize == "standard":
        offset, scale = poses.mean(0), poses.std(0)
    else:
        offset, scale = (poses.max(0) + poses.min(0)) / 2, np.ptp(poses, axis=0) / 2
    offset, scale = (values.astype(float).round(6).ravel().tolist() for values in (offset, scale.clip(min=1e-3)))
    return replace(form, pose_offset=offset, pose_scale=scale)


def read_clip(settings: MotionDataSettings, model: MotionFormat, keep_end: bool = True) -> tuple[Clip, list[str]]:
    """The source's only clip, or else its first, in a model's format; and notes on how it was read."""
    reader = ClipReader(settings, keep_rigs=True)
    convert, clips = ClipConverter(settings, model, reader.broken), reader.chosen(for_testing=True)
    if len(clips) > 1:
        convert.notes.append(f"Using {clips[0].name}, the first of {len(clips):,} clips; data.clips names another.")
    return convert(clips[:1], keep_end)[0], convert.notes
