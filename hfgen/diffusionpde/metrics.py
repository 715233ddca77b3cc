"""`hfgen eval` for fields: PosteriorBench's five distances between ensembles (Yao et al.), error and coverage.

All are computed in float64. `<score>_floor` is what exact samples would score.
"""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy import fft, stats
from tqdm import tqdm

from hfgen.config.schema import validate
from hfgen.config.section import Section
from hfgen.diffusionpde.cases import Case, CaseSettings, open_cases
from hfgen.diffusionpde.data.settings import FieldDataSettings
from hfgen.diffusionpde.physics import Grid, cosine_field
from hfgen.diffusionpde.pipeline import DiffusionPDEPipeline, FieldPipelineOutput
from hfgen.errors import UserError, listing
from hfgen.evaluation.evaluator import Result
from hfgen.evaluation.held_out import Selection
from hfgen.evaluation.names import check_metrics
from hfgen.runtime.world import World

ENSEMBLE_METRICS = ("mean_error", "std_error", "mmd", "swd", "spectral_error")

_BANDWIDTHS = (0.2, 0.5, 1, 2, 5)
_DIRECTIONS = 128
_CHUNK = 1024


class Ensemble(NamedTuple):
    samples: np.ndarray
    """[N, H, W]"""
    weights: np.ndarray
    """They sum to 1."""

    @classmethod
    def of(cls, samples: Any, weights: Any = None) -> Self:
        weights = np.ones(len(samples)) if weights is None else np.asarray(weights, float)
        return cls(np.asarray(samples, float), weights / weights.sum())

    @property
    def mean(self) -> np.ndarray:
        return np.tensordot(self.weights, self.samples, 1)

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(np.tensordot(self.weights, (self.samples - self.mean) ** 2, 1))


def compare(ours: Ensemble, reference: Ensemble, field_std: float = 1) -> dict[str, float]:
    """`field_std`, that of the training data, is the unit of `swd`."""
    errors = relative_error(ours.mean, reference.mean), relative_error(ours.std, reference.std)
    distances = mmd(ours, reference), sliced_wasserstein(ours, reference) / field_std, spectral_error(ours, reference)
    return dict(zip(ENSEMBLE_METRICS, errors + distances, strict=True))


def sampling_floor(reference: Ensemble, count: int, field_std: float, seed: int, rounds: int = 4) -> dict[str, float]:
    """What `count` exact samples would score. The reference is finite too, so both sides are resampled from it."""
    random, size, scores = np.random.default_rng(seed), len(reference.weights), []
    kept = np.flatnonzero(reference.weights)
    for _ in range(rounds if size <= _CHUNK else 1):
        exact, again = random.choice(size, count, p=reference.weights), random.choice(kept, len(kept))
        redrawn = Ensemble.of(reference.samples[again], reference.weights[again])
        scores.append(compare(Ensemble.of(reference.samples[exact]), redrawn, field_std))
    return {name: float(np.mean([score[name] for score in scores])) for name in ENSEMBLE_METRICS}


def relative_error(ours: np.ndarray, reference: np.ndarray) -> float:
    """PosteriorBench adds 1e-12 to the divisor. Here it only replaces 0, so that the units do not matter."""
    return float(np.linalg.norm(np.subtract(ours, reference, dtype=float)) / (np.linalg.norm(1.0 * reference) or 1e-12))


def mmd(ours: Ensemble, reference: Ensemble) -> float:
    """The biased MMD, under Gaussian kernels whose widths are multiples of the median squared cross-distance."""
    centre = reference.mean
    first, second = ((side.samples - centre).reshape(len(side.samples), -1) for side in (ours, reference))
    median = float(np.median(_squared_distances(first, second))) or 1.0

    def similarity(x: np.ndarray, x_weights: np.ndarray, y: np.ndarray, y_weights: np.ndarray) -> float:
        total = 0.0
        for start in range(0, len(x), _CHUNK):
            distances = _squared_distances(x[start : start + _CHUNK], y) / median
            kernel = sum(np.exp(-distances / width) for width in _BANDWIDTHS) / len(_BANDWIDTHS)
            total += x_weights[start : start + _CHUNK] @ kernel @ y_weights
        return total

    a, b = (first, ours.weights), (second, reference.weights)
    return float(np.sqrt(max(0, similarity(*a, *a) + similarity(*b, *b) - 2 * similarity(*a, *b))))


def sliced_wasserstein(ours: Ensemble, reference: Ensemble) -> float:
    """The mean Wasserstein-1 distance along fixed smooth directions. It grows with the grid."""
    directions = _directions(ours.samples.shape[1:])
    first, second = (np.tensordot(directions, side.samples, ([1, 2], [1, 2])) for side in (ours, reference))
    pairs = zip(first, second, strict=True)
    return float(np.mean([stats.wasserstein_distance(*pair, ours.weights, reference.weights) for pair in pairs]))


def spectral_error(ours: Ensemble, reference: Ensemble) -> float:
    """The geometric mean, over rings of frequency, of the relative error of the mean power."""
    power, expected = ring_spectrum(ours), ring_spectrum(reference)
    errors = (np.abs(power - expected) / (expected + 1e-10))[expected > 1e-10]
    return float(np.exp(np.log(errors + 1e-10).mean())) if len(errors) else 0.0


def ring_spectrum(ensemble: Ensemble) -> np.ndarray:
    """Ring b holds the frequencies from b/L up to (b + 1)/L cycles a node, where L is the shorter side."""
    grid: Sequence[int] = ensemble.samples.shape[1:]
    power = sum(weight * np.abs(fft.fft2(sample)) ** 2 for sample, weight in zip(*ensemble, strict=True))
    radii = np.sqrt(np.add.outer(*((fft.fftfreq(side) * min(grid)) ** 2 for side in grid)))
    rings, count = (radii + 1e-9).astype(int).ravel(), (min(grid) + 1) // 2
    return np.bincount(rings, np.ravel(power))[:count] / np.bincount(rings)[:count]


def _squared_distances(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.maximum(0, np.add.outer(np.einsum("ij,ij->i", x, x), np.einsum("ij,ij->i", y, y)) - 2 * x @ y.T)


@lru_cache(maxsize=1)
def _directions(grid: Grid) -> np.ndarray:
    random = np.random.default_rng(0)
    fields = np.stack([cosine_field(random, grid) for _ in range(_DIRECTIONS)])
    return fields / np.linalg.norm(fields, axis=(1, 2), keepdims=True)


METRICS = (*ENSEMBLE_METRICS, "relative_error", "rmse", "crps", "coverage", "sensor_misfit", "residual")
PAPER_COUNT = 100
INTERVAL = 1.645
"""In standard deviations: the central 90 % of a Gaussian."""


class ScoringSettings(Section):
    data: FieldDataSettings = FieldDataSettings()
    eval: CaseSettings = CaseSettings()


@dataclass
class FieldResult(Result):
    """`count` samples for each of `reference_count` cases. Each score is a mean over the cases."""

    spreads: dict[str, float] = field(default_factory=dict)
    """Each score's sample standard deviation over the cases."""
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def caveat(self) -> str:
        sampler, noise = self.facts["sampler"], listing(f"{level:.3g}" for level in self.facts["noise"])
        units = listing(f"{name} in {unit}" for name, unit in self.facts["units"].items())
        in_units = f" rmse and crps have {units}." if units else ""
        return (
            f"Means over {self.reference_count} cases: sampler {sampler}, {self.facts['sensors']} observed values, "
            f"noise {noise}. A floor is what exact samples would score.{in_units}"
        )

    def report(self) -> dict[str, Any]:
        spreads = {f"{name}_spread": spread for name, spread in self.spreads.items() if not name.endswith("_floor")}
        counts = {"count": self.count, "cases": self.reference_count, "scored": self.scored}
        return self.scores | spreads | counts | self.facts


def evaluate(
    pipeline: DiffusionPDEPipeline,
    settings: Mapping[str, Any],
    metrics: Sequence[str] | None,
    features: Any,
    *,
    num: int | None,
    seed: int,
    batch_size: int | None,
    world: World,
    **sampling: Any,
) -> FieldResult:
    """Sample the posterior of each case and score it. The processes take the cases in turn."""
    check_metrics(metrics or (), METRICS)
    refused = ["features"] if features else list(sampling.keys() - inspect.signature(pipeline).parameters.keys())
    if refused:
        raise UserError(f"Fields are scored without {refused[0]}. Leave that option out.")
    count = num or PAPER_COUNT
    if count < 3:
        raise UserError("A spread needs at least 3 samples. Raise --num.")
    selection = Selection.of(pipeline, dict(settings))
    chosen = validate(ScoringSettings, selection.settings(FieldDataSettings))
    sampling = chosen.eval.model_dump(include={"sampler", "pde_weight", "temperature"}) | sampling
    pipeline.set_progress_bar_config(disable=True)
    cases, dataset = open_cases(pipeline, chosen.data, chosen.eval, seed)
    if dataset:
        selection.check(dataset)
    local = {}
    for number, case in tqdm(
        enumerate(cases), total=chosen.eval.cases, unit=" cases", disable=world.rank > 0 or None, leave=False
    ):
        _check_available(metrics or (), pipeline, case)
        if number % world.size == world.rank:
            generators = pipeline.generators(count, seed, number)
            posterior = pipeline(case.observations, generator=generators, micro_batch=batch_size, **sampling)
            wanted = {"rmse", "crps"} & set(metrics or METRICS)
            baselines = _baselines(pipeline, case, count, seed, number) if wanted else {}
            local[number] = score_case(pipeline, case, posterior, number, baselines)
    rows = [row for _, row in sorted(item for part in world.gather(local) for item in part.items())]
    series = {name: [row[name] for row in rows] for name in rows[0] if name.startswith(tuple(metrics or METRICS))}
    facts = {
        "sampler": sampling["sampler"],
        "sensors": sum(len(observation.values) for observation in case.observations),
        "noise": [observation.noise[0].item() for observation in case.observations],
        "units": {
            name: unit for name, unit in zip(pipeline.frame_fields, pipeline.geometry.units, strict=False) if unit
        },
    }
    scores = {name: float(np.mean(values)) for name, values in series.items()}
    spreads = {name: float(np.std(values, ddof=1)) for name, values in series.items() if len(values) > 1}
    scored = selection.describe(dataset) if dataset else f"{len(rows):,} cases with reference posteriors"
    if dataset and len(rows) < (dataset.validation or dataset).info.count:
        scored = f"the first {len(rows):,} of {scored}"
    return FieldResult(scores, count, len(rows), "", spreads=spreads, facts=facts, scored=scored)


def _baselines(pipeline: DiffusionPDEPipeline, case: Case, count: int, *seed: int) -> dict[str, np.ndarray]:
    """As many samples of the data's Gaussian: without the sensors and, where it can take them, with them."""
    found = {}
    for name, observations in (("gaussian", case.observations), ("climatology", [])):
        with suppress(UserError):
            found[name] = pipeline(
                observations, sampler="gaussian", generator=pipeline.generators(count, *seed)
            ).samples
    return found


def score_case(
    pipeline: DiffusionPDEPipeline,
    case: Case,
    posterior: FieldPipelineOutput,
    seed: int,
    baselines: dict[str, np.ndarray],
) -> dict[str, float]:
    scores: dict[str, float] = {}

    def add(name: str, score: Any, floor: Any = None) -> None:
        scores[name] = float(score)
        if floor is not None:
            scores[f"{name}_floor"] = float(floor)

    reference, samples = case.reference, posterior.samples.astype(float)
    if reference:  # several layers of the unknown are scored as their mean
        theirs = Ensemble.of(reference.samples.mean(1), reference.weights)
        unit = float(np.mean(pipeline.config.field_std[:-1]))
        floors = sampling_floor(theirs, len(samples), unit, seed)
        for name, score in compare(Ensemble.of(samples[:, :-1].mean(1)), theirs, unit).items():
            add(name, score, floors[name])
    known = ~np.isnan(case.truth)
    fields = [
        (channel, name, known[channel], case.truth[channel][known[channel]])
        for channel, name in enumerate(posterior.fields)
    ]
    for channel, name, nodes, truth in fields:
        best = None
        if reference and channel < reference.samples.shape[1]:
            best = relative_error(Ensemble.of(reference.samples[:, channel], reference.weights).mean[nodes], truth)
        add(f"relative_error_{name}", relative_error(samples[:, channel, nodes].mean(0), truth), best)
    ensembles = {"": samples} | {f"_{name}": ensemble for name, ensemble in baselines.items()}
    for metric, (channel, name, nodes, truth), suffix in product((rmse, crps), fields, ensembles):
        add(f"{metric.__name__}_{name}{suffix}", metric(ensembles[suffix][:, channel, nodes].astype(float), truth))
    for channel, name, nodes, truth in fields:
        add(
            f"coverage_{name}",
            coverage(samples[:, channel, nodes], truth),
            leave_one_out_coverage(samples[:, channel, nodes]),
        )

    drawn, true = torch.from_numpy(samples), torch.from_numpy(case.truth[None].astype(float))
    misfits = [_misfit(fields, posterior.fields, case) for fields in (drawn, true)]
    add("sensor_misfit", misfits[0], None if reference else misfits[1])
    residual, of_truth = pipeline.residual(drawn), pipeline.residual(true)
    if residual is not None and of_truth is not None:
        add("residual", residual.square().mean().sqrt(), of_truth.square().mean().sqrt())
    return scores


def rmse(samples: np.ndarray, truth: np.ndarray) -> float:
    """Of the samples' mean."""
    return float(np.sqrt(np.mean((samples.mean(0) - truth) ** 2)))


def crps(samples: np.ndarray, truth: np.ndarray) -> float:
    """E|x − truth| − ½·E|x − x′| over distinct samples, which is unbiased however few they are."""
    count = len(samples)
    half_spread = np.tensordot(2 * np.arange(count) - count + 1, np.sort(samples, 0), 1) / (count * (count - 1))
    return float(np.mean(np.abs(samples - truth).mean(0) - half_spread))


def coverage(samples: np.ndarray, truth: np.ndarray) -> float:
    """The fraction of the true values within the mean ± 1.645 standard deviations."""
    return float(np.mean(np.abs(samples.mean(0) - truth) <= INTERVAL * samples.std(0, ddof=1) + 1e-6 * np.abs(truth)))


def leave_one_out_coverage(samples: np.ndarray) -> float:
    """The coverage of each sample by the others: near 0.9, but not for few samples or for two-valued fields."""
    count, squares = len(samples), (samples - samples.mean(0)) ** 2
    variances = (squares.sum(0) - squares * count / (count - 1)) / (count - 2)
    return float(np.mean(squares * (count / (count - 1)) ** 2 <= INTERVAL**2 * variances + 1e-12 * samples**2))


def _misfit(samples: torch.Tensor, names: Sequence[str], case: Case) -> float:
    """The root mean square of (sampled − observed) / noise."""
    fields = dict(zip(names, samples.unbind(1), strict=True))
    parts = [(seen.operator(fields) - seen.values) / seen.noise for seen in case.observations]
    return torch.cat(parts, dim=1).square().mean().sqrt().item()


def _check_available(metrics: Sequence[str], pipeline: DiffusionPDEPipeline, case: Case) -> None:
    wanted = [name for name in metrics if name in ENSEMBLE_METRICS]
    if wanted and case.reference is None:
        raise UserError(f"{listing(wanted)} compare with reference posteriors. Give cases in PosteriorBench's layout.")
    if "residual" in metrics and pipeline.residual(torch.tensor(case.truth[None])) is None:
        raise UserError("This model has no residual. In training, data.equation gives it one.")
