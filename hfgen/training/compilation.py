"""Compiling networks from outside, with eager mode to fall back on."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from hfgen.errors import first_line

log = logging.getLogger(__name__)


class Compiler:
    """Compiles networks in place, so that their weights keep their names. The first failure ends all compiling."""

    def __init__(self, networks: Iterable[nn.Module]) -> None:
        self.failed = False
        for network in networks:
            network.forward = self._guarded(network.forward)

    def _guarded(self, eager: Callable[..., Any]) -> Callable[..., Any]:
        try:
            compiled = torch.compile(eager, dynamic=False)
        except RuntimeError as error:  # a Python or a platform that the compiler does not support
            self._give_up(error)
            return eager
        from torch._dynamo.exc import TorchDynamoException
        from torch._functorch import config

        def forward(*args: Any, **kwargs: Any) -> Any:
            if not self.failed and torch.is_grad_enabled():  # previews are too rare to repay compiling
                try:
                    # Compile the backward pass now, where a failure can still be undone.
                    with config.patch(force_non_lazy_backward_lowering=True):
                        return compiled(*args, **kwargs)
                except TorchDynamoException as error:
                    self._give_up(error)
            return eager(*args, **kwargs)

        return forward

    def _give_up(self, error: Exception) -> None:
        if not self.failed:
            log.warning(f"torch.compile is unavailable ({first_line(error)}). Running eagerly.")
        self.failed = True
