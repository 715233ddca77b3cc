"""Each field's statistics, and the way from stored numbers to physical ones."""

import json
from typing import NamedTuple

import numpy as np

from hfgen.data.storage.files import File
from hfgen.diffusionpde.data.channels import Channels
from hfgen.errors import UserError, first_line, listing
from hfgen.files import decode_text

STORED_STD = 0.5
"""The spread of the published datasets that are normalised on disk."""
TOLERANCE = 1.5
"""On the mean's error in standard deviations, plus the error of the logarithm of the standard deviation."""


class Statistics(NamedTuple):
    """One number for each field."""

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def of(cls, samples: np.ndarray) -> "Statistics":
        return cls(samples.mean((0, 2, 3), np.float64), samples.std((0, 2, 3), np.float64))

    def distance(self, other: "Statistics") -> float:
        ratio = np.maximum(other.std / self.std, 1e-9)
        return float(np.mean(np.abs(other.mean - self.mean) / self.std + np.abs(np.log(ratio))))


def published_moments(metadata: File, channels: Channels) -> Statistics | None:
    """What the `stats` of a `metadata.json` say of the chosen channels."""
    try:
        content = json.loads(decode_text(metadata.read(), metadata.name))
        if not isinstance(content, dict) or "stats" not in content:
            return None
        mean, std = np.array([content["stats"]["mean"], content["stats"]["std"]], float).reshape(2, -1)
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(
            f"Cannot read the mean and std under `stats` in {metadata.name}: {first_line(error)}."
        ) from None
    if len(mean) < len(channels.usual) or not set(channels.chosen.values()) <= set(channels.usual):
        return None
    order = [channels.usual.index(channel) for channel in channels.chosen.values()]
    for name, index in zip(channels.chosen, order, strict=True):
        if not (np.isfinite(mean[index]) and 0 < std[index] < np.inf):
            raise UserError(f"{metadata.name} gives the field {name} a std of {std[index]:g} about {mean[index]:g}.")
    return Statistics(mean[order], std[order])


def is_stored_normalised(stored: Statistics, published: Statistics, where: str) -> bool:
    """The files do not say, so the values decide."""
    normalised = Statistics(np.zeros_like(stored.mean), np.full_like(stored.std, STORED_STD))
    as_physical, as_normalised = published.distance(stored), normalised.distance(stored)
    if min(as_physical, as_normalised) > TOLERANCE:
        measured, stated = (listing(f"{m:.3g} ± {s:.3g}" for m, s in zip(*x, strict=True)) for x in (stored, published))
        raise UserError(
            f"The fields are {measured}: neither the {stated} that {where} states, nor normalised. Set data.scale=1 "
            "if they are in physical units, or else the data.scale and data.offset that lead there."
        )
    return as_normalised < as_physical


def per_field(values: list[float], names: list[str], key: str) -> list[float]:
    if len(values) not in (1, len(names)):
        raise UserError(f"{key} has {len(values)} numbers. Give one for each of the fields {listing(names)}.")
    return values * (len(names) // len(values))


def two_values(field: np.ndarray) -> tuple[float, float] | None:
    """Those of a field that takes no others, such as the permeability of two materials."""
    low, high = field.min(), field.max()
    return (float(low), float(high)) if low < high and ((field == low) | (field == high)).all() else None
