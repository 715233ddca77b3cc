"""Scores from nearest neighbours. Distances are computed a few rows at a time, so that memory stays bounded."""

from collections.abc import Iterator

import torch
from torch import Tensor

_DISTANCES_AT_ONCE = 2**24


def _distances(rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
    """Squared Euclidean distances, for one chunk of `rows` after another."""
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
