"""The number format and the memory layout that suit a device."""

import contextlib
import os

import torch
from torch import nn

from hfgen.errors import UserError

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(wanted: str, device: torch.device) -> str:
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    if wanted == "auto":
        wanted = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")  # the launcher writes `no` for "not set"
        if wanted not in _HALF_TYPES:
            return "fp32" if device.type != "cuda" else "bf16" if has_bf16 else "fp16"
    if wanted == "bf16" and not has_bf16:
        raise UserError("This GPU has no bf16. Choose the precision fp16.")
    return "fp32" if wanted == "tf32" and device.type != "cuda" else wanted


def autocast(device: torch.device, precision: str, cache: bool = True) -> contextlib.AbstractContextManager[object]:
    if precision not in _HALF_TYPES:
        return contextlib.nullcontext()
    return torch.autocast(device.type, _HALF_TYPES[precision], cache_enabled=cache)


def memory_format(device: torch.device) -> torch.memory_format:
    return torch.channels_last if device.type in ("cuda", "cpu") else torch.contiguous_format


def to_memory_format(network: nn.Module, device: torch.device) -> None:
    for weight in network.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=memory_format(device))
