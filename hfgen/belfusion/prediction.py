"""`hfgen predict`: the futures of a clip on disk, as arrays or BVH files, and as an animation."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hfgen.belfusion.animation import animate
from hfgen.belfusion.data.bvh import write_bvh
from hfgen.belfusion.data.dataset import read_clip
from hfgen.belfusion.data.settings import MotionDataSettings
from hfgen.belfusion.data.skeleton import Clip, MotionFormat, upright
from hfgen.belfusion.data.windows import describe_gaps, relative
from hfgen.belfusion.fitting import fit_rows, rig_for
from hfgen.belfusion.pipeline import BeLFusionPipeline, MotionOutput
from hfgen.config.text import Values
from hfgen.data.opening import data_settings
from hfgen.errors import UserError
from hfgen.outputs import Outputs
from hfgen.runtime.randomness import derive_seed

MAX_NUMBERS = 2**30
_SHOWN, _COLUMNS, _BATCH = 12, 4, 50


def open_clip(pipeline: BeLFusionPipeline, source: str, settings: Values, frames: slice) -> tuple[Clip, list[str]]:
    """A clip in the model's format whose first or last `frames` have no gaps, and notes on how it was read."""
    stated = data_settings(MotionDataSettings, settings, {"data.source": source})
    clip, notes = read_clip(stated, pipeline.format, keep_end=frames.stop is None)
    needed = frames.stop or -frames.start
    if len(clip.positions) < needed:
        raise UserError(
            f"{clip.name} is too short: {len(clip.positions)} frames at {clip.fps:g} fps, of {needed} needed."
        )
    if gaps := describe_gaps(clip, frames):
        raise UserError(f"In {clip.name}, {gaps}. Fill them, or cut them off.")
    return clip, notes


def predict(pipeline: BeLFusionPipeline, clip: Clip, count: int, seed: int, **options: Any) -> MotionOutput:
    """Futures with y up. The i-th depends on the seed and i alone."""
    if 3 * count * pipeline.format.joints * (options.get("num_frames") or pipeline.format.future_frames) > MAX_NUMBERS:
        raise UserError(f"These futures would take over {4 * MAX_NUMBERS >> 30} GiB. Lower --num or --frames.")
    is_long = (options.get("num_frames") or 0) > pipeline.format.future_frames
    rigid = pipeline.config.rigid if options.get("rigid") is None else options["rigid"]
    batches, size = [], 4 if is_long and rigid else _BATCH  # each piece of such a future has many candidates
    for start in range(0, count, size):
        generator = torch.Generator().manual_seed(derive_seed(seed, "futures", start))
        batches.append(pipeline(clip.positions, size, generator=generator, up_axis="y", **options).to_tuple())
    return MotionOutput(*(np.concatenate(parts)[:count] for parts in zip(*batches, strict=True)))


def save_arrays(name: str, outputs: Outputs, form: MotionFormat, clip: Clip, output: MotionOutput) -> None:
    """In metres, in the axes of the clip's file."""
    observed, back = clip.positions[-form.observed_frames :], upright(str(clip.up_axis)).T
    motion = {"observed": relative(observed), "observed_trajectory": observed[:, 0], "root": observed[-1, 0], **output}
    arrays = {key: values @ back for key, values in motion.items()}
    arrays |= {"joint_names": np.array(form.joint_names[1:]), "parents": np.array(form.parents[1:]) - 1}
    arrays |= {"root_name": form.joint_names[0], "fps": form.fps, "up_axis": clip.up_axis, "clip_unit": clip.unit}
    with outputs.writing(name) as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def save_bvh(names: list[str], outputs: Outputs, form: MotionFormat, clip: Clip, output: MotionOutput) -> list[str]:
    """A file for each future, after the observed frames. Returns a note if the rig cannot follow the prediction."""
    assert clip.unit and clip.up_axis
    back, rig, links = upright(clip.up_axis).T / clip.unit, clip.rig, clip.links
    if rig is None:
        rig, links = rig_for(form.skeleton, clip.positions[-form.observed_frames :] @ back, form.fps)
    observed, targets = (
        rig.rows[-math.ceil(form.observed_frames * rig.fps / form.fps - 1e-6) :],
        output.positions @ back,
    )
    misses = []
    for start in range(0, len(names), _BATCH):
        batch = slice(start, start + _BATCH)
        fitted, miss = fit_rows(rig, links, targets[batch], form.fps)
        misses.append(clip.unit * miss)
        for name, rows in zip(names[batch], fitted, strict=True):
            with outputs.writing(name) as draft:
                draft.write_bytes(write_bvh(replace(rig, rows=np.concatenate([observed, rows]))).encode())
    is_close = (miss := float(np.mean(misses))) < 0.01
    return (
        [] if is_close else [f"The rig cannot take all predicted poses: joints are {100 * miss:.1f} cm off on average."]
    )


def save_animation(name: str, outputs: Outputs, form: MotionFormat, clip: Clip, output: MotionOutput) -> None:
    observed, shown = clip.positions[-form.observed_frames :], np.asarray(output.positions[:_SHOWN])
    motion = np.concatenate([np.stack([observed] * len(shown)), shown], axis=1)
    titles, columns = [f"future {index}" for index in range(len(shown))], min(len(shown), _COLUMNS)
    with outputs.writing(name) as draft:
        draft.write_bytes(animate(motion, len(observed), form, titles, columns))
