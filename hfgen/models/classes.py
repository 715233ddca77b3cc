"""Where a network keeps a vector for each class, so that fine-tuning can carry those over by name."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class ClassTable(NamedTuple):
    """A weight of [width, classes and any further inputs]. A module lists its own, by name, in `class_tables`."""

    power: float = 0
    """The network multiplies it by its number of columns to this power."""
    has_unit_rows: bool = False
    """Whether the network scales each row to a root mean square of 1."""
    is_added: bool = False
    """Whether its layer's output is simply added, so that a layer of zeros changes nothing."""

    def rearranged(self, fresh: Tensor, old: Tensor, sources: Sequence[int | None], old_classes: int) -> Tensor:
        """`fresh`, in which class i acts as the class `sources[i]` of `old` did, unless that is None."""
        columns = list(sources)
        if fresh.shape[1] - len(sources) == old.shape[1] - old_classes:
            columns += range(old_classes, old.shape[1])
        kept = {to: source for to, source in enumerate(columns) if source is not None}
        table, old = fresh.clone(), old.to(fresh) * (old.shape[1] / fresh.shape[1]) ** self.power
        if self.has_unit_rows:
            old = old / old.square().mean(1, keepdim=True).sqrt()
        table[:, list(kept)] = old[:, list(kept.values())]
        if self.has_unit_rows and (added := [to for to in range(table.shape[1]) if to not in kept]):
            # The new classes fill each row up to that size, so that scaling it leaves the others alone.
            room = (table.shape[1] - table[:, list(kept)].square().sum(1, keepdim=True)).clamp(min=1e-4)
            table[:, added] *= room.sqrt() / torch.linalg.vector_norm(table[:, added], dim=1, keepdim=True)
        return table


class ClassRows:
    """A weight of [classes + 1, width], as Diffusers' networks have. Its last row is the null class."""

    def rearranged(self, old: Tensor, sources: Sequence[int | None]) -> Tensor:
        """Class i gets the row `sources[i]` of `old` or, where that is None, starts as the null class."""
        return old[[-1 if source is None else source for source in (*sources, None)]]


def class_tables(network: nn.Module) -> dict[str, ClassTable | ClassRows]:
    owners = ((path, vars(module).get("class_tables", {})) for path, module in network.named_modules())
    return {f"{path}.{name}": table for path, tables in owners for name, table in tables.items()}
