"""Fused operators, each with a plain twin. Every variant of one is compared with that twin before its first use."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from hfgen.errors import first_line, is_out_of_memory
from hfgen.runtime import crashes
from hfgen.runtime.precision import full_precision
from hfgen.runtime.randomness import preserved_generators

log = logging.getLogger(__name__)

DEVICE_TYPES = ("cuda",)
"""Where the Triton kernels run."""
failures: dict[str, str] = {}
"""Why this process has stopped using the fused operators, by the type of device."""
_checked: set[tuple[torch.device, Hashable]] = set()
_allowed = [True]


class Fused:
    """Marks a layer that has a fused operator."""

    dropout: float
    """The rate of the dropout inside that operator."""


@contextmanager
def allowed(wanted: bool) -> Iterator[None]:
    """With False, the plain twins run. They also have second derivatives, which the kernels lack."""
    _allowed.append(wanted)
    try:
        yield
    finally:
        _allowed.pop()


def are_allowed(device: torch.device) -> bool:
    return _allowed[-1] and device.type not in failures


def passes(device: torch.device, variant: Hashable, check: Callable[[], None]) -> bool:
    """`check` runs once for each variant, and raises if the operator cannot run or gives other results."""
    if (device, variant) not in _checked:
        # On a CPU it is made of PyTorch's own operators, so a process that ends meanwhile was merely killed.
        noted = crashes.trying("kernels", device) if device.type in DEVICE_TYPES else nullcontext()
        try:
            with noted, preserved_generators(device), full_precision(device), torch.inference_mode(False):
                _with_own_autograd(check)
            _checked.add((device, variant))
        except Exception as error:  # no Triton, no C compiler for its launcher, an old GPU, or a wrong result
            give_up(device, error)
    return device.type not in failures


def give_up(device: torch.device, error: Exception) -> None:
    """Use the plain twins from now on. An error that those would meet too is raised again."""
    if is_out_of_memory(error) or not crashes.is_responsive(device):
        raise error
    failures[device.type] = first_line(error)
    log.warning(f"The fused group norm is unavailable ({first_line(error)}). Using PyTorch's.")


def _with_own_autograd(work: Callable[[], None]) -> None:
    """Gradient checkpointing around the call must not count the tensors that `work` saves."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        work()
