"""Images as sequences of patches, and the codes that tell a transformer where each one lies."""

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor


def sinusoids(values: Tensor, features: int, cos_first: bool = False) -> Tensor:
    """[N] to [N, features]: sines and cosines at frequencies that fall from 1 towards 1/10,000."""
    return get_timestep_embedding(values, features, flip_sin_to_cos=cos_first, downscale_freq_shift=0)


def patch_grid(height: int, width: int, patch: int) -> tuple[int, int]:
    return -(-height // patch), -(-width // patch)


def smallest_patch(height: int, width: int, max_tokens: int, at_least: int = 1) -> int:
    """The first of at_least·2ⁿ that cuts an image into at most `max_tokens` patches."""
    rows, columns = patch_grid(height, width, at_least)
    return at_least if rows * columns <= max_tokens else smallest_patch(height, width, max_tokens, 2 * at_least)


def to_patches(x: Tensor, patch: int) -> Tensor:
    """[N, C, H, W] to [N, patches, patch·patch·C], row by row. Sides that `patch` does not divide are padded."""
    x = F.pad(x, (0, -x.shape[3] % patch, 0, -x.shape[2] % patch))
    blocks = x.unflatten(3, (-1, patch)).unflatten(2, (-1, patch))
    return blocks.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def from_patches(tokens: Tensor, patch: int, height: int, width: int) -> Tensor:
    blocks = tokens.unflatten(2, (patch, patch, -1)).unflatten(1, patch_grid(height, width, patch))
    return blocks.transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)[:, :, :height, :width]


def position_table(rows: int, columns: int, width: int) -> Tensor:
    """[rows·columns, width]: the sinusoids of each token's column, then those of its row."""
    index = torch.arange(rows * columns)
    return torch.cat([sinusoids(index % columns, width // 2), sinusoids(index // columns, width // 2)], dim=1)


def rotation_table(rows: int, columns: int, head_width: int, unrotated: int = 0) -> Tensor:
    """[2, unrotated + rows·columns, head_width / 2]: the sines and cosines by which `rotate` turns each token."""
    index = F.pad(torch.arange(rows * columns), (unrotated, 0))
    axes = [sinusoids(place, head_width // 2).unflatten(1, (2, -1)) for place in (index // columns, index % columns)]
    return torch.cat(axes, dim=2).transpose(0, 1).contiguous()


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Rotary positions for [N, tokens, heads, part]: dot products then depend on two tokens' offset alone."""
    sin, cos = table[:, -x.shape[1] :, None]
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)
