"""Fused operators, each with a plain twin. A Triton kernel is used only once it has agreed with that on the device."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from hfgen.errors import first_line, is_out_of_memory

log = logging.getLogger(__name__)

DEVICE_TYPES = ("cuda",)
_verdicts: dict[tuple[str, torch.device], bool] = {}
_allowed = [True]


@contextmanager
def allowed(wanted: bool) -> Iterator[None]:
    """With False, the plain twins run. They also have second derivatives, which the kernels lack."""
    _allowed.append(wanted)
    try:
        yield
    finally:
        _allowed.pop()


def are_allowed() -> bool:
    return _allowed[-1]


def usable(name: str, device: torch.device, check: Callable[[torch.device], None]) -> bool:
    """Whether to use a kernel. `check` runs once, and raises if the kernel cannot run or gives other results."""
    if device.type not in DEVICE_TYPES or not are_allowed():
        return False
    if (name, device) not in _verdicts:
        _judge(name, device, check)
    return _verdicts[name, device]


def _judge(name: str, device: torch.device, check: Callable[[torch.device], None]) -> None:
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            check(device)
        _verdicts[name, device] = True
    except Exception as error:  # no Triton, no C compiler for its launcher, an old GPU, or a wrong result
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise
        log.warning(f"The fused {name} is unavailable ({first_line(error)}). Using PyTorch's.")
        _verdicts[name, device] = False
