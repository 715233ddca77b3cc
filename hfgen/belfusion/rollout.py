"""Futures that are longer than the trained ones, piece by piece.

Most samples are calmer than what they continue, and all fade towards their end. Chained as they come, they stop a walk
within seconds. So `sustained` picks each piece among many, and leaves out its end.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hfgen.belfusion.bones import joined, takeover

Draw = Callable[[Tensor, int], Tensor]
"""From each future's last poses, [N, observed frames, joints, 3], to so many pieces, [N, count, frames, joints, 3]."""

CANDIDATES, _KEPT = 32, 0.8


def kinetic_features(motions: Tensor, fps: float) -> Tensor:
    """Each joint's mean height, mean distance from the root, and RMS horizontal and vertical speed. y is up."""
    squares = (fps * motions.diff(dim=1)).square().mean(1)
    horizontal, vertical = (squares[..., 0] + squares[..., 2]).sqrt(), squares[..., 1].sqrt()
    return torch.cat([motions[..., 1].mean(1), motions.norm(dim=-1).mean(1), horizontal, vertical], dim=1)


def chained(draw: Draw, past: Tensor, first: Tensor, frames: int) -> Tensor:
    """`first`, [N, frames, joints, 3], and then one piece after another, as the networks give them."""
    motion, known = torch.cat([past, first], dim=1), past.shape[1]
    while motion.shape[1] < known + frames:
        motion = torch.cat([motion, draw(motion[:, -known:], 1)[:, 0]], dim=1)
    return motion[:, known : known + frames]


def sustained(draw: Draw, past: Tensor, first: Tensor, frames: int, fps: float) -> Tensor:
    """Each piece is the candidate whose last second moves most like `past`. `first` holds the first piece's."""
    kept, known = max(1, int(_KEPT * first.shape[2])), past.shape[1]
    wanted, motion, rest = kinetic_features(past, fps)[:, None], past, past[:, :0]
    while motion.shape[1] < known + frames:
        candidates = first if motion is past else draw(motion[:, -known:], CANDIDATES)
        ends = candidates[:, :, max(0, kept - round(fps)) : kept].flatten(0, 1)
        distances = (kinetic_features(ends, fps).unflatten(0, candidates.shape[:2]) - wanted).norm(dim=2)
        piece = candidates[torch.arange(len(past), device=past.device), distances.argmin(1)]
        if overlap := rest.shape[1]:
            share = takeover(overlap, overlap, piece)[:, None, None]
            piece[:, :overlap] = torch.lerp(rest, piece[:, :overlap], share)
        else:
            piece = joined(motion, piece, fps)
        piece, rest = piece.tensor_split([kept], dim=1)
        motion = torch.cat([motion, piece], dim=1)
    return motion[:, known : known + frames]
