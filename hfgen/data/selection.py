"""Choosing among a source's records without reading them: subsets, held-out samples and mirrored copies."""

from dataclasses import dataclass, replace

import numpy as np

from hfgen.runtime.randomness import derive_seed


def shuffled(count: int, *seed: int | str) -> np.ndarray:
    """A permutation that is a function of `seed`. NumPy keeps `RandomState` the same in every release."""
    return np.random.RandomState(divmod(derive_seed(*seed), 2**32)).permutation(count)


def scaled(start: int, stop: int, nominal: int, actual: int) -> slice:
    """`start:stop` of `nominal` rows as a slice of `actual` rows. Adjacent ranges stay adjacent."""
    return slice(start * actual // nominal, stop * actual // nominal)


@dataclass(frozen=True)
class Part:
    """Rows `start:stop` of a block's `nominal` rows, counted in a fixed random order; or the rows `chosen`."""

    block: int
    nominal: int
    start: int
    stop: int
    flipped: bool = False
    chosen: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self.stop - self.start

    def rows(self, actual: int) -> np.ndarray:
        """Its rows in the block's own order, now that the block is known to have `actual` of them."""
        if self.chosen:
            rows = np.array(self.chosen)
            return rows[rows < actual]
        if len(self) == self.nominal:
            return np.arange(actual)
        return np.sort(shuffled(actual, "selection", self.block)[scaled(self.start, self.stop, self.nominal, actual)])


def take(parts: list[Part], count: int) -> tuple[list[Part], list[Part]]:
    """Split off `count` rows from all over the source, touching as few of its blocks as a fair spread allows."""
    total = sum(map(len, parts))
    stride = max(1, min(len(parts) // 64, total // count))
    while stride > 1 and sum(map(len, parts[::stride])) < count:
        stride -= 1
    available = sum(map(len, parts[::stride]))
    count = min(count, available)
    taken, rest, passed = [], [], 0
    for index, part in enumerate(parts):
        cut = part.start
        if index % stride == 0:
            share = scaled(passed, passed + len(part), available, count)
            cut, passed = cut + share.stop - share.start, passed + len(part)
        taken.append(replace(part, stop=cut))
        rest.append(replace(part, start=cut))
    return [part for part in taken if len(part)], [part for part in rest if len(part)]


def where(parts: list[Part], mask: np.ndarray) -> list[Part]:
    """The rows that `mask` marks. It has an entry for each row of `parts`, which are whole blocks."""
    masks = np.split(mask, np.cumsum([len(part) for part in parts])[:-1])
    rows = (tuple(np.flatnonzero(own).tolist()) for own in masks)
    return [replace(part, stop=len(own), chosen=own) for part, own in zip(parts, rows, strict=True) if own]


def mirrored(parts: list[Part]) -> list[Part]:
    return parts + [replace(part, flipped=True) for part in parts]
