"""Sampling many batches at a GPU's full speed."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hfgen import graphs
from hfgen.precision import autocast, choose_precision, to_memory_format


@contextmanager
def accelerated(networks: Iterable[nn.Module], device: torch.device, precision: str) -> Iterator[None]:
    precision, recorder = choose_precision(precision, device), graphs.recorder_for(device)
    with ExitStack() as undo:
        for network in networks:
            to_memory_format(network, device)
            before = vars(network).get("forward")
            network.forward = _Forward(network, device, precision, recorder)
            undo.callback(*((delattr, network, "forward") if before is None else (setattr, network, "forward", before)))
        yield


class _Forward:
    """Only the network runs in half precision, so the sampler around it keeps its digits."""

    def __init__(
        self, network: nn.Module, device: torch.device, precision: str, recorder: graphs.Recorder | None
    ) -> None:
        self.plain, self.device, self.precision = network.forward, device, precision
        self.replayed = graphs.Replayed(self.cast, recorder, type(network).__name__) if recorder else None

    def cast(self, *args: Any, **kwargs: Any) -> Any:
        with autocast(self.device, self.precision, cache=False):  # a graph must not point into that cache
            return self.plain(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.replayed is None or torch.is_grad_enabled():
            return self.cast(*args, **kwargs)
        return pytree.tree_map_only(Tensor, Tensor.clone, self.replayed(*args, **kwargs))
