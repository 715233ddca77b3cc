"""The number format and the memory layout that suit a device."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from hfgen.errors import UserError
from hfgen.runtime.launcher import launched_precision

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
HALF_TOLERANCE = 0.25
"""The largest `difference` between a network's results in half and in full precision that counts as rounding."""

_is_full = ContextVar("is_full_precision", default=False)


def choose_precision(wanted: str, device: torch.device) -> str:
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    if wanted == "auto":
        wanted = launched_precision() or wanted
    if wanted == "auto":
        return "fp32" if device.type != "cuda" else "bf16" if has_bf16 else "fp16"
    if wanted == "bf16" and not has_bf16:
        raise UserError("This GPU has no bf16. Choose the precision fp16.")
    return "fp32" if wanted == "tf32" and device.type != "cuda" else wanted


def has_native_bf16(device: torch.device) -> bool:
    """For a CPU. Any other emulates bf16, several times more slowly than it computes float32."""
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()  # those with AMX have it too


@contextlib.contextmanager
def float32_math(precision: str) -> Iterator[None]:
    """Allow TF32 in a GPU's convolutions unless `precision` is fp32, and in its matrix products only under tf32."""
    before = [switch.fp32_precision for switch in _float32_switches()]
    convolutions, products = "ieee" if precision == "fp32" else "tf32", "tf32" if precision == "tf32" else "ieee"
    _set_float32_switches([convolutions, convolutions, products, "ieee", "ieee", "ieee"])
    try:
        yield
    finally:
        _set_float32_switches(before)


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """True float32, whatever autocast, TF32 or `Pipeline.accelerated` around it ask for."""
    token = _is_full.set(True)
    try:
        with torch.autocast(device.type, enabled=False), float32_math("fp32"):
            yield
    finally:
        _is_full.reset(token)


def is_full_precision() -> bool:
    return _is_full.get()


def difference(found: Tensor, expected: Tensor) -> float:
    """‖found − expected‖ / ‖expected‖, or infinity if that is not a number. This waits for the device."""
    error, size = (float(x.detach().norm()) for x in (found.float() - expected.float(), expected.float()))
    ratio = error / max(size, 1e-30)
    return math.inf if math.isnan(ratio) else ratio


def laid_out(x: Tensor) -> Tensor:
    """In the layout that its device convolves fastest. An Apple GPU has had silent faults with channels-last.

    With one channel, a tensor is contiguous in both layouts, and only `to` gives it the strides that tell which.
    """
    layout = torch.channels_last if x.device.type in ("cuda", "cpu") else torch.contiguous_format
    return x.to(memory_format=layout).contiguous(memory_format=layout)


def to_memory_format(network: nn.Module) -> None:
    for weight in network.parameters():
        if weight.ndim == 4:
            weight.data = laid_out(weight.data)


def _float32_switches() -> list[Any]:
    backends: Any = torch.backends
    on_gpu = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
    return [*on_gpu, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]


def _set_float32_switches(values: Sequence[str]) -> None:
    """PyTorch's two older switches are set to match, since reading one that contradicts the newer ones raises."""
    convolutions, _, products, cpu_products, *_ = values
    torch.backends.cudnn.allow_tf32 = convolutions == "tf32"
    torch.set_float32_matmul_precision(
        "medium" if cpu_products == "bf16" else "high" if products == "tf32" else "highest"
    )
    for switch, value in zip(_float32_switches(), values, strict=True):
        switch.fp32_precision = "none"  # follow the global switch where that gives the value
        if switch.fp32_precision != value:
            switch.fp32_precision = value
