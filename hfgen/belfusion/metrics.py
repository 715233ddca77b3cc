"""`hfgen eval` for motion: a model's scores on a dataset's windows, beside those of holding the last pose.

Predictions are [N, samples, frames, joints, 3] and targets [N, frames, joints, 3]. A distance between two poses is the
Euclidean norm over all their joints, not a mean over the joints.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from hfgen.belfusion.bones import bones
from hfgen.belfusion.data.dataset import MotionDataset, open_motion
from hfgen.belfusion.data.rigs import feet
from hfgen.belfusion.data.settings import MotionDataSettings
from hfgen.belfusion.data.skeleton import Skeleton
from hfgen.belfusion.data.space import PoseSpace, with_root
from hfgen.belfusion.data.windows import similar_sets
from hfgen.belfusion.pipeline import BeLFusionPipeline, MotionOutput
from hfgen.belfusion.rollout import kinetic_features
from hfgen.belfusion.settings import WindowSettings
from hfgen.config.schema import validate
from hfgen.config.section import Section
from hfgen.config.text import Values
from hfgen.errors import UserError
from hfgen.evaluation.evaluator import Result
from hfgen.evaluation.held_out import Selection
from hfgen.evaluation.metrics import Moments, frechet_distance
from hfgen.evaluation.names import check_metrics
from hfgen.runtime.precision import full_precision
from hfgen.runtime.randomness import derive_seed
from hfgen.runtime.world import World

_CHUNK = 512


def displacement_errors(predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """ADE and FDE of each window: the best sample's mean and final distance, each with its own best."""
    distances = (predictions - targets[:, None]).flatten(3).norm(dim=3)
    return distances.mean(2).amin(1), distances[:, :, -1].amin(1)


def multimodal_errors(samples: Tensor, futures: Tensor) -> tuple[Tensor, Tensor]:
    """MMADE and MMFDE of one window's samples: ADE and FDE against each of `futures`, averaged."""
    by_frame, average, final = samples.flatten(2).transpose(0, 1), [], []
    for chunk in futures.split(_CHUNK):
        distances = torch.cdist(by_frame, chunk.flatten(2).transpose(0, 1))
        average.append(distances.mean(0).amin(0))
        final.append(distances[-1].amin(0))
    return torch.cat(average).mean(), torch.cat(final).mean()


def diversity(motions: Tensor) -> Tensor:
    """APD: the mean distance between two different ones of [samples, frames, joints, 3]; 0 if there is only one."""
    flat, total = (motions - motions[0]).flatten(1), motions.new_zeros(())
    for start in range(0, len(flat), _CHUNK):
        total += torch.cdist(flat[start : start + _CHUNK], flat[start:]).triu(1).sum()
    return total / max(1, len(flat) * (len(flat) - 1) // 2)


def speeds(motions: Tensor) -> Tensor:
    """[..., frames − 1]: how far a joint moves from each frame to the next, on average."""
    return motions.diff(dim=-3).norm(dim=-1).mean(-1)


def cumulative_motion_distance(predicted: Tensor, true: Tensor, classes: Tensor) -> Tensor:
    """CMD, from each window's predicted and true `speeds`. Early frames count most, and classes by their size."""
    weights, total = torch.arange(predicted.shape[1], 0, -1, device=predicted.device), predicted.new_zeros(())
    for members in (classes == label for label in classes.unique()):
        total += members.sum() * (weights * (predicted[members].mean(0) - true[members].mean()).abs()).sum()
    return total / len(classes)


def limb_errors(predictions: Tensor, targets: Tensor, limbs: Sequence[Sequence[int]]) -> dict[str, Tensor]:
    """How far limbs stretch, and how much they change from frame to frame, in per cent of their true length."""
    starts, ends = (list(joints) for joints in zip(*limbs, strict=True))
    lengths, true = ((poses[..., starts, :] - poses[..., ends, :]).norm(dim=-1) for poses in (predictions, targets))
    true = true.mean(1)[:, None, None]
    ratios = torch.where(true > 1e-6, lengths / true, 1)
    changes = ratios.diff(dim=2)
    errors = {
        "stretch_mean": (ratios.mean(2) - 1).abs(),
        "stretch_rmse": (ratios - 1).square().mean(2).sqrt(),
        "jitter_mean": changes.abs().mean(2),
        "jitter_rmse": changes.square().mean(2).sqrt(),
    }
    return {name: 100 * error.mean((1, 2)) for name, error in errors.items()}


def bone_stretch(predictions: Tensor, last: Tensor, skeleton: Skeleton) -> Tensor:
    """How far the skeleton's own bones are from their lengths in the `last` observed poses, in per cent."""
    lengths, true = (bones(poses, skeleton).norm(dim=-1) for poses in (predictions, last[:, None, None]))
    return 100 * torch.where(true > 1e-6, lengths / true - 1, 0).abs().mean((1, 2, 3))


def foot_slide(joints: Tensor, fps: float) -> Tensor:
    """The mean horizontal speed of whichever is lowest of some joints in the room, [N, samples, frames, joints, 3]."""
    lowest = (joints[:, :, 1:, :, 1] + joints[:, :, :-1, :, 1]).argmin(3, keepdim=True)
    return fps * joints.diff(dim=2)[..., ::2].norm(dim=4).gather(3, lowest).mean((1, 2, 3))


LIMB_METRICS = ("stretch_mean", "stretch_rmse", "jitter_mean", "jitter_rmse")
TRAVEL_METRICS = ("root_ade", "root_fde", "foot_slide")
METRICS = ("ade", "fde", "mmade", "mmfde", "apd", "apde", "cmd", *LIMB_METRICS, "bone_stretch", *TRAVEL_METRICS, "fd")
BASELINE, ROOT_BASELINE, REAL = "zero_velocity_", "constant_velocity_", "real_"

Features = Callable[[Tensor, Tensor], Tensor]
"""From observed poses and their futures, both [N, frames, joints, 3] with y up, to [N, features]."""
Predictor = Callable[[Tensor, np.ndarray], MotionOutput]
"""From observed positions, the root first, and their windows' numbers to their futures as tensors."""


class _Settings(Section):
    data: MotionDataSettings = MotionDataSettings()
    eval: WindowSettings = WindowSettings()


@dataclass
class MotionResult(Result):
    notes: Sequence[str] = ()
    protocol: dict[str, Any] | None = None

    @property
    def caveat(self) -> str | None:
        return "\n".join(self.notes) or None

    def report(self) -> dict[str, Any]:
        counts = {"count": self.count, "reference_count": self.reference_count, "features": self.features or None}
        return self.scores | counts | (self.protocol or {}) | {"scored": self.scored, "note": self.caveat}


def evaluate(
    pipeline: BeLFusionPipeline,
    settings: Values,
    metrics: Sequence[str] | None = None,
    features: Features | str | None = None,
    *,
    num: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    world: World,
    **sampling: Any,
) -> MotionResult:
    """`num` is the number of futures for each window, and `batch_size` counts windows."""
    pipeline.require("denoiser")
    groups = {"stretch": LIMB_METRICS[:2], "jitter": LIMB_METRICS[2:]}
    travels = pipeline.root_motion is not None
    usual = [name for name in METRICS if travels or name not in TRAVEL_METRICS]
    metrics = [name for wanted in metrics or usual for name in groups.get(wanted, [wanted])]
    check_metrics(metrics, METRICS)
    if refused := sampling.keys() - {"num_inference_steps", "solver"}:
        raise UserError(f"A motion model is sampled without {refused.pop()}. Leave that option out.")
    selection = Selection.of(pipeline, settings)
    stated = validate(_Settings, pipeline.config.evaluation or {}, selection.settings(MotionDataSettings))
    data = stated.data
    stride = data.stride if "data.stride" in settings else stated.eval.stride or pipeline.format.observed_frames
    name, extract = _features(features or "kinetic", pipeline) if "fd" in metrics else ("", None)
    opened = world.on_main(lambda: open_motion(data, pipeline.format, stated.eval.first_frame, stride))
    opened.check_broken(opened.source.broken)
    dataset, futures = opened.validation or opened, num or stated.eval.futures
    rigid = pipeline.config.rigid if stated.eval.rigid is None else stated.eval.rigid

    def predict(observed: Tensor, rows: np.ndarray) -> MotionOutput:
        generators = [torch.Generator().manual_seed(derive_seed(seed, "window", row)) for row in rows.tolist()]
        options = {"generator": generators, "up_axis": "y", "output_type": "pt", "rigid": rigid, **sampling}
        return pipeline(observed, futures, dataset.format.future_frames, **options)

    batch_size = batch_size or max(1, (400 if pipeline.device.type == "cpu" else 3200) // futures)
    scores = Scorer(dataset, metrics, extract, world).run(predict, batch_size)
    count, form = dataset.info.count, dataset.format
    notes = [*opened.source.notes, *(f"Skipping {entry.name}: {entry.reason}." for entry in opened.source.broken[:20])]
    reasons = {"foot_slide": "no joints are named as feet"}
    lacking = (metric for metric in metrics if metric not in scores)
    notes += [f"No {name}: {reasons.get(name, 'the data has too few windows or frames')}." for name in lacking]
    protocol = {"futures": futures, "stride": stride, "multimodal_threshold": data.multimodal_threshold}
    protocol |= {"observed_frames": form.observed_frames, "future_frames": form.future_frames, "fps": form.fps}
    protocol["rigid"] = rigid
    return MotionResult(
        scores, count * futures, count, name, notes=notes, protocol=protocol, scored=selection.describe(opened)
    )


class Scorer:
    """Scores the windows batch by batch, split among the processes. Every process must make one and run it."""

    def __init__(self, dataset: MotionDataset, metrics: Sequence[str], features: Features | None, world: World) -> None:
        self.windows, self.format, self.metrics = dataset.windows, dataset.format, metrics
        self.threshold, self.features, self.world = dataset.settings.multimodal_threshold, features, world
        self.rows = dataset.parts[0].rows(len(self.windows))
        self.device = world.device if world.device.type == "cuda" else torch.device("cpu")  # it needs float64
        self.values: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        self.moments: dict[str, Moments] = {}

    def run(self, predict: Predictor, batch_size: int) -> dict[str, float]:
        world, wants_sets = self.world, {"mmade", "mmfde", "apde"} & set(self.metrics)
        local = self.rows[world.rank :: world.size]
        sets = similar_sets(self.windows.last_observed(), self.threshold, local)
        disable = None if world.is_main else True
        for start in tqdm(range(0, len(local), batch_size), unit=" batches", disable=disable, leave=False):
            rows = local[start : start + batch_size]
            observed, targets = self._tensor(self.windows.observed(rows)), self._tensor(self.windows.futures(rows))
            zero_velocity = observed[:, None, -1:].expand(-1, -1, targets.shape[1], -1, -1)
            seen, path = self._tensor(self.windows.path(rows)).tensor_split([observed.shape[1]], dim=1)
            seen, path = seen - seen[:, -1:], path - seen[:, -1:]
            output = predict(with_root(observed, seen).float(), rows)
            futures, trajectory = (part.to(self.device).double() for part in output.to_tuple())
            self._record_travel(with_root(futures, trajectory), with_root(targets, path)[:, None], seen)
            predictions = {"": futures, BASELINE: zero_velocity}
            self._record({"bone_stretch": bone_stretch(futures, observed[:, -1], self.format.skeleton)}, "")
            self._record({"speed": speeds(targets), "class": torch.from_numpy(self.windows.labels[rows])}, "true_")
            self._record_features("true_", observed, targets[:, None])
            for prefix, samples in predictions.items():
                self._record(self._per_window(samples, targets), prefix)
                self._record_features(prefix, observed, samples)
            if wants_sets:
                for index in range(len(rows)):
                    of_window = {prefix: samples[index] for prefix, samples in predictions.items()}
                    self._record_multimodal(of_window, next(sets))
        return self._totals()

    def _per_window(self, samples: Tensor, targets: Tensor) -> dict[str, Tensor]:
        ade, fde = displacement_errors(samples, targets)
        values = {"ade": ade, "fde": fde, "speed": speeds(samples).mean(1)}
        if limbs := self.format.skeleton.limbs:
            values |= limb_errors(samples, targets, limbs)
        return values | {"apd": torch.stack([diversity(own) for own in samples])}

    def _record_travel(self, predicted: Tensor, true: Tensor, seen: Tensor) -> None:
        """The baseline goes on over the floor at the root's mean velocity in `seen`, which ends at the origin."""
        step = -seen[:, 0] * seen.new_tensor([1, 0, 1]) / max(1, seen.shape[1] - 1)
        straight = step[:, None, None].expand_as(true[..., 0, :]).cumsum(2)
        for prefix, paths in (("", predicted[..., 0, :]), (ROOT_BASELINE, straight)):
            errors = displacement_errors(paths[..., None, :], true[:, 0, :, :1])
            self._record(dict(zip(("root_ade", "root_fde"), errors, strict=True)), prefix)
        if joints := feet(self.format.skeleton):
            for prefix, motion in (("", predicted), (REAL, true)):
                self._record({"foot_slide": foot_slide(motion[..., joints, :], self.format.fps)}, prefix)

    def _record_multimodal(self, predictions: dict[str, Tensor], members: np.ndarray) -> None:
        futures = self._tensor(self.windows.futures(members))
        spread = diversity(futures) if "apde" in self.metrics else 0
        for prefix, samples in predictions.items():
            values = dict(zip(("mmade", "mmfde"), multimodal_errors(samples, futures), strict=True))
            if spread > 0:
                values["apde"] = (diversity(samples) - spread).abs()
            self._record({name: value[None] for name, value in values.items()}, prefix)

    def _record_features(self, prefix: str, observed: Tensor, samples: Tensor) -> None:
        if self.features:
            pasts = observed.repeat_interleave(samples.shape[1], dim=0)
            with torch.no_grad(), full_precision(self.world.device):
                moments = Moments.of(self.features(pasts.float(), samples.flatten(0, 1).float()))
            self.moments[prefix] = self.moments[prefix] + moments if prefix in self.moments else moments

    def _record(self, values: dict[str, Tensor], prefix: str) -> None:
        for name, value in values.items():
            self.values[prefix + name].append(value.cpu().numpy())

    def _tensor(self, poses: np.ndarray) -> Tensor:
        return torch.from_numpy(poses).to(self.device, torch.float64)

    def _totals(self) -> dict[str, float]:
        pieces: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        moments = defaultdict(list)
        for values, own_moments in self.world.gather((self.values, self.moments)):
            for name, arrays in values.items():
                pieces[name] += arrays
            for prefix, one in own_moments.items():
                moments[prefix].append(one)
        series = {name: torch.from_numpy(np.concatenate(arrays)) for name, arrays in pieces.items()}
        merged = {prefix: sum(parts[1:], parts[0]) for prefix, parts in moments.items()}
        scores = {name: float(values.double().mean()) for name, values in series.items()}
        for prefix in ("", BASELINE):
            speeds = series[f"{prefix}speed"], series["true_speed"], series["true_class"]
            scores[f"{prefix}cmd"] = float(cumulative_motion_distance(*speeds))
            if merged and merged["true_"].count > 1 and merged[prefix].total.isfinite().all():
                scores[f"{prefix}fd"] = frechet_distance(merged[prefix], merged["true_"])
        wanted = [prefix + name for name in self.metrics for prefix in ("", BASELINE, ROOT_BASELINE, REAL)]
        return {name: scores[name] for name in wanted if np.isfinite(scores.get(name, np.nan))}


def _features(features: Features | str, pipeline: BeLFusionPipeline) -> tuple[str, Features]:
    """`kinetic`, `behaviour` for the model's own codes, another motion model for its codes, or a function."""
    form = pipeline.format
    if not isinstance(features, str):
        return getattr(features, "__name__", type(features).__name__), features
    if features == "kinetic":
        return features, lambda observed, futures: kinetic_features(futures, form.fps)
    try:
        model = pipeline if features == "behaviour" else BeLFusionPipeline.from_pretrained(features).to(pipeline.device)
    except UserError as error:
        raise UserError(f"--features should be kinetic, behaviour or a motion model. {error}") from None
    model.require("behaviour")
    if (model.format.parents, model.format.fps) != (form.parents, form.fps):
        raise UserError(f"The features {features} are for another skeleton or frame rate than the model's.")
    space, context = PoseSpace(model.format, model.config.align_heading), model.behaviour.config.context_frames

    def codes(observed: Tensor, futures: Tensor) -> Tensor:
        poses = torch.cat([observed[:, -context:], futures], dim=1).to(model.device)
        return model.behaviour.encode(space.to(model.device).encode(poses, context - 1)[0])[0]

    return features, codes
