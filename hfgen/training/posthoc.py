"""Post-hoc EMA (Karras et al. 2024, section 3): any averaging length, rebuilt from a run's snapshots."""

import re
from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import save_file

from hfgen.errors import HfgenError, UserError, first_line, listing
from hfgen.evaluation.evaluator import Result
from hfgen.evaluation.names import is_better
from hfgen.files import FORMAT_VERSION, replacing
from hfgen.pipelines.auto import AutoPipeline
from hfgen.pipelines.base import Pipeline, tensor_checksum
from hfgen.run_folder.checkpoints import Tensors, host_copy
from hfgen.training.ema import power_exponent


class Profile(NamedTuple):
    """A power-function average of relative width `std`, as of `step`."""

    step: int
    std: float


class Snapshots:
    """A run's `ema/` folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def paths(self) -> dict[Profile, Path]:
        """Oldest first."""
        matches = (re.fullmatch(r"step-(\d+)-std-(0\.\d+)\.safetensors", path.name) for path in self.folder.glob("*"))
        return dict(sorted((Profile(int(m[1]), float(m[2])), self.folder / m[0]) for m in matches if m))

    def save(self, profile: Profile, tensors: Tensors) -> None:
        path = self.folder / f"step-{profile.step:08d}-std-{profile.std}.safetensors"
        try:
            with replacing(path) as draft:
                copies = host_copy(tensors)
                checksum = reduce(lambda value, name: tensor_checksum(copies[name], value), sorted(copies), 0)
                save_file(copies, draft, {"format_version": str(FORMAT_VERSION), "crc32": str(checksum)})
        except (OSError, SafetensorError) as error:
            raise HfgenError(f"Cannot save {path}: {first_line(error)}. Make room on the disk.") from None

    def forget_after(self, step: int) -> None:
        for profile, path in self.paths().items():
            if profile.step > step:
                path.unlink()


def posthoc_weights(saved: Sequence[Profile], target: Profile) -> np.ndarray:
    """The blend of the saved profiles that is nearest to the target's, in least squares."""
    time, gamma = np.array([(profile.step, power_exponent(profile.std)) for profile in (*saved, target)]).T
    a, b = np.indices((len(time), len(time)))
    early, late = np.where(time[a] <= time[b], a, b), np.where(time[a] <= time[b], b, a)
    overlap = (time[early] / time[late]) ** gamma[late] * target.step / time[late]
    gram = (gamma[a] + 1) * (gamma[b] + 1) / (gamma[a] + gamma[b] + 1) * overlap
    weights = np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1], rcond=1e-12)[0]
    return weights / weights.sum()


class Reconstruction:
    """One pipeline, whose weights become whichever average is asked for. Snapshots are read one tensor at a time."""

    def __init__(self, run: Path, stds: Sequence[float], step: int | None = None) -> None:
        for std in stds:
            if not 0.001 <= std <= 0.2886:
                raise UserError(f"An average's relative width lies between 0.001 and 0.2886, unlike {std:g}.")
        if not (paths := Snapshots(run / "ema").paths()):
            raise UserError(f"{run} has no snapshots in ema/. A run saves them with ema.snapshot_stds=0.05,0.1.")
        steps = sorted({profile.step for profile in paths})
        self.step = step or steps[-1]
        if self.step not in steps:
            raise UserError(f"{run} has no snapshot at step {step}. The latest are at {listing(steps[::-1])}.")
        self.paths = {profile: path for profile, path in paths.items() if profile.step <= self.step}
        self.pipeline: Pipeline = AutoPipeline.from_pretrained(run)
        self._card = self.pipeline.card

    def at(self, std: float) -> Pipeline:
        weights = posthoc_weights(list(self.paths), Profile(self.step, std))
        self.pipeline.blend(dict(zip(self.paths.values(), weights.tolist(), strict=True)))
        note = f"The weights are a post-hoc average of relative width {std:g} at step {self.step:,}."
        self.pipeline.card = self._card and self._card.noting(note)
        return self.pipeline

    def sweep(self, stds: Sequence[float], score: Callable[[Pipeline], Result]) -> tuple[dict[float, Result], float]:
        """Each width's result, and the width that is best by the first score."""
        results, best = {std: score(self.at(std)) for std in stds}, stds[0]
        metric = next(iter(results[best].scores))
        for std, result in results.items():
            best = std if is_better(metric, result.scores[metric], results[best].scores[metric]) else best
        return results, best
