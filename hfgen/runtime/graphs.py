"""CUDA graphs: capture a function's kernels once, and from then on launch them all in one call."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from hfgen.errors import first_line


class CaptureError(RuntimeError):
    """A function cannot be replayed as a graph."""


class _Graph(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    outputs: Any


class Graphs:
    """The one owner of some graphs, which share a stream and their memory.

    One graph's outputs must be used up before another is replayed. They are freed together, by `close`: freeing one
    frees a cuBLAS workspace that the others still use, and freeing one during a capture spoils that capture.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: dict[Hashable, _Graph] = {}
        self._stream: Any = None
        self._pool: Any = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def warm_up(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        """Two calls on the graphs' stream. The first fills caches, and the second shows if the host has to wait."""
        if self._stream is None:
            self._stream, self._pool = torch.cuda.Stream(self.device), torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(self._stream):
            function(*arguments)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                try:
                    function(*arguments)
                finally:
                    torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize(self.device)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            raise CaptureError("it waits for the device")

    def capture(self, key: Hashable, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        """After `warm_up`. This does none of the function's work. If it fails, all graphs are closed."""
        try:
            self._graphs[key] = self._captured(function, pytree.tree_map_only(Tensor, Tensor.clone, arguments))
            return
        except Exception as error:
            reason = first_line(error)
        self.close()  # outside the handler, whose traceback holds the graph and the activations
        raise CaptureError(reason)

    def replay(self, key: Hashable, arguments: tuple[Any, ...]) -> Any:
        """The function's outputs, whose tensors the next replay overwrites."""
        graph, inputs, outputs = self._graphs[key]
        for own, given in zip(inputs, tensors_in(arguments), strict=True):
            own.copy_(given)
        graph.replay()
        return outputs

    def close(self) -> None:
        if self._stream is not None:
            with contextlib.suppress(RuntimeError):  # the device may have failed
                torch.cuda.synchronize(self.device)
        self._graphs.clear()
        self._stream = self._pool = None

    def _captured(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> _Graph:
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[self._stream.device_index]
        spare_state = generator.clone_state()
        try:
            # A failed capture leaves its stream current, unless an outer context puts the old one back.
            with (
                _without_garbage_collection(),
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),
            ):
                outputs = function(*arguments)
        except RuntimeError:
            generator.graphsafe_set_state(spare_state)  # or it would refuse every later draw
            raise
        return _Graph(graph, tensors_in(arguments), outputs)


def tensors_in(nested: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nested) if isinstance(leaf, Tensor)]


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A collection could free a graph that other code has left in a reference cycle."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
