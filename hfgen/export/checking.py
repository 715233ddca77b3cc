"""What an exporter gives back, and how an export is compared with the original."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hfgen.errors import HfgenError, UserError
from hfgen.pipelines.card import HERE

TOLERANCE = 5e-4
"""As a share of the largest value, or of 1 if that is larger."""


class Export(NamedTuple):
    code: str
    """Python that loads the export from the folder or the Hub id `model`, and defines how to sample."""
    example: str
    """Python that follows it, and saves a sample."""
    note: str
    check: Callable[[dict[str, Any]], float]
    """Given the names that `code` defines, it compares their samples with the original's."""

    def card_code(self) -> str:
        return f"model = {json.dumps(HERE)}\n\n{self.code}\n\n\n{self.example}"

    def verify(self, folder: Path) -> float:
        """Run the card's own code on the export, and return the largest difference."""
        names = {"model": str(folder)}
        exec(self.code, names)
        return self.check(names)


def compare(found: Any, expected: Any, subject: str) -> float:
    """The largest difference, unless that is too large."""
    found, expected = (torch.as_tensor(values).detach().double() for values in (found, expected))
    if found.shape != expected.shape:
        raise HfgenError(f"The exported {subject} gives {list(found.shape)}, and not {list(expected.shape)}.")
    error = ((found - expected).abs().max() / expected.abs().max().clamp(min=1)).item()
    if not error <= TOLERANCE:
        raise HfgenError(f"The exported {subject} differs from the original by {error:.2g}, so nothing was written.")
    return error


def number(value: Any) -> float:
    """For a value from a model's files that goes into the code, which is run. Text must not get there."""
    if not isinstance(value, int | float):
        raise UserError(f"The model's option {value!r} should be a number.")
    return value


def normal(*shape: int) -> torch.Tensor:
    """The same for each shape."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
