"""Metrics of features: distances between distributions, the Inception score, and scores from nearest neighbours."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass
class Moments:
    """The count, sum and sum of outer products of some features, in float64. Those of disjoint sets add up."""

    count: int
    total: Tensor
    products: Tensor

    @classmethod
    def of(cls, features: Tensor) -> Self:
        width = features.shape[1]
        moments = cls(0, torch.zeros(width, dtype=torch.float64), torch.zeros(width, width, dtype=torch.float64))
        moments.add(features)
        return moments

    def add(self, features: Tensor) -> None:
        for chunk in features.split(4096):
            chunk = chunk.cpu().double()
            self.count += len(chunk)
            self.total += chunk.sum(0)
            self.products.addmm_(chunk.T, chunk)

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.count + other.count, self.total + other.total, self.products + other.products)

    @property
    def mean(self) -> Tensor:
        return self.total / self.count

    @property
    def covariance(self) -> Tensor:
        return (self.products - torch.outer(self.total, self.mean)) / (self.count - 1)


def frechet_distance(a: Moments, b: Moments) -> float:
    """‖μ_a − μ_b‖² + tr(Σ_a + Σ_b − 2·(Σ_a^½ Σ_b Σ_a^½)^½), through symmetric eigenproblems only."""
    values, vectors = torch.linalg.eigh(a.covariance)
    root = vectors * values.clamp(min=0).sqrt()
    cross = torch.linalg.eigvalsh(root.T @ b.covariance @ root).clamp(min=0).sqrt().sum()
    distance = (a.mean - b.mean).square().sum() + a.covariance.trace() + b.covariance.trace() - 2 * cross
    return max(0.0, distance.item())


def kernel_distance(a: Tensor, b: Tensor, subsets: int = 100, subset_size: int = 1000) -> float:
    """KID: the unbiased MMD² under the kernel (x·y/d + 1)³, averaged over random subsets."""
    size, generator = min(subset_size, len(a), len(b)), torch.Generator().manual_seed(0)

    def kernel(x: Tensor, y: Tensor) -> Tensor:
        return (x @ y.T / x.shape[1] + 1).cpu().double() ** 3

    estimates = []
    for _ in range(1 if size == len(a) == len(b) else subsets):
        x, y = (rows[torch.randperm(len(rows), generator=generator)[:size]].float() for rows in (a, b))
        within = (kernel(x, x) + kernel(y, y)).fill_diagonal_(0).sum() / (size * (size - 1))
        estimates.append(within - 2 * kernel(x, y).mean())
    return torch.stack(estimates).mean().item()


def inception_score(logits: Tensor, splits: int = 10) -> float:
    """exp E[KL(p(y|x) ‖ p(y))], averaged over splits. The rows are shuffled first, in case they are sorted by class."""
    order = torch.randperm(len(logits), generator=torch.Generator().manual_seed(0))
    scores = []
    for rows in order.tensor_split(min(splits, len(logits))):
        p = logits[rows].cpu().double().softmax(1)
        scores.append((p.xlogy(p) - p.xlogy(p.mean(0))).sum(1).mean().exp())
    return torch.stack(scores).mean().item()


_DISTANCES_AT_ONCE = 2**24


def _distances(rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
    """Squared Euclidean distances, for one chunk of `rows` after another, so that memory stays bounded."""
    centre = columns[:1024].float().mean(0)  # distances from far-off features would drown in rounding
    columns = columns - centre
    norms = torch.linalg.vector_norm(columns, dim=1).square()
    for chunk in rows.split(max(1, _DISTANCES_AT_ONCE // len(columns))):
        chunk = chunk - centre
        yield torch.addmm(norms, chunk, columns.T, alpha=-2).add_(chunk.square().sum(1, keepdim=True)).clamp_(min=0)


def nearest(queries: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The squared distances to each query's `count` nearest points, closest first, and those points' indices."""
    found = [chunk.topk(min(count, len(points)), largest=False) for chunk in _distances(queries, points)]
    return torch.cat([chunk.values for chunk in found]), torch.cat([chunk.indices for chunk in found])


def manifold_scores(real: Tensor, fake: Tensor, k: int = 3, k_density: int = 5) -> dict[str, float]:
    """Precision and recall (Kynkäänniemi et al. 2019), and density and coverage (Naeem et al. 2020).

    Each point has a ball that reaches its k-th nearest neighbour in its own set. Precision is the share of fakes inside
    a real ball, and recall the reverse. Density counts the real balls around a fake; coverage, those that hold one.
    """
    real_radii = nearest(real, real, max(k, k_density) + 1)[0]  # the nearest of all is the point itself
    fake_radii = nearest(fake, fake, k + 1)[0][:, k:]
    precise, balls, start = 0, 0, 0
    recalled, covered = torch.zeros(2, len(real), dtype=torch.bool, device=real.device)
    for distances in _distances(fake, real):
        inside = distances < real_radii[:, k_density]
        precise += int((distances < real_radii[:, k]).any(1).sum())
        recalled |= (distances < fake_radii[start : start + len(distances)]).any(0)
        covered |= inside.any(0)
        balls, start = balls + int(inside.sum()), start + len(distances)
    return {
        "precision": precise / len(fake),
        "recall": int(recalled.sum()) / len(real),
        "density": balls / (k_density * len(fake)),
        "coverage": int(covered.sum()) / len(real),
    }


def copy_ratios(fake: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Each fake's distance to its nearest real point, over its mean distance to the next ten; and that nearest point.

    A new sample lies about as far from one real point as from the next few, giving nearly 1. A copy gives nearly 0.
    """
    distances, indices = nearest(fake, real, 11)
    distances = distances.sqrt()
    return distances[:, 0] / distances[:, 1:].mean(1).clamp(min=1e-12), indices[:, 0]
