"""`hfgen predict`: the futures of a clip on disk, as arrays and as an animation."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from hfgen.belfusion.animation import animate
from hfgen.belfusion.data.dataset import read_clip
from hfgen.belfusion.data.settings import MotionDataSettings
from hfgen.belfusion.data.skeleton import Clip, upright
from hfgen.belfusion.data.windows import describe_gaps, relative
from hfgen.belfusion.pipeline import BeLFusionPipeline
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


def predict(pipeline: BeLFusionPipeline, clip: Clip, count: int, seed: int, **options: Any) -> np.ndarray:
    """Futures with y up. The i-th depends on the seed and i alone."""
    if 3 * count * pipeline.format.joints * (options.get("num_frames") or pipeline.format.future_frames) > MAX_NUMBERS:
        raise UserError(f"These futures would take over {4 * MAX_NUMBERS >> 30} GiB. Lower --num or --frames.")
    batches = []
    for start in range(0, count, _BATCH):
        generator = torch.Generator().manual_seed(derive_seed(seed, "futures", start))
        batches.append(pipeline(clip.positions, _BATCH, generator=generator, up_axis="y", **options).futures)
    return np.concatenate(batches)[:count]


def save_futures(out: Path, outputs: Outputs, pipeline: BeLFusionPipeline, clip: Clip, futures: np.ndarray) -> Path:
    """Write the arrays, in the axes of the clip's file, and return the path of the animation beside them."""
    form, up_axis = pipeline.format, str(clip.up_axis)
    observed, back = relative(clip.positions[-form.observed_frames :]), upright(up_axis).T
    skeleton = {"joint_names": np.array(form.joint_names[1:]), "parents": np.array(form.parents[1:]) - 1}
    arrays = {"futures": futures @ back, "observed": observed @ back, "root": clip.positions[-1, 0] @ back}
    with outputs.writing(out.name) as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, fps=form.fps, up_axis=up_axis, **arrays, **skeleton)
    shown = futures[:_SHOWN]
    titles, columns = [f"future {index}" for index in range(len(shown))], min(len(shown), _COLUMNS)
    with outputs.writing(out.with_suffix(".gif").name) as draft:
        draft.write_bytes(animate(np.stack([observed] * len(shown)), shown, form, titles, columns))
    return out.with_suffix(".gif")
