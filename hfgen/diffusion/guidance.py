"""Classifier-free guidance and autoguidance, on any conditions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hfgen.diffusion.denoiser import Denoiser

Condition = dict[str, Any]
"""By the keywords of a `Denoiser`. One that is missing, or None, is null; but the null text is the empty string's."""


def without_image(condition: Condition) -> Condition:
    return {name: value for name, value in condition.items() if name != "condition_image"}


@dataclass(frozen=True)
class Guidance:
    """D = D(∅, ∅) + w_image·(D(c, ∅) − D(∅, ∅)) + w·(D(c, text) − D(c, ∅)), as in InstructPix2Pix (arXiv 2211.09800).

    Classes and numbers go with the text, and a negative prompt takes the place of its ∅. With another model as the
    guide, that model's output takes the place of D(c, ∅) in the last term.
    """

    denoiser: Denoiser
    condition: Condition
    negative: Condition
    scale: float
    image_scale: float
    interval: tuple[float, float]
    guide: tuple[Denoiser, Condition] | None = None

    @property
    def edges(self) -> tuple[float, ...]:
        """The noise levels at which its result jumps."""
        return () if self.scale == self.image_scale == 1 else self.interval

    def denoise(self, x: Tensor, sigma: Tensor, level: float) -> Tensor:
        """`level` is `sigma` on the host."""
        return self._combine(lambda denoiser, condition: denoiser(x, sigma, **condition), level)

    def velocity(self, x: Tensor, sigma: Tensor, level: float) -> Tensor:
        return self._combine(lambda denoiser, condition: denoiser.velocity(x, sigma, **condition), level)

    def _combine(self, predict: Callable[[Denoiser, Condition], Tensor], level: float) -> Tensor:
        result = predict(self.denoiser, self.condition)
        if not self.interval[0] < level <= self.interval[1]:
            return result
        negative = result
        needs_negative = self.image_scale != 1 or (self.scale != 1 and self.guide is None)
        if needs_negative and self.negative is not self.condition:
            negative = predict(self.denoiser, self.negative)
        if self.scale != 1:
            result = (negative if self.guide is None else predict(*self.guide)).lerp(result, self.scale)
        if self.image_scale != 1:
            result = result + (self.image_scale - 1) * (negative - predict(self.denoiser, without_image(self.negative)))
        return result
