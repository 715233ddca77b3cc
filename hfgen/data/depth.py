"""Images whose values are not bytes, and the one range of values that a whole set of them is scaled from."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

ValueRange = tuple[float, float]
"""The stored values of black and white."""

BYTES: ValueRange = (0, 255)
USUAL_RANGES: tuple[ValueRange, ...] = ((0, 1), (-1, 1), BYTES)
_NO_DATA = 1e30
"""Floats beyond this mark missing pixels."""


class Stored(NamedTuple):
    """An image's values as they are stored."""

    values: np.ndarray
    """[H, W, C]"""
    alpha: np.ndarray | None = None
    """[H, W], from 0 to 1."""
    white_is_zero: bool = False

    def levels(self, value_range: ValueRange) -> np.ndarray:
        """float32, from 0 for black to 255 for white. Missing pixels are black."""
        black, white = value_range[::-1] if self.white_is_zero else value_range
        with np.errstate(over="ignore", invalid="ignore"):
            values = self.values.astype(np.result_type(self.values, np.float32))
            levels = ((values - black) * (255 / (white - black))).clip(0, 255)
            return np.where(np.abs(values) < _NO_DATA, levels, 0).astype(np.float32)

    def fits_in_bytes(self, value_range: ValueRange) -> bool:
        """Whether 8 bits lose nothing, as with bytes that were divided by 255."""
        levels = self.levels(value_range)
        return bool(np.abs(levels - levels.round()).max() < (0.1 if self.values.dtype == np.float16 else 0.002))


def own_range(image: Stored) -> ValueRange:
    """For an image that belongs to no set."""
    if image.values.dtype.kind == "u" and image.values.dtype.itemsize <= 2:
        return 0, np.iinfo(image.values.dtype).max
    extremes = Extremes()
    extremes.add(image)
    return extremes.value_range() or BYTES


@dataclass
class Extremes:
    """The lowest and highest values of many images."""

    least: float = np.inf
    most: float = -np.inf
    usual_least: float = np.inf
    usual_most: float = -np.inf
    """These two ignore each image's few most extreme pixels."""
    are_integers: bool = True
    are_widened_bytes: bool = True
    """Whether all values are bytes that were multiplied by 257."""
    white_is_zero: bool = False

    def add(self, image: Stored) -> None:
        values = image.values.ravel()
        if values.dtype.kind == "f":
            values = values[np.abs(values.astype(np.result_type(values, np.float32))) < _NO_DATA]
            self.are_integers = False
        if self.are_widened_bytes:
            self.are_widened_bytes = values.dtype.kind == "u" and not (values.astype(int) % 257).any()
        self.white_is_zero |= image.white_is_zero
        if not values.size:
            return
        least, most = float(values.min()), float(values.max())
        self.least, self.most = min(self.least, least), max(self.most, most)
        if least < self.usual_least or most > self.usual_most:
            ignored = min(max(image.values.shape[2], values.size // 10_000), (values.size - 1) // 2)
            low, high = np.partition(values, (ignored, -1 - ignored))[[ignored, -1 - ignored]]
            self.usual_least, self.usual_most = min(self.usual_least, float(low)), max(self.usual_most, float(high))

    @property
    def has_outliers(self) -> bool:
        """Whether a few hot or dead pixels would take up most of the range."""
        return 0 < 4 * (self.usual_most - self.usual_least) < self.most - self.least

    def value_range(self) -> ValueRange | None:
        """A usual range if the values fill enough of it, else their own. None if there are no finite values."""
        least, most = (self.usual_least, self.usual_most) if self.has_outliers else (self.least, self.most)
        if least > most:
            return None
        span = (most - least) or np.inf
        for low, high in USUAL_RANGES:
            is_centred = low == 0 or least < -0.25
            if low - 0.01 <= least and most <= high + 0.01 and 4 * span >= high - low and is_centred:
                return low, high
        if self.are_integers and least >= 0:
            if self.white_is_zero and most <= 4095:
                return 0, 4095
            if (self.are_widened_bytes or self.white_is_zero) and most <= 65_535:  # as their 8-bit twins look
                return 0, 65_535
            white = 2 ** int(most).bit_length() - 1
            if span >= 0.8 * white:
                return 0, white
        return (least, most) if most > least else (min(0, least), max(0, most))
