"""Sampling many batches at a GPU's full speed, with each piece compared with the plain path at its first use."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hfgen.errors import first_line
from hfgen.runtime import kernels
from hfgen.runtime.graphs import Graphs, tensors_in
from hfgen.runtime.precision import (
    HALF_TOLERANCE,
    HALF_TYPES,
    choose_precision,
    difference,
    float32_math,
    full_precision,
    is_full_precision,
    to_memory_format,
)
from hfgen.runtime.randomness import preserved_generators

log = logging.getLogger(__name__)

_EAGER_CALLS = 2
"""Arguments of one layout get a graph after so many calls."""
_GRAPH_TOLERANCE = 0.01

Forward = Callable[..., Any]


@contextmanager
def accelerated(networks: Iterable[nn.Module], device: torch.device, precision: str) -> Iterator[None]:
    calls = _FastCalls(device, choose_precision(precision, device))
    with ExitStack() as undo:
        undo.enter_context(float32_math(calls.precision))
        undo.callback(calls.graphs.close)
        for network in networks:
            to_memory_format(network)
            before = vars(network).get("forward")
            network.forward = partial(calls, network.forward)
            undo.callback(*((delattr, network, "forward") if before is None else (setattr, network, "forward", before)))
        yield


class _FastCalls:
    """Only the networks run in half precision, so the sampler around them keeps its digits."""

    def __init__(self, device: torch.device, precision: str) -> None:
        self.device, self.precision = device, precision
        self.graphs, self.replays = Graphs(device), device.type == "cuda"
        self._checked: set[Forward] = set()
        self._calls: Counter[Hashable] = Counter()

    def __call__(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if is_full_precision():
            return forward(*args, **kwargs)
        if self.precision in HALF_TYPES and forward not in self._checked:
            self._checked.add(forward)
            self._check_precision(forward, args, kwargs)
        if self.replays and not torch.is_grad_enabled():
            leaves, tree = pytree.tree_flatten((args, kwargs))
            key = (forward, str(tree), *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves))
            self._calls[key] += 1
            try:
                if key not in self.graphs and self._calls[key] > _EAGER_CALLS:
                    self._capture(key, partial(self._eager, forward), (args, kwargs))
                if key in self.graphs:
                    return pytree.tree_map_only(Tensor, Tensor.clone, self.graphs.replay(key, (args, kwargs)))
            except (RuntimeError, ArithmeticError) as error:
                log.warning(f"The CUDA graph is unavailable ({first_line(error)}). Launching kernels one by one.")
                self.replays = False
            if not self.replays:
                self.graphs.close()
        return self._eager(forward, args, kwargs)

    def _eager(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        dtype = HALF_TYPES.get(self.precision)
        # A graph must not point into autocast's cache.
        autocast = torch.autocast(self.device.type, dtype, cache_enabled=False) if dtype else nullcontext()
        with float32_math(self.precision), autocast:
            return forward(*args, **kwargs)

    def _capture(self, key: Hashable, eager: Forward, arguments: tuple[Any, Any]) -> None:
        blank = pytree.tree_map_only(Tensor, torch.zeros_like, arguments)  # shows up a graph that ignores its inputs
        with preserved_generators(self.device):
            expected = eager(*arguments)
        with preserved_generators(self.device):
            self.graphs.warm_up(eager, arguments)
            self.graphs.capture(key, eager, blank)
        with preserved_generators(self.device):
            _require_agreement(self.graphs.replay(key, arguments), expected, _GRAPH_TOLERANCE)

    @torch.no_grad()
    def _check_precision(self, forward: Forward, args: Any, kwargs: Any) -> None:
        expected = None
        with (
            suppress(RuntimeError),
            preserved_generators(self.device),
            full_precision(self.device),
            kernels.allowed(False),
        ):
            expected = forward(*args, **kwargs)
        if expected is None:  # the network runs, or fits into memory, only in half precision
            return
        try:
            with preserved_generators(self.device):
                _require_agreement(self._eager(forward, args, kwargs), expected, HALF_TOLERANCE)
        except (RuntimeError, ArithmeticError) as error:
            log.warning(f"The precision {self.precision} is unavailable ({first_line(error)}). Using fp32.")
            self.precision = "fp32"
            self.graphs.close()


def _require_agreement(found: Any, expected: Any, tolerance: float) -> None:
    for ours, theirs in zip(tensors_in(found), tensors_in(expected), strict=True):
        if theirs.isfinite().all() and (error := difference(ours, theirs)) > tolerance:
            raise ArithmeticError(f"its results differ from those without it by {error:.0%}")
