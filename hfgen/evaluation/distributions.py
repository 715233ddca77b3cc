"""Distances between two sets of features, and the Inception score."""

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
