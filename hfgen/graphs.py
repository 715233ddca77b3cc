"""CUDA graphs: record a function's kernels once, and from then on launch them all in one call."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from hfgen.errors import first_line

log = logging.getLogger(__name__)

_REHEARSALS = 2
"""The first run compiles, tunes and fills caches. The second shows whether the function waits for the device."""


class Recorder(Protocol):
    def rehearse(self, work: Callable[[], Any]) -> tuple[Any, bool]:
        """Do the work as a recording would. Its result, and whether it made the host wait."""

    def record(self, work: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """Its outputs, and a call that fills them. Until that call, nothing has been done."""


class CudaRecorder:
    """Its graphs share their memory, so one's outputs must be used up before another is replayed."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def rehearse(self, work: Callable[[], Any]) -> tuple[Any, bool]:
        torch.cuda.synchronize(self.device)
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self.stream):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = work()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize(self.device)
        return result, any("called a synchronizing" in str(warning.message) for warning in caught)

    def record(self, work: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[self.stream.device_index]
        spare_state = generator.clone_state()
        try:
            # A failed capture leaves its stream current, unless an outer context puts the old one back.
            with torch.cuda.stream(self.stream), torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
                outputs = work()
        except RuntimeError:
            generator.graphsafe_set_state(spare_state)  # or it would refuse every later draw
            raise
        return outputs, graph.replay


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


class Replayed:
    """`function`, with one graph for each layout of its arguments. If it cannot be recorded, it runs as it is.

    The tensors that a call returns are overwritten by the next.
    """

    def __init__(self, function: Callable[..., Any], recorder: Recorder, name: str) -> None:
        self.function, self.recorder, self.name = function, recorder, name
        self.failed = False
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[list[Any], Any, Callable[[], None]]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.failed:
            return self.function(*args, **kwargs)
        leaves, tree = pytree.tree_flatten((args, kwargs))
        key = (str(tree), *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves))
        self._calls[key] += 1
        if self._calls[key] <= _REHEARSALS:
            result, waited = self.recorder.rehearse(lambda: self.function(*args, **kwargs))
            if waited and self._calls[key] == _REHEARSALS:
                self._give_up("it waits for the device")
            return result
        if key not in self._graphs:
            inputs = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            own_args, own_kwargs = pytree.tree_unflatten(inputs, tree)
            try:
                self._graphs[key] = (inputs, *self.recorder.record(lambda: self.function(*own_args, **own_kwargs)))
            except RuntimeError as error:
                self._give_up(first_line(error))
                return self.function(*args, **kwargs)
        inputs, outputs, replay = self._graphs[key]
        for own, leaf in zip(inputs, leaves, strict=True):
            if isinstance(leaf, Tensor):
                own.copy_(leaf)
        replay()
        return outputs

    def _give_up(self, reason: str) -> None:
        log.warning(f"No CUDA graph for {self.name}: {reason}. Launching its kernels one by one.")
        self.failed = True
        self._graphs.clear()
