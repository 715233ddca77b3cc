"""What some samples show of the data: its statistics, fill values, skew and fixed pattern, and its equation."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats

from hfgen.data.storage.files import File
from hfgen.diffusionpde.data.channels import Channels
from hfgen.diffusionpde.data.regrid import two_values
from hfgen.diffusionpde.physics import EQUATIONS, solve_navier_stokes
from hfgen.errors import UserError, did_you_mean, first_line, listing
from hfgen.files import decode_text

_USUAL_FILLS = [-99, -99.9, -99.99, -999, -999.9, -999.99, -9999, -9999.9, -99999, -999999, -32767, -32768]
_USUAL_FILLS += [999, 999.9, 9999, 99999, 999999, 32767, 65535]
_PATTERN_SHARE = 0.5
"""A field has a fixed pattern if the nodes' means hold this share of its variance."""
_ROUNDING = 1e-3
"""Packing leaves a field that cannot be negative up to this many standard deviations below 0."""
_MOST_RESIDUAL = 0.4
"""Of the equation's own terms. Coarse grids and interpolation stay below it, and a wrong sign gives 2."""
STORED_STD = 0.5
"""The spread of the published datasets that are normalised on disk."""
TOLERANCE = 1.5
"""The largest `Statistics.distance` at which measured statistics agree with published ones."""


class Statistics(NamedTuple):
    """One number for each field."""

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def of(cls, samples: np.ndarray) -> "Statistics":
        """Of [N, C, H, W], without what is missing."""
        values = samples.astype(float)
        return cls(np.nanmean(values, (0, 2, 3)), np.nanstd(values, (0, 2, 3)))

    def distance(self, other: "Statistics") -> float:
        """The error of the mean in standard deviations, plus the error of the standard deviation's logarithm."""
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
    if len(mean) < len(channels.default) or not set(channels.chosen.values()) <= set(channels.default):
        return None
    order = [channels.default.index(channel) for channel in channels.chosen.values()]
    for name, index in zip(channels.chosen, order, strict=True):
        if not (np.isfinite(mean[index]) and 0 < std[index] < np.inf):
            raise UserError(f"{metadata.name} gives the field {name} a std of {std[index]:g} about {mean[index]:g}.")
    return Statistics(mean[order], std[order])


def is_stored_normalised(stored: Statistics, published: Statistics, where: str) -> bool:
    """Decided from the values, since the files do not say."""
    normalised = Statistics(np.zeros_like(stored.mean), np.full_like(stored.std, STORED_STD))
    as_physical, as_normalised = published.distance(stored), normalised.distance(stored)
    if min(as_physical, as_normalised) > TOLERANCE:
        measured, stated = (listing(f"{m:.3g} ± {s:.3g}" for m, s in zip(*x, strict=True)) for x in (stored, published))
        raise UserError(
            f"The fields are {measured}: neither the {stated} that {where} states, nor normalised. Set data.scale=1 "
            "if they are in physical units, or else the data.scale and data.offset that lead there."
        )
    return as_normalised < as_physical


def is_like_a_fill(value: float) -> bool:
    return bool(abs(value) >= 1e9 or np.isclose(value, _USUAL_FILLS, rtol=1e-6).any())


def undeclared_fills(samples: Sequence[np.ndarray]) -> list[float]:
    """Values that stand for `missing`: huge or customary numbers, set apart from all the others of their field."""
    fills = set()
    for channel in range(samples[0].shape[-3]):
        values = np.unique([sample[..., channel, :, :] for sample in samples]).astype(float)
        values = values[np.isfinite(values)]
        ends = np.unique([*values[:2], *values[-2:]])
        suspects = [end for end in ends if is_like_a_fill(end)]
        rest = values[~np.isin(values, suspects)]
        for suspect in suspects if len(rest) > 1 else ():
            gap = max(rest[0] - suspect, suspect - rest[-1])
            if gap > (1000 * abs(rest).max() if abs(suspect) >= 1e9 else np.ptp(rest) / 2):
                fills.add(float(f"{suspect:.7g}"))
    return sorted(fills)


def can_be_logged(field: np.ndarray) -> bool:
    return bool(np.nanmin(field) >= -_ROUNDING * np.nanstd(field.astype(float)) and np.nanmax(field) > 0)


def log_shift(field: np.ndarray) -> float:
    """What is added before the logarithm is taken: for a field with zeros, such as rain, a small value of its own."""
    return (
        0.0
        if np.nanmin(field) > 0
        else float(np.quantile(field[field > _ROUNDING * np.nanstd(field.astype(float))], 0.1))
    )


def logarithm(field: np.ndarray) -> np.ndarray:
    return np.log(field.clip(0) + log_shift(field))


def is_skewed(field: np.ndarray) -> bool:
    """Whether a Gaussian of its moments would be negative now and then, and its logarithm is far nearer to one."""
    values = field[~np.isnan(field)].astype(float)
    if not can_be_logged(values) or two_values(values) or values.mean() > 3 * values.std():
        return False
    skew = stats.skew(values)
    return bool(skew > (1 if values.min() > 0 else 2) and abs(stats.skew(logarithm(values))) < skew / 2)


def has_pattern(field: np.ndarray) -> bool:
    """Of [N, H, W]. It takes enough samples to tell a node's mean from chance."""
    nodes = field[:, ~np.isnan(field[0])].astype(float)
    return bool(len(nodes) >= 16 and not two_values(nodes) and nodes.mean(0).var() > _PATTERN_SHARE * nodes.var())


def chosen_fields(stated: list[str] | None, names: list[str], key: str, suits: Callable[[int], bool]) -> list[str]:
    """Those that `key` names or, if it is not set, those that it `suits`."""
    if stated is None:
        return [name for index, name in enumerate(names) if suits(index)]
    if len(stated) == 1 and stated[0] not in names and stated[0].lower() in ("true", "all", "false"):
        return [] if stated[0].lower() == "false" else names
    for name in set(stated) - set(names):
        raise UserError(f"{key}: there is no field {name}.{did_you_mean(name, names)} There are {listing(names)}.")
    return [name for name in names if name in stated]


def check_equation(name: str, samples: np.ndarray) -> str:
    """Refuse [N, C, H, W], on the stored grid, that do not obey it. The result is a note for the summary.

    The median is used, since data that was interpolated after solving has a large residual along interfaces.
    """
    equation, fields = EQUATIONS[name], torch.tensor(samples[:16], dtype=torch.float64).unbind(1)
    if any(field.isnan().any() for field in fields):
        raise UserError(f"data.equation={name} holds on a whole rectangle, but nodes are missing. Leave that key out.")
    spacing = equation.spacing(samples.shape[2:])
    if equation.residual is None:
        if fields[0][0].abs().max() > 20:  # the solver's steps grow with the speed
            return f"The flow is too fast for data.equation={name} to be checked."
        error, terms = fields[1][0] - torch.tensor(solve_navier_stokes(fields[0][0].numpy())), fields[1][0]
    elif len(fields) == 1:
        error, terms = equation.residual(*fields, spacing), fields[0].diff(dim=-2) / spacing[0]
    else:
        error, terms = (equation.residual(fields[0], u, spacing) for u in (fields[1], 0 * fields[1]))
    acting = terms.abs() > 1e-3 * terms.abs().max()
    share = (error[acting].abs().median() / terms[acting].abs().median()).item()
    if not share <= _MOST_RESIDUAL:
        raise UserError(
            f"The data does not obey data.equation={name}: its median residual is {share:.2g} times the equation's own "
            f"terms. Check that the fields are {listing(equation.fields)} in this order, in physical units, with the "
            "equation's sign and on the unit square. Or leave that key out."
        )
    return f"The data obeys {name}, with a median residual of {share:.1g} of the equation's own terms."
