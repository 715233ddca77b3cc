"""Compiling networks from outside, block by block and within a budget, with eager mode to fall back on."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from torch import nn

from hfgen.errors import first_line

BUDGET_SHARE, LEAST_BUDGET = 0.05, 60
"""Under `train.compile=auto`, compiling may take this share of the run. With fewer seconds, it does not start."""
_RECOMPILATIONS = 256


def auto_budget(seconds_left: float) -> float:
    budget = BUDGET_SHARE * seconds_left
    return budget if budget >= LEAST_BUDGET else 0


def units(network: nn.Module) -> list[nn.Module]:
    """The blocks that a network names in `_repeated_blocks`, as in Diffusers, or else itself. Equal ones share code."""
    names = getattr(network, "_repeated_blocks", ())
    return [module for module in network.modules() if type(module).__name__ in names] or [network]


class Compiler:
    """Compiles in place, so that weights keep their names. The first failure ends all compiling.

    Once the blocks' first calls have taken `budget` seconds, those that have not been called yet stay eager.
    """

    def __init__(
        self, networks: Iterable[nn.Module], budget: float = math.inf, options: dict[str, Any] | None = None
    ) -> None:
        """`options` are for `torch.compile`."""
        self.budget, self.options, self.active = budget, options or {"dynamic": False}, False
        self.failure: str | None = None
        cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
        if cache is None or Path(cache).name.startswith("torchinductor_"):
            # The compiler's own choice is a temporary folder, which a restart empties.
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(constants.HF_ASSETS_CACHE, "hfgen", "compiled"))
        for unit in (unit for network in networks for unit in units(network)):
            unit.forward = self._guarded(unit.forward)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Only training steps run compiled. Previews are too rare to repay it."""
        from torch._dynamo import config as dynamo
        from torch._functorch import config as autograd
        from torch._inductor import config as inductor

        limits = dynamo.patch(recompile_limit=_RECOMPILATIONS, accumulated_recompile_limit=4 * _RECOMPILATIONS)
        self.active = True
        try:
            # Compile each backward pass with its forward pass, where a failure can still be undone. Draw random
            # numbers as eager code does, so that the two can be compared.
            with limits, autograd.patch(force_non_lazy_backward_lowering=True), inductor.patch(fallback_random=True):
                yield
        finally:
            self.active = False

    def _guarded(self, eager: Callable[..., Any]) -> Callable[..., Any]:
        try:
            compiled = torch.compile(eager, **self.options)
        except RuntimeError as error:  # a Python or a platform that the compiler does not support
            self.failure = first_line(error)
            return eager
        seen: set[bool] = set()

        def forward(*args: Any, **kwargs: Any) -> Any:
            is_new = torch.is_grad_enabled() not in seen
            if self.active and not self.failure and not (is_new and self.budget <= 0):
                seen.add(torch.is_grad_enabled())
                began = time.monotonic()
                try:
                    return compiled(*args, **kwargs)
                except RuntimeError as error:  # in compiling, or in launching what was compiled
                    reason = first_line(error)
                finally:
                    self.budget -= is_new * (time.monotonic() - began)
                result = eager(*args, **kwargs)  # if this fails too, the compiler was not to blame
                self.failure = reason
                return result
            return eager(*args, **kwargs)

        return forward
