"""Converting clips to one skeleton and one frame rate, in metres with y up."""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import mode

import numpy as np

from hfgen.belfusion.data.rigs import Link, body, guess_up_axis, linked, map_joints, moving_parts, stated_joints
from hfgen.belfusion.data.settings import MotionDataSettings
from hfgen.belfusion.data.skeleton import Clip, MotionFormat, Skeleton, columns_of, plain_name, upright
from hfgen.belfusion.data.sources import nothing_usable
from hfgen.data.records import Broken
from hfgen.errors import UserError, listing

HUMAN_REACH = 2.1
"""In metres, along the bones from a hand to a foot."""
_LIKELY, POSSIBLE = 1.7, 3.0
"""How many times larger or smaller than expected a figure may be: in a guessed unit, and in a stated one."""


class ClipConverter:
    """Converts to a model's format, or else to that of the first clips. It records what it skips and guesses."""

    def __init__(self, settings: MotionDataSettings, model: MotionFormat | None, broken: list[Broken]) -> None:
        frames = settings.model_dump(include={"observed_frames", "future_frames"}, exclude_none=True)
        self.settings, self.format, self.broken = settings, model and replace(model, **frames), broken
        self.notes: list[str] = []
        self._joint_map_fits = not settings.joint_map

    def __call__(self, clips: list[Clip], keep_end: bool = False) -> list[Clip]:
        """Each result keeps its file's `unit` and `up_axis`. With `keep_end`, resampling keeps the last frame."""
        clips = self._map_clips(self._with_settings, clips)
        skeleton = self.format.skeleton if self.format else self._choose_skeleton(clips)
        self._check_joint_map(clips, skeleton)
        clips = self._with_up_axes(self._map_clips(lambda clip: self._on_skeleton(clip, skeleton), clips), skeleton)
        form = self.format = self.format or self._measure_format(clips, skeleton)
        guessed = {clip.name for clip in clips if clip.unit is None}
        clips = self._map_clips(lambda clip: _converted(clip, form, keep_end), clips)
        if units := [clip.unit for clip in clips if clip.name in guessed and clip.unit != 1]:
            self._note(f"Taking one unit as {mode(units):.4g} m, from the figure's size; data.unit sets it.")
        return clips

    def _map_clips(self, change: Callable[[Clip], Clip], clips: list[Clip]) -> list[Clip]:
        changed = []
        for clip in clips:
            try:
                changed.append(change(clip))
            except UserError:
                raise
            except ValueError as error:
                self.broken.append(Broken(clip.name, str(error)))
        if not changed:
            raise nothing_usable(self.settings, self.broken[::-1])
        return changed

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _with_settings(self, clip: Clip) -> Clip:
        """Fill in the skeleton, rate, unit and axis. Settings take precedence over what a file states."""
        settings, positions = self.settings, clip.positions
        skeleton = clip.skeleton or settings.stated_skeleton() or (self.format and self.format.skeleton)
        if not skeleton:
            raise ValueError(
                f"it states no skeleton for its {positions.shape[1]} joints. Set data.skeleton to h36m, smpl or cmu, "
                "or set data.parents, or save `parents` beside the positions"
            )
        if not clip.skeleton:
            positions = positions[:, columns_of(skeleton, positions.shape[1])]
        fps = settings.source_fps or clip.fps
        if not fps:
            fps = settings.fps or (self.format.fps if self.format else None)
            if not fps:
                raise UserError(f"{clip.name} does not state its frames per second. Set data.source_fps.")
            self._note(f"Taking files that state no frame rate to be at {fps:g} fps; data.source_fps sets it.")
        unit, up_axis = settings.unit or clip.unit, settings.up_axis or clip.up_axis
        return replace(clip, positions=_gaps_as_nan(positions), skeleton=skeleton, fps=fps, unit=unit, up_axis=up_axis)

    def _choose_skeleton(self, clips: list[Clip]) -> Skeleton:
        """The stated joints, or else the moving parts of the commonest skeleton's body."""
        stated, joints = self.settings.stated_skeleton(), self.settings.joints
        skeleton = stated or mode(clip.skeleton for clip in clips)
        assert skeleton is not None
        if not (joints or stated):
            positions = next(clip for clip in clips if clip.skeleton == skeleton).positions
            joints = [skeleton.names[joint] for joint in moving_parts(skeleton, positions)]
            others = sorted(set(range(len(skeleton))) - set(body(skeleton)))
            if names := [skeleton.names[joint] for joint in others if not skeleton.names[joint].endswith("_End")]:
                self._note(f"Leaving out the fingers and helpers {listing(names, 4)}; data.joints chooses others.")
        try:
            return skeleton.select(joints or skeleton.names)[0]
        except ValueError as error:
            raise UserError(f"data.joints does not fit the skeleton of {self.settings.source}: {error}.") from None

    def _check_joint_map(self, clips: list[Clip], skeleton: Skeleton) -> None:
        rigs, entries = list(dict.fromkeys(clip.skeleton or skeleton for clip in clips)), self.settings.joint_map or []
        self._joint_map_fits |= any(stated_joints(skeleton, rig, entries) for rig in rigs)
        if not self._joint_map_fits:
            absent = [entry for entry in entries if not stated_joints(skeleton, rigs[0], [entry])]
            raise UserError(
                f"data.joint_map has {listing(absent)}, but the joints of {clips[0].name} are "
                f"{listing(rigs[0].names, 100)}. Write MODEL_JOINT=FILE_JOINT."
            )

    def _on_skeleton(self, clip: Clip, skeleton: Skeleton) -> Clip:
        rig = clip.skeleton or skeleton
        given = stated_joints(skeleton, rig, self.settings.joint_map or [])
        if rig == skeleton and not given:
            return replace(clip, links=[Link(joint, joint) for joint in range(len(rig))])
        links = map_joints(skeleton, rig, clip.positions, given, self.settings.map_rigs)
        pairs = [
            (name, rig.names[link.end]) for name, link in zip(skeleton.names, links, strict=True) if link.share == 1
        ]
        if renamed := [f"{name}={own}" for name, own in pairs if plain_name(name) != plain_name(own)]:
            self._note(f"Mapping another rig with {listing(renamed, 30)}; data.joint_map changes that.")
        return replace(clip, positions=linked(clip.positions, links), skeleton=skeleton, links=links)

    def _with_up_axes(self, clips: list[Clip], skeleton: Skeleton) -> list[Clip]:
        """Guess one up axis for all clips that state none, since a single figure may be lying down."""
        if not (unknown := [clip.positions for clip in clips if not clip.up_axis]):
            return clips
        axis, clue = guess_up_axis(unknown, skeleton)
        self._note(f"Taking {axis} as up, from the figure's {clue}; data.up_axis sets it.")
        return [replace(clip, up_axis=clip.up_axis or axis) for clip in clips]

    def _measure_format(self, clips: list[Clip], skeleton: Skeleton) -> MotionFormat:
        settings = self.settings
        some = clips[:: 1 + len(clips) // 200]
        lengths = [skeleton.bone_lengths(clip.positions) for clip in some]
        sizes = [(skeleton.reach(bones), index) for index, bones in enumerate(lengths)]
        reach, typical = sorted(sizes)[len(sizes) // 2]
        if not reach:
            raise UserError(f"All joints of {settings.source} lie in one place, or are missing. Export it again.")
        unit = some[typical].unit or _guess_unit(reach, HUMAN_REACH)
        rate = mode(clip.fps or 0 for clip in clips)
        fps = settings.fps or (rate if rate <= 60 else rate / math.ceil(rate / 30))
        return MotionFormat(
            joint_names=list(skeleton.names),
            parents=list(skeleton.parents),
            bone_lengths=[round(unit * float(length), 5) for length in lengths[typical]],
            fps=fps,
            observed_frames=settings.observed_frames or max(3, round(fps / 2)),
            future_frames=settings.future_frames or round(2 * fps),
            up_axis=mode(str(clip.up_axis) for clip in clips),
            unit=unit,
        )


def resample(positions: np.ndarray, ratio: float, keep_end: bool = False) -> np.ndarray:
    """A frame for every `ratio` frames, interpolated where it falls between two."""
    last = len(positions) - 1
    times = np.round(np.arange(int(last / ratio + 1e-6) + 1) * ratio, 5).clip(max=last)
    times = last - times[::-1] if keep_end else times
    before, after = positions[np.floor(times).astype(int)], positions[np.ceil(times).astype(int)]
    return before + (times % 1).astype(np.float32)[:, None, None] * (after - before)


def _gaps_as_nan(positions: np.ndarray) -> np.ndarray:
    """Mark every gap with NaN. Gaps are also written as infinity, and by trackers as a frame of zeros."""
    lost = ~np.isfinite(positions).all(axis=2) | (positions == 0).all(axis=(1, 2), keepdims=True)[..., 0]
    return np.where(np.expand_dims(lost, 2), np.nan, positions) if lost.any() else positions


def _guess_unit(reach: float, expected: float, usual: float = 1.0) -> float:
    """A metric unit in which the figure has about the expected size; or else the one that gives it just that size."""
    fitting = (unit for unit in (usual, 1.0, 0.01, 0.001) if 1 / _LIKELY < unit * reach / expected < _LIKELY)
    return next(fitting, float(f"{expected / reach:.4g}"))


def _converted(clip: Clip, form: MotionFormat, keep_end: bool) -> Clip:
    assert clip.fps and clip.up_axis
    reach = form.skeleton.reach(form.skeleton.bone_lengths(clip.positions))
    if not reach:
        raise ValueError("all its joints lie in one place, or are missing")
    unit = clip.unit or _guess_unit(reach, form.reach, form.unit)
    ratio = unit * reach / form.reach
    if not 1 / POSSIBLE < ratio < POSSIBLE:
        raise ValueError(f"in a unit of {unit:g} m, its figure has {ratio:.2g} times the usual size. Check data.unit")
    positions = resample(clip.positions, clip.fps / form.fps, keep_end) @ (unit * upright(clip.up_axis))
    rig = clip.rig and replace(clip.rig, fps=clip.fps)
    return replace(clip, positions=positions, fps=form.fps, unit=unit, rig=rig)
