"""The mapping network: from a latent and a label to w, or from a label alone to the discriminator's projection."""

import torch
from torch import Tensor, nn

from hfgen.models.classes import ClassTable
from hfgen.stylegan2.networks.layers import Dense


def _normalised(x: Tensor) -> Tensor:
    return x * (x.square().mean(1, keepdim=True) + 1e-8).rsqrt()


class Mapping(nn.Module):
    """`embed_dim` and `hidden_dim` default to `w_dim`."""

    def __init__(
        self,
        z_dim: int,
        label_dim: int,
        w_dim: int,
        layers: int,
        rate: float,
        embed_dim: int | None,
        hidden_dim: int | None,
    ) -> None:
        super().__init__()
        self.w_dim, self.label_dim = w_dim, label_dim
        embed_dim = (embed_dim or w_dim) if label_dim else 0
        self.embed = Dense(label_dim, embed_dim) if label_dim else None
        self.class_tables = {"embed.weight": ClassTable(-0.5)} if label_dim else {}
        widths = [z_dim + embed_dim, *[hidden_dim or w_dim] * (layers - 1), w_dim]
        self.layers = nn.Sequential(
            *(Dense(widths[i], widths[i + 1], activated=True, rate=rate) for i in range(layers))
        )

    def forward(self, z: Tensor | None, labels: Tensor | None) -> Tensor:
        parts = [] if z is None else [z.float()]
        parts += [] if self.embed is None else [self.embed(labels)]
        return self.layers(torch.cat([_normalised(part) for part in parts], dim=1))
