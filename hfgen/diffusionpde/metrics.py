"""PosteriorBench's five distances between two weighted ensembles of a field (Yao et al.), in float64."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import fft, stats

from hfgen.diffusionpde.physics.random_fields import Grid, cosine_field

METRICS = ("mean_error", "std_error", "mmd", "swd", "spectral_error")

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
    return dict(zip(METRICS, errors + distances, strict=True))


def sampling_floor(reference: Ensemble, count: int, field_std: float, seed: int, rounds: int = 4) -> dict[str, float]:
    """What `count` exact samples would score, since the reference is finite too: both are drawn anew from it."""
    random, size, scores = np.random.default_rng(seed), len(reference.weights), []
    kept = np.flatnonzero(reference.weights)
    for _ in range(rounds if size <= _CHUNK else 1):
        exact, again = random.choice(size, count, p=reference.weights), random.choice(kept, len(kept))
        redrawn = Ensemble.of(reference.samples[again], reference.weights[again])
        scores.append(compare(Ensemble.of(reference.samples[exact]), redrawn, field_std))
    return {name: float(np.mean([score[name] for score in scores])) for name in METRICS}


def relative_error(ours: np.ndarray, reference: np.ndarray) -> float:
    """Upstream adds 1e-12 to the divisor. Here it only stands in for 0, so that the units do not matter."""
    return float(np.linalg.norm(np.subtract(ours, reference, dtype=float)) / (np.linalg.norm(1.0 * reference) or 1e-12))


def mmd(ours: Ensemble, reference: Ensemble) -> float:
    """With diagonals, under Gaussian kernels whose widths are multiples of the median squared distance across."""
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
    rings, count = (radii + 1e-9).astype(int).ravel(), -(-min(grid) // 2)
    return np.bincount(rings, np.ravel(power))[:count] / np.bincount(rings)[:count]


def _squared_distances(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.maximum(0, np.add.outer(np.einsum("ij,ij->i", x, x), np.einsum("ij,ij->i", y, y)) - 2 * x @ y.T)


@lru_cache(maxsize=1)
def _directions(grid: Grid) -> np.ndarray:
    random = np.random.default_rng(0)
    fields = np.stack([cosine_field(random, grid) for _ in range(_DIRECTIONS)])
    return fields / np.linalg.norm(fields, axis=(1, 2), keepdims=True)
