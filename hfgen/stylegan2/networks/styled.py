"""What every style-based generator has: a mapping from z to ws, the average w, and noise maps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hfgen.models.base import StrictModel
from hfgen.stylegan2.networks.layers import own_precision
from hfgen.stylegan2.networks.mapping import Mapping


class StyledGenerator(StrictModel):
    w_avg: Tensor
    labels: Tensor | None
    """Label vectors of the training data, to draw from when sampling is given none."""

    def __init__(self, mapping: Mapping, num_ws: int, noise_sides: Sequence[int], label_pool: int) -> None:
        super().__init__()
        self.mapping, self.num_ws, self.noise_sides = mapping, num_ws, noise_sides
        self.register_buffer("w_avg", torch.zeros(mapping.w_dim))
        self.register_buffer("labels", torch.zeros(label_pool, mapping.label_dim) if label_pool else None)

    @property
    def noise_size(self) -> int:
        """How many numbers the noise maps of one image hold."""
        return sum(side**2 for side in self.noise_sides)

    def const_noise(self) -> Tensor | None:
        maps = [buffer.flatten() for name, buffer in self.named_buffers() if name.endswith("noise_const")]
        return torch.cat(maps)[None] if maps else None

    def noise_maps(self, noise: Tensor | None, layers: int) -> list[Tensor | None]:
        """From [N or 1, noise_size] to a map for each layer."""
        if noise is None or not (sides := self.noise_sides):
            return [None] * layers
        flat = noise.split([side**2 for side in sides], dim=1)
        return [values.reshape(-1, 1, side, side) for values, side in zip(flat, sides, strict=True)]

    def styles(self, z: Tensor, labels: Tensor | None = None, psi: float = 1.0, cutoff: int | None = None) -> Tensor:
        """ws, [N, num_ws, w_dim]. `psi` pulls its rows, or those below `cutoff`, towards the average w."""
        with own_precision(self.w_avg):
            ws = self.mapping(z, labels)[:, None].repeat(1, self.num_ws, 1)
        if psi != 1:
            ws[:, :cutoff] = self.w_avg.float().lerp(ws[:, :cutoff].clone(), psi)
        return ws
