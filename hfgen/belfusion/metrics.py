"""Scores of predicted motion. Predictions are [N, samples, frames, joints, 3] and targets [N, frames, joints, 3].

A distance between two poses is the Euclidean norm over all their joints, not a mean over the joints.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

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


def kinetic_features(motions: Tensor, fps: float) -> Tensor:
    """Each joint's mean height, mean distance from the root, and RMS horizontal and vertical speed. y is up."""
    squares = (fps * motions.diff(dim=1)).square().mean(1)
    horizontal, vertical = (squares[..., 0] + squares[..., 2]).sqrt(), squares[..., 1].sqrt()
    return torch.cat([motions[..., 1].mean(1), motions.norm(dim=-1).mean(1), horizontal, vertical], dim=1)
